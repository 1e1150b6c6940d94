"""Reading and writing a tensor at positions that the data gives."""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.errors import Error
from rivloom.expr import (
    Dim,
    DType,
    Expr,
    as_index,
    cast,
    ceildiv,
    equal,
    greatest,
    maximum,
    product,
    select,
)
from rivloom.expr.dtypes import I32, I64
from rivloom.frontends.axes import along, fixed, slice_axis, without
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Value
from rivloom.graph.views import strides_of


def number(extent: Dim, dtype: DType = I32) -> Expr:
    """A size, as an operand of arithmetic on elements."""
    return cast(as_index(extent), dtype)


def size_of(builder: GraphBuilder, extent: Dim) -> Value:
    """A size, as a scalar tensor."""
    return builder.generate(lambda: number(extent), ())


def filled(builder: GraphBuilder, value: float, dtype: DType, shape: Sequence[Dim]) -> Value:
    return builder.broadcast(builder.scalar(value, dtype), shape)


def positions(builder: GraphBuilder, extent: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2, ..., shaped to broadcast along `axis` of a tensor of `rank` axes."""
    return along(builder, builder.generate(number, [extent]), axis, rank)


def counted(builder: GraphBuilder, start: Dim, stop: Dim, step: int, dtype: DType) -> Value:
    """Python's `range`, as a vector."""
    length = maximum(ceildiv(stop - start if step > 0 else start - stop, abs(step)), 0)
    return builder.generate(lambda at: cast(at * step + start, dtype), [length])


def grid_of(builder: GraphBuilder, shape: Sequence[Dim]) -> list[Value]:
    """The positions along each axis of `shape`."""
    return [positions(builder, extent, axis, len(shape)) for axis, extent in enumerate(shape)]


def component(builder: GraphBuilder, x: Value, axis: int, position: Dim) -> Value:
    """One slice, without the axis."""
    return builder.reshape(slice_axis(builder, x, axis, 1, position), without(x.shape, [axis]))


def with_axis(builder: GraphBuilder, x: Value, axis: int) -> Value:
    """`x` with a new axis of one element."""
    return builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def move_axis(builder: GraphBuilder, x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return builder.transpose(x, order)


def stack(builder: GraphBuilder, parts: Sequence[Value], axis: int) -> Value:
    slices = [with_axis(builder, part, axis) for part in parts]
    return builder.apply(ops.Concat(axis), *slices) if len(slices) > 1 else slices[0]


def total_of(builder: GraphBuilder, combine: str, x: Value, axes: Sequence[int]) -> Value:
    """A reduction that drops its axes."""
    return builder.reshape(builder.reduce(combine, x, axes), without(x.shape, axes))


def take(builder: GraphBuilder, x: Value, indices: Value, axis: int = 0) -> Value:
    return builder.apply(ops.Gather(axis), x, indices)


def require_inside(x: Value, indices: Value, axis: int, *, from_end: bool) -> None:
    """Checks indices that are constant. With `from_end`, they may be negative."""
    if indices.data is not None:
        extent = greatest(x.shape[axis])
        outside = (indices.data < (-extent if from_end else 0)) | (indices.data >= extent)
        if outside.any():
            raise Error(f"index {indices.data[outside][0]} lies outside axis {axis} of {x.type}")


def put(builder: GraphBuilder, x: Value, index: Value, row: Value) -> Value:
    """`x` with one slice of its first axis replaced."""
    return builder.apply(
        ops.Scatter(), x, builder.reshape(index, [1]), with_axis(builder, row, axis=0)
    )


def flat_index(builder: GraphBuilder, subscripts: Sequence[Value], extents: Sequence[Dim]) -> Value:
    """The row-major offsets of `subscripts`, which broadcast against each other.

    Each subscript looks its share up in a table. That counts negative ones from the end, and stops
    the program at one that is outside its own axis, even if the sum would be inside the tensor.
    """
    if len(subscripts) == 1:
        return subscripts[0]
    dtype = I32 if greatest(product(extents)) <= I32.limits[1] else I64
    total = builder.scalar(0, dtype)
    strides = strides_of(tuple(extents))
    for subscript, extent, stride in zip(subscripts, extents, strides, strict=True):
        shares = builder.generate(lambda at, step=stride: cast(at * step, dtype), [extent])
        total = builder.elementwise(lambda a, b: a + b, total, take(builder, shares, subscript))
    return total


def subscripts_in(builder: GraphBuilder, indices: Value, lengths: range) -> list[Value]:
    """Those that lie along the last axis, whose size must be among `lengths`."""
    length = fixed(indices.shape[-1], "the subscripts") if indices.rank else -1
    if length not in lengths:
        raise Error(f"{indices.type} does not hold tuples of {lengths.start} to {lengths.stop - 1}")
    return [component(builder, indices, indices.rank - 1, at) for at in range(length)]


def rows_of(builder: GraphBuilder, x: Value, axes: int) -> Value:
    """`x` with its first `axes` axes as one."""
    return builder.reshape(x, (product(x.shape[:axes]), *x.shape[axes:]))


def take_at(builder: GraphBuilder, x: Value, subscripts: Sequence[Value]) -> Value:
    """NumPy's `x[subscripts]`."""
    axes = len(subscripts)
    return take(builder, rows_of(builder, x, axes), flat_index(builder, subscripts, x.shape[:axes]))


def take_along(builder: GraphBuilder, x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take_along_axis`."""
    subscripts = grid_of(builder, indices.shape)
    subscripts[axis] = indices
    return take_at(builder, x, subscripts)


def first_true(builder: GraphBuilder, mask: Value, axis: int) -> Value:
    """The first position along `axis` where `mask` holds, or the axis's size. The axis remains."""
    extent = mask.shape[axis]
    at = positions(builder, extent, axis, mask.rank)
    candidates = builder.elementwise(lambda m, i: select(m, i, number(extent)), mask, at)
    return builder.reduce("min", candidates, [axis])


def position_of(
    builder: GraphBuilder, combine: str, x: Value, axis: int, last: bool = False
) -> Value:
    """The first or last position of the "max" or "min" along an axis, which remains."""
    best = builder.reduce(combine, x, [axis])
    otherwise = number(0 if last else x.shape[axis] - 1)
    candidates = builder.elementwise(
        lambda a, b, position: select(equal(a, b), position, otherwise),
        x,
        best,
        positions(builder, x.shape[axis], axis, x.rank),
    )
    return builder.reduce("max" if last else "min", candidates, [axis])
