"""Operators that only move elements. A quantized tensor keeps its scale through them."""

from __future__ import annotations

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Dim, const, product
from rivloom.frontends.axes import fixed, resolve_axis, slice_axis
from rivloom.frontends.tflite.builder import ACTIVATIONS, Builder, operator
from rivloom.frontends.tflite.reader import Tensor, integers
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value


@operator("RESHAPE")
def reshape(builder: Builder, x: Tensor, shape: Tensor | None = None) -> Value:
    value = builder.read(x)
    sizes = builder.known(shape) if shape else integers(builder.options.NewShapeAsNumpy())
    if min(sizes, default=0) < -1:
        raise Error(f"{list(sizes)} is not a shape")
    rest = product(size for size in sizes if size != -1)
    return builder.reshape(value, [value.type.size // rest if n == -1 else n for n in sizes])


@operator("SQUEEZE")
def squeeze(builder: Builder, x: Tensor) -> Value:
    value = builder.read(x)
    axes = [resolve_axis(a, value.rank) for a in integers(builder.options.SqueezeDimsAsNumpy())]
    axes = axes or [axis for axis, extent in enumerate(value.shape) if extent == 1]
    return builder.reshape(value, [n for axis, n in enumerate(value.shape) if axis not in axes])


def _expanded(builder: Builder, x: Value, axis: int) -> Value:
    return builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@operator("EXPAND_DIMS")
def expand_dims(builder: Builder, x: Tensor, axis: Tensor) -> Value:
    value = builder.read(x)
    return _expanded(builder, value, resolve_axis(builder.known(axis)[0], value.rank + 1))


@operator("TRANSPOSE")
def transpose(builder: Builder, x: Tensor, order: Tensor) -> Value:
    value = builder.read(x)
    return builder.transpose(value, [resolve_axis(a, value.rank) for a in builder.known(order)])


@operator("SHAPE")
def shape(builder: Builder, x: Tensor) -> Value:
    sizes = [fixed(extent, "its input") for extent in builder.read(x).shape]
    return constant(np.array(sizes, builder.result.dtype.numpy))


@operator("PAD", "PADV2")
def pad(builder: Builder, x: Tensor, widths: Tensor, fill: Tensor | None = None) -> Value:
    value, amounts = builder.read(x), builder.known(widths)
    before, after, zero = tuple(amounts[::2]), tuple(amounts[1::2]), builder.result.zero_point
    element = const(builder.known(fill)[0] if fill else zero, x.dtype)
    if value.rank != 4 or any(before[::3] + after[::3]):
        return builder.apply(ops.Pad(before, after, element), value)
    image, op = builder.planar(value), ops.Pad((0, 0, *before[1:3]), (0, 0, *after[1:3]), element)
    if element.value == zero:
        builder.padded[builder.result] = image, op
    return builder.interleaved(builder.apply(op, image))


def _of_one_scale(builder: Builder, inputs: tuple[Tensor, ...]) -> list[Value]:
    if len({(x.scale, x.zero_point) for x in (*inputs, builder.result) if x.is_quantized}) > 1:
        raise Error("joining tensors of different scales is not supported")
    return [builder.read(x) for x in inputs]


@operator("CONCATENATION")
def concatenation(builder: Builder, *inputs: Tensor) -> Value:
    values = _of_one_scale(builder, inputs)
    axis = resolve_axis(builder.options.Axis(), values[0].rank)
    if builder.activation() != ACTIVATIONS["NONE"]:
        raise Error("a fused activation is not supported here")
    if {value.rank for value in values} != {4}:
        return builder.apply(ops.Concat(axis), *values)
    joined = builder.apply(ops.Concat((0, 2, 3, 1)[axis]), *map(builder.planar, values))
    return builder.interleaved(joined)


@operator("PACK")
def pack(builder: Builder, *inputs: Tensor) -> Value:
    values = _of_one_scale(builder, inputs)
    axis = resolve_axis(builder.options.Axis(), values[0].rank + 1)
    return builder.apply(ops.Concat(axis), *(_expanded(builder, x, axis) for x in values))


def _parts(builder: Builder, x: Value, axis: int) -> list[Value]:
    """Equal slices, one for each of the operation's outputs."""
    count = len(builder.operation.outputs)
    size, rest = divmod(fixed(x.shape[axis], "the axis"), count)
    if rest:
        raise Error(f"axis {axis} of {x.type} does not divide into {count} parts")
    return [slice_axis(builder, x, axis, size, part * size) for part in range(count)]


@operator("SPLIT")
def split(builder: Builder, axis: Tensor, x: Tensor) -> list[Value]:
    value = builder.read(x)
    return _parts(builder, value, resolve_axis(builder.known(axis)[0], value.rank))


@operator("UNPACK")
def unpack(builder: Builder, x: Tensor) -> list[Value]:
    value = builder.read(x)
    axis = resolve_axis(builder.options.Axis(), value.rank)
    rest = value.shape[:axis] + value.shape[axis + 1 :]
    return [builder.reshape(part, rest) for part in _parts(builder, value, axis)]


@operator("STRIDED_SLICE")
def strided_slice(
    builder: Builder, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor
) -> Value:
    value, options = builder.read(x), builder.options
    if options.EllipsisMask() or options.NewAxisMask() or options.Offset():
        raise Error("ellipsis_mask, new_axis_mask and offset are not supported")
    kept: list[Dim] = []
    bounds = list(zip(*map(builder.known, (begin, end, strides)), strict=True))
    for axis, (start, stop, step) in enumerate(bounds):
        start = None if options.BeginMask() >> axis & 1 else start
        stop = None if options.EndMask() >> axis & 1 else stop
        if options.ShrinkAxisMask() >> axis & 1:
            position = range(fixed(value.shape[axis], "a sliced axis"))[start or 0]
            value = slice_axis(builder, value, axis, 1, position)
            continue
        if (start, stop, step) != (None, None, 1):
            taken = range(fixed(value.shape[axis], "a sliced axis"))[start:stop:step]
            value = slice_axis(builder, value, axis, len(taken), taken.start, step)
        kept.append(value.shape[axis])
    return builder.reshape(value, (*kept, *value.shape[len(bounds) :]))
