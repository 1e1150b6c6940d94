"""What the image operators share. An image is laid out as a camera or OpenCV gives it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Dim, Expr, cast
from rivloom.expr.dtypes import F32, I32, U8
from rivloom.frontends.axes import PadMode
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.graph.ir import Value

IMAGE = "rivloom.image"

Border = Literal["constant", "replicate", "reflect", "reflect_101"]
BORDERS: dict[Border, PadMode] = {
    "constant": "constant",
    "replicate": "edge",
    "reflect": "symmetric",
    "reflect_101": "reflect",
}


def as_batch(builder: Builder, image: Value) -> Value:
    """Shaped (images, height, width, channels), as bytes or as f32."""
    if not 2 <= image.rank <= 4 or 0 in image.shape:
        raise Error(f"an image is [H, W], [H, W, C] or [N, H, W, C], and not {image.type}")
    shape = (*image.shape, 1) if image.rank == 2 else image.shape
    pixels = image if image.dtype is U8 else convert(builder, image, F32)
    return builder.reshape(pixels, (1,) * (4 - len(shape)) + shape)


def like(builder: Builder, batch: Value, image: Value) -> Value:
    """The inverse of `as_batch`, for a result that has `image`'s axes."""
    shape: Sequence[Dim] = batch.shape if image.rank == 4 else batch.shape[1 : 1 + image.rank]
    return builder.reshape(batch, shape)


def as_byte(fixed_point: Expr, bits: int) -> Expr:
    """Rounded, with halves going up. It must be in range."""
    return cast((fixed_point + (1 << bits - 1)) >> bits, U8)


def blended(corners: Sequence[Expr], down: Expr, along: Expr, bits: int) -> Expr:
    """Bilinear interpolation between four pixels, line by line. For bytes the two shares are
    integers of so many bits, which makes the result the same on every machine."""
    if corners[0].dtype is not U8:
        upper, lower = (a + (b - a) * along for a, b in (corners[:2], corners[2:]))
        return upper + (lower - upper) * down
    wide = [cast(corner, I32) for corner in corners]
    upper, lower = (a * (1 << bits) + (b - a) * along for a, b in (wide[:2], wide[2:]))
    return as_byte(upper * (1 << bits) + (lower - upper) * down, 2 * bits)
