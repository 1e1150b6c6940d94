"""Operators that pick parts of a tensor, or extend it at the edges."""

from __future__ import annotations

from rivloom.errors import Error
from rivloom.expr import as_dim, as_index, ceildiv, const, greatest, least, select
from rivloom.expr.dtypes import BOOL
from rivloom.frontends.axes import (
    PadMode,
    clamped_range,
    extended,
    fixed,
    one_each,
    resolve_axes,
    resolve_axis,
    split_axis,
)
from rivloom.frontends.lookup import filled, require_inside, take
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import known_elements
from rivloom.frontends.onnx.registry import Dims, Ints, operator
from rivloom.frontends.onnx.run_time_bounds import slice_by_data
from rivloom.graph import ops
from rivloom.graph.ir import Value


@operator("Slice", since=10)
def slice_(
    builder: Builder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    if builder.elements(starts) is not None and builder.elements(ends) is not None:
        firsts = known_elements(builder, starts, "starts", symbolic=True)
        stops = known_elements(builder, ends, "ends", symbolic=True)
        return known_slice(builder, x, firsts, stops, axes, steps)
    count = fixed(starts.type.size, "'starts'")
    if (starts.shape, ends.shape) != ((count,), (count,)):
        raise Error(f"its bounds {starts.type} and {ends.type} are not two vectors of one length")
    for at, (axis, step) in enumerate(_sliced_axes(x, count, axes, steps)):
        start, end = (builder.element(bound, at) for bound in (starts, ends))
        if start.data is None or end.data is None:
            x = slice_by_data(builder, x, axis, (start, end), step)
        else:
            x = known_slice(builder, x, (int(start.data),), (int(end.data),), (axis,), (step,))
    return x


def _sliced_axes(
    x: Value, count: int, axes: Ints | None, steps: Ints | None
) -> list[tuple[int, int]]:
    """Each with its step."""
    if 0 in (steps or ()):
        raise Error("a step is zero")
    chosen = resolve_axes(one_each("axes", axes or range(count), count), x.rank)
    return list(zip(chosen, one_each("steps", steps or [1] * count, count), strict=True))


@operator("Slice")
def known_slice(
    builder: Builder,
    x: Value,
    starts: Dims,
    ends: Dims,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    count = len(starts)
    shape, origin, strides = list(x.shape), [as_dim(0)] * x.rank, [1] * x.rank
    for (axis, step), start, end in zip(
        _sliced_axes(x, count, axes, steps), starts, one_each("ends", ends, count), strict=True
    ):
        shape[axis], origin[axis] = clamped_range(x.shape[axis], start, end, step)
        strides[axis] = step
    return builder.slice(x, shape, origin, strides)


@operator("Split", since=2)
def split_(
    builder: Builder, x: Value, split: Dims | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    axis, count = resolve_axis(axis, x.rank), len(builder.node.outputs)
    if num_outputs not in (0, count):
        raise Error(f"attribute 'num_outputs' is {num_outputs}, but it has {count} outputs")
    extent = x.shape[axis]
    share = ceildiv(extent, count)
    sizes = split or [*[share] * (count - 1), extent - share * (count - 1)]
    return split_axis(builder, x, axis, one_each("split", sizes, count))


@operator("Gather")
def gather(builder: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = resolve_axis(axis, x.rank)
    extent, known = x.shape[axis], builder.elements(indices)
    require_inside(x, indices, axis, from_end=True)
    if known is not None and known.size == 1:
        index = as_index(known.item())
        position = select(index < 0, index + extent, index)
        # A view is not checked at run time, so it must be in range for every size.
        if least(position) >= 0 and least(extent - position) > 0:
            return builder.gather_by(
                x,
                lambda *at: (*at[:axis], position, *at[axis + indices.rank :]),
                x.shape[:axis] + indices.shape + x.shape[axis + 1 :],
            )
    return take(builder, x, indices, axis)


@operator("Pad", since=11)
def pad(
    builder: Builder,
    x: Value,
    pads: Ints,
    constant_value: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: PadMode = "constant",
) -> Value:
    padded = resolve_axes(axes, x.rank)
    one_each("pads", pads, 2 * len(padded))
    before, after = [0] * x.rank, [0] * x.rank
    for at, axis in enumerate(padded):
        before[axis], after[axis] = pads[at], pads[at + len(padded)]
    if any(a < 0 for a in before + after):
        kept = [e + min(a, 0) + min(b, 0) for a, e, b in zip(before, x.shape, after, strict=True)]
        if mode == "constant" and any(greatest(extent) < 0 for extent in kept):
            shape = [a + e + b for a, e, b in zip(before, x.shape, after, strict=True)]
            fill = constant_value or builder.scalar(0, x.dtype)
            return builder.broadcast(builder.reshape(fill, ()), shape)
        x = builder.slice(x, kept, [max(-a, 0) for a in before], [1] * x.rank)
        before, after = [max(a, 0) for a in before], [max(b, 0) for b in after]
    if not any(before + after):
        return x
    if mode == "constant":
        return _pad_with(builder, x, tuple(before), tuple(after), constant_value)
    return extended(builder, x, before, after, mode)


@operator("Pad", since=2)
def pad_by_attributes(
    builder: Builder, x: Value, *, pads: Ints, value: float = 0.0, mode: PadMode = "constant"
) -> Value:
    return pad(builder, x, pads, builder.scalar(value, x.dtype), mode=mode)


@operator("CenterCropPad")
def center_crop_pad(builder: Builder, x: Value, shape: Ints, *, axes: Ints | None = None) -> Value:
    """An odd element is dropped from the end, or added there."""
    changed = resolve_axes(axes, x.rank)
    sizes = zip(changed, one_each("shape", shape, len(changed)), strict=True)
    growth = [size - fixed(x.shape[axis], "a cropped or padded axis") for axis, size in sizes]
    before = [amount // 2 if amount > 0 else -(-amount // 2) for amount in growth]
    after = [amount - first for amount, first in zip(growth, before, strict=True)]
    return pad(builder, x, (*before, *after), axes=tuple(changed))


def _pad_with(builder: Builder, x: Value, before: Ints, after: Ints, fill: Value | None) -> Value:
    if fill is None or fill.data is not None:
        number = 0 if fill is None or fill.data is None else fill.data.item()
        return builder.apply(ops.Pad(before, after, const(number, x.dtype)), x)
    everywhere = filled(builder, 1, BOOL, x.shape)
    inside, padded = (_pad_with(builder, value, before, after, None) for value in (everywhere, x))
    return builder.elementwise(select, inside, padded, builder.reshape(fill, ()))
