"""Predictions of `log(cost / reference)` from features, shared by all the kernels of a run."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import xgboost
from scipy.spatial.distance import cdist

from rivloom.expr import Array
from rivloom.tuning.features import ESTIMATE

_Predictor = Callable[[Array], Array]
Fit = Callable[[Array, Array], _Predictor]
"""Is given the features and the costs of the trials so far, of which there may be none."""

_FEWEST_SAMPLES = 4
_MOST_UNLEARNED = 24
"""A model is fitted again after so many new trials, and sooner while it has seen few."""
_DESCENT_STEPS, _RIDGE = 400, 1e-3
_TREES = 60
_BOOSTING = {"max_depth": 5, "eta": 0.15, "min_child_weight": 1, "max_bin": 64, "nthread": 1}
_FAMILIAR = 8.0
"""The distance between features, most of them logarithms, at which trust has fallen to 1/e."""


def _nothing(features: Array) -> Array:
    return np.zeros(len(features))


def _estimate(features: Array) -> Array:
    return features[:, ESTIMATE]


def fit_linear(features: Array, costs: Array) -> _Predictor:
    """By gradient descent on the squared error, with Nesterov's momentum."""
    if len(costs) < _FEWEST_SAMPLES:
        return _nothing
    mean, spread = features.mean(axis=0), features.std(axis=0) + 1e-3
    x = (features - mean) / spread
    curvature = x.T @ x / len(x) + _RIDGE * np.eye(x.shape[1])
    pull, rate = x.T @ (costs - costs.mean()) / len(x), 1 / np.linalg.norm(curvature, 2)
    weights = ahead = np.zeros(x.shape[1])
    for step in range(_DESCENT_STEPS):
        before, weights = weights, ahead - rate * (curvature @ ahead - pull)
        ahead = weights + step / (step + 3) * (weights - before)
    return lambda others: (others - mean) / spread @ weights + costs.mean()


def fit_trees(features: Array, costs: Array) -> _Predictor:
    if len(costs) < _FEWEST_SAMPLES:
        return _nothing
    booster = xgboost.train(_BOOSTING, xgboost.DMatrix(features, costs, nthread=1), _TREES)
    return lambda others: np.asarray(booster.inplace_predict(others))


def fit_hybrid(features: Array, costs: Array) -> _Predictor:
    """Trees learn what the analytical model gets wrong, and are trusted near what they saw."""
    if len(costs) < _FEWEST_SAMPLES:
        return _estimate
    errors = costs - _estimate(features)
    correction, usual = fit_trees(features, errors), np.median(errors)

    def predict(others: Array) -> Array:
        trust = np.exp(-cdist(others, features, "sqeuclidean").min(axis=1) / _FAMILIAR**2)
        return np.asarray(_estimate(others) + trust * correction(others) + (1 - trust) * usual)

    return predict


COST_MODELS: dict[str, Fit] = {
    "none": lambda features, costs: _nothing,
    "analytical": lambda features, costs: _estimate,
    "linear": fit_linear,
    "trees": fit_trees,
    "hybrid": fit_hybrid,
}


class CostModel:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._features: list[Array] = []
        self._costs: list[float] = []
        self._predictor: _Predictor | None = None
        self._fitted = 0

    def __len__(self) -> int:
        return len(self._costs)

    def learn(self, features: Array, cost: float) -> None:
        self._features.append(features)
        self._costs.append(cost)

    def predict(self, features: Array) -> Array:
        is_outdated = len(self) - self._fitted > min(self._fitted // 16, _MOST_UNLEARNED)
        if self._predictor is None or is_outdated:
            seen = np.reshape(self._features, (-1, features.shape[1]))
            self._predictor, self._fitted = self._fit(seen, np.array(self._costs)), len(self)
        return self._predictor(features)
