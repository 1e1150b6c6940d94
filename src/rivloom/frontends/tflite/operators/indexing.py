"""Operators that read or write parts of a tensor, at positions that may come from the data."""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.errors import Error
from rivloom.expr import Dim, cast, greatest, least
from rivloom.expr.dtypes import BOOL, F32
from rivloom.frontends.axes import along, clamped_range, one_each, resolve_axis, slice_axis
from rivloom.frontends.lookup import (
    component,
    filled,
    flat_index,
    grid_of,
    move_axis,
    number,
    positions,
    require_inside,
    rows_of,
    size_of,
    subscripts_in,
    take,
    take_at,
    with_axis,
)
from rivloom.frontends.tflite.builder import Builder, operator, unknown
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.quant.ops import clamp


def _gathered(builder: Builder, x: Value, indices: Value, axis: int) -> Value:
    require_inside(x, indices, axis, from_end=False)
    return take(builder, x, indices, axis)


@operator("GATHER")
def gather(builder: Builder, x: Tensor, positions: Tensor) -> Value:
    value, indices, options = builder.read(x), builder.read(positions), builder.options
    axis, shared = resolve_axis(options.Axis(), value.rank), options.BatchDims()
    shared += indices.rank if shared < 0 else 0
    if not shared:
        return _gathered(builder, value, indices, axis)
    if not 0 < shared <= axis or value.shape[:shared] != indices.shape[:shared]:
        raise Error(f"{value.type} and {indices.type} do not share {shared} batch axes")
    shape = value.shape[:axis] + indices.shape[shared:]
    spread = indices.shape[:shared] + (1,) * (axis - shared) + indices.shape[shared:]
    return take_at(
        builder, value, [*grid_of(builder, shape)[:axis], builder.reshape(indices, spread)]
    )


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(builder: Builder, positions: Tensor, table: Tensor) -> Value:
    """The table stays quantized, and the rows that are read become floats."""
    indices = builder.read(positions)
    rows = _gathered(builder, builder.read(table), indices, 0)
    if not table.is_quantized or builder.result.dtype is not F32:
        return rows
    if (
        table.zero_points.any()
        or not table.dtype.is_signed
        or (table.scales.size > 1 and table.axis)
    ):
        raise Error(
            "a quantized table must be signed, with a scale for each row or for all, about zero"
        )
    scales = constant(table.scales)
    scales = take(builder, scales, indices) if table.scales.size > 1 else scales
    return builder.elementwise(
        lambda a, b: cast(a, F32) * b, rows, along(builder, scales, 0, rows.rank)
    )


@operator("GATHER_ND")
def gather_nd(builder: Builder, x: Tensor, positions: Tensor) -> Value:
    value = builder.read(x)
    subscripts = subscripts_in(builder, builder.read(positions), range(1, value.rank + 1))
    return take_at(builder, value, subscripts)


@operator("SCATTER_ND")
def scatter_nd(builder: Builder, positions: Tensor, updates: Tensor, sizes: Tensor) -> Value:
    indices, shape = builder.read(positions), builder.sizes(sizes)
    subscripts = subscripts_in(builder, indices, range(1, len(shape) + 1))
    offsets = flat_index(builder, subscripts, shape[: len(subscripts)])
    zeros = rows_of(builder, filled(builder, 0, updates.dtype, shape), len(subscripts))
    offsets, rows = (
        rows_of(builder, x, indices.rank - 1) for x in (offsets, builder.read(updates))
    )
    op = ops.Scatter("or" if updates.dtype is BOOL else "add")
    return builder.reshape(builder.apply(op, zeros, offsets, rows), shape)


def _run_from(builder: Builder, start: Value, length: Dim) -> Value:
    """`length` positions in a row."""
    return builder.elementwise(
        lambda a, at: a + cast(at, a.dtype), start, positions(builder, length)
    )


