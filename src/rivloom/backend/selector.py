"""Tells kernels what the target can do, and at what cost, before they choose a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from math import inf

from rivloom.backend.halves import in_halves, is_long_division
from rivloom.backend.patterns import (
    GOALS,
    Goal,
    Pattern,
    contract_of,
    prefetch,
    signature,
    store,
    stripped,
)
from rivloom.backend.search import Search, deep_recursion, home_of
from rivloom.backend.shapes import Shapes
from rivloom.backend.words import WordLowering
from rivloom.expr import DType, Expr, cast, const, fma, transform, var, walk
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import BF16, DTYPES, F16, F32
from rivloom.isa.instruction_set import MissingInstructionError
from rivloom.targets import Target
from rivloom.targets.timing import Timing, timing_of


class Selector(Search):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._rough_shapes = Shapes(self._literals)
        """For estimates, to which it matters little whether a constant needs a register."""
        self._costs: dict[tuple[int, Goal, int], float] = {}
        self._lowered: dict[tuple[Expr, Expr | None], tuple[Expr, Goal] | None] = {}

    @deep_recursion()
    def cost(self, value: Expr, lanes: int = 0, into: Expr | None = None) -> float:
        """Roughly the cycles to compute a loop IR expression on `lanes` lanes, and to store it if
        `into` is an element. Infinite if the target cannot."""
        values = self.in_machine_types(value)
        if not values or (into is not None and value.varying and not into.varying):
            return inf
        places = self.in_machine_types(into) if into is not None else [None] * len(values)
        return sum(self._cost(each, lanes, at) for each, at in zip(values, places, strict=True))

    def types_lacking(self) -> frozenset[DType]:
        """The narrow types that the target has no instructions to convert."""
        narrow = {dtype for dtype in DTYPES.values() if dtype.bits < (32 if dtype.is_float else 8)}
        halves = {dtype for dtype in (F16, BF16) if self.cost(cast(var("x", dtype), F32)) < inf}
        return frozenset(narrow - halves)

    @cached_property
    def dots(self) -> tuple[Dot, ...]:
        """The tile contracts that kernels can use, the one with the most products a cycle first.
        They put the weights on the left of a matrix instruction, so those are transposed."""
        rates: dict[Dot, float] = {}
        for pattern in (pattern for group in self._patterns.values() for pattern in group):
            if (dot := contract_of(pattern)) and not self.why_not_tiled(pattern):
                lanes = self._lanes_of(dot) if pattern.tree.varying else 0
                products = (dot.side**2 or lanes or 1) * dot.depth
                rates[dot.transposed if dot.side else dot] = products / self._price(pattern, lanes)
        return tuple(sorted(filter(rates.__getitem__, rates), key=lambda dot: -rates[dot]))

    def why_not_tiled(self, pattern: Pattern) -> str:
        """What keeps kernels from using a pattern's tile contract, if anything does."""
        root = stripped(pattern.tree)
        dot: Dot = root.value
        if dot.first_row:
            return "no kernel passes over rows of a matrix"
        if dot.side:
            fits = self._lanes_of(dot) == dot.side * dot.depth
            return "" if fits else f"kernels need a VLEN of {8 * dot.side * dot.depth} for it"
        if root.varying:
            fits = root.args[2].varying and not root.args[1].varying
            return "" if fits else "kernels need a scalar a and a vector b in dot(total, a, b)"
        if self.target.instruction_set.elen or dot.sum.is_float:
            return "kernels use a scalar dot product only for integers, on a core without vectors"
        one = self.cost(fma(*(var(name, dot.sum) for name in "abc")))
        is_faster = self._price(pattern, 0) < dot.depth * one
        return "" if is_faster else f"{dot.depth} multiplies and adds are as fast or faster"

    def _lanes_of(self, dot: Dot) -> int:
        """In one register."""
        return self.target.vlen // (8 if dot.side else dot.sum.bits)

    @cached_property
    def prefetch_step(self) -> int:
        """What the offset of a prefetch must be a multiple of, or 0 if the target has none."""
        patterns = self._patterns.get((Goal.EFFECT, signature(prefetch(const(0, self.word)))), ())
        operands = (operand for pattern in patterns for operand in pattern.instruction.operands)
        return next((each.field.values.step for each in operands if each.kind not in GOALS), 0)

    def in_machine_types(self, *values: Expr) -> list[Expr]:
        """The values as they will be computed: a 64-bit integer on RV32 is two. None at all if
        they cannot be expressions of that kind."""
        if not self.target.instruction_set.flen and any(p.dtype is F32 for p in walk(*values)):
            return []
        if self.word.bits == 64:
            return list(values)
        try:
            return [half for value in values for half in in_halves(transform(value, _undivided))]
        except MissingInstructionError:
            return []

    def _cost(self, value: Expr, lanes: int, into: Expr | None) -> float:
        if (value, into) not in self._lowered:
            try:
                self._lowered[value, into] = self._lower(value, into)
            except MissingInstructionError:
                self._lowered[value, into] = None
        if (lowered := self._lowered[value, into]) is None:
            return inf
        root, goal = lowered
        if (key := (self._rough_shapes[root], goal, lanes)) not in self._costs:
            is_possible = self.choose(root, goal, lanes).cost < inf
            prices = (self._price(pattern, lanes) for pattern in self._cover(root, goal, lanes))
            self._costs[key] = sum(prices) if is_possible else inf
        return self._costs[key]

    def _lower(self, value: Expr, into: Expr | None) -> tuple[Expr, Goal]:
        lowering = WordLowering(self.word)
        if into is not None and into.op == "load":
            return store(*lowering.lower_store(into, value)), Goal.EFFECT
        return lowering.lower(value), home_of(value if into is None else into)

    def timing(self, value: Expr, lanes: int, into: Expr | None = None) -> Timing:
        """The timing of the last instruction of what `cost` prices."""
        pattern = next(self._cover(*self._lower(value, into), lanes))
        return timing_of(self.target, pattern.instruction, self.vtype(pattern, lanes))

    def interval(self, value: Expr, lanes: int) -> float:
        """The cycles from one to the next of what `cost` prices, if nothing waits for a result."""
        if self.cost(value, lanes) == inf:
            return inf
        busy = defaultdict[str | None, float](float)
        for pattern in self._cover(*self._lower(value, None), lanes):
            timing = timing_of(self.target, pattern.instruction, self.vtype(pattern, lanes))
            busy[None] += 1 / self.target.core.issue_width
            if timing.pipe:
                busy[timing.pipe] += timing.occupancy
        return max(busy.values())

    def _cover(self, root: Expr, goal: Goal, lanes: int) -> Iterator[Pattern]:
        """The chosen patterns, root first, with shared parts counted once."""
        pending, seen = [(root, goal)], set[tuple[Expr, Goal]]()
        while pending:
            value, goal = wanted = pending.pop()
            if wanted in seen:
                continue
            seen.add(wanted)
            choice = self.choose(value, goal, lanes)
            if choice.rewritten is not None:
                pending.append((choice.rewritten, goal))
            for match in choice.matches[:1]:
                if value.variables:
                    yield match.pattern
                pending += match.sources()


def _undivided(value: Expr) -> Expr | None:
    """A long division becomes a loop of its own. For estimates, a product stands in for it."""
    return value.args[0] * value.args[1] if is_long_division(value) else None
