"""A schedule as numbers that mean the same for every kernel and target, to learn costs from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import log, prod

import numpy as np

from rivloom.expr import Array
from rivloom.targets import Target
from rivloom.tuning.space import Point, Space

_LEVELS = (1, 2, 3)

SHAPE = ("rows", "columns", "depth")
PLAIN = (
    *SHAPE,
    *(f"{size} {axis}" for size in ("block", "tile") for axis in SHAPE),
    *("order", "prefetch", "operations", "block size"),
    *("tile/block rows", "tile/block columns", "tile/block depth", "block/whole depth"),
    *("branch", "branch size"),
)
"""What takes no model of the hardware: the 17 features of tiles and shapes, and the branch."""
_ANALYTICAL = ("estimate", "stalls", "intensity", *(f"fetches {level}" for level in _LEVELS))
MACHINE = ("vlen", "first cache", "last cache", "bandwidth")
NAMES = (*PLAIN, *_ANALYTICAL, *MACHINE)
ESTIMATE = NAMES.index("estimate")


class Features:
    """Of one kernel's points. Costs are learned as `log(cost / reference)`."""

    def __init__(self, space: Space, target: Target) -> None:
        self._space, self._known = space, dict[Point, Array]()
        self.reference = max(space.estimate(space.default).cycles, 1)
        caches = [cache.size for cache in target.caches] or [1]
        home = target.memory_of("weights")
        self._machine = [log(n) for n in (target.vlen or 1, caches[0], caches[-1], home.bandwidth)]

    def of(self, points: Sequence[Point]) -> Array:
        for point in points:
            if point not in self._known:
                self._known[point] = np.array(self._computed(point), np.float32)
        return np.array([self._known[point] for point in points]).reshape(-1, len(NAMES))

    def _computed(self, point: Point) -> list[float]:
        """In the order of `NAMES`."""
        estimate = self._space.estimate(point)
        tiling, cycles = estimate.tiling, max(estimate.cycles, 1)
        whole, block, tile = ([log(max(n, 1)) for n in sizes] for sizes in tiling[:3])
        branch = [*self._space.branch_knobs(point), 0, 0]
        fetches = [each.fetches / cycles for each in estimate.traffic] + [0] * len(_LEVELS)
        return [
            *(*whole, *block, *tile),
            *(tiling.order, log(1 + tiling.prefetch), sum(whole), sum(block)),
            *(*(t - b for t, b in zip(tile, block, strict=True)), block[2] - whole[2]),
            *(branch[0], log(1 + branch[1])),
            *(log(cycles / self.reference), estimate.stalls / cycles),
            log(max(prod(tiling.extents), 1) / self.reference),
            *(log(1 + 1000 * each) for each in fetches[: len(_LEVELS)]),
            *self._machine,
        ]


def by_name(features: Array) -> dict[str, float]:
    return {name: round(float(value), 4) for name, value in zip(NAMES, features, strict=True)}


def from_names(features: Mapping[str, float]) -> Array:
    """A feature that a record lacks is 0."""
    return np.array([features.get(name, 0) for name in NAMES], np.float32)