@operator("SLICE")
def slice_(builder: Builder, x: Tensor, begin: Tensor, sizes: Tensor) -> Value:
    value = builder.read(x)
    starts = one_each("begin", builder.entries(begin), value.rank)
    for axis, (start, size) in enumerate(zip(starts, builder.sizes(sizes), strict=True)):
        if isinstance(start, Value):
            if size == -1:
                raise unknown(begin)
            value = take(builder, value, _run_from(builder, start, size), axis)
            continue
        room = value.shape[axis] - start
        size = room if size == -1 else size
        if min(least(start), least(size), least(room - size)) < 0:
            raise Error(f"{size} elements from {start} do not fit axis {axis} of {value.type}")
        value = slice_axis(builder, value, axis, size, start)
    return value


@operator("STRIDED_SLICE")
def strided_slice(
    builder: Builder, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor
) -> Value:
    value, options, axis = builder.read(x), builder.options, 0
    entries = list(
        zip(builder.entries(begin), builder.entries(end), builder.known(strides), strict=True)
    )
    for at, (start, stop, step) in enumerate(entries):
        if options.EllipsisMask() >> at & 1:
            added = (options.NewAxisMask() & (1 << len(entries)) - 1) >> at + 1
            axis = value.rank - (len(entries) - at - 1 - added.bit_count())
        elif options.NewAxisMask() >> at & 1:
            value, axis = with_axis(builder, value, axis), axis + 1
        elif options.ShrinkAxisMask() >> at & 1:
            value = _one_slice(builder, value, axis, 0 if options.BeginMask() >> at & 1 else start)
        else:
            far = (greatest(value.shape[axis]) + 1) * (1 if step > 0 else -1)
            start = -far if options.BeginMask() >> at & 1 else start
            is_open = options.EndMask() >> at & 1
            stop = far if is_open else stop
            if isinstance(start, Value) or isinstance(stop, Value):
                raise unknown(begin if isinstance(start, Value) else end)
            if options.Offset() and not is_open:
                raise Error("an end that is an offset from the beginning is not supported")
            length, first = clamped_range(value.shape[axis], start, stop, step)
            value, axis = slice_axis(builder, value, axis, length, first, step), axis + 1
    return value


def _one_slice(builder: Builder, x: Value, axis: int, index: Dim | Value) -> Value:
    """Without the axis. A negative index counts from the end."""
    if isinstance(index, Value):
        return take(builder, x, index, axis)
    extent = x.shape[axis]
    position = index + extent if greatest(index) < 0 else index
    if least(position) < 0 or least(extent - position) <= 0:
        raise Error(f"index {index} lies outside axis {axis} of {x.type}")
    return component(builder, x, axis, position)


@operator("DYNAMIC_UPDATE_SLICE")
def update_slice(builder: Builder, x: Tensor, update: Tensor, begin: Tensor) -> Value:
    """The start is clamped so that the update fits."""
    whole, part = builder.read(x), builder.read(update)
    starts, windows = one_each("start_indices", builder.entries(begin), whole.rank), []
    for axis, (extent, size) in enumerate(zip(whole.shape, part.shape, strict=True)):
        if least(extent - size) < 0:
            raise Error(f"the update {part.type} does not fit {whole.type}")
        if size != extent:
            start = starts[axis]
            first = builder.elementwise(
                lambda a, room=extent - size: clamp(a, 0, number(room, a.dtype)),
                start if isinstance(start, Value) else size_of(builder, start),
            )
            windows.append((axis, _run_from(builder, first, size)))
    return _updated(builder, whole, part, windows)


def _updated(
    builder: Builder, x: Value, part: Value, windows: Sequence[tuple[int, Value]]
) -> Value:
    """`x` with `part` at the given positions of some axes."""
    if not windows:
        return part
    (axis, indices), *others = windows
    slab = _updated(builder, take(builder, x, indices, axis), part, others) if others else part
    rows, new = (move_axis(builder, each, axis, 0) for each in (x, slab))
    return move_axis(builder, builder.apply(ops.Scatter(), rows, indices, new), 0, axis)
