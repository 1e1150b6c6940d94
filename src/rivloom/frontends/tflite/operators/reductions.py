"""Pools, and reductions, scans and searches along axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Expr, cast, greatest, product, unary
from rivloom.expr.dtypes import BOOL, I32, I64
from rivloom.frontends.axes import fixed, resolve_axis, running, slice_axis, without
from rivloom.frontends.lookup import component, filled, number, position_of, take_along
from rivloom.frontends.tflite.builder import Builder, operator, reach, require_floats
from rivloom.frontends.tflite.operators.layers import sliding
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.quant.fixed_point import Multiplier, scale_rounding_twice
from rivloom.quant.ops import clamp

_COMBINATIONS = {
    "REDUCE_ALL": "and", "REDUCE_ANY": "or", "REDUCE_MAX": "max", "REDUCE_MIN": "min",
    "REDUCE_PROD": "mul",
}  # fmt: skip


@operator("MAX_POOL_2D", "AVERAGE_POOL_2D")
def pool(builder: Builder, x: Tensor) -> Value:
    """Like the reference kernels, it takes a quantized result to have its input's scale."""
    image, options = builder.planar(builder.read(x)), builder.options
    windows = sliding(builder, image, (options.FilterHeight(), options.FilterWidth()))
    is_quantized = builder.is_quantized(x)
    if builder.operation.kind == "MAX_POOL_2D":
        y = builder.apply(ops.Pool("max", windows), image)
    else:
        wide = builder.elementwise(lambda a: cast(a, I32), image) if is_quantized else image
        total = builder.apply(ops.Pool("add", windows), wide)
        counts = _counts(builder, wide, windows)
        y = builder.elementwise(
            _rounded_quotient if is_quantized else Expr.__truediv__, total, counts
        )
    if not is_quantized:
        return builder.interleaved(builder.clamped(y, builder.activation()))
    limits = builder.stored_limits(builder.activation())
    return builder.interleaved(builder.elementwise(lambda a: cast(clamp(a, *limits), x.dtype), y))


def _counts(builder: Builder, image: Value, windows: tuple[ops.Window, ...]) -> Value:
    """How many taps of each window fall inside the image."""
    if not any(window.before or window.after for window in windows):
        return builder.scalar(windows[0].size * windows[1].size, image.dtype)
    ones = filled(builder, 1, image.dtype, (1, 1, *image.shape[2:]))
    return builder.apply(ops.Pool("add", windows), ones)


def _rounded_quotient(total: Expr, count: Expr) -> Expr:
    """Ties go away from zero."""
    sign = total >> 31
    return (total + ((count >> 1 ^ sign) - sign)) / count


@operator("L2_POOL_2D")
def l2_pool(builder: Builder, x: Tensor) -> Value:
    require_floats(x)
    image, options = builder.planar(builder.read(x)), builder.options
    windows = sliding(builder, image, (options.FilterHeight(), options.FilterWidth()))
    total = builder.apply(ops.Pool("add", windows), builder.elementwise(lambda a: a * a, image))
    y = builder.elementwise(
        lambda a, n: unary("sqrt", a / n), total, _counts(builder, image, windows)
    )
    return builder.interleaved(builder.clamped(y, builder.activation()))


@operator("MEAN", "SUM", *_COMBINATIONS)
def reduce(builder: Builder, x: Tensor, positions: Tensor) -> Value:
    value, kind = builder.read(x), builder.operation.kind
    axes = sorted({resolve_axis(axis, value.rank) for axis in builder.known(positions)})
    count = product(value.shape[axis] for axis in axes) if kind == "MEAN" else 1
    if kind == "REDUCE_PROD" and x.is_quantized:
        raise Error("a quantized product is not supported")
    if kind in _COMBINATIONS:
        if (x.dtype is BOOL) != (_COMBINATIONS[kind] in ("and", "or")):
            raise Error(f"it is not supported for {x.dtype}")
        y = builder.reduce(_COMBINATIONS[kind], value, axes)
    elif builder.is_quantized(x):
        y = _quantized_mean(builder, x, axes, fixed(count, "a quantized mean"))
    elif kind == "SUM":
        y = builder.reduce("add", value, axes)
    else:
        wide = x.dtype if x.dtype.is_float else I64
        total = builder.reduce("add", builder.elementwise(lambda a: cast(a, wide), value), axes)
        y = builder.elementwise(lambda a: cast(a / number(count, wide), x.dtype), total)
    return y if builder.options.KeepDims() else builder.reshape(y, without(y.shape, axes))


def _quantized_mean(builder: Builder, x: Tensor, axes: Sequence[int], count: int) -> Value:
    """The division by the count goes into the multiplier, whose fraction it truncates."""
    ratio = Multiplier.nearest(x.scale / builder.result.scale)
    shift = min(count.bit_length() - 1, 31 + int(ratio.exponent))
    multiplier = Multiplier(np.asarray((ratio.fraction << shift) // count), ratio.exponent - shift)
    terms = builder.steps(builder.read(x), x)
    bound = reach(x) * greatest(product(terms.shape[axis] for axis in axes))
    total = builder.reduce("add", terms, axes)
    return builder.stored(scale_rounding_twice(builder, total, multiplier, bound))


@operator("ARG_MAX", "ARG_MIN")
def arg_extremum(builder: Builder, x: Tensor, positions: Tensor) -> Value:
    value = builder.read(x)
    axis = resolve_axis(builder.known(positions)[0], value.rank)
    combine = builder.operation.kind.removeprefix("ARG_").lower()
    found = position_of(builder, combine, _ordered(builder, value), axis)
    found = component(builder, found, axis, 0)
    return builder.elementwise(lambda at: cast(at, builder.result.dtype), found)


def _ordered(builder: Builder, x: Value) -> Value:
    """In a type that every target can compare."""
    is_narrow = x.dtype.bits < 32 and not x.dtype.is_float
    return builder.elementwise(lambda a: cast(a, I32), x) if is_narrow else x


@operator("TOPK_V2")
def top_k(builder: Builder, x: Tensor, count: Tensor) -> tuple[Value, Value]:
    value, (k,) = builder.read(x), builder.known(count)
    last = value.rank - 1
    if not 0 <= k <= fixed(value.shape[last], "the last axis"):
        raise Error(f"{value.type} has no top {k}")
    order = builder.apply(ops.Sort(last, descending=True), _ordered(builder, value))
    best, dtype = slice_axis(builder, order, last, k, 0), builder.operation.outputs[1].dtype
    values = take_along(builder, value, best, last)
    return values, builder.elementwise(lambda a: cast(a, dtype), best)


@operator("CUMSUM")
def cumulative_sum(builder: Builder, x: Tensor, positions: Tensor) -> Value:
    if x.is_quantized:
        raise Error("a quantized running sum is not supported")
    value, options = builder.read(x), builder.options
    axis = resolve_axis(builder.known(positions)[0], value.rank)
    return running(
        builder, "add", value, axis, exclusive=options.Exclusive(), reverse=options.Reverse()
    )
