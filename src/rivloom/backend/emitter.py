"""Emits the instructions that the selector chooses, each as far out of the loops as it can go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

from rivloom.backend.explain import explain
from rivloom.backend.idioms import Idioms
from rivloom.backend.machine import V0, ZERO, Argument, Block, Operation, Register, VectorState
from rivloom.backend.patterns import GOALS, Goal, bits_of, stripped
from rivloom.backend.search import Match, home_of, immediate_for
from rivloom.backend.selector import Selector
from rivloom.expr import Expr, loads_in
from rivloom.isa.instruction_set import MissingInstructionError

MUTABLE = 1 << 30
"""The level of a value that may change at any statement."""

Known = dict[tuple[Expr, Goal], Register]


@dataclass(eq=False)
class Scope:
    """The function's body, a loop's, or a branch's."""

    block: Block
    """Where its next instruction goes. While a scope inside it is open, that is just before."""
    is_loop: bool = False
    is_innermost: bool = False
    """Whether it is a loop with no other inside."""
    known: Known = field(default_factory=dict)


class Emitter:
    """A variable's *level* is the position in `scopes` of the scope that defines it."""

    def __init__(self, selector: Selector, first: Block) -> None:
        self.selector = selector
        self.idioms = Idioms(selector.target)
        self.scopes = [Scope(first)]
        self.lanes = 0
        self.length: Register | int = 0
        self.registers: dict[Expr, Register] = {}
        self._levels: dict[Expr, int] = {}
        self._fleeting: Known = {}
        self._root: tuple[Expr, Goal] | None = None
        self._uses: Counter[tuple[Expr, Goal]] | None = None

    def emit(self, *operations: Operation) -> None:
        self.scopes[-1].block.operations += operations

    def new_register(self, value: Expr, goal: Goal | None = None) -> Register:
        goal = goal or home_of(value)
        if goal is Goal.V:
            return Register("v", self.selector.group_size(value.dtype, self.lanes))
        return Register("v" if goal is Goal.FIRST else goal.value)

    def define(self, variable: Expr, register: Register, level: int | None = None) -> None:
        self.registers[variable] = register
        self._levels[variable] = len(self.scopes) - 1 if level is None else level

    def set_level(self, variable: Expr, level: int) -> None:
        self._levels[variable] = level

    def level_of(self, value: Expr) -> int:
        # A fold depends on the vector length as well as on its variables, so it stays in place.
        if value.loads or value.varying or value.folds:
            return MUTABLE
        return max(map(self._levels.__getitem__, value.variables), default=0)

    @contextmanager
    def outside(self, level: int) -> Iterator[None]:
        """Emit just before the scope at `level` for a while."""
        inner = self.scopes[level:]
        del self.scopes[level:]
        yield
        self.scopes += inner

    def forget(self) -> None:
        """Compute everything afresh from here on. That is cheaper than keeping it over a call."""
        for scope in self.scopes:
            scope.known.clear()

    def compute(
        self, value: Expr, goal: Goal | None = None, into: Register | None = None
    ) -> Register:
        """Evaluate the lowered expression of one statement."""
        goal = goal or home_of(value)
        self._begin(value, goal)
        result = self._value(value, goal, into)
        if into is not None and result is not into:
            self.emit(self.idioms.copy(into, result))
        return into or result

    def perform(self, effect: Expr) -> None:
        self._begin(effect, Goal.EFFECT)
        match = self.selector.choose(effect, Goal.EFFECT, self.lanes).matches[0]
        self.emit(self._operation(match, effect, self._sources(match)))

    def branch(self, condition: Expr, label: str) -> None:
        """End the current block with a branch that is taken if the condition holds."""
        self._begin(condition, Goal.BRANCH)
        tested = self._resolved(condition, Goal.BRANCH)
        choice = self.selector.choose(tested, Goal.BRANCH, self.lanes)
        arguments = [*self._sources(match := choice.matches[0])[:-1], label]
        self.scopes[-1].block.terminator = self._operation(match, condition, arguments)

    def _begin(self, root: Expr, goal: Goal) -> None:
        if self.selector.choose(root, goal, self.lanes).cost == inf:
            raise MissingInstructionError(explain(self.selector, root, goal, self.lanes))
        self._fleeting, self._root, self._uses = {}, (root, goal), None

    def _resolved(self, value: Expr, goal: Goal) -> Expr:
        """What is really computed for `value`."""
        rewritten = self.selector.choose(value, goal, self.lanes).rewritten
        return stripped(value) if rewritten is None else self._resolved(rewritten, goal)

    def _count_uses(self, root: Expr, goal: Goal) -> Counter[tuple[Expr, Goal]]:
        """How many instructions may read each value. The expression itself does not tell: patterns
        that overlap, and rewrites, read a part more often than it appears."""
        pending = [(self._resolved(root, goal), goal)]
        uses = Counter(pending)
        while pending:
            sources = {
                (self._resolved(part, inner), inner)
                for match in self.selector.choose(*pending.pop(), self.lanes).matches
                for part, inner in match.sources()
            }
            pending += [source for source in sources if source not in uses]
            uses.update(sources)
        return uses

    def _value(self, value: Expr, goal: Goal, into: Register | None = None) -> Register:
        value = stripped(value)
        if value in self.registers and goal is home_of(value):
            return self.registers[value]
        if value.op == "part":
            return Register("v", within=(self.registers[value.args[0]], value.value))
        key = value, goal
        level = self.level_of(value) if goal is Goal.X or goal is Goal.F else MUTABLE
        if level == MUTABLE:
            if key not in self._fleeting:
                self._fleeting[key] = self._produce(value, goal, into)
            return self._fleeting[key]
        if goal is Goal.X and _takes_one_step(value):
            level = max(level, self._level_of_cheap_values())
        for scope in self.scopes[level:]:
            if key in scope.known:
                return scope.known[key]
        if into is not None and (value.op == "const" or level == len(self.scopes) - 1):
            return self._produce(value, goal, into)
        loops = (at for at in range(level + 1, len(self.scopes)) if self.scopes[at].is_loop)
        with self.outside(next(loops, len(self.scopes))):
            self.scopes[-1].known[key] = result = self._produce(value, goal, None)
        return result

    def _level_of_cheap_values(self) -> int:
        """What is as quickly made as reloaded is kept over innermost loops only."""
        loops = [at for at, scope in enumerate(self.scopes) if scope.is_loop]
        if loops and self.scopes[loops[-1]].is_innermost:
            loops.pop()
        return loops[-1] if loops else 0

    def _produce(self, value: Expr, goal: Goal, into: Register | None) -> Register:
        choice = self.selector.choose(value, goal, self.lanes)
        if choice.rewritten is not None:
            return self._value(choice.rewritten, goal, into)
        if not choice.matches:
            if not bits_of(value):
                return ZERO
            result = into or Register("x")
            self.emit(*self.idioms.constant(result, bits_of(value)))
            return result
        match, *others = choice.matches
        if others:
            match = min(choice.matches, key=lambda each: self._needs_copy(each, into))
        arguments, position = self._sources(match), match.pattern.result
        source = arguments[position]
        if not isinstance(source, Register):
            written = GOALS[match.pattern.instruction.operands[position].kind]
            result = into or self.new_register(value, written)
        elif self._needs_copy(match, into):
            result = self.new_register(value, goal)
            self.emit(self.idioms.copy(result, source))
        else:
            result = source
        arguments[position] = result
        self.emit(self._operation(match, value, arguments))
        return result

    def _needs_copy(self, match: Match, into: Register | None) -> bool:
        """Whether the instruction would overwrite a source that may be needed again."""
        source = match.bindings.get(match.pattern.result)
        if source is None:
            return False
        goal = match.pattern.goal
        source = self._resolved(source, goal)
        if source in self.registers and goal is home_of(source):
            return self.registers[source] is not into
        if goal is Goal.V and self._uses is None and self._root:
            self._uses = self._count_uses(*self._root)
        return goal is not Goal.V or not self._uses or self._uses[source, goal] != 1

    def _sources(self, match: Match) -> list[Argument]:
        """Emits them. Gives the instruction's arguments, all but its result."""
        pattern, instruction = match.pattern, match.pattern.instruction
        arguments: list[Argument] = list(pattern.defaults)
        sources = list(match.bindings.items())
        if sum(bool(part.args) for _, part in sources) > 1:
            # The deepest source goes first, which keeps the fewest registers busy.
            sources.sort(key=lambda item: -self._cost(item[1]))
        for position, part in sources:
            operand = instruction.operands[position]
            if operand.kind in GOALS:
                arguments[position] = self._value(part, GOALS[operand.kind])
            else:
                arguments[position] = immediate_for(operand, part) or 0
        for position in pattern.in_v0:
            if isinstance(source := arguments[position], Register):
                self.emit(self.idioms.copy(V0, source))
                arguments[position] = V0
        return arguments

    def _operation(self, match: Match, value: Expr, arguments: list[Argument]) -> Operation:
        pattern = match.pattern
        vtype = self.selector.vtype(pattern, self.lanes)
        return Operation(
            pattern.instruction,
            arguments,
            state=VectorState(self.length, vtype) if vtype else None,
            buffer=_outermost_access(value).value.whole if pattern.accesses_memory else None,
            early_result=pattern.has_early_result,
        )

    def _cost(self, value: Expr) -> float:
        return self.selector.choose(value, home_of(value), self.lanes).cost


def _takes_one_step(value: Expr) -> bool:
    """Whether it is a constant, or a variable plus one."""
    return value.op == "const" or (
        value.op == "add" and [a.op for a in value.args] == ["var", "const"]
    )


def _outermost_access(value: Expr) -> Expr:
    return value if value.op in ("load", "store") else loads_in(value)[-1]
