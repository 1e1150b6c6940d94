"""ONNX's conventions for axes, and the moves along one axis that many operators make."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from rivloom.errors import Error
from rivloom.expr import Dim, Expr
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Value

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


def along(builder: GraphBuilder, vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank` axes."""
    return builder.reshape(vector, (vector.type.size, *[1] * (rank - axis - 1)))


def per_channel(builder: GraphBuilder, vector: Value, x: Value) -> Value:
    """One value for each channel of `x`, shaped to broadcast against it."""
    if vector.shape != x.shape[1:2]:
        raise Error(f"{vector.type} does not hold one value for each channel of {x.type}")
    return along(builder, vector, 1, x.rank)
