"""Colour conversion and normalization of images."""

from __future__ import annotations

from typing import Literal

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Expr, cast, fma, maximum, minimum
from rivloom.expr.dtypes import F32, I32, U8
from rivloom.frontends.axes import fixed, remap_axis, slice_axis
from rivloom.frontends.lookup import take
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.domains.images import IMAGE, as_batch, as_byte, like
from rivloom.frontends.onnx.registry import Floats, own_operator
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value

Source = Literal["rgb", "bgr", "rgba", "bgra", "gray", "nv12", "nv21", "i420", "yuyv", "uyvy"]

_RED, _BLUE = 0.299, 0.114
_GREEN = 1 - _RED - _BLUE
"""Each colour's share of the luma, in ITU-R BT.601."""
_LUMA_STEPS, _CHROMA_STEPS, _BLACK, _NEUTRAL = 219, 224, 16, 128
_BITS = 16
_CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "yuyv": 2, "uyvy": 2}


@own_operator(IMAGE, "ConvertColor")
def convert_color(
    builder: Builder,
    image: Value,
    *,
    source: Source,
    to: Literal["rgb", "bgr", "gray"] = "rgb",
    full_range: bool = False,
) -> Value:
    x = as_batch(builder, image)
    if x.shape[3] != (channels := _CHANNELS.get(source, 1)):
        raise Error(f"{source} has {channels} channel(s) along its last axis, unlike {image.type}")
    if source == "gray":
        x = builder.broadcast(x, (*x.shape[:3], 1 if to == "gray" else 3))
    elif source.startswith(("rgb", "bgr")):
        is_alike = source.startswith("rgb" if to == "gray" else to)
        x = remap_axis(builder, x, 3, 3, lambda at: at if is_alike else 2 - at)
        if to == "gray":
            x = builder.elementwise(_luma, *(slice_axis(builder, x, 3, 1, at) for at in range(3)))
    else:
        planes = _planes(builder, x, source)
        x = planes[0] if to == "gray" else _colours(builder, planes, to, full_range)
    shape = x.shape if image.rank == 4 else x.shape[1 : 3 if to == "gray" else 4]
    return builder.reshape(x, shape)


def _luma(*colours: Expr) -> Expr:
    if colours[0].dtype is not U8:
        return colours[0] * _RED + colours[1] * _GREEN + colours[2] * _BLUE
    red, green, blue = (cast(colour, I32) for colour in colours)
    of_red, of_blue = (round(share * (1 << _BITS)) for share in (_RED, _BLUE))
    return as_byte(red * of_red + green * ((1 << _BITS) - of_red - of_blue) + blue * of_blue, _BITS)


def _planes(builder: Builder, x: Value, source: Source) -> list[Value]:
    """Y, U and V, each with an element for every pixel."""
    images, lines, width = x.shape[0], *(fixed(size, "a YUV image") for size in x.shape[1:3])
    is_packed = source in ("yuyv", "uyvy")
    if x.dtype is not U8 or width % 2 or (lines % 3 and not is_packed):
        shape = "[H, W, 2] with W even" if is_packed else "[H * 3 / 2, W] with H and W even"
        raise Error(f"{source} is uint8{shape}, unlike {lines} lines of {width} {x.dtype}")
    height = lines if is_packed else lines * 2 // 3
    flat, area = builder.reshape(x, (images, lines * width * x.shape[3])), height * width

    def offset(plane: int, line: Expr, column: Expr) -> Expr:
        if is_packed:
            luma = source.index("y")
            within = column // 2 * 4 + source.index("yuv"[plane]) if plane else column * 2 + luma
            return line * width * 2 + within
        if not plane:
            return line * width + column
        if source == "i420":
            return area + (plane - 1) * area // 4 + line * (width // 2) + column // 2
        return (
            area + line * width + column // 2 * 2 + (plane - 1 if source == "nv12" else 2 - plane)
        )

    luma, *chroma = (
        builder.gather_by(
            flat, lambda n, y, x, _, at=at: (n, offset(at, y, x)), (images, n, width, 1)
        )
        for at, n in enumerate([height, *[height if is_packed else height // 2] * 2])
    )
    if not is_packed:  # through a table, so that both lines read one copy
        chroma = [
            take(builder, plane, constant(np.arange(height, dtype=np.int32) // 2), 1)
            for plane in chroma
        ]
    return [luma, *chroma]


def _colours(builder: Builder, planes: list[Value], to: str, full_range: bool) -> Value:
    luma_steps, chroma_steps, black = (
        (255, 255, 0) if full_range else (_LUMA_STEPS, _CHROMA_STEPS, _BLACK)
    )
    blue, red = 2 * (1 - _BLUE), 2 * (1 - _RED)
    gains = np.array([[0, -blue * _BLUE / _GREEN, blue], [red, -red * _RED / _GREEN, 0]])
    gains = np.rint(gains[:, :: 1 if to == "rgb" else -1] * 255 / chroma_steps * (1 << _BITS))

    def colour(y: Expr, u: Expr, v: Expr, of_u: Expr, of_v: Expr) -> Expr:
        total = maximum(cast(y, I32) - black, 0) * round(255 / luma_steps * (1 << _BITS))
        total += (cast(u, I32) - _NEUTRAL) * of_u + (cast(v, I32) - _NEUTRAL) * of_v
        return as_byte(minimum(maximum(total, 0), 255 << _BITS), _BITS)

    return builder.elementwise(colour, *planes, *map(constant, gains.astype(np.int32)))


@own_operator(IMAGE, "Normalize")
def normalize(
    builder: Builder,
    image: Value,
    *,
    mean: Floats = (0,),
    std: Floats = (1,),
    scale: float | None = None,
) -> Value:
    x = as_batch(builder, image)
    for role, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, x.shape[3]):
            raise Error(
                f"{role!r} has {len(values)} values, and {image.type} {x.shape[3]} channel(s)"
            )
    if 0 in std:
        raise Error("'std' holds a zero")
    if scale is None:
        scale = 1 / 255 if x.dtype is U8 else 1
    gain, offset = (
        constant(np.divide(each, std).astype("f4")) for each in (scale, np.negative(mean))
    )
    return like(
        builder,
        builder.elementwise(lambda a, g, o: fma(cast(a, F32), g, o), x, gain, offset),
        image,
    )
