"""Chooses which designs to simulate next, by a surrogate of those that have been.

Each figure is fitted as a sum of powers of the knobs, and a Gaussian process for what is left gives
every candidate a distribution. The next is the one expected to add most to the hypervolume
that the front dominates, within the limits.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import nnls
from scipy.special import log_ndtr, ndtr
from scipy.stats.qmc import Sobol
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel

from rivloom.exploration.designs import OBJECTIVES, Figures, Limits
from rivloom.exploration.space import Point, Space
from rivloom.expr import Array

_CANDIDATES, _PROBES = 1500, 2048
_DOUBTING_PERIOD = 4
"""Without limits the whole space is of interest, so every fourth design is the least certain."""
_ROUGHNESS = 0.05
"""Tiles fit or do not, so no figure is smooth enough to be foreseen more closely than this."""
_BEYOND = 0.1
"""How far past the worst figures the hypervolume is measured from, as a share of their range."""


class Surrogate:
    def __init__(self, space: Space, simulated: Mapping[Point, Figures]) -> None:
        self._space, points = space, [*simulated]
        table = np.array([each.as_array() for each in simulated.values()])
        terms = space.terms(points)
        self._weights = np.array([nnls(terms / x[:, None], np.ones(len(x)))[0] for x in table.T]).T
        residuals = np.log(table) - self._trend(points)
        self._models = [_fitted(space.features(points), column) for column in residuals.T]

    def _trend(self, points: Sequence[Point]) -> Array:
        return np.asarray(np.log(self._space.terms(points) @ self._weights + 1e-300))

    def predict(self, points: Sequence[Point]) -> tuple[Array, Array]:
        """The mean and the deviation of each figure's logarithm."""
        features = self._space.features(points)
        pairs = [model.predict(features, return_std=True) for model in self._models]
        means, deviations = np.transpose(pairs, (1, 2, 0))
        return self._trend(points) + means, np.hypot(deviations, _ROUGHNESS)


