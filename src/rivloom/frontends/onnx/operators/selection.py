"""Operators that choose elements by their values. The data may decide how many."""

from __future__ import annotations

from rivloom.errors import Error
from rivloom.expr import Expr, binary, cast, equal, greatest, least, maximum, product, select
from rivloom.expr.dtypes import BOOL, I32, I64
from rivloom.frontends.axes import one_each, remap_axis, resolve_axis, slice_axis
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.lookup import (
    filled,
    move_axis,
    number,
    positions,
    size_of,
    stack,
    take,
    take_along,
    total_of,
)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import known_elements
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.registry import operator
from rivloom.frontends.onnx.run_time_bounds import checked_count
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.graph.views import strides_of


@operator("TopK", since=10)
def top_k(
    builder: Builder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    axis = resolve_axis(axis, x.rank)
    if builder.elements(k) is None:
        ranks = checked_count(builder, k, x, axis)
    else:
        (count,) = one_each("k", known_elements(builder, k, "k", symbolic=True), 1)
        if greatest(count) < 0 or least(count - x.shape[axis]) > 0:
            raise Error(f"axis {axis} of {x.type} has no top {count}")
        ranks = positions(builder, count)
    order = builder.apply(ops.Sort(axis, descending=bool(largest)), widened(builder, x))
    # A gather, unlike a slice, checks at run time that the axis is long enough.
    best = take(builder, order, ranks, axis)
    return take_along(builder, x, best, axis), convert(builder, best, I64)


@operator("TopK")
def top_k_by_attribute(
    builder: Builder, x: Value, *, k: int, axis: int = -1
) -> tuple[Value, Value]:
    return top_k(builder, x, builder.scalar(k, I64), axis=axis)


@operator("NonZero")
def non_zero(builder: Builder, x: Value) -> Value:
    offsets = _true_positions(builder, x)
    if not x.rank or not greatest(x.type.size):
        return filled(builder, 0, I64, (x.rank, *offsets.shape))
    subscripts = [
        builder.elementwise(
            lambda at, step=stride, size=extent: binary("rem", at / number(step), number(size)),
            offsets,
        )
        for stride, extent in zip(strides_of(x.shape), x.shape, strict=True)
    ]
    return convert(builder, stack(builder, subscripts, 0), I64)


@operator("Compress")
def compress(builder: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.rank != 1:
        raise Error(f"the condition {condition.type} is not a vector")
    x, axis = _slices(builder, x, axis)
    return take(builder, x, _true_positions(builder, condition), axis)


@operator("Unique")
def unique(builder: Builder, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = _slices(builder, x, axis)
    count, moved = x.shape[axis], move_axis(builder, widened(builder, x), axis, 0)
    rows = builder.reshape(moved, (count, product(moved.shape[1:])))
    at, zeros = positions(builder, count), filled(builder, 0, I32, [count])
    order = _lexical_order(builder, rows)
    starts = _differs_from_previous(builder, take(builder, rows, order))
    # The sort is stable, so each run of equal rows starts with their first occurrence.
    marks = builder.elementwise(lambda start, i: select(start, i, 0), starts, at)
    run_leaders = take(builder, order, builder.apply(ops.Scan("max", 0), marks))
    leaders = builder.apply(ops.Scatter(), zeros, order, run_leaders)
    if sorted:
        firsts = take(builder, order, _true_positions(builder, starts))
    else:
        firsts = _true_positions(builder, builder.elementwise(equal, leaders, at))
    ranks = builder.apply(ops.Scatter(), zeros, firsts, positions(builder, firsts.shape[0]))
    inverse = take(builder, ranks, leaders)
    tallies = builder.apply(ops.Scatter("add"), zeros, leaders, filled(builder, 1, I32, [count]))
    numbers = (firsts, inverse, take(builder, tallies, firsts))
    return [take(builder, x, firsts, axis), *(convert(builder, each, I64) for each in numbers)]


def _slices(builder: Builder, x: Value, axis: int | None) -> tuple[Value, int]:
    """Without an axis, the choice is among all the elements."""
    if axis is None:
        return builder.reshape(x, [x.type.size]), 0
    return x, resolve_axis(axis, x.rank)


def _lexical_order(builder: Builder, rows: Value) -> Value:
    """A stable sort by each column in turn, from the last."""
    count, width = rows.shape
    if width == 1:
        return builder.apply(ops.Sort(0), builder.reshape(rows, [count]))
    loop = CountedLoop(builder, size_of(builder, width))
    body, order = loop.body, loop.carry(positions(builder, count))
    column = take(body, rows, body.elementwise(lambda n: -1 - n, loop.round), axis=1)
    return loop.finish([take(body, order, body.apply(ops.Sort(0), take(body, column, order)))])[1]


def _differs_from_previous(builder: Builder, rows: Value) -> Value:
    """The first row does. One NaN counts as equal to another."""

    def differ(a: Expr, b: Expr) -> Expr:
        return cast(~equal(a, b) & (equal(a, a) | equal(b, b)), I32)

    previous = remap_axis(builder, rows, 0, rows.shape[0], lambda at: maximum(at - 1, 0))
    changes = total_of(builder, "max", builder.elementwise(differ, rows, previous), [1])
    at = positions(builder, rows.shape[0])
    return builder.elementwise(lambda change, i: (change > 0) | equal(i, 0), changes, at)


def _true_positions(builder: Builder, x: Value) -> Value:
    """The row-major offsets of the elements that are not zero. Their number is a computed size."""
    if x not in builder.selections:
        mask = builder.elementwise(lambda a: cast(a, BOOL), builder.reshape(x, [x.type.size]))
        builder.selections[x] = _packed_positions(builder, mask)
    return builder.selections[x]


def _packed_positions(builder: Builder, mask: Value) -> Value:
    (extent,) = mask.shape
    ones = builder.elementwise(lambda m: cast(m, I32), mask)
    so_far = builder.apply(ops.Scan("add", 0), ones)
    # The others all go to one spare place at the end.
    places = builder.elementwise(lambda m, n: select(m, n - 1, number(extent)), mask, so_far)
    room = filled(builder, 0, I32, [extent + 1])
    packed = builder.apply(ops.Scatter(), room, places, positions(builder, extent))
    count = total_of(builder, "add", ones, [0])
    return builder.keep_first(slice_axis(builder, packed, 0, extent, 0), count)
