"""Conventions for axes, and the moves along one axis that many operators make."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Literal, TypeVar

from rivloom.errors import Error
from rivloom.expr import (
    Array,
    Dim,
    Expr,
    as_dim,
    as_index,
    ceildiv,
    greatest,
    least,
    maximum,
    minimum,
    product,
    select,
)
from rivloom.expr.bounds import Knowledge
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Shape, Value
from rivloom.graph.views import broadcast_shapes

PadMode = Literal["constant", "reflect", "edge", "wrap", "symmetric"]
"""As NumPy names them."""
_Item = TypeVar("_Item")


def resolve_axis(axis: int, rank: int) -> int:
    """A negative axis counts from the end."""
    if not -rank <= axis < rank:
        raise Error(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def resolve_axes(axes: Sequence[int] | None, rank: int) -> list[int]:
    """None stands for all of them."""
    resolved = [resolve_axis(axis, rank) for axis in (range(rank) if axes is None else axes)]
    if len(set(resolved)) < len(resolved):
        raise Error(f"the axes {resolved} name one axis twice")
    return resolved


def one_each(role: str, values: Sequence[_Item], count: int) -> Sequence[_Item]:
    if len(values) != count:
        raise Error(f"{role!r} has {len(values)} values where {count} are needed")
    return values


def fixed(extent: Dim, role: str) -> int:
    if isinstance(extent, Expr):
        raise Error(f"{role} cannot have a range of sizes, as {extent} has. Fix it with --dim.")
    return extent


def replaced(items: Sequence[_Item], axis: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def without(shape: Shape, axes: Collection[int]) -> Shape:
    return tuple(extent for axis, extent in enumerate(shape) if axis not in axes)


def remap_axis(
    builder: GraphBuilder, x: Value, axis: int, extent: Dim, source: Callable[[Expr], Expr]
) -> Value:
    """A view whose `axis` has `extent` elements, each from the position that `source` gives."""
    shape = replaced(x.shape, axis, extent)
    return builder.gather_by(x, lambda *at: replaced(at, axis, source(at[axis])), shape)


def slice_axis(
    builder: GraphBuilder, x: Value, axis: int, extent: Dim, start: Dim, step: int = 1
) -> Value:
    return remap_axis(builder, x, axis, extent, lambda at: at * step + start)


def flipped(builder: GraphBuilder, x: Value, axis: int) -> Value:
    return slice_axis(builder, x, axis, x.shape[axis], x.shape[axis] - 1, -1)


def equal_parts(builder: GraphBuilder, x: Value, axis: int, count: int) -> list[Value]:
    size = x.shape[axis] // count
    return [slice_axis(builder, x, axis, size, at * size) for at in range(count)]


def split_axis(builder: GraphBuilder, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    *starts, total = accumulate(sizes, initial=as_dim(0))
    if as_dim(total) != x.shape[axis] or any(greatest(size) < 0 for size in sizes):
        raise Error(f"axis {axis} of {x.type} cannot be split into {list(sizes)}")
    return [slice_axis(builder, x, axis, *part) for part in zip(sizes, starts, strict=True)]


def running(
    builder: GraphBuilder, combine: str, x: Value, axis: int, *, exclusive: bool, reverse: bool
) -> Value:
    """Running sums or products. An `exclusive` one leaves each element out of its own."""
    result = builder.apply(ops.Scan(combine, axis), flipped(builder, x, axis) if reverse else x)
    if exclusive:
        none = (0,) * x.rank
        shift = ops.Pad(replaced(none, axis, 1), none, ops.identity_of(combine, x.dtype))
        result = slice_axis(builder, builder.apply(shift, result), axis, x.shape[axis], 0)
    return flipped(builder, result, axis) if reverse else result


def same_padding(window: ops.Window, extent: Dim) -> Dim:
    """What both ends need together, for one output to every stride of the input."""
    reach = (ceildiv(extent, window.stride) - 1) * window.stride + window.span
    return as_dim(maximum(reach - extent, 0))


def extended(
    builder: GraphBuilder, x: Value, before: Sequence[int], after: Sequence[int], mode: PadMode
) -> Value:
    """A view of `x` that is padded with its own elements."""
    sides = list(zip(before, x.shape, after, strict=True))
    if any(extent == 0 and a + b for a, extent, b in sides):
        raise Error(f"{x.type} has no elements to repeat")

    def source(*index: Expr) -> list[Expr]:
        pairs = zip(index, sides, strict=True)
        return [source_in_padding(i - a, n, mode) if a + b else i for i, (a, n, b) in pairs]

    return builder.gather_by(x, source, [a + extent + b for a, extent, b in sides])


def source_in_padding(position: Expr, extent: Dim, mode: PadMode) -> Expr:
    """Which element of an axis appears at a position that may lie before or after it."""
    last, twice = extent - 1, int(mode == "symmetric")
    if mode == "wrap":
        return position % extent
    if mode in ("reflect", "symmetric"):
        beyond = max(-least(position), greatest(position) - greatest(last))
        if beyond <= least(last):
            position = maximum(position, -twice - position)
        else:
            position %= maximum(2 * (last + twice), 1)
        position = minimum(position, 2 * last + twice - position)
    # After a reflection this changes no value, but it lets the interval prove the access safe.
    return minimum(maximum(position, 0), last)


def along(builder: GraphBuilder, vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank` axes."""
    return builder.reshape(vector, (vector.type.size, *[1] * (rank - axis - 1)))


