"""Slices whose bounds are data. Their size is a computed dimension, at most the axis's own."""

from __future__ import annotations

from rivloom.expr import Expr, cast, maximum, minimum, select
from rivloom.expr.dtypes import I32, I64
from rivloom.frontends.axes import slice_axis
from rivloom.frontends.lookup import number, positions, take
from rivloom.frontends.onnx.builder import Builder
from rivloom.graph.ir import Value


def checked_count(builder: Builder, count: Value, x: Value, axis: int) -> Value:
    """0, 1, ... up to `count`. One that is negative or longer than the axis stops the program."""
    extent = x.shape[axis]
    beyond = number(extent + 1, I64)
    index = builder.elementwise(lambda n: select(n < 0, beyond, n), builder.reshape(count, ()))
    size = take(builder, positions(builder, extent + 1), index)
    return builder.keep_steered(positions(builder, extent), size)


def slice_by_data(
    builder: Builder, x: Value, axis: int, bounds: tuple[Value, Value], step: int
) -> Value:
    """`x[start:end:step]` along `axis`, for scalar `bounds` that are clamped as ONNX says."""
    extent, stride = x.shape[axis], min(abs(step), I32.limits[1])
    last = number(extent if step > 0 else extent - 1, I64)

    def position(bound: Value, lowest: int) -> Value:
        def clamped(index: Expr) -> Expr:
            index = cast(index, I64)
            counted = select(index < 0, index + number(extent, I64), index)
            return cast(minimum(maximum(counted, lowest), last), I32)

        return builder.elementwise(clamped, bound)

    def length(first: Expr, stop: Expr) -> Expr:
        distance = stop - first if step > 0 else first - stop
        return distance if stride == 1 else select(distance > 0, (distance - 1) / stride + 1, 0)

    first, stop = position(bounds[0], 0), position(bounds[1], 0 if step > 0 else -1)
    # Tensors that are cut by the same bounds get the same dimension, and so can be combined.
    key = (*(each if each.data is None else each.data.item() for each in bounds), extent, step)
    if key not in builder.slices:
        room = positions(builder, (extent + stride - 1) // stride)
        builder.slices[key] = builder.keep_steered(room, builder.elementwise(length, first, stop))
    kept = builder.slices[key]
    if step == 1 and first.data is not None and not first.data:
        return slice_axis(builder, x, axis, kept.shape[0], 0)
    signed = stride if step > 0 else -stride
    return take(builder, x, builder.elementwise(lambda a, at: a + at * signed, first, kept), axis)
