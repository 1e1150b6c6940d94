"""Operators that change an image's size: by interpolation, or by trading space for other axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array, Dim, Expr, as_dim, cast, const, least, product
from rivloom.expr.dtypes import F32, I8, I16, I32, I64, U8
from rivloom.frontends.axes import along, fixed, remap_axis
from rivloom.frontends.lookup import take
from rivloom.frontends.tflite.builder import Builder, operator
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.quant.fixed_point import shift_away_from_zero
from rivloom.quant.tables import away_from_zero

_FRACTION_BITS = 10
"""Of the positions at which int8 and int16 images are interpolated."""
_LONGEST_SIDE = 1 << 20


class _Neighbours(NamedTuple):
    """For each output along an axis, the inputs to either side and the share of the second."""

    first: Array
    second: Array
    share: Array


def _sides(builder: Builder, image: Value, sizes: Tensor) -> list[tuple[int, int]]:
    """The height and the width, each before and after."""
    if image.rank != 4:
        raise Error(f"{image.type} is not a batch of images")
    pairs = zip(image.shape[1:3], builder.sizes(sizes), strict=True)
    sides = [(fixed(old, "a resized axis"), fixed(new, "a resized axis")) for old, new in pairs]
    if not all(0 < extent <= _LONGEST_SIDE for side in sides for extent in side):
        raise Error(f"{image.type} cannot be resized to {builder.sizes(sizes)}")
    return sides


def _spans(builder: Builder, old: int, new: int) -> tuple[int, int]:
    """The lengths that correspond in the input and the result."""
    return (old - 1, new - 1) if builder.options.AlignCorners() and new > 1 else (old, new)


def _picked(builder: Builder, x: Value, axis: int, indices: Array) -> Value:
    """The slices at constant positions: as a view, if they only repeat or skip evenly."""
    count, extent = len(indices), fixed(x.shape[axis], "a resized axis")
    repeat, stride = max(count // extent, 1), max(extent // count, 1)
    first = int(indices[0])
    if np.array_equal(indices, np.arange(count) // repeat * stride + first):
        return remap_axis(builder, x, axis, count, lambda at: at // repeat * stride + first)
    return take(builder, x, constant(indices.astype(np.int32)), axis)


@operator("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(builder: Builder, x: Tensor, sizes: Tensor) -> Value:
    image, options = builder.read(x), builder.options
    for axis, (old, new) in enumerate(_sides(builder, image, sizes), 1):
        scale = np.divide(*_spans(builder, old, new), dtype=np.float32)
        places = (np.arange(new, dtype=np.float32) + 0.5 * options.HalfPixelCenters()) * scale
        nearest = away_from_zero(places) if options.AlignCorners() else np.floor(places)
        image = _picked(builder, image, axis, np.minimum(nearest, old - 1))
    return image


@operator("RESIZE_BILINEAR")
def resize_bilinear(builder: Builder, x: Tensor, sizes: Tensor) -> Value:
    """A quantized result keeps its input's scale. Signed types are exact until one last rounding,
    and uint8 is computed in f32."""
    image, is_signed = builder.read(x), x.dtype in (I8, I16)
    if x.dtype not in (F32, I8, I16, U8):
        raise Error(f"it is not supported for {x.dtype}")
    place = _fixed_neighbours if is_signed else _float_neighbours
    rows, columns = (place(builder, *side) for side in _sides(builder, image, sizes))
    if x.dtype is F32:
        return _blended(builder, _blended(builder, image, 1, rows), 2, columns)
    lines = [_picked(builder, image, 1, indices) for indices in rows[:2]]
    corners = [_picked(builder, line, 2, indices) for indices in columns[:2] for line in lines]
    down = along(builder, constant(rows.share), 1, 4)
    across = along(builder, constant(columns.share), 2, 4)
    mix = _mix_exactly if is_signed else _mix_in_floats
    return builder.elementwise(mix, down, across, *corners)


def _float_neighbours(builder: Builder, old: int, new: int) -> _Neighbours:
    scale = np.divide(*_spans(builder, old, new), dtype=np.float32)
    half = 0.5 * builder.options.HalfPixelCenters()
    places = (np.arange(new, dtype=np.float32) + half) * scale - half
    first, second = np.clip(np.floor(places), 0, old - 1), np.clip(np.ceil(places), 0, old - 1)
    return _Neighbours(first, second, places - first)


def _fixed_neighbours(builder: Builder, old: int, new: int) -> _Neighbours:
    (source, target), one = _spans(builder, old, new), 1 << _FRACTION_BITS
    scale = (source * one + target // 2) // target
    places = np.arange(new) * scale + (scale // 2 - one // 2) * builder.options.HalfPixelCenters()
    first, second = np.clip(places // one, 0, old - 1), np.clip(-(-places // one), 0, old - 1)
    return _Neighbours(first, second, np.where(first == second, 0, places % one).astype(np.int32))


def _blended(builder: Builder, x: Value, axis: int, neighbours: _Neighbours) -> Value:
    return builder.elementwise(
        lambda a, b, share: a * (1 - share) + b * share,
        *(_picked(builder, x, axis, indices) for indices in neighbours[:2]),
        along(builder, constant(neighbours.share), axis, 4),
    )


def _mix_exactly(down: Expr, across: Expr, *corners: Expr) -> Expr:
    def mix(a: Expr, b: Expr, share: Expr) -> Expr:
        return (a << _FRACTION_BITS) + (b - a) * cast(share, a.dtype)

    dtype = corners[0].dtype
    a, b, c, d = (cast(corner, I32) for corner in corners)
    left, right = (cast(mix(*ends, down), I32 if dtype is I8 else I64) for ends in ((a, b), (c, d)))
    return cast(shift_away_from_zero(mix(left, right, across), 2 * _FRACTION_BITS), dtype)


def _mix_in_floats(down: Expr, across: Expr, *corners: Expr) -> Expr:
    a, b, c, d = (cast(cast(corner, I32), F32) for corner in corners)
    up, back = 1 - down, 1 - across
    total = a * up * back + b * down * back + c * up * across + d * down * across
    return cast(cast(total + 0.5, I32), U8)


def _share_of(extent: Dim, parts: int, x: Value) -> Dim:
    if parts < 1 or as_dim(extent % parts) != 0:
        raise Error(f"{x.type} does not divide into blocks of {parts}")
    return as_dim(extent // parts)


@operator("DEPTH_TO_SPACE")
def depth_to_space(builder: Builder, x: Tensor) -> Value:
    image, block = builder.read(x), builder.options.BlockSize()
    batch, height, width, channels = image.shape
    depth = _share_of(_share_of(channels, block, image), block, image)
    blocks = builder.reshape(image, (batch, height, width, block, block, depth))
    spread = builder.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return builder.reshape(spread, (batch, height * block, width * block, depth))


@operator("SPACE_TO_DEPTH")
def space_to_depth(builder: Builder, x: Tensor) -> Value:
    image, block = builder.read(x), builder.options.BlockSize()
    batch, height, width, channels = image.shape
    rows, columns = _share_of(height, block, image), _share_of(width, block, image)
    blocks = builder.reshape(image, (batch, rows, block, columns, block, channels))
    stacked = builder.transpose(blocks, (0, 1, 3, 2, 4, 5))
    return builder.reshape(stacked, (batch, rows, columns, block * block * channels))


def _paired(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(builder: Builder, x: Tensor, block_shape: Tensor, widths: Tensor) -> Value:
    blocks, amounts = builder.known(block_shape), builder.known(widths)
    zero = const(builder.result.zero_point, x.dtype)
    value = builder.apply(
        ops.Pad((0, *amounts[::2], 0), (0, *amounts[1::2], 0), zero), builder.read(x)
    )
    batch, *extents, channels = value.shape
    counts = [_share_of(*side, value) for side in zip(extents, blocks, strict=True)]
    split = builder.reshape(value, (batch, *_paired(counts, blocks), channels))
    last = split.rank - 1
    moved = builder.transpose(split, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return builder.reshape(moved, (product(blocks) * batch, *counts, channels))


@operator("BATCH_TO_SPACE_ND")
def batch_to_space(builder: Builder, x: Tensor, block_shape: Tensor, crops: Tensor) -> Value:
    value, blocks, amounts = builder.read(x), builder.known(block_shape), builder.known(crops)
    (items, *counts, channels), rank = value.shape, len(blocks)
    batch = _share_of(items, math.prod(blocks), value)
    split = builder.reshape(value, (*blocks, batch, *counts, channels))
    order = [axis for at in range(rank) for axis in (rank + 1 + at, at)]
    extents = [count * block for count, block in zip(counts, blocks, strict=True)]
    moved = builder.transpose(split, (rank, *order, split.rank - 1))
    whole = builder.reshape(moved, (batch, *extents, channels))
    kept = [n - a - b for n, a, b in zip(extents, amounts[::2], amounts[1::2], strict=True)]
    if min(*amounts, *blocks, *map(least, kept)) < 0:
        raise Error(f"{whole.type} cannot be cropped by {amounts}")
    return builder.slice(whole, (batch, *kept, channels), (0, *amounts[::2], 0), [1] * whole.rank)