def per_channel(builder: GraphBuilder, vector: Value, x: Value) -> Value:
    """One value for each channel of `x`, shaped to broadcast against it."""
    if vector.shape != x.shape[1:2]:
        raise Error(f"{vector.type} does not hold one value for each channel of {x.type}")
    return along(builder, vector, 1, x.rank)


def clamped_range(extent: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """How many elements `[start:end:step]` takes of an axis, and the position of the first."""
    if step == 0:
        raise Error("a step is zero")
    last = extent if step > 0 else extent - 1
    first, stop = (
        _position(start, extent, 0, last),
        _position(end, extent, 0 if step > 0 else -1, last),
    )
    distance = stop - first if step > 0 else first - stop
    return maximum(ceildiv(distance, min(abs(step), greatest(extent) + 1)), 0), first


def _position(index: Dim, extent: Dim, low: Dim, high: Dim) -> Expr:
    """`index`, counted from the end if it is negative, and clamped."""
    if isinstance(index, int):  # "to the end" is spelt 2**63 - 1, which no sum could hold
        index = min(max(index, -greatest(extent) - 1), greatest(extent))
    counted = select(as_index(index) < 0, index + extent, index)
    counted = maximum(counted, low)
    # As in x[:n // 2], where a needless clamp would hide from later nodes that sizes are equal.
    return counted if Knowledge().proves(counted, as_index(high)) else minimum(counted, high)


def times(builder: GraphBuilder, x: Value, matrix: Array) -> Value:
    """`x @ matrix`, in the type of `x`."""
    left, right, shape = as_matrices(builder, x, constant(matrix.astype(x.dtype.numpy)))
    return builder.reshape(builder.apply(ops.MatMul(x.dtype), left, right), shape)


def as_matrices(builder: GraphBuilder, a: Value, b: Value) -> tuple[Value, Value, Shape]:
    """The operands of NumPy's `matmul` as the primitive takes them, and the shape of its result."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise Error(f"the matrices cannot be multiplied: {a.type} and {b.type}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, depth = a.shape[-2:-1], a.shape[-1]
    columns = b.shape[-1:] if b.rank > 1 else ()
    left = builder.reshape(a, (*a.shape[:-2], product(rows), depth))
    right = builder.reshape(b, (*b.shape[:-2], depth, product(columns)))
    if product(b.shape[:-2]) == 1 and product(batch) != 1:
        # One tall product reads the shared matrix once.
        left = builder.reshape(left, (product(left.shape[:-1]), depth))
        right = builder.reshape(right, right.shape[-2:])
    else:
        left, right = (builder.broadcast(x, batch + x.shape[-2:]) for x in (left, right))
    return left, right, batch + rows + columns
