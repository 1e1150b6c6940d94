"""The state of one kernel's search, and the moves that strategies have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf, log

import numpy as np

from rivloom.expr import Array
from rivloom.tuning.cost_models import CostModel
from rivloom.tuning.features import Features
from rivloom.tuning.space import Point, Space

SCREENED = 48
"""How many candidates a strategy offers to the cost model for each trial."""
_FAILURE = 1.0
"""What a failed trial counts as, above the logarithm of the worst cost."""
_SMALL_SPACE = 4096


@dataclass
class Search:
    space: Space
    features: Features
    model: CostModel
    seed: tuple[int, ...]
    budget: int
    """The trials that it can expect."""
    costs: dict[Point, float] = field(default_factory=dict)
    """In the order of the trials. One that failed has `inf`."""
    taken: set[Point] = field(default_factory=set)
    """Those, and the ones that are still running."""
    generator: np.random.Generator = field(init=False)

    def propose(self, strategy: Strategy) -> Point | None:
        """None once the strategy or the space has no more."""
        self.generator = np.random.default_rng([*self.seed, len(self.taken)])
        point = strategy(self) if len(self.taken) < self.space.size else None
        if point is not None:
            self.taken.add(point)
        return point

    def tell(self, point: Point, cost: float) -> None:
        self.taken.add(point)
        self.costs[point] = cost
        if cost < inf:
            self.model.learn(self.features.of([point])[0], self._relative(cost))

    def _relative(self, cost: float) -> float:
        return log(max(cost, 1) / self.features.reference)

    @property
    def ranked(self) -> list[Point]:
        """Those that have run, the fastest first."""
        return sorted(
            (p for p, cost in self.costs.items() if cost < inf), key=self.costs.__getitem__
        )

    @property
    def observed(self) -> Array:
        """The relative cost of each trial."""
        values = np.array([self._relative(cost) for cost in self.costs.values()])
        return np.asarray(np.minimum(values, values[values < inf].max(initial=0) + _FAILURE))

    @property
    def trials_since_best(self) -> int:
        costs = list(self.costs.values())
        return len(costs) - 1 - int(np.argmin(costs)) if costs else 0

    def predicted(self, points: Sequence[Point]) -> Array:
        return self.model.predict(self.features.of(points))

    def positions(self, points: Iterable[Point]) -> Array:
        found = [self.space.position(self.space.choices(point)) for point in points]
        return np.reshape(found, (-1, len(self.space.knobs)))

    def fresh(self, points: Iterable[Point]) -> list[Point]:
        """Those not yet taken, each once. If there are none, some others."""
        return [p for p in dict.fromkeys(points) if p not in self.taken] or self.random(SCREENED)

    def random(self, count: int) -> list[Point]:
        """Up to that many that are not yet taken, and at least one."""
        if self.space.size <= _SMALL_SPACE:
            order = self.generator.permutation(self.space.size).tolist()
            return [point for point in order if point not in self.taken][:count]
        return self.fresh(self.space.sample(self.generator, count))

    def most_promising(self, points: Iterable[Point]) -> Point:
        """By the cost model. One that has no opinion takes the first."""
        fresh = self.fresh(points)
        return fresh[int(np.argmin(self.predicted(fresh)))]

    def mutated(self, positions: Array) -> list[Point]:
        """Each with one knob changed, or a few: mostly to a value nearby, and sometimes to any."""
        generator, positions = self.generator, positions.copy()
        levels = [self.space.levels(axis) for axis in range(positions.shape[1])]
        for position in positions:
            for axis in generator.integers(0, len(levels), generator.geometric(0.6)):
                values = levels[axis]
                at = np.abs(values - position[axis]).argmin()
                step = generator.geometric(0.6) * generator.choice((-1, 1))
                position[axis] = values[(at + step) % len(values)]
        return self.space.nearest(positions)

    def near(self, points: Sequence[Point], count: int) -> list[Point]:
        """That many mutations, of each of the points in turn."""
        return self.mutated(np.resize(self.positions(points), (count, len(self.space.knobs))))


Strategy = Callable[[Search], Point | None]
"""Gives the next point to try, which is not yet taken, or None to stop. It keeps no state of its
own and draws on `search.generator`, so a search can go on from its records alone."""
