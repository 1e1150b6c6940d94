"""Operators that only move elements. A quantized tensor keeps its scale through them."""

from __future__ import annotations

import numpy as np
import tflite

from rivloom.errors import Error
from rivloom.expr import const, least, product
from rivloom.expr.dtypes import U8
from rivloom.frontends.axes import (
    equal_parts,
    extended,
    fixed,
    flipped,
    resolve_axes,
    resolve_axis,
    split_axis,
    without,
)
from rivloom.frontends.lookup import with_axis
from rivloom.frontends.tflite.builder import Builder, operator
from rivloom.frontends.tflite.reader import Tensor, integers
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.quant.tables import away_from_zero, tabulated


@operator("RESHAPE")
def reshape(builder: Builder, x: Tensor, shape: Tensor | None = None) -> Value:
    value = builder.read(x)
    sizes = builder.sizes(shape) if shape else integers(builder.options.NewShapeAsNumpy())
    if min(map(least, sizes), default=0) < -1:
        raise Error(f"{list(sizes)} is not a shape")
    rest = product(size for size in sizes if size != -1)
    return builder.reshape(value, [value.type.size // rest if n == -1 else n for n in sizes])


@operator("SQUEEZE")
def squeeze(builder: Builder, x: Tensor) -> Value:
    value = builder.read(x)
    axes = [resolve_axis(a, value.rank) for a in integers(builder.options.SqueezeDimsAsNumpy())]
    axes = axes or [axis for axis, extent in enumerate(value.shape) if extent == 1]
    return builder.reshape(value, without(value.shape, axes))


@operator("EXPAND_DIMS")
def expand_dims(builder: Builder, x: Tensor, axis: Tensor) -> Value:
    value = builder.read(x)
    return with_axis(builder, value, resolve_axis(builder.known(axis)[0], value.rank + 1))


@operator("TRANSPOSE")
def transpose(builder: Builder, x: Tensor, order: Tensor) -> Value:
    value = builder.read(x)
    return builder.transpose(value, [resolve_axis(a, value.rank) for a in builder.known(order)])


@operator("PAD", "PADV2")
def pad(builder: Builder, x: Tensor, widths: Tensor, fill: Tensor | None = None) -> Value:
    value, amounts = builder.read(x), builder.known(widths)
    before, after, zero = tuple(amounts[::2]), tuple(amounts[1::2]), builder.result.zero_point
    element = const(builder.known(fill)[0] if fill else zero, x.dtype)
    if value.rank != 4 or any(before[::3] + after[::3]):
        return builder.apply(ops.Pad(before, after, element), value)
    image, op = builder.planar(value), ops.Pad((0, 0, *before[1:3]), (0, 0, *after[1:3]), element)
    builder.padded.pop(builder.result, None)
    if element.value == zero:
        builder.padded[builder.result] = image, op
    return builder.interleaved(builder.apply(op, image))


@operator("MIRROR_PAD")
def mirror_pad(builder: Builder, x: Tensor, widths: Tensor) -> Value:
    value, amounts = builder.read(x), builder.known(widths)
    edge = int(builder.options.Mode() == tflite.MirrorPadMode.SYMMETRIC)
    sides = list(zip(amounts[::2], value.shape, amounts[1::2], strict=True))
    if any(min(a, b) < 0 or max(a, b) >= least(extent) + edge for a, extent, b in sides):
        raise Error(f"{value.type} cannot be mirrored by {amounts}")
    return extended(builder, value, amounts[::2], amounts[1::2], "symmetric" if edge else "reflect")


@operator("BROADCAST_TO")
def broadcast_to(builder: Builder, x: Tensor, shape: Tensor) -> Value:
    return builder.broadcast(builder.read(x), builder.sizes(shape))


@operator("TILE")
def tile(builder: Builder, x: Tensor, multiples: Tensor) -> Value:
    value = builder.read(x)
    pairs = list(zip(builder.sizes(multiples), value.shape, strict=True))
    apart = builder.gather_by(value, lambda *at: at[1::2], [n for pair in pairs for n in pair])
    return builder.reshape(apart, [count * extent for count, extent in pairs])


@operator("REVERSE_V2")
def reverse(builder: Builder, x: Tensor, axes: Tensor) -> Value:
    value = builder.read(x)
    for axis in resolve_axes(builder.known(axes), value.rank):
        value = flipped(builder, value, axis)
    return value


def _of_one_scale(builder: Builder, inputs: tuple[Tensor, ...]) -> list[Value]:
    """The inputs in the result's scale. TFLite converts those of uint8 alone, and in f32."""
    result = builder.result

    def converted(x: Tensor) -> Value:
        is_quantized = x.is_quantized and result.is_quantized
        if not is_quantized or (x.scale, x.zero_point) == (result.scale, result.zero_point):
            return builder.read(x)
        if x.dtype is not U8 or builder.operation.kind == "PACK":
            raise Error("joining tensors of different scales is not supported")
        factor = np.float32(x.scale) * (1 / np.float32(result.scale))
        real = np.arange(256, dtype=np.float32) * factor - x.zero_point * factor
        table = np.clip(away_from_zero(real) + result.zero_point, 0, 255).astype(np.uint8)
        return builder.pointwise(lambda v: tabulated(builder, lambda _: constant(table), v), x)

    return list(map(converted, inputs))


@operator("CONCATENATION")
def concatenation(builder: Builder, *inputs: Tensor) -> Value:
    values = _of_one_scale(builder, inputs)
    axis = resolve_axis(builder.options.Axis(), values[0].rank)
    builder.require_no_activation()
    if {value.rank for value in values} != {4}:
        return builder.apply(ops.Concat(axis), *values)
    joined = builder.apply(ops.Concat((0, 2, 3, 1)[axis]), *map(builder.planar, values))
    return builder.interleaved(joined)


@operator("PACK")
def pack(builder: Builder, *inputs: Tensor) -> Value:
    values = _of_one_scale(builder, inputs)
    axis = resolve_axis(builder.options.Axis(), values[0].rank + 1)
    return builder.apply(ops.Concat(axis), *(with_axis(builder, x, axis) for x in values))


def _parts(builder: Builder, x: Value, axis: int) -> list[Value]:
    """Equal slices, one for each of the operation's outputs."""
    count = len(builder.operation.outputs)
    if fixed(x.shape[axis], "the axis") % count:
        raise Error(f"axis {axis} of {x.type} does not divide into {count} parts")
    return equal_parts(builder, x, axis, count)


@operator("SPLIT")
def split(builder: Builder, axis: Tensor, x: Tensor) -> list[Value]:
    value = builder.read(x)
    return _parts(builder, value, resolve_axis(builder.known(axis)[0], value.rank))


@operator("SPLIT_V")
def split_by_sizes(builder: Builder, x: Tensor, parts: Tensor, axis: Tensor) -> list[Value]:
    value, given = builder.read(x), builder.known(parts)
    at = resolve_axis(builder.known(axis)[0], value.rank)
    sizes = [value.shape[at] - sum(given) - 1 if size == -1 else size for size in given]
    if min(map(least, sizes)) < 0:
        raise Error(f"axis {at} of {value.type} cannot be split into {given}")
    return split_axis(builder, value, at, sizes)


@operator("UNPACK")
def unpack(builder: Builder, x: Tensor) -> list[Value]:
    value = builder.read(x)
    axis = resolve_axis(builder.options.Axis(), value.rank)
    rest = without(value.shape, [axis])
    return [builder.reshape(part, rest) for part in _parts(builder, value, axis)]
