"""Operators that sample an image at positions from another tensor, or put samples back in one."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Literal

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Dim, Expr, as_dim, binary, cast, maximum, minimum, product
from rivloom.expr.dtypes import BOOL
from rivloom.expr.index import dot
from rivloom.frontends.axes import fixed, one_each, per_channel
from rivloom.frontends.lookup import (
    component,
    filled,
    move_axis,
    number,
    positions,
    rows_of,
    total_of,
    with_axis,
)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.interpolation import Edge, Mode, clamped, taps_at, weighted_neighbours
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.operators.matrices import matmul
from rivloom.frontends.onnx.operators.windows import declared_windows
from rivloom.frontends.onnx.registry import Dims, Ints, operator
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import TensorType, Value, axes_of
from rivloom.graph.views import strides_of, unflatten

Padding = Literal["zeros", "border", "reflection"]

_RENAMED_MODES: dict[str, Mode] = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}

_MOST_GRID_POINTS = 1 << 24


@operator("GridSample", since=20)
def grid_sample(
    builder: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Mode = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    if (
        x.rank < 3
        or grid.rank != x.rank
        or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2)
    ):
        raise Error(f"{grid.type} is not a grid for {x.type}")
    if not x.dtype.is_float:
        raise Error(f"tensors of {x.dtype} are not supported")
    images = move_axis(builder, widened(builder, x), 1, x.rank - 1)
    mirrored = _mirrored_on_corners if align_corners else _mirrored_on_edges
    edges: dict[Padding, Edge] = {"border": clamped, "reflection": mirrored}

    def in_pixels(at: Expr, size: Expr) -> Expr:
        at, size = cast(at, images.dtype) + 1, cast(size, images.dtype)
        return at * 0.5 * (size - 1) if align_corners else (at * size - 1) * 0.5

    axes = []
    for axis, extent in enumerate(x.shape[2:]):
        along_axis = component(builder, grid, grid.rank - 1, x.rank - 3 - axis)
        position = builder.elementwise(lambda at, n=extent: in_pixels(at, number(n)), along_axis)
        axes.append(taps_at(builder, position, extent, mode, edges.get(padding_mode)))
    image = positions(builder, x.shape[0], 0, x.rank - 1)
    sampled = total_of(builder, "add", weighted_neighbours(builder, images, image, axes), [0])
    return convert(builder, move_axis(builder, sampled, x.rank - 1, 1), x.dtype)


@operator("GridSample")
def grid_sample_in_two_dimensions(
    builder: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Padding = "zeros",
) -> Value:
    renamed = _RENAMED_MODES[mode]
    return grid_sample(
        builder, x, grid, align_corners=align_corners, mode=renamed, padding_mode=padding_mode
    )


def _mirrored_on_corners(index: Expr, size: Expr) -> Expr:
    period = (size - 1) * 2
    phase = binary("rem", maximum(index, -index), maximum(period, 1))
    return minimum(phase, period - phase)


def _mirrored_on_edges(index: Expr, size: Expr) -> Expr:
    phase = binary("rem", maximum(index, -1 - index), size * 2)
    return minimum(phase, size * 2 - 1 - phase)


@operator("AffineGrid")
def affine_grid(builder: Builder, theta: Value, size: Dims, *, align_corners: int = 0) -> Value:
    spatial = [fixed(extent, "an axis of the grid") for extent in size[2:]]
    if not spatial or theta.shape != (size[0], len(spatial), len(spatial) + 1):
        raise Error(f"{theta.type} does not transform a grid of size {list(size)}")
    matrices = builder.transpose(widened(builder, theta), (0, 2, 1))
    if min(spatial) < 1 or prod(spatial) > _MOST_GRID_POINTS:
        raise Error(f"a grid has 1 to {_MOST_GRID_POINTS:,} points, unlike one of {spatial}")
    lines = [
        np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in spatial
    ]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(spatial)], axis=-1)
    rows = constant(points.reshape(-1, len(spatial) + 1).astype(matrices.dtype.numpy))
    grid = builder.reshape(matmul(builder, rows, matrices), (size[0], *spatial, len(spatial)))
    return convert(builder, grid, theta.dtype)


@operator("DeformConv")
def deform_conv(
    builder: Builder,
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Samples what each tap meets at each output, and multiplies that by the weights."""
    kernel = tuple(fixed(extent, "a kernel") for extent in weights.shape[2:])
    sizes = one_each("weights", kernel_shape or kernel, x.rank - 2)
    windows = declared_windows(sizes, strides, dilations, pads)
    (result,) = ops.Conv(windows, group, x.dtype).infer(x.type, weights.type)
    (batch, filters, *spatial), taps = result.shape, prod(kernel)
    if offset.shape != (batch, offset_group * taps * len(kernel), *spatial):
        raise Error(f"{offset.type} does not hold an offset for each tap of {result}")
    points = (batch * offset_group, taps, *spatial)
    grouped = builder.reshape(
        widened(builder, x), (points[0], x.shape[1] // offset_group, *x.shape[2:])
    )
    shifts = builder.reshape(widened(builder, offset), (*points[:2], len(kernel), *spatial))
    sampled = _shifted_taps(builder, grouped, shifts, windows)
    if mask is not None:
        factors = with_axis(builder, builder.reshape(widened(builder, mask), points), 1)
        sampled = builder.elementwise(lambda a, b: a * b, sampled, factors)
    depth = weights.shape[1] * taps
    columns = builder.reshape(sampled, (batch, group, depth, product(spatial)))
    rows = builder.reshape(widened(builder, weights), (group, filters // group, depth))
    y = builder.reshape(matmul(builder, rows, columns), result.shape)
    if bias is not None:
        y = builder.elementwise(
            lambda a, b: a + b, y, per_channel(builder, widened(builder, bias), y)
        )
    return convert(builder, y, x.dtype)


def _tap_position(windows: Sequence[ops.Window], axis: int, tap: Expr, output: Expr) -> Dim:
    """Where a tap, numbered in row-major order, meets one axis of the input."""
    subscripts = unflatten(tap, tuple(window.size for window in windows))
    return windows[axis].position(output, subscripts[axis])


def _shifted_taps(
    builder: Builder, x: Value, shifts: Value, windows: Sequence[ops.Window]
) -> Value:
    """From shifts shaped (batch, taps, axes, *outputs), gives (batch, channels, taps, *outputs)."""
    axes = []
    for axis, extent in enumerate(x.shape[2:]):
        shift = component(builder, shifts, 2, axis)
        _, tap, *output = axes_of(shift.shape)
        regular = number(_tap_position(windows, axis, tap, output[axis]))
        position = builder.elementwise(lambda a, at=regular: a + cast(at, a.dtype), shift)
        axes.append(taps_at(builder, position, extent, "linear"))
    images, image = move_axis(builder, x, 1, x.rank - 1), positions(builder, x.shape[0], 0, x.rank)
    sampled = total_of(builder, "add", weighted_neighbours(builder, images, image, axes), [0])
    return move_axis(builder, sampled, x.rank, 1)


@operator("Col2Im")
def col2im(
    builder: Builder,
    x: Value,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Adds each column's elements to a padded image, and crops that."""
    sizes = one_each("block_shape", block_shape, len(image_shape))
    windows = declared_windows(sizes, strides, dilations, pads)
    (blocks,) = ops.Pool("add", windows).infer(TensorType(x.dtype, (1, 1, *image_shape)))
    taps, outputs = prod(block_shape), blocks.shape[2:]
    if x.rank != 3 or as_dim(x.shape[1] % taps) != 0 or x.shape[2] != blocks.size:
        raise Error(f"{x.type} does not hold {blocks.size} blocks of {list(block_shape)}")
    padded = tuple(w.before + n + w.after for w, n in zip(windows, image_shape, strict=True))

    def offset(tap: Expr, *output: Expr) -> Expr:
        at = [_tap_position(windows, a, tap, output[a]) + w.before for a, w in enumerate(windows)]
        return number(dot(at, strides_of(padded)))

    planes = (x.shape[0], x.shape[1] // taps)
    indices = rows_of(builder, builder.generate(offset, (taps, *outputs)), 1 + len(outputs))
    updates = builder.reshape(x, (product(planes), *indices.shape))
    blank = filled(builder, 0, x.dtype, (prod(padded), product(planes)))
    combine = "or" if x.dtype is BOOL else "add"
    sums = builder.apply(ops.Scatter(combine), blank, indices, builder.transpose(updates, (1, 0)))
    images = builder.reshape(builder.transpose(sums, (1, 0)), planes + padded)
    starts = [0, 0, *(window.before for window in windows)]
    return builder.slice(images, planes + image_shape, starts, [1] * images.rank)
