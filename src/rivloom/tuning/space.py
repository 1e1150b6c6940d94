"""All the legal schedules of one kernel, numbered, and placed in a unit cube by their knobs.

A menu that branches, such as the choice of algorithm, decides which menus follow it. So a space is
a list of branches, and a branch is the product of its menus.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from rivloom.backend.selector import Selector
from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.kernels.choices import Choices, Chooser, Decision, Knobs
from rivloom.kernels.estimate import Estimate
from rivloom.kernels.kernel import Problem
from rivloom.kernels.lowering import solve

Point = int
"""A schedule's number in its space."""


@dataclass(frozen=True)
class _Factor:
    """One menu of one branch."""

    name: str
    decision: Decision
    table: Array
    """The knobs of each option, in ascending order."""

    @staticmethod
    def of(name: str, decision: Decision) -> _Factor:
        options = () if decision.menu.branches else decision.menu.options()
        table = np.array([decision.taken, *options], np.int32)
        table = table[np.lexsort(table.T[::-1])]
        is_new = np.append(True, (table[1:] != table[:-1]).any(axis=1))
        return _Factor(name, decision, table[is_new])

    @property
    def names(self) -> list[str]:
        return list(self.decision.taken._fields)

    def knobs(self, row: int) -> Knobs:
        return dict(zip(self.names, self.table[row].tolist(), strict=True))

    def row_of(self, knobs: Knobs) -> int | None:
        if knobs.keys() != set(self.names):
            return None
        matches = np.flatnonzero((self.table == [knobs[name] for name in self.names]).all(axis=1))
        return int(matches[0]) if len(matches) else None

    def estimate(self, row: int) -> Estimate:
        schedule = self.decision.taken._make(self.table[row].tolist())
        return self.decision.menu.estimate(schedule)


