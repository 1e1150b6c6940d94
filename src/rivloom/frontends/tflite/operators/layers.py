"""Convolutions, dense layers and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tflite

from rivloom.errors import Error
from rivloom.expr import Dim, Expr, as_dim, const, maximum
from rivloom.frontends.axes import as_matrices, fixed, same_padding
from rivloom.frontends.lookup import move_axis, rows_of
from rivloom.frontends.tflite.builder import Builder, operator, require_floats
from rivloom.frontends.tflite.products import Operands, weighted
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.ir import Value

_MOST_PHASES = 4096


def sliding(
    builder: Builder, x: Value, sizes: Sequence[Dim], dilations: Sequence[int] = (1, 1)
) -> tuple[ops.Window, ...]:
    """The windows that the operation's strides and padding give a planar image."""
    options = builder.options
    depth = [options.StrideD()] if len(sizes) == 3 else []
    strides = *depth, options.StrideH(), options.StrideW()
    sides = zip(x.shape[2:], sizes, strides, dilations, strict=True)
    return tuple(_window(builder, *side) for side in sides)


def _window(builder: Builder, extent: Dim, size: Dim, stride: int, dilation: int = 1) -> ops.Window:
    window = ops.Window(fixed(size, "a kernel"), stride, dilation)
    if min(window.size, stride, dilation) < 1:
        raise Error("kernel sizes, strides and dilations must be positive")
    if builder.options.Padding() != tflite.Padding.SAME:
        return window
    total = fixed(same_padding(window, extent), "SAME padding")
    return replace(window, before=total // 2, after=total - total // 2)


def _read(builder: Builder, bias: Tensor | None) -> Value | None:
    return builder.read(bias) if bias else None


@operator("CONV_2D", "DEPTHWISE_CONV_2D")
def conv(builder: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    options, is_depthwise = builder.options, builder.operation.kind != "CONV_2D"
    filters = builder.transpose(
        builder.read(weights), (3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2)
    )
    image = builder.planar(builder.read(x))
    dilations = options.DilationHFactor(), options.DilationWFactor()
    windows = sliding(builder, image, filters.shape[2:], dilations)
    if x in builder.padded:
        image, pad = builder.padded[x]
        windows = tuple(
            replace(window, before=window.before + before, after=window.after + after)
            for window, before, after in zip(windows, pad.before[2:], pad.after[2:], strict=True)
        )
    op = ops.Conv(windows, fixed(as_dim(image.shape[1] // filters.shape[1]), "channels"), x.dtype)
    operands = Operands(image, filters, _read(builder, bias), x, weights, 3 if is_depthwise else 0)
    return builder.interleaved(weighted(builder, op, operands))


@operator("CONV_3D")
def conv_3d(builder: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    require_floats(x, weights)
    options, volume = builder.options, builder.transpose(builder.read(x), (0, 4, 1, 2, 3))
    filters = builder.transpose(builder.read(weights), (4, 3, 0, 1, 2))
    dilations = options.DilationDFactor(), options.DilationHFactor(), options.DilationWFactor()
    op = ops.Conv(sliding(builder, volume, filters.shape[2:], dilations), 1, x.dtype)
    y = weighted(builder, op, Operands(volume, filters, _read(builder, bias), x, weights, 4))
    return builder.transpose(y, (0, 2, 3, 4, 1))


@operator("TRANSPOSE_CONV")
def transpose_conv(
    builder: Builder, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None
) -> Value:
    """Outputs that are a stride apart meet the same taps. So one convolution of the input gives
    each such phase as channels of its own, and no product is spent on the zeros between inputs."""
    options, image, kernel = builder.options, builder.planar(builder.read(x)), builder.read(weights)
    batch, *extents, filters = builder.sizes(shape)
    sides = zip(extents, kernel.shape[1:3], (options.StrideH(), options.StrideW()), strict=True)
    rows, columns = forward = [_window(builder, *side) for side in sides]
    given = (batch, *map(ops.Window.outputs, forward, extents), filters)
    if given != (image.shape[0], *image.shape[2:], kernel.shape[0]):
        raise Error(f"its result cannot have the shape {builder.sizes(shape)}")
    phases = rows.stride * columns.stride
    if phases > _MOST_PHASES:
        raise Error(f"strides whose product is above {_MOST_PHASES} are not supported")
    addend = builder.broadcast(builder.read(bias), (phases, filters)) if bias else None
    scales = np.tile(weights.scales, phases if weights.scales.size > 1 else 1)
    by_phase = _by_phase(builder, kernel, weights.zero_point, rows, columns)
    operands = Operands(image, by_phase, addend, x, replace(weights, scales=scales), 0)
    y = weighted(builder, ops.Conv(tuple(map(_backward, forward, extents)), 1, x.dtype), operands)

    def source(item: Expr, filter: Expr, row: Expr, column: Expr) -> list[Expr]:
        row, column = row + rows.before % rows.stride, column + columns.before % columns.stride
        phase = row % rows.stride * columns.stride + column % columns.stride
        return [item, phase * filters + filter, row // rows.stride, column // columns.stride]

    return builder.interleaved(builder.gather_by(y, source, (batch, filters, *extents)))


def _backward(forward: ops.Window, extent: Dim) -> ops.Window:
    """The window that gives all phases of the `extent` outputs that `forward` would read."""
    taps, first = -(-forward.size // forward.stride), forward.before // forward.stride
    beyond = (extent - 1 + forward.before) // forward.stride + 1 - forward.outputs(extent)
    after = fixed(as_dim(maximum(beyond, 0)), "a transposed convolution's result")
    return ops.Window(taps, before=taps - 1 - first, after=after)


def _by_phase(
    builder: Builder, kernel: Value, zero: int, rows: ops.Window, columns: ops.Window
) -> Value:
    """(filters, height, width, channels) as (phases * filters, channels, *taps reversed)."""
    spare = (0, -rows.size % rows.stride, -columns.size % columns.stride, 0)
    kernel = builder.apply(ops.Pad((0,) * 4, spare, const(zero, kernel.dtype)), kernel)
    filters, height, width, channels = kernel.shape
    down, across = height // rows.stride, width // columns.stride

    def source(p: Expr, q: Expr, filter: Expr, channel: Expr, s: Expr, t: Expr) -> list[Expr]:
        row, column = (down - 1 - s) * rows.stride + p, (across - 1 - t) * columns.stride + q
        return [filter, row, column, channel]

    shape = (rows.stride, columns.stride, filters, channels, down, across)
    return rows_of(builder, builder.gather_by(kernel, source, shape), 3)


@operator("FULLY_CONNECTED")
def fully_connected(
    builder: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Value:
    options, rows, matrix = builder.operation.options, builder.read(x), builder.read(weights)
    if options and options.WeightsFormat():
        raise Error("shuffled weights are not supported")
    units, depth = matrix.shape
    left = builder.reshape(rows, (rows.type.size // depth, depth))
    right = builder.transpose(matrix, (1, 0))
    operands = Operands(left, right, _read(builder, bias), x, weights, 0)
    y = weighted(builder, ops.MatMul(x.dtype), operands)
    keeps_axes = options and options.KeepNumDims()
    return builder.reshaped_result(y, (*rows.shape[:-1], units)) if keeps_axes else y


@operator("BATCH_MATMUL")
def batch_matmul(builder: Builder, a: Tensor, b: Tensor) -> Value:
    def oriented(x: Value, is_adjoint: bool) -> Value:
        return move_axis(builder, x, x.rank - 1, x.rank - 2) if is_adjoint else x

    options = builder.options
    left = oriented(builder.read(a), options.AdjX())
    right = oriented(builder.read(b), options.AdjY())
    channel_axis = right.rank - 1 - options.AdjY()
    left, right, shape = as_matrices(builder, left, right)
    y = weighted(builder, ops.MatMul(a.dtype), Operands(left, right, None, a, b, channel_axis))
    return builder.reshaped_result(y, shape)
