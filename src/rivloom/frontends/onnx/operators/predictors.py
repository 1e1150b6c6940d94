"""The linear models of `ai.onnx.ml`, and how any of its models' scores become its outputs."""

from __future__ import annotations

from math import inf
from typing import Literal

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Expr, cast, equal, select, unary
from rivloom.expr.dtypes import F32, I32
from rivloom.frontends.axes import one_each
from rivloom.frontends.lookup import component, first_true, stack, take, with_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.frontends.onnx.operators.matrices import matmul
from rivloom.frontends.onnx.registry import Floats, Ints, operator
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value

ML = "ai.onnx.ml"
Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]

_NEGLIGIBLE = 1e-7
"""Below this, SOFTMAX_ZERO takes a score for zero."""


def samples(builder: Builder, x: Value) -> Value:
    """A row of features for each sample. A vector is one sample."""
    if x.rank not in (1, 2):
        raise Error(f"{x.type} does not hold a row of features for each sample")
    return x if x.rank == 2 else with_axis(builder, x, 0)


def transformed(builder: Builder, scores: Value, transform: Transform) -> Value:
    def is_zero(score: Expr) -> Expr:
        return unary("abs", score) <= _NEGLIGIBLE

    match transform:
        case "LOGISTIC":
            return builder.elementwise(lambda a: 1 / (1 + unary("exp", -a)), scores)
        case "SOFTMAX":
            return builder.softmax(scores, 1)
        case "SOFTMAX_ZERO":
            others = builder.elementwise(lambda a: select(is_zero(a), -inf, a), scores)
            shares = builder.softmax(others, 1)
            return builder.elementwise(lambda a, b: select(is_zero(a), 0, b), scores, shares)
    return scores


def classified(builder: Builder, scores: Value, labels: Ints, transform: Transform) -> list[Value]:
    """The label of each row's first highest score, and the transformed scores."""
    is_best = builder.elementwise(equal, scores, builder.reduce("max", scores, [1]))
    best = component(builder, first_true(builder, is_best, 1), 1, 0)
    # A row of NaNs has no highest score, which gives the position after the last.
    chosen = take(builder, constant(np.array([*labels, labels[0]], np.int64)), best)
    return [chosen, convert(builder, transformed(builder, scores, transform), F32)]


def classified_by_one_score(
    builder: Builder, scores: Value, labels: Ints, transform: Transform, *, is_probability: bool
) -> list[Value]:
    """Two classes, and a column of scores for the second: its probability, or else a margin."""
    score, total = component(builder, scores, 1, 0), int(is_probability)
    both = stack(builder, [builder.elementwise(lambda a: total - a, score), score], 1)
    is_second = builder.elementwise(lambda a: cast(a > total / 2, I32), score)
    chosen = take(builder, constant(np.array(labels, np.int64)), is_second)
    return [chosen, convert(builder, transformed(builder, both, transform), F32)]


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    builder: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Value:
    if not 0 < targets <= len(coefficients):
        raise Error(f"{len(coefficients)} coefficients do not make {targets} targets")
    offsets = one_each("intercepts", intercepts or (0.0,) * targets, targets)
    scores = _linear(builder, x, coefficients, tuple(offsets))
    return transformed(builder, scores, post_transform)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    builder: Builder,
    x: Value,
    *,
    classlabels_ints: Ints,
    coefficients: Floats,
    intercepts: Floats,
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> list[Value]:
    scores = _linear(builder, x, coefficients, intercepts)
    if (len(intercepts), len(classlabels_ints)) == (1, 2):
        raise Error("one score for two classes is not supported. Give each its own coefficients.")
    labels = tuple(one_each("classlabels_ints", classlabels_ints, len(intercepts)))
    return classified(builder, scores, labels, post_transform)


def _linear(builder: Builder, x: Value, coefficients: Floats, intercepts: Floats) -> Value:
    weights = constant(np.array(coefficients, np.float32).reshape(len(intercepts), -1).T)
    products = matmul(builder, convert(builder, samples(builder, x), F32), weights)
    return builder.elementwise(
        lambda a, b: a + b, products, constant(np.array(intercepts, np.float32))
    )
