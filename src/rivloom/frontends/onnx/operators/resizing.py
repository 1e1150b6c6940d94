"""Resizing, one axis at a time. But for crops, the elements to blend are found at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rivloom.errors import Error
from rivloom.expr import Array, Dim, DType, Expr, as_dim, cast, greatest, select
from rivloom.expr.dtypes import BOOL, F32, F64
from rivloom.frontends.axes import along, fixed, one_each, remap_axis, resolve_axes
from rivloom.frontends.lookup import component, number, positions, take, total_of
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.interpolation import (
    Mode,
    ceiling_index,
    clamped,
    floor_index,
    taps_at,
    weighted,
)
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.registry import Dims, Floats, Ints, operator
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
AspectPolicy = Literal["stretch", "not_larger", "not_smaller"]

_LONGEST_AXIS = 1 << 20
_MOST_WEIGHTS = 1 << 24
_MOST_SEPARATE_TAPS = 8
"""Antialiasing can take thousands, which are gathered together and summed."""
_ROUNDINGS: dict[Rounding, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RUN_TIME_ROUNDINGS: dict[Rounding, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda position: ceiling_index(position - 0.5),
    "round_prefer_ceil": lambda position: floor_index(position + 0.5),
    "floor": floor_index,
    "ceil": ceiling_index,
}


@dataclass(frozen=True)
class _Method:
    mode: Mode
    coordinates: Coordinates
    rounding: Rounding
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. `scale` need not be the ratio of the sizes, which are whole."""

    axis: int
    size: Dim
    scale: float


