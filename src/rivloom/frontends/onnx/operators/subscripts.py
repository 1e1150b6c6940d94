"""Operators that read or write a tensor at subscripts from another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Expr, binary, cast, product, select
from rivloom.expr.dtypes import BOOL, I32, I64, U64
from rivloom.frontends.axes import along, resolve_axis
from rivloom.frontends.lookup import (
    filled,
    flat_index,
    grid_of,
    number,
    rows_of,
    subscripts_in,
    take,
    take_along,
    take_at,
)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.registry import operator
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


@operator("GatherElements")
def gather_elements(builder: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    _require_same_rank(x, indices)
    return take_along(builder, x, indices, resolve_axis(axis, x.rank))


@operator("GatherND")
def gather_nd(builder: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < indices.rank or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise Error(f"{x.type} and {indices.type} do not share {batch_dims} batch axes")
    batch = grid_of(builder, indices.shape[:-1])[:batch_dims]
    inner = subscripts_in(builder, indices, range(1, x.rank - batch_dims + 1))
    return take_at(builder, x, batch + inner)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    builder: Builder,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Value:
    _require_same_rank(x, indices)
    subscripts = grid_of(builder, indices.shape)
    subscripts[resolve_axis(axis, x.rank)] = indices
    return _scatter(builder, x, subscripts, updates, reduction)


@operator("ScatterND")
def scatter_nd(
    builder: Builder, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none"
) -> Value:
    # A leading axis of one element gives an empty tuple something to address.
    first = [filled(builder, 0, I32, indices.shape[:-1])] if indices.shape[-1:] == (0,) else []
    subscripts = first + subscripts_in(builder, indices, range(x.rank + 1))
    whole = builder.reshape(x, (1,) * len(first) + x.shape)
    return builder.reshape(_scatter(builder, whole, subscripts, updates, reduction), x.shape)


@operator("TensorScatter")
def tensor_scatter(
    builder: Builder,
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = resolve_axis(axis, cache.rank)
    starts = write_indices or filled(builder, 0, I64, cache.shape[:1])
    if not axis or update.shape[:axis] != cache.shape[:axis] or starts.shape != cache.shape[:1]:
        raise Error(f"{update.type} at {starts.type} does not fit axis {axis} of {cache.type}")
    size = number(cache.shape[axis], I64)

    def place(start: Expr, step: Expr) -> Expr:
        if mode == "circular":
            return binary("rem", binary("rem", start, size) + size + cast(step, I64), size)
        return select(start < 0, size, start + cast(step, I64))

    *outer, steps = grid_of(builder, update.shape[: axis + 1])
    places = builder.elementwise(place, along(builder, starts, 0, axis + 1), steps)
    return _scatter(builder, cache, [*outer, places], update, "none")


@operator("ReverseSequence")
def reverse_sequence(
    builder: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2 or lengths.shape != (x.shape[batch_axis],):
        raise Error(f"{lengths.type} is not a length for each sequence of {x.type}")

    def source(length: Expr, step: Expr) -> Expr:
        step = cast(step, I64)
        mirrored = select(step < length, length - 1 - step, step)
        return select(length < 0, number(x.shape[time_axis], I64), mirrored)

    subscripts = grid_of(builder, x.shape[:2])
    lengths = along(builder, lengths, batch_axis, 2)
    subscripts[time_axis] = builder.elementwise(source, lengths, subscripts[time_axis])
    return take_at(builder, x, subscripts)


def _require_same_rank(x: Value, indices: Value) -> None:
    if x.rank != indices.rank:
        raise Error(f"the indices {indices.type} do not have the rank of {x.type}")


def _scatter(
    builder: Builder, x: Value, subscripts: Sequence[Value], updates: Value, reduction: Reduction
) -> Value:
    axes, shape = len(subscripts), broadcast_shapes(*(each.shape for each in subscripts))
    if updates.shape != shape + x.shape[axes:]:
        raise Error(f"the updates {updates.type} must be shaped {list(shape + x.shape[axes:])}")
    indices = builder.reshape(flat_index(builder, subscripts, x.shape[:axes]), [product(shape)])
    rows, updates = rows_of(builder, x, axes), rows_of(builder, updates, len(shape))
    if reduction == "mean":
        return builder.reshape(_scatter_mean(builder, rows, indices, updates), x.shape)
    combine = None if reduction == "none" else str(reduction)
    combine = _ON_BOOLEANS[combine] if combine and x.dtype is BOOL else combine
    return builder.reshape(builder.apply(ops.Scatter(combine), rows, indices, updates), x.shape)


def _scatter_mean(builder: Builder, x: Value, indices: Value, updates: Value) -> Value:
    if x.dtype is BOOL:
        raise Error("booleans have no mean")

    def summed(old: Value, new: Value) -> Value:
        return builder.apply(ops.Scatter("add"), old, indices, new)

    ones = (filled(builder, 1, I32, each.shape[:1]) for each in (x, updates))
    counts = along(builder, summed(*ones), 0, x.rank)
    if x.dtype.is_float:
        total = summed(widened(builder, x), widened(builder, updates))
        return builder.elementwise(lambda a, n: cast(a / cast(n, a.dtype), x.dtype), total, counts)
    # Quotients and remainders are summed apart, since the sum itself might overflow.
    wide = I64 if x.dtype.is_signed else U64
    counts = convert(builder, counts, wide)
    terms = [
        (convert(builder, x, wide), counts),
        (convert(builder, updates, wide), take(builder, counts, indices)),
    ]
    whole = summed(*(builder.elementwise(lambda a, n: a / n, *term) for term in terms))
    rest = summed(*(builder.elementwise(lambda a, n: binary("rem", a, n), *t) for t in terms))
    return builder.elementwise(
        lambda q, r, n: cast(q + r / n - cast(binary("rem", r, n) < 0, wide), x.dtype),
        whole,
        rest,
        counts,
    )
