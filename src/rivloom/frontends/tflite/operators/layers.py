"""Convolutions, dense layers, pools and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tflite

from rivloom.errors import Error
from rivloom.expr import (
    Array,
    Dim,
    Expr,
    as_dim,
    as_index,
    cast,
    ceildiv,
    greatest,
    maximum,
    product,
)
from rivloom.expr.dtypes import I32
from rivloom.frontends.axes import along, fixed, resolve_axis
from rivloom.frontends.tflite.builder import ACTIVATIONS, Builder, operator
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.quant import integer
from rivloom.quant.fixed_point import Multiplier, scale_rounding_once, scale_rounding_twice
from rivloom.quant.ops import clamp


def _windows(
    builder: Builder, x: Value, sizes: Sequence[Dim], dilations: Sequence[int] = (1, 1)
) -> tuple[ops.Window, ...]:
    options, windows = builder.options, []
    strides = options.StrideH(), options.StrideW()
    for extent, size, stride, dilation in zip(x.shape[2:], sizes, strides, dilations, strict=True):
        window = ops.Window(fixed(size, "a kernel"), stride, dilation)
        if options.Padding() == tflite.Padding.SAME:
            reach = (ceildiv(extent, stride) - 1) * stride + window.span
            total = fixed(as_dim(maximum(reach - extent, 0)), "SAME padding")
            window = replace(window, before=total // 2, after=total - total // 2)
        windows.append(window)
    return tuple(windows)


def _weighted(
    builder: Builder,
    op: ops.Conv | ops.MatMul,
    operands: tuple[Value, Value],
    tensors: tuple[Tensor, Tensor, Tensor | None],
    channel_axis: int,
) -> Value:
    """`op`, its bias and its activation. `channel_axis` is that of the weights in the file."""
    (x, weights, bias), rank = tensors, operands[0].rank
    addend = along(builder, builder.read(bias), 1, rank) if bias else None
    if not builder.is_quantized(x, weights):
        total = builder.apply(op, *operands)
        total = builder.elementwise(lambda a, b: a + b, total, addend) if addend else total
        return builder.clamped(total, builder.activation())
    if weights.scales.size > 1 and (weights.axis != channel_axis or weights.zero_points.any()):
        raise Error("weights with several scales need one for each output channel, about zero")
    zero_points = builder.zero_point(x), builder.zero_point(weights)
    sums = integer.contract(builder, replace(op, accumulator=I32), operands, zero_points, addend)
    scales: Array = weights.scales.reshape(-1, *[1] * (rank - 2))
    # The reference kernels for uint8 multiply the two scales as f32.
    precision = np.float64 if x.dtype.is_signed else np.float32
    factor = np.multiply(scales, x.scale, dtype=precision).astype(np.float64) / builder.result.scale
    limits = builder.activation()
    if isinstance(op, ops.Conv):
        multiplier, rectified = Multiplier.nearest(factor), limits[0] == 0
        steps = scale_rounding_twice(
            builder, sums.value, multiplier, sums.bound, rectified=rectified
        )
    else:  # the reference kernel for dense layers multiplies in f64
        steps = scale_rounding_once(builder, sums.value, Multiplier.agreeing(factor), sums.bound)
    return builder.stored(steps, limits)


@operator("CONV_2D", "DEPTHWISE_CONV_2D")
def conv(builder: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    options, is_depthwise = builder.options, builder.operation.kind != "CONV_2D"
    filters = builder.transpose(
        builder.read(weights), (3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2)
    )
    image = builder.planar(builder.read(x))
    dilations = options.DilationHFactor(), options.DilationWFactor()
    windows = _windows(builder, image, filters.shape[2:], dilations)
    if x in builder.padded:
        image, pad = builder.padded[x]
        windows = tuple(
            replace(window, before=window.before + before, after=window.after + after)
            for window, before, after in zip(windows, pad.before[2:], pad.after[2:], strict=True)
        )
    op = ops.Conv(windows, fixed(as_dim(image.shape[1] // filters.shape[1]), "channels"), x.dtype)
    axis = 3 if is_depthwise else 0
    return builder.interleaved(_weighted(builder, op, (image, filters), (x, weights, bias), axis))


@operator("FULLY_CONNECTED")
def fully_connected(
    builder: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Value:
    options, rows, matrix = builder.operation.options, builder.read(x), builder.read(weights)
    if options and options.WeightsFormat():
        raise Error("shuffled weights are not supported")
    units, depth = matrix.shape
    operands = (
        builder.reshape(rows, (rows.type.size // depth, depth)),
        builder.transpose(matrix, (1, 0)),
    )
    y = _weighted(builder, ops.MatMul(x.dtype), operands, (x, weights, bias), 0)
    return builder.reshape(y, (*rows.shape[:-1], units)) if options and options.KeepNumDims() else y


@operator("MAX_POOL_2D", "AVERAGE_POOL_2D")
def pool(builder: Builder, x: Tensor) -> Value:
    """Like the reference kernels, it takes a quantized result to have its input's scale."""
    image, options = builder.planar(builder.read(x)), builder.options
    windows = _windows(builder, image, (options.FilterHeight(), options.FilterWidth()))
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
    ones = builder.broadcast(builder.scalar(1, image.dtype), (1, 1, *image.shape[2:]))
    return builder.apply(ops.Pool("add", windows), ones)


def _rounded_quotient(total: Expr, count: Expr) -> Expr:
    """Ties go away from zero."""
    sign = total >> 31
    return (total + ((count >> 1 ^ sign) - sign)) / count


@operator("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
def reduce(builder: Builder, x: Tensor, positions: Tensor) -> Value:
    value, kind = builder.read(x), builder.operation.kind
    axes = sorted({resolve_axis(axis, value.rank) for axis in builder.known(positions)})
    count = product(value.shape[axis] for axis in axes) if kind == "MEAN" else 1
    if kind.startswith("REDUCE"):
        y = builder.reduce(kind[-3:].lower(), value, axes)
    elif builder.is_quantized(x):
        y = _quantized_mean(builder, x, axes, fixed(count, "a quantized mean"))
    else:
        total = builder.reduce("add", value, axes)
        divisor = builder.generate(lambda: cast(as_index(count), x.dtype), ())
        y = builder.elementwise(Expr.__truediv__, total, divisor) if kind == "MEAN" else total
    kept = [extent for axis, extent in enumerate(y.shape) if axis not in axes]
    return y if builder.options.KeepDims() else builder.reshape(y, kept)


def _quantized_mean(builder: Builder, x: Tensor, axes: Sequence[int], count: int) -> Value:
    """The division by the count goes into the multiplier, whose fraction it truncates."""
    ratio = Multiplier.nearest(x.scale / builder.result.scale)
    shift = min(count.bit_length() - 1, 31 + int(ratio.exponent))
    multiplier = Multiplier(np.asarray((ratio.fraction << shift) // count), ratio.exponent - shift)
    terms = integer.centred(builder, builder.read(x), builder.zero_point(x))
    bound = 255 * greatest(product(terms.shape[axis] for axis in axes))
    steps = scale_rounding_twice(builder, builder.reduce("add", terms, axes), multiplier, bound)
    return builder.stored(steps, ACTIVATIONS["NONE"])