@operator("Resize", since=11)
def resize(
    builder: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Floats | None = None,
    sizes: Dims | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: AspectPolicy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    if bool(scales) == bool(sizes):
        raise Error("it needs exactly one of 'scales' and 'sizes'")
    resized = resolve_axes(axes, x.rank)
    if sizes:
        stretches = _to_sizes(x, resized, sizes, keep_aspect_ratio_policy)
    else:
        stretches = _by_scales(x, resized, scales or ())
    options = cubic_coeff_a, bool(exclude_outside), bool(antialias)
    method = _Method(mode, coordinate_transformation_mode, nearest_mode, *options)
    if method.coordinates != "tf_crop_and_resize":
        return _resample(builder, x, stretches, method)
    if roi is None or roi.shape != (2 * len(resized),):
        raise Error("its input 'roi' must hold a start and an end for each resized axis")
    if antialias or exclude_outside:
        raise Error("'antialias' and 'exclude_outside' are not supported with 'tf_crop_and_resize'")
    return _crop(builder, x, widened(builder, roi), stretches, method, extrapolation_value)


@operator("Resize", since=10)
@operator("Upsample", since=7)
def upsample(
    builder: Builder, x: Value, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Value:
    for stretch in _by_scales(x, range(x.rank), scales):
        method = _Method(mode, "asymmetric", "floor" if stretch.scale >= 1 else "ceil")
        x = _resample(builder, x, [stretch], method)
    return x


def _by_scales(x: Value, axes: Sequence[int], scales: Floats) -> list[_Stretch]:
    stretches = []
    for axis, scale in zip(axes, one_each("scales", scales, len(axes)), strict=True):
        if not 0 < scale < math.inf:
            raise Error(f"a scale must be positive, not {scale}")
        extent = x.shape[axis]
        if scale % 1:  # rounded to f32 as the scale was, so that 10 times 0.7 makes 7
            size: Dim = int(np.float32(fixed(extent, "an axis scaled by a fraction") * scale))
        else:
            size = as_dim(extent * int(scale))
        stretches.append(_Stretch(axis, size, scale))
    return stretches


def _to_sizes(x: Value, axes: Sequence[int], sizes: Dims, policy: AspectPolicy) -> list[_Stretch]:
    stretches = []
    for axis, size in zip(axes, one_each("sizes", sizes, len(axes)), strict=True):
        extent = x.shape[axis]
        scale = greatest(size) / greatest(extent)
        if size != as_dim(extent * int(scale)):
            scale = fixed(size, "a resized axis") / fixed(extent, "a resized axis")
        stretches.append(_Stretch(axis, size, scale))
    if policy == "stretch":
        return stretches
    scale = (min if policy == "not_larger" else max)(stretch.scale for stretch in stretches)
    extents = (fixed(x.shape[axis], "a resized axis") for axis in axes)
    return [_Stretch(a, int(e * scale + 0.5), scale) for a, e in zip(axes, extents, strict=True)]


def _resample(builder: Builder, x: Value, stretches: Sequence[_Stretch], method: _Method) -> Value:
    for stretch in stretches:
        if stretch.scale == 1:
            continue
        if not 0 < greatest(stretch.size) <= _LONGEST_AXIS:
            raise Error(f"a resized axis has 1 to {_LONGEST_AXIS:,} elements, not {stretch.size}")
        x = (_nearest if method.mode == "nearest" else _blend)(builder, x, stretch, method)
    return x


def _crop(
    builder: Builder,
    x: Value,
    roi: Value,
    stretches: Sequence[_Stretch],
    method: _Method,
    fill: float,
) -> Value:
    """The region is data, so positions and weights are worked out as the program runs."""
    if method.mode != "nearest" and not x.dtype.is_float:
        raise Error(f"mode {method.mode!r} is not supported for tensors of {x.dtype}")
    y, inside = widened(builder, x), builder.scalar(1, BOOL)
    for at, stretch in enumerate(stretches):
        ends = [component(builder, roi, 0, at + offset) for offset in (0, len(stretches))]
        last = cast(number(x.shape[stretch.axis] - 1), roi.dtype)
        position = _crop_positions(builder, ends, last, stretch.size)
        y = _sample_axis(builder, y, stretch.axis, position, method)
        inside = builder.elementwise(
            lambda so_far, a, last=last: so_far & (a >= 0) & (a <= last),
            inside,
            along(builder, position, stretch.axis, x.rank),
        )
    return convert(
        builder, builder.elementwise(lambda m, a: select(m, a, fill), inside, y), x.dtype
    )


def _crop_positions(builder: Builder, ends: Sequence[Value], last: Expr, size: Dim) -> Value:
    def position(start: Expr, end: Expr, at: Expr) -> Expr:
        if fixed(size, "a cropped axis") == 1:
            return (start + end) * 0.5 * last
        steps = cast(number(size - 1), last.dtype)
        return start * last + cast(at, last.dtype) * (end - start) * last / steps

    return builder.elementwise(position, *ends, positions(builder, size))


def _sample_axis(builder: Builder, x: Value, axis: int, position: Value, method: _Method) -> Value:
    extent = x.shape[axis]
    if method.mode == "nearest":
        rounded = _RUN_TIME_ROUNDINGS[method.rounding]
        indices = builder.elementwise(lambda at: clamped(rounded(at), number(extent)), position)
        return take(builder, x, indices, axis)
    taps = taps_at(builder, position, extent, method.mode, clamped, method.cubic_coefficient)
    weights = builder.reshape(taps.weights, taps.weights.shape + (1,) * (x.rank - axis - 1))
    neighbours = take(builder, x, taps.indices, axis)
    terms = builder.elementwise(weighted, neighbours, convert(builder, weights, x.dtype))
    return total_of(builder, "add", terms, [axis])


def _positions(
    extent: int, size: int, scale: float, coordinates: Coordinates, real: DType = F64
) -> Array:
    """Where each element of the result lies on the input's axis."""
    at: NDArray[np.floating] = np.arange(size, dtype=real.numpy)
    match coordinates:
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (extent - 1) / max(size - 1, 1)
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "half_pixel_symmetric":
            return (extent - size / scale) / 2 + (at + 0.5) / scale - 0.5
        case "pytorch_half_pixel" if size == 1:
            return at
    return (at + 0.5) / scale - 0.5


def _nearest(builder: Builder, x: Value, stretch: _Stretch, method: _Method) -> Value:
    axis, extent, size = stretch.axis, greatest(x.shape[stretch.axis]), greatest(stretch.size)
    # A scale such as 1.6 is stored as an f32, and only an f32 quotient puts 8 / 1.6 back at 5.
    # Both that and the margin for a tie are as in onnxruntime.
    positions = _positions(extent, size, stretch.scale, method.coordinates, F32)
    halves = np.floor(positions) + 0.5
    positions = np.where(np.abs(positions - halves) < 1e-6, halves, positions)
    indices = _ROUNDINGS[method.rounding](positions).clip(0, extent - 1).astype(np.int32)
    repeats = max(int(stretch.scale), 1)
    # Only align_corners moves an element's position when the axis gets shorter than its greatest.
    holds_throughout = isinstance(stretch.size, int) or method.coordinates != "align_corners"
    if holds_throughout and np.array_equal(indices, np.arange(size) // repeats):
        return remap_axis(builder, x, axis, stretch.size, lambda at: at // repeats)
    fixed(stretch.size, "an axis resized in this way")
    return take(builder, x, constant(indices), axis)


def _blend(builder: Builder, x: Value, stretch: _Stretch, method: _Method) -> Value:
    if not x.dtype.is_float:
        raise Error(f"mode {method.mode!r} is not supported for tensors of {x.dtype}")
    axis, size = stretch.axis, fixed(stretch.size, "an interpolated axis")
    indices, weights = _taps(greatest(x.shape[axis]), size, stretch.scale, method)
    if len(indices) > _MOST_SEPARATE_TAPS:
        shares = constant(weights.reshape(weights.shape + (1,) * (x.rank - axis - 1)))
        neighbours = take(builder, widened(builder, x), constant(indices), axis)
        products = builder.elementwise(
            weighted, neighbours, convert(builder, shares, neighbours.dtype)
        )
        return convert(builder, total_of(builder, "add", products, [axis]), x.dtype)
    terms = [
        builder.elementwise(
            lambda a, weight: a * weight,
            take(builder, x, constant(tap), axis),
            along(builder, constant(share.astype(x.dtype.numpy)), axis, x.rank),
        )
        for tap, share in zip(indices, weights, strict=True)
        if share.any()
    ]
    return builder.elementwise(lambda *parts: reduce(lambda a, b: a + b, parts), *terms)


def _taps(extent: int, size: int, scale: float, method: _Method) -> tuple[Array, Array]:
    """The indices and weights of the neighbours of each result element, shaped (taps, size)."""
    positions = _positions(extent, size, scale, method.coordinates)
    narrowing = min(scale, 1) if method.antialias else 1
    reach = math.ceil((1 if method.mode == "linear" else 2) / narrowing)
    if 2 * reach * size > _MOST_WEIGHTS:
        raise Error(f"interpolating {extent:,} elements to {size:,} takes over 2**24 weights")
    indices = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - positions) * narrowing
    if method.mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:  # Keys' cubic convolution kernel
        a = method.cubic_coefficient
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (distance - 1) * (distance - 2) ** 2
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if method.exclude_outside:
        weights = weights * ((indices >= 0) & (indices < extent))
    return indices.clip(0, extent - 1).astype(np.int32), weights / weights.sum(axis=0)
