"""Finds the cheapest instructions for an expression, by dynamic programming over its nodes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

from rivloom.backend.identities import IDENTITIES
from rivloom.backend.patterns import (
    GOALS,
    Bindings,
    Goal,
    Pattern,
    bits_of,
    matches,
    patterns_of,
    signature,
    stripped,
    width,
)
from rivloom.backend.rewrites import REWRITES, Rewrite, Site, retype
from rivloom.backend.shapes import Shapes, literals_of, ranges_of
from rivloom.expr import LANE, DType, Expr, const
from rivloom.expr.dtypes import BOOL, integer
from rivloom.expr.node import node
from rivloom.isa.assembler import immediate_steps
from rivloom.isa.instruction import Instruction, Kind, Operand
from rivloom.isa.registers import VType
from rivloom.targets import Target
from rivloom.targets.timing import timing_of

_CONSTANT_COST = 0.05
"""For each instruction that builds a constant. It is small because constants leave loops."""


class Match(NamedTuple):
    pattern: Pattern
    bindings: Bindings

    def sources(self) -> Iterator[tuple[Expr, Goal]]:
        """What the instruction needs in registers, and in which."""
        for position, part in self.bindings.items():
            if goal := GOALS.get(self.pattern.instruction.operands[position].kind):
                yield part, goal


class Choice(NamedTuple):
    """How to get a value. With neither matches nor a rewrite, it is a variable or a constant."""

    cost: float
    matches: tuple[Match, ...] = ()
    """Equally cheap. They may differ in which source they overwrite."""
    rewritten: Expr | None = None
    rule: Rewrite | None = None
    """What gave the rewritten value, if that depends on nothing else."""


_IMPOSSIBLE = Choice(inf)
_Key = tuple[Expr, Goal, int]


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Selection and emission recurse a few frames for each instruction on a path, and a fused chain
    of elementary functions has thousands. These calls stay in Python, so they take no C stack."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 50_000)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def home_of(value: Expr) -> Goal:
    """The register file in which a value naturally lives."""
    return Goal.V if value.varying else Goal.F if value.dtype.is_float else Goal.X


def immediate_for(operand: Operand, value: Expr) -> int | None:
    """What to put in an immediate field so that it stands for `value`, if anything will do."""
    if value.op != "const":
        return None
    bits = bits_of(value)
    if operand.kind is Kind.UNSIGNED:
        bits %= 1 << value.dtype.bits
    return bits if bits in operand.field.values else None


class Search:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.word = integer(target.xlen)
        self._patterns = patterns_of(target.instruction_set)
        self._best: dict[_Key, Choice] = {}
        self._direct: dict[_Key, Choice] = {}
        self._open: dict[_Key, bool] = {}
        """The searches under way, and whether a rewrite has led back to each."""
        self._failures: list[_Key] = []
        self._prices: dict[tuple[Pattern, int], float] = {}
        self._matches: dict[tuple[Expr, Goal], list[Match]] = {}
        self._vtypes: dict[tuple[Pattern, int], VType] = {}
        everything = [pattern for group in self._patterns.values() for pattern in group]
        self._literals = literals_of(everything)
        self._shapes = Shapes(self._literals, ranges_of(everything))
        self._precedents: dict[tuple[int, Goal, int], Choice] = {}
        """Unrolled code is the same few trees over other variables. This is how each was done."""
        self._introduced: dict[Expr, int] = {}
        """The operations that identities have brought in, and which one did."""
        self.matched: set[Instruction] = set()
        """Every instruction that could have done something asked of the selector."""

    def vtype(self, pattern: Pattern, lanes: int) -> VType | None:
        """The vector type under which the pattern's instruction works on `lanes` lanes."""
        if not pattern.instruction.uses_vtype:
            return None
        if (key := (pattern, lanes)) not in self._vtypes:
            widths = self._vector_widths(pattern)
            sew = pattern.sew if pattern.instruction.uses_sew else max(widths, default=8)
            lmul_log2 = (lanes * sew).bit_length() - self.target.vlen.bit_length()
            self._vtypes[key] = VType(sew, lmul_log2)
        return self._vtypes[key]

    def group_size(self, dtype: DType, lanes: int) -> int:
        return max(1, lanes * width(dtype) // self.target.vlen)

    def _vector_widths(self, pattern: Pattern) -> list[int]:
        typed = zip(pattern.instruction.operands, pattern.types, strict=True)
        return [
            dtype.bits for operand, dtype in typed if operand.kind is Kind.V and dtype is not BOOL
        ]

    def _price(self, pattern: Pattern, lanes: int) -> float:
        if (key := (pattern, lanes)) not in self._prices:
            self._prices[key] = self._work_out_price(pattern, lanes)
        return self._prices[key]

    def _work_out_price(self, pattern: Pattern, lanes: int) -> float:
        vtype = self.vtype(pattern, lanes) if lanes else None
        if pattern.instruction.is_vector:
            if vtype is None or vtype.lmul_log2 < -3:
                return inf
            widest = max(vtype.sew, *self._vector_widths(pattern), 0)
            if widest * lanes > 8 * self.target.vlen:
                return inf
            if not vtype.is_supported(self.target.instruction_set.elen):
                return inf
        timing = timing_of(self.target, pattern.instruction, vtype)
        return timing.occupancy + timing.latency / 16

    def choose(self, value: Expr, goal: Goal, lanes: int) -> Choice:
        """The best way to get a lowered expression to `goal`, perhaps from another file."""
        if (best := self._best.get((value, goal, lanes))) is not None:
            return best
        if (bare := stripped(value)) is not value:
            return self.choose(bare, goal, lanes)
        kind = self._shapes[value], goal, lanes
        best = self._by_precedent(self._precedents.get(kind), value, goal)
        if best is None:
            best = self._in_place(value, goal, lanes)
            if not value.varying and best.cost > 0:
                for pattern in self._patterns.get((goal, ("move", width(value.dtype))), ()):
                    best = _better(best, self._move(pattern, value, lanes))
            if best.cost < inf:
                self._precedents[kind] = best
        return self._remember(self._best, (value, goal, lanes), best)

    def _by_precedent(self, precedent: Choice | None, value: Expr, goal: Goal) -> Choice | None:
        """The choice that was made for another value of the same shape, applied to this one."""
        if precedent is None or (precedent.rewritten is not None and precedent.rule is None):
            return None
        if precedent.rule is not None:
            new = precedent.rule(value, Site(self.word, goal is Goal.V))
            assert precedent.rewritten is not None
            is_alike = new is not None and self._shapes[new] == self._shapes[precedent.rewritten]
            return Choice(precedent.cost, (), new, precedent.rule) if is_alike else None
        found = []
        for old in precedent.matches:
            ways = matches(old.pattern, value)
            if len(ways) > 1:
                shapes = self._shapes
                ways = [
                    w for w in ways if all(shapes[w[at]] == shapes[old.bindings[at]] for at in w)
                ]
            if not ways:
                return None
            found += [Match(old.pattern, bindings) for bindings in ways]
        return Choice(precedent.cost, tuple(found))

    def _remember(self, table: dict[_Key, Choice], key: _Key, choice: Choice) -> Choice:
        if choice.cost == inf and self._open:
            self._failures.append(key)
        table[key] = choice
        return choice

    def _move(self, pattern: Pattern, value: Expr, lanes: int) -> Choice:
        position = pattern.leaves[stripped(pattern.tree)]
        operand = pattern.instruction.operands[position]
        if operand.kind in GOALS:
            source = GOALS[operand.kind]
            cost = inf if source is pattern.goal else self._in_place(value, source, lanes).cost
        else:
            cost = inf if immediate_for(operand, value) is None else 0
        if cost == inf:
            return _IMPOSSIBLE
        price = self._price(pattern, lanes)
        if value.op == "const" and not pattern.instruction.is_vector:
            price = _CONSTANT_COST
        return Choice(cost + price, (Match(pattern, {position: value}),))

    def _in_place(self, value: Expr, goal: Goal, lanes: int) -> Choice:
        """The best way that ends in `goal`'s file without a move."""
        key = value, goal, lanes
        if key in self._direct:
            return self._direct[key]
        if key in self._open:
            self._open[key] = True
            return _IMPOSSIBLE
        self._open[key], earlier = False, len(self._failures)
        choice = self._search(value, goal, lanes)
        if self._open.pop(key) and choice.cost < inf:
            # What failed meanwhile may have done so only for want of this value.
            for failed in self._failures[earlier:]:
                for table in (self._best, self._direct):
                    if failed in table and table[failed].cost == inf:
                        del table[failed]
        if not self._open:
            self._failures.clear()
        return self._remember(self._direct, key, choice)

    def _search(self, value: Expr, goal: Goal, lanes: int) -> Choice:
        if goal is Goal.X and value.dtype.bits > self.word.bits:
            return _IMPOSSIBLE
        if value.op in ("var", "vector") and value is not LANE and goal is home_of(value):
            return Choice(0)
        if value.op == "part" and goal is Goal.V:
            return Choice(0)
        if value.op == "const" and goal is Goal.X:
            steps = immediate_steps(bits_of(value), self.word.bits) if bits_of(value) else ()
            return Choice(_CONSTANT_COST * len(steps))
        if value.op == "retype" and goal is Goal.X:
            return Choice(self.choose(value.args[0], goal, lanes).cost, (), value.args[0], _operand)
        if value.varying and goal in (Goal.X, Goal.F, Goal.FIRST):
            return _IMPOSSIBLE
        best = self._best_of(self._matches_of(value, goal), lanes)
        # The standard instructions beat their stand-ins. One of the user's may not, nor one that
        # takes an integer through another register file only to extend it on the way back.
        if best.cost < inf and not _may_be_beaten(best.matches[0]):
            return best
        return min(best, self._rewrite(value, goal, lanes), key=lambda choice: choice.cost)

    def _matches_of(self, value: Expr, goal: Goal) -> list[Match]:
        """They are the same for every number of lanes."""
        if (key := (value, goal)) not in self._matches:
            patterns = self._patterns.get((goal, signature(value)), ())
            self._matches[key] = [Match(p, way) for p in patterns for way in matches(p, value)]
        return self._matches[key]

    def _best_of(self, candidates: Iterable[Match], lanes: int) -> Choice:
        best = _IMPOSSIBLE
        for match in candidates:
            price = self._price(match.pattern, lanes)
            if price < inf and (cost := price + self._operands_cost(*match, lanes)) < inf:
                best = _better(best, Choice(cost, (match,)))
                self.matched.add(match.pattern.instruction)
        return best

    def _operands_cost(self, pattern: Pattern, bindings: Bindings, lanes: int) -> float:
        total = 0.0
        for position, part in bindings.items():
            operand = pattern.instruction.operands[position]
            if (goal := GOALS.get(operand.kind)) is not None:
                total += self.choose(part, goal, lanes).cost
            if total == inf or (goal is None and immediate_for(operand, part) is None):
                return inf
        return total

    def _rewrite(self, value: Expr, goal: Goal, lanes: int) -> Choice:
        candidates: list[tuple[Expr | None, Rewrite | None]] = []
        if goal is Goal.BRANCH and not any(arg.op == "retype" for arg in value.args):
            truth, zero = retype(value, self.word), const(0, self.word)
            tests = node("ne", BOOL, (truth, zero)), node("lt", BOOL, (zero, truth))
            candidates += [(test, None) for test in tests]
        elif goal is not Goal.BRANCH and (goal in (Goal.V, home_of(value)) or value.op == "select"):
            site = Site(self.word, goal is Goal.V)
            candidates += [(rule(value, site), rule) for rule in REWRITES]
            candidates += [(new, None) for new in self._identities(value)]
        choices = [
            Choice(self.choose(new, goal, lanes).cost, (), new, rule)
            for new, rule in candidates
            if new is not None
        ]
        return min(choices, key=lambda choice: choice.cost, default=_IMPOSSIBLE)

    def _identities(self, value: Expr) -> Iterator[Expr]:
        for rank in range(self._introduced.get(value, -1) + 1, len(IDENTITIES)):
            if (new := IDENTITIES[rank](value)) is not None:
                for part in _parts_above(new, {value, *value.args}):
                    self._introduced.setdefault(part, rank)
                yield new


def _operand(value: Expr, site: Site) -> Expr:
    return value.args[0]


def _may_be_beaten(match: Match) -> bool:
    pattern = match.pattern
    comes_back = pattern.goal is Goal.X and any(
        goal is not Goal.X and home_of(part) is Goal.X for part, goal in match.sources()
    )
    return comes_back or pattern.instruction.is_custom


def _parts_above(root: Expr, leaves: set[Expr]) -> Iterator[Expr]:
    if root not in leaves:
        yield root
        for arg in root.args:
            yield from _parts_above(arg, leaves)


def _better(first: Choice, second: Choice) -> Choice:
    if first.matches and abs(first.cost - second.cost) < 1e-9:
        return Choice(first.cost, first.matches + second.matches)
    return second if second.cost < first.cost else first