def _fitted(features: Array, values: Array) -> GaussianProcessRegressor:
    """A power law, and smooth departures from it."""
    smooth = Matern(np.full(features.shape[1], 2.0), (0.5, 50), nu=2.5)
    kernel = ConstantKernel(1, (1e-3, 1e3)) * smooth + WhiteKernel(1e-3, (1e-6, 0.1))
    kernel += ConstantKernel(1, (1e-2, 1e2)) * DotProduct(1, "fixed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a knob may well make no difference
        return GaussianProcessRegressor(kernel, normalize_y=True).fit(features, values)


@dataclass
class Search:
    space: Space
    limits: Limits
    is_possible: Callable[[Point], bool]
    error_of: Callable[[Point], float]
    """A design is beaten only by those that are at least as accurate."""
    seed: int = 0
    found: dict[Point, Figures | None] = field(default_factory=dict)
    """None for one that failed."""
    foreseen: dict[Point, Array] = field(default_factory=dict)
    """What the surrogate said of a design before it was simulated."""

    @property
    def simulated(self) -> dict[Point, Figures]:
        return {point: figures for point, figures in self.found.items() if figures}

    def surrogate(self) -> Surrogate:
        return Surrogate(self.space, self.simulated)

    def propose(self, count: int) -> list[Point]:
        """Fewer only if there are no more."""
        random = np.random.default_rng([self.seed, len(self.found)])
        candidates = [*self.space.sample(random, _CANDIDATES), *self._neighbours()]
        candidates = [point for point in dict.fromkeys(candidates) if point not in self.found]
        if not candidates:
            return []
        if len(self.simulated) < sum(size > 1 for size in self.space.shape) + 2:
            return self._far_apart(candidates, count)
        return self._promising(candidates, count, random)

    def _neighbours(self) -> list[Point]:
        return [
            (*point[:axis], point[axis] + step, *point[axis + 1 :])
            for point in self.simulated
            for axis, size in enumerate(self.space.shape)
            for step in (-1, 1)
            if 0 <= point[axis] + step < size
        ]

    def _best(self, candidates: list[Point], scores: Array, taken: Sequence[Point]) -> int | None:
        order = map(int, np.argsort(-scores, kind="stable"))
        return next(
            (i for i in order if candidates[i] not in taken and self.is_possible(candidates[i])),
            None,
        )

    def _far_apart(self, candidates: list[Point], count: int) -> list[Point]:
        """From the middle of the space on."""
        features, chosen = self.space.features(candidates), list[Point]()
        while len(chosen) < count:
            scores = -np.abs(features - 0.5).sum(axis=1)
            if others := [*self.found, *chosen]:
                apart = np.abs(features[:, None] - self.space.features(others))
                scores = np.sqrt(apart).sum(axis=2).min(axis=1)
            if (best := self._best(candidates, scores, chosen)) is None:
                break
            chosen.append(candidates[best])
        return chosen

    def _promising(
        self, candidates: list[Point], count: int, random: np.random.Generator
    ) -> list[Point]:
        """Each that is chosen is taken to turn out as foreseen, so that the next goes elsewhere."""
        means, deviations = self.surrogate().predict(candidates)
        features = self.space.features(candidates)
        bounds, errors = np.log(self.limits.as_array()), np.array([*map(self.error_of, candidates)])
        probes = self._probes(means, bounds, random)
        covers = np.ones((len(candidates), len(probes)))
        for axis in range(OBJECTIVES):
            covers *= ndtr((probes[:, axis] - means[:, axis, None]) / deviations[:, axis, None])
        within = log_ndtr((bounds - means) / deviations)
        # Where nothing is expected to add any volume, the design nearest to the limits goes first.
        prospects = within[:, OBJECTIVES:].sum(axis=1) + np.log(self._chance_of_success(features))
        known = {point: np.log(figures.as_array()) for point, figures in self.simulated.items()}
        chosen, is_unlimited = list[Point](), np.isinf(bounds).all()
        while len(chosen) < count:
            gains = np.zeros(len(candidates))
            for error in np.unique(errors):
                is_free = self._unbeaten(probes, known, bounds, error)
                gains[errors == error] = covers[errors == error] @ is_free
            scores = np.logaddexp(np.log(gains + 1e-300) + prospects, within.sum(axis=1) - 30)
            if is_unlimited and (len(self.found) + len(chosen) + 1) % _DOUBTING_PERIOD == 0:
                scores = np.log(deviations.sum(axis=1)) + prospects
            if (best := self._best(candidates, scores, chosen)) is None:
                break
            chosen.append(candidates[best])
            known[chosen[-1]], self.foreseen[chosen[-1]] = means[best], np.exp(means[best])
        return chosen

    def _probes(self, means: Array, bounds: Array, random: np.random.Generator) -> Array:
        """Points that fill the box in which volume counts."""
        logs = np.vstack([means, *(np.log(each.as_array()) for each in self.simulated.values())])
        low, high = logs.min(axis=0), logs.max(axis=0)
        margin = _BEYOND * (high - low) + 1e-3
        high = np.minimum(high + margin, bounds)
        low = np.minimum(low, high) - margin
        shares = Sobol(OBJECTIVES, seed=random).random(_PROBES)
        return np.asarray(low[:OBJECTIVES] + shares * (high - low)[:OBJECTIVES])

    def _unbeaten(
        self, probes: Array, known: Mapping[Point, Array], bounds: Array, error: float
    ) -> Array:
        is_free = np.ones(len(probes), bool)
        for point, logs in known.items():
            if (logs <= bounds).all() and self.error_of(point) <= error:
                is_free &= (probes < logs[:OBJECTIVES]).any(axis=1)
        return is_free

    def _chance_of_success(self, features: Array) -> Array:
        """From the designs nearby that failed, as those do in which a model does not fit."""
        apart = np.abs(features[:, None] - self.space.features([*self.found])).sum(axis=2)
        weights = np.exp(-4 * (apart - apart.min(axis=1, keepdims=True)))
        succeeded = np.array([figures is not None for figures in self.found.values()])
        return np.asarray(np.maximum(weights @ succeeded / weights.sum(axis=1), 1e-3))

    def surrogate_error(self) -> float | None:
        """In percent, over the figures of the designs that it foresaw."""
        errors = [
            abs(self.foreseen[point] / figures.as_array() - 1)
            for point, figures in self.simulated.items()
            if point in self.foreseen
        ]
        return 100 * float(np.mean(errors)) if errors else None
