"""The general lowering: any expression, with or without a reduction, over any index space.

It splits axes until subscripts are affine, walks them in memory order, joins those that are
contiguous, and vectorises the one that is cheapest on the target, if any is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from math import ceil, prod

from rivloom.expr import (
    LANE,
    Dim,
    Expr,
    as_index,
    fold,
    greatest,
    loads_in,
    replace_loads,
    substitute,
)
from rivloom.expr.index import dot
from rivloom.graph.fused import Formula, anchor_result
from rivloom.graph.ir import axes_of
from rivloom.graph.ops import identity_of
from rivloom.graph.views import strides_of
from rivloom.kernels.axes import Axis, Nest, axes_over, normalized
from rivloom.kernels.kernel import KernelBuilder, unit_axes_present
from rivloom.kernels.nest_schedule import (
    Schedule,
    choose_nest_schedule,
    has_a_schedule,
    in_first_lane,
    lanes_for_scalar,
)
from rivloom.kernels.prefetch import Stride, prefetch_ahead

_LOADS_AT_ONCE = 16


def emit_box(
    builder: KernelBuilder, value: Formula, origin: Sequence[Dim] = (), *, tunable: bool = False
) -> str:
    """Fill the box of the output that starts at `origin` and has the formula's shape."""
    if 0 in value.shape:
        return "empty"
    axes = axes_of(value.shape)
    place = builder.output.at([a + start for a, start in zip_longest(axes, origin, fillvalue=0)])
    with builder.when(unit_axes_present(value.shape)):
        return emit_nest(
            builder, Nest(axes_over(axes, value.shape), place, value.element), tunable=tunable
        )


def emit_nest(builder: KernelBuilder, nest: Nest, *, tunable: bool = False) -> str:
    """Gives a description of the schedule. A nest that is a small part of its kernel is not worth
    a menu."""
    nest = _with_readable_terms(builder, normalized(nest))
    schedule = choose_nest_schedule(builder, nest, tunable)
    along = schedule.variable(nest)
    if along is None and (batch := _batch_for(builder, nest)) > 1:
        _emit_in_batches(builder, nest, batch)
        return f"scalar, {batch} at a time"
    for point in _points(builder, nest.axes, along, schedule):
        if nest.term is None:
            _prefetch(builder, nest.value, nest.axes, point, along, schedule)
        _emit_point(builder, nest.substituted(point), along, schedule)
    return f"{schedule.lanes} lanes" if schedule.lanes else "scalar"