class Space:
    def __init__(self, branches: Sequence[Sequence[_Factor]]) -> None:
        """The first branch has the default."""
        self._branches = branches
        sizes = (prod(len(factor.table) for factor in branch) for branch in branches)
        *self._starts, self.size = [0, *accumulate(sizes)]
        values: dict[tuple[str, str], set[int]] = {}
        for factor in (factor for branch in branches for factor in branch):
            for name, column in zip(factor.names, factor.table.T, strict=True):
                values.setdefault((factor.name, name), set()).update(np.unique(column).tolist())
        self._values = {knob: sorted(each) for knob, each in values.items() if len(each) > 1}
        self.knobs = list(self._values)
        """Those that vary, by menu and name. Each is an axis of the cube."""
        self._trees: dict[int, KDTree] = {}

    @staticmethod
    def of(problem: Problem, selector: Selector) -> Space:
        return Space(list(_branches(problem, selector, {})))

    @cached_property
    def default(self) -> Point:
        point = self.find({each.name: each.decision.taken._asdict() for each in self._branches[0]})
        assert point is not None
        return point

    def _rows(self, point: Point) -> Iterator[tuple[_Factor, int]]:
        number = bisect_right(self._starts, point) - 1
        rest = point - self._starts[number]
        for factor in self._branches[number]:
            rest, row = divmod(rest, len(factor.table))
            yield factor, row

    def _point(self, number: int, rows: Sequence[int]) -> Point:
        point = 0
        for factor, row in reversed(list(zip(self._branches[number], rows, strict=True))):
            point = point * len(factor.table) + row
        return self._starts[number] + point

    def choices(self, point: Point) -> Choices:
        return {factor.name: factor.knobs(row) for factor, row in self._rows(point)}

    def estimate(self, point: Point) -> Estimate:
        return sum((factor.estimate(row) for factor, row in self._rows(point)), Estimate())

    def branch_knobs(self, point: Point) -> list[int]:
        """The values that tell its branch."""
        forks = (factor for factor, _ in self._rows(point) if factor.decision.menu.branches)
        return [value for factor in forks for value in factor.knobs(0).values()]

    def find(self, choices: Choices) -> Point | None:
        """None if they are not legal here."""
        for number, branch in enumerate(self._branches):
            if choices.keys() == {factor.name for factor in branch}:
                rows = [factor.row_of(choices[factor.name]) for factor in branch]
                if None not in rows:
                    return self._point(number, [row or 0 for row in rows])
        return None

    def sample(self, generator: np.random.Generator, count: int) -> list[Point]:
        """Uniformly, and perhaps with repeats."""
        words = generator.integers(0, 1 << 62, (count, 2)).tolist()
        return [(high << 62 | low) % self.size for high, low in words]

    def levels(self, axis: int) -> Array:
        """Where a knob's values lie on its axis."""
        return self._placed(self.knobs[axis], self._values[self.knobs[axis]])

    def _placed(self, knob: tuple[str, str], values: Any) -> Array:
        return _between(values, self._ends[:, self.knobs.index(knob)])

    def position(self, choices: Choices) -> Array:
        """They need not be legal, or even this kernel's. A knob that they lack is at 0."""
        values = [choices.get(menu, {}).get(name, 0) for menu, name in self.knobs]
        return _between(values, self._ends)

    @cached_property
    def _ends(self) -> Array:
        ends = [(values[0], values[-1]) for values in self._values.values()]
        return np.asarray(np.log1p(np.reshape(ends, (-1, 2)).T))

    def nearest(self, positions: Array) -> list[Point]:
        """The legal point for each position: in the nearest branch, each menu's nearest option."""
        apart = np.zeros((len(self._branches), len(positions)))
        for number, branch in enumerate(self._branches):
            for fork in (factor for factor in branch if factor.decision.menu.branches):
                apart[number] += self._nearest(fork, positions)[0]
        numbers, points = np.argmin(apart, axis=0), [0] * len(positions)
        for number in set(numbers.tolist()):
            members = np.flatnonzero(numbers == number)
            rows = [self._nearest(f, positions[members])[1] for f in self._branches[number]]
            for at, member in enumerate(members):
                points[member] = self._point(number, [int(each[at]) for each in rows])
        return points

    def _nearest(self, factor: _Factor, positions: Array) -> tuple[Array, Array]:
        """The distances, and the rows."""
        knobs = {at: (factor.name, name) for at, name in enumerate(factor.names)}
        knobs = {at: knob for at, knob in knobs.items() if knob in self._values}
        if not knobs:
            return np.zeros(len(positions)), np.zeros(len(positions), int)
        if id(factor) not in self._trees:
            columns = [self._placed(knob, factor.table[:, at]) for at, knob in knobs.items()]
            self._trees[id(factor)] = KDTree(np.stack(columns, axis=1))
        axes = [self.knobs.index(knob) for knob in knobs.values()]
        return self._trees[id(factor)].query(positions[:, axes], p=1)  # type: ignore[no-any-return]

    def restricted(self, points: Iterable[Point]) -> Space:
        """With only the options that those points take, the default's among them."""
        kept: dict[int, set[int]] = {}
        for point in (self.default, *points):
            for factor, row in self._rows(point):
                kept.setdefault(id(factor), set()).add(row)
        branches = (branch for branch in self._branches if id(branch[0]) in kept)
        return Space(
            [[replace(f, table=f.table[sorted(kept[id(f)])]) for f in b] for b in branches]
        )


def _between(values: Any, ends: Array) -> Array:
    """From 0 to 1 between the ends, which are logarithms: sizes matter by their ratios."""
    low, high = ends
    return np.asarray((np.log1p(np.maximum(values, 0)) - low) / (high - low)).clip(0, 1)


def _branches(problem: Problem, selector: Selector, fixed: Choices) -> Iterator[list[_Factor]]:
    """Those that follow from the menus that are fixed, the default's first."""
    chooser = Chooser(fixed)
    solve(replace(problem, chooser=chooser), selector)
    decisions = chooser.decisions
    yield [_Factor.of(name, decision) for name, decision in decisions.items()]
    fixed = dict(fixed)
    for name, decision in decisions.items():
        if decision.menu.branches and name not in fixed:
            for option in decision.menu.options():
                with suppress(Error):  # the target lacks something that this way needs
                    if option != decision.taken:
                        yield from _branches(problem, selector, {**fixed, name: option._asdict()})
            fixed[name] = decision.taken._asdict()
