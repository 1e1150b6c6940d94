"""What is known of a design, the limits on it, and which designs no other beats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isfinite
from numbers import Real

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.targets.quantities import Measure

_SECONDS = Measure({"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}, "5 ms"), 1e-9
_MILLIWATTS = Measure({"uW": 1, "mW": 10**3, "W": 10**6}, "300 mW"), 1e-3
_SQUARE_MILLIMETRES = Measure({"um2": 1, "mm2": 10**6}, "4 mm2"), 1e-6
_MEASURES = {"latency": _SECONDS, "power": _MILLIWATTS, "area": _SQUARE_MILLIMETRES}


@dataclass(frozen=True)
class Figures:
    """Cycles are simulated, and the rest is estimated."""

    latency_s: float
    """Of the slowest model."""
    energy_pj: float
    """Of one run of each, with that of memories off the chip."""
    area_mm2: float
    power_mw: float
    """On the chip, of the model that draws most."""

    def as_array(self) -> Array:
        return np.array([*vars(self).values()])


OBJECTIVES = 3
"""The first of the figures. Less power alone is no merit, since idling achieves it."""


@dataclass(frozen=True)
class Accuracy:
    """The worst among the models, beside their float forms."""

    loss: float = 0
    """Points of top-1 accuracy, or without labels of agreement."""
    error: float = 0
    """Of an output, in percent."""


@dataclass(frozen=True)
class Limits:
    latency: float = inf
    power: float = inf
    area: float = inf
    loss: float = inf
    error: float = inf

    @staticmethod
    def of(**given: float | str | None) -> Limits:
        """A number is in seconds, mW, mm2, points or percent."""
        return Limits(**{name: _limit(name, x) for name, x in given.items() if x is not None})

    def excesses(self, figures: Figures, accuracy: Accuracy) -> dict[str, float]:
        """For each limit that is broken, the figure over it."""
        found = figures.latency_s, figures.power_mw, figures.area_mm2, accuracy.loss, accuracy.error
        pairs = zip(vars(self).items(), found, strict=True)
        return {name: x / (limit or 1e-9) for (name, limit), x in pairs if x > limit}

    def admits(self, accuracy: Accuracy) -> bool:
        return accuracy.loss <= self.loss and accuracy.error <= self.error

    def as_array(self) -> Array:
        """In the order of the figures."""
        return np.array([self.latency, inf, self.area, self.power])


def _limit(name: str, given: float | str) -> float:
    value = given
    if isinstance(given, str) and name in _MEASURES:
        measure, scale = _MEASURES[name]
        plain = given.replace("²", "2").replace("^", "").replace("µ", "u")
        try:
            value = measure.parse(plain) * scale
        except ValueError as error:
            raise Error(f"--max-{name}: {error}") from None
    if not (
        isinstance(value, Real)
        and isfinite(value)
        and (value > 0 or (value == 0 and name not in _MEASURES))
    ):
        raise Error(f"--max-{name} must be a number above 0, not {given!r}")
    return float(value)


def undominated(costs: Sequence[Sequence[float]]) -> list[int]:
    """The positions of those that no other equals or beats in every cost. Of equals, the first."""
    table = np.array(costs).reshape(len(costs), -1 if costs else 0)
    beats = (table[:, None] <= table[None]).all(axis=2)
    beats &= ~beats.T | np.tri(len(table), k=-1, dtype=bool).T
    return [int(at) for at in np.flatnonzero(~beats.any(axis=0))]