def _batch_for(builder: KernelBuilder, nest: Nest) -> int:
    """How many elements' loads to have on their way at once, where no cache hides the memory."""
    loads = loads_in(nest.value)
    if not (builder.target.exposed_latency and loads and nest.axes) or nest.term is not None:
        return 1
    if lanes_for_scalar(builder, nest.place, nest.value) or any(x.args[0].loads for x in loads):
        return 1
    return min(_LOADS_AT_ONCE // len(loads), max(axis.size for axis in nest.axes))


def _emit_in_batches(builder: KernelBuilder, nest: Nest, batch: int) -> None:
    """Each element's registers are loaded for the next batch as soon as they have been used.
    Without a cache the order does not matter, so the longest axis goes innermost."""
    *outer, inner = sorted(nest.axes, key=lambda axis: axis.size)
    loads, count = loads_in(nest.value), inner.stop // batch
    held = [{x: builder.mutable("loaded", x.dtype) for x in loads} for _ in range(batch)]
    value = [replace_loads(nest.value, registers.__getitem__) for registers in held]

    def store(point: Mapping[Expr, Expr], position: Dim, stored: Expr) -> None:
        at = {**point, inner.variable: position}
        builder.assign(substitute(nest.place, at), substitute(stored, at))

    def load(point: Mapping[Expr, Expr], number: Dim, at: int) -> None:
        for element, register in held[at].items():
            builder.assign(
                register, substitute(element, {**point, inner.variable: number * batch + at})
            )

    for point in _points(builder, outer, None, Schedule()):
        with builder.when((as_index(inner.stop) >= batch) & (as_index(count) > 0)):
            for at in range(batch):
                load(point, 0, at)
            with builder.loop("batch", count - 1) as number:
                for at in range(batch):
                    store(point, number * batch + at, value[at])
                    load(point, number + 1, at)
            for at in range(batch):
                store(point, (count - 1) * batch + at, value[at])
        with builder.loop("rest", inner.stop, count * batch) as position:
            store(point, position, nest.value)


def _with_readable_terms(builder: KernelBuilder, nest: Nest) -> Nest:
    """A small target may neither fold a vector nor load bytes at a stride. Then no axis suits a
    reduction of bytes, and its terms go to scratch memory first, where they are whole words."""
    axes = nest.axes + nest.reduced
    if nest.term is None or any(a.start != 0 or not isinstance(a.stop, int) for a in axes):
        return nest
    sizes = tuple(axis.size for axis in axes)
    narrow = [each.value for each in loads_in(nest.term) if each.dtype.bits < 32]
    reads_once = any(prod(sizes) <= greatest(buffer.size) for buffer in narrow)
    if nest.term.dtype.bits < 32 or not reads_once or has_a_schedule(builder, nest):
        return nest
    at = dot([axis.variable for axis in axes], strides_of(sizes))
    term = builder.scratch("terms", nest.term.dtype, prod(sizes))[at]
    emit_nest(builder, Nest(axes, term, nest.term))
    return replace(nest, term=term)


def _emit_point(builder: KernelBuilder, nest: Nest, along: Expr | None, schedule: Schedule) -> None:
    value = nest.value
    if nest.term is not None:
        total = _emit_reduction(builder, nest, along, schedule)
        value = substitute(value, {anchor_result(total.dtype): total})
    if lanes := lanes_for_scalar(builder, nest.place, value):
        with builder.vector(1, lanes):
            builder.assign(in_first_lane(nest.place), value)
    else:
        builder.assign(nest.place, value)


def _prefetch(
    builder: KernelBuilder,
    value: Expr,
    axes: Sequence[Axis],
    point: Mapping[Expr, Expr],
    along: Expr | None,
    schedule: Schedule,
) -> None:
    if axes and schedule.prefetch:
        steps = (schedule.lanes if axis.variable is along else 1 for axis in axes)
        loops = [Stride(a.variable, s, ceil(a.size / s)) for a, s in zip(axes, steps, strict=True)]
        prefetch_ahead(builder, value, point, loops, schedule.lanes, schedule.prefetch)


def _points(
    builder: KernelBuilder, axes: Sequence[Axis], along: Expr | None, schedule: Schedule
) -> Iterator[dict[Expr, Expr]]:
    """Opens a loop for each axis, and gives the value of each axis for each copy of their body."""
    point: dict[Expr, Expr] = {}
    lanes, unroll = schedule.lanes, schedule.unroll
    with ExitStack() as stack:
        for axis in axes:
            if axis.variable is not along:
                point[axis.variable] = stack.enter_context(builder.loop("i", axis.stop, axis.start))
            elif unroll == 1:
                point[along] = stack.enter_context(builder.strips("strip", axis.stop, lanes)) + LANE
            else:
                stack.enter_context(builder.vector(lanes, lanes))
                strip = stack.enter_context(builder.loop("strip", axis.stop // (lanes * unroll)))
                point[along] = strip * lanes * unroll + LANE
        yield point
        for copy in range(1, unroll):
            assert along is not None
            yield {**point, along: point[along] + copy * lanes}


def _emit_reduction(
    builder: KernelBuilder, nest: Nest, along: Expr | None, schedule: Schedule
) -> Expr:
    assert nest.term is not None
    across_lanes = any(axis.variable is along for axis in nest.reduced)
    total = builder.mutable("total", nest.term.dtype, vector=along is not None and not across_lanes)
    builder.assign(total, identity_of(nest.combine, total.dtype))
    for point in _points(builder, nest.reduced[: -1 if across_lanes else None], None, Schedule()):
        inner = nest.substituted(point)
        if across_lanes:
            _reduce_across_lanes(builder, inner, total, schedule.lanes)
        else:
            _prefetch(builder, nest.term, nest.reduced, point, along, schedule)
            builder.assign(total, inner.step(total))
    return total


def _reduce_across_lanes(builder: KernelBuilder, nest: Nest, total: Expr, lanes: int) -> None:
    """Folding a vector is slow, so whole vectors accumulate lane by lane and are folded once."""
    axis = nest.reduced[-1]
    count, covered = axis.stop - axis.start, as_index(axis.start)

    def from_position(first: Expr) -> Nest:
        return nest.substituted({axis.variable: first + LANE})

    if greatest(count) > lanes:
        lanewise = builder.mutable("partial", total.dtype, vector=True)
        with builder.vector(lanes, lanes):
            builder.assign(lanewise, identity_of(nest.combine, total.dtype))
            with builder.loop("strip", count // lanes) as strip:
                builder.assign(lanewise, from_position(covered + strip * lanes).step(lanewise))
            builder.assign(total, fold(nest.combine, total, lanewise))
        covered += count // lanes * lanes
    rest = axis.stop - covered
    with builder.when(rest > 0), builder.vector(rest, lanes):
        term = from_position(covered).term
        assert term is not None
        builder.assign(total, fold(nest.combine, total, term))
