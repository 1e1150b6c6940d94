"""Interpolation at positions that are known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from rivloom.expr import Dim, Expr, cast, const, equal, maximum, minimum, rint, select, unary
from rivloom.expr.dtypes import I32
from rivloom.frontends.lookup import number, positions, rows_of, take, with_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.graph.ir import Value

Mode = Literal["nearest", "linear", "cubic"]
Edge = Callable[[Expr, Expr], Expr]
"""Given an index and an axis's size, the index inside the axis that stands in for it."""

_TAPS: dict[Mode, int] = {"nearest": 1, "linear": 2, "cubic": 4}
_FAR = 2.0**30
"""Positions are held within this, so that arithmetic on their indices cannot overflow."""


class Taps(NamedTuple):
    """The neighbours of some positions along one axis, each shaped (taps, *positions)."""

    indices: Value
    weights: Value


def floor_index(position: Expr) -> Expr:
    whole = cast(_near(position), I32)
    return whole - cast(cast(whole, position.dtype) > position, I32)


def ceiling_index(position: Expr) -> Expr:
    return -floor_index(-position)


def clamped(index: Expr, size: Expr) -> Expr:
    return minimum(maximum(index, 0), size - 1)


def _near(position: Expr) -> Expr:
    return minimum(maximum(position, -_FAR), _FAR)


def taps_at(
    builder: Builder,
    position: Value,
    extent: Dim,
    mode: Mode,
    edge: Edge | None = None,
    cubic_coefficient: float = -0.75,
) -> Taps:
    """Without an `edge`, what lies outside the axis is zero."""
    count, size = _TAPS[mode], number(extent)

    def neighbour(at: Expr, tap: Expr) -> Expr:
        return rint(_near(at), I32) if mode == "nearest" else floor_index(at) + tap + 1 - count // 2

    def weight(at: Expr, index: Expr) -> Expr:
        share = _kernel(unary("abs", cast(index, at.dtype) - _near(at)), mode, cubic_coefficient)
        return share if edge else select((index >= 0) & (index < size), share, 0)

    indices = builder.elementwise(
        neighbour, position, positions(builder, count, 0, position.rank + 1)
    )
    inside = builder.elementwise(lambda index: (edge or clamped)(index, size), indices)
    return Taps(inside, builder.elementwise(weight, position, indices))


def _kernel(distance: Expr, mode: Mode, a: float) -> Expr:
    """Cubic is Keys' convolution kernel."""
    if mode != "cubic":
        return 1 - distance if mode == "linear" else const(1, distance.dtype)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return select(distance <= 1, near, a * (distance - 1) * (distance - 2) * (distance - 2))


def weighted(element: Expr, weight: Expr) -> Expr:
    """A tap without weight adds nothing, even if it falls on an infinity."""
    return select(equal(weight, 0), 0, element * weight)


def weighted_neighbours(
    builder: Builder, images: Value, image: Value, axes: Sequence[Taps]
) -> Value:
    """The terms of an interpolation of `images`, shaped (images, *spatial, channels).

    `image` says which one each position is in. The result is shaped (taps, *positions, channels).
    """
    index, weight = with_axis(builder, image, 0), builder.scalar(1, images.dtype)
    for taps, extent in zip(axes, images.shape[1:-1], strict=True):
        indices, weights = (with_axis(builder, part, 1) for part in taps)
        index = builder.elementwise(lambda a, b, n=extent: a * number(n) + b, index, indices)
        weight = builder.elementwise(lambda a, b: a * b, weight, weights)
        index, weight = rows_of(builder, index, 2), rows_of(builder, weight, 2)
    neighbours = take(builder, rows_of(builder, images, images.rank - 1), index)
    return builder.elementwise(weighted, neighbours, with_axis(builder, weight, weight.rank))
