"""Cropping, resizing and rotating images. Bytes stay bytes, and anything else becomes f32."""

from __future__ import annotations

import math
from itertools import product
from typing import Literal

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array, Dim, Expr, cast, least, maximum, minimum
from rivloom.expr.dtypes import F32, I32, U8
from rivloom.frontends.axes import PadMode, along, fixed, one_each, slice_axis, source_in_padding
from rivloom.frontends.lookup import take
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.domains.images import BORDERS, IMAGE, Border, as_batch, blended, like
from rivloom.frontends.onnx.operators.indexing import pad
from rivloom.frontends.onnx.registry import Floats, Ints, own_operator
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value, axes_of

Interpolation = Literal["nearest", "bilinear"]

LONGEST_SIDE = 1 << 15
_SHARE_BITS = 11
"""Two such shares and a byte fit an i32."""
_POSITION_BITS = 30


def _sides(role: str, size: Ints) -> Ints:
    if not all(1 <= side <= LONGEST_SIDE for side in one_each(role, size, 2)):
        raise Error(f"{role!r} is a height and a width from 1 to {LONGEST_SIDE:,}: {list(size)}")
    return size


@own_operator(IMAGE, "Crop")
def crop(builder: Builder, image: Value, *, size: Ints, origin: Ints | None = None) -> Value:
    x, (height, width) = as_batch(builder, image), _sides("size", size)
    centred = [(extent - side) // 2 for extent, side in zip(x.shape[1:], size, strict=False)]
    top, left = centred if origin is None else one_each("origin", origin, 2)
    before = (0, 0) if origin is None else (top, left)
    spare = *before, x.shape[1] - before[0] - height, x.shape[2] - before[1] - width
    if min(map(least, spare)) < 0:
        raise Error(f"{height}x{width} pixels from ({top}, {left}) on do not fit in {image.type}")
    x = slice_axis(builder, slice_axis(builder, x, 1, height, top), 2, width, left)
    return like(builder, x, image)


@own_operator(IMAGE, "Resize")
def resize(
    builder: Builder, image: Value, *, size: Ints, mode: Interpolation = "bilinear"
) -> Value:
    x = as_batch(builder, image)
    sides = [
        (fixed(n, "a resized image"), m)
        for n, m in zip(x.shape[1:], _sides("size", size), strict=False)
    ]
    if mode == "nearest":
        for axis, (before, after) in enumerate(sides, 1):
            step = 1 / (after / before)  # rounded as OpenCV's is, which decides between two pixels
            x = _lines(builder, x, axis, (np.arange(after) * step).astype(np.int64))
        return like(builder, x, image)
    pairs, shares = [x], []
    for axis, (before, after) in enumerate(sides, 1):
        centres = ((np.arange(after) + 0.5) * before / after - 0.5).clip(0, before - 1)
        starts = max(before - 1, 1)
        first = np.minimum(centres.astype(np.int32), starts - 1)
        table = constant(first)  # one for both neighbours, which then share its load
        shifted = (
            slice_axis(builder, y, axis, starts, by) for y in pairs for by in (0, before - starts)
        )
        pairs = [take(builder, y, table, axis) for y in shifted]
        share = centres - first
        share = (
            np.rint(share * (1 << _SHARE_BITS)).astype("i4")
            if x.dtype is U8
            else share.astype("f4")
        )
        shares.append(along(builder, constant(share), axis, 4))
    resized = builder.elementwise(
        lambda *a: blended(a[:4], a[4], a[5], _SHARE_BITS), *pairs, *shares
    )
    return like(builder, resized, image)


def _lines(builder: Builder, x: Value, axis: int, positions: Array) -> Value:
    step = int(positions[1]) if len(positions) > 1 else 1
    if step and np.array_equal(positions, np.arange(len(positions)) * step):
        return slice_axis(builder, x, axis, len(positions), 0, step)
    return take(builder, x, constant(positions.astype(np.int32)), axis)


@own_operator(IMAGE, "Rotate")
def rotate(
    builder: Builder,
    image: Value,
    *,
    angle: float,
    center: Floats | None = None,
    expand: bool = False,
    mode: Interpolation = "bilinear",
    border: Border = "constant",
    value: float = 0,
) -> Value:
    """Positions are computed as the program runs: a table of them would outweigh the image."""
    x = as_batch(builder, image)
    sides = np.array(_sides("image", tuple(fixed(n, "a rotated image") for n in x.shape[1:3])))
    if expand and center is not None:
        raise Error("with 'expand' the image turns about its middle. Leave out 'center'.")
    cos, sin = (round(f(math.radians(angle % 360)), 15) for f in (math.cos, math.sin))
    turn = np.array([[cos, sin], [-sin, cos]])
    size = np.ceil(np.abs(turn) @ sides - 1e-6).astype(int) if expand else sides
    pivot = (sides - 1) / 2 if center is None else np.array(one_each("center", center, 2))
    mapping = np.column_stack([turn, pivot - turn @ ((size - 1) / 2 if expand else pivot)])
    shape = (x.shape[0], *size.tolist(), x.shape[3])
    is_whole = np.array_equal(mapping, np.rint(mapping))
    reach = np.abs(mapping) @ [*size, 1] + 4 * sides
    bits = 0 if is_whole else _POSITION_BITS - int(reach.max()).bit_length()
    if bits < _SHARE_BITS and not is_whole:
        raise Error(f"'center' lies too far outside the image: {list(center or ())}")
    _, line, column, _ = axes_of(shape)
    rows = np.rint(mapping * (1 << bits)).astype(int).tolist()
    positions = [line * a + column * b + c for a, b, c in rows]
    sampler = _Sampler(builder, x, shape, BORDERS[border], value)
    if mode == "nearest" or is_whole:
        return like(
            builder, sampler.at([(p + (1 << bits) // 2) // (1 << bits) for p in positions]), image
        )
    top, left = (position // (1 << bits) for position in positions)
    corners = [sampler.at([top + down, left + right]) for down, right in product((0, 1), repeat=2)]
    down, right = (_share(position, bits, x.dtype is U8) for position in positions)
    return like(
        builder,
        builder.elementwise(lambda *a: blended(a, down, right, _SHARE_BITS), *corners),
        image,
    )


def _share(position: Expr, bits: int, is_fixed_point: bool) -> Expr:
    fraction = cast(position, I32) & (1 << bits) - 1
    return fraction >> bits - _SHARE_BITS if is_fixed_point else cast(fraction, F32) * 0.5**bits


class _Sampler:
    """Reads an image at whole positions, which may lie beyond its border."""

    def __init__(
        self, builder: Builder, x: Value, shape: tuple[Dim, ...], mode: PadMode, value: float
    ) -> None:
        self._builder, self._x, self._shape, self._mode = builder, x, shape, mode
        if x.dtype is U8 and value not in range(256):
            raise Error(f"'value' is {value}, which is not a byte")
        self._framed = x
        if mode == "constant":
            self._framed = pad(builder, x, (1,) * 4, builder.scalar(value, x.dtype), (1, 2))

    def at(self, positions: list[Expr]) -> Value:
        sides = list(zip(positions, self._x.shape[1:3], strict=True))
        source, index = self._x, positions
        if any(least(position) < 0 or least(side - position) < 1 for position, side in sides):
            source, index = self._framed, [self._inside(*each) for each in sides]
        return self._builder.gather_by(source, lambda n, _, __, c: (n, *index, c), self._shape)

    def _inside(self, position: Expr, side: Dim) -> Expr:
        if self._mode == "constant":
            return minimum(maximum(position + 1, 0), side + 1)
        return source_in_padding(position, side, self._mode)
