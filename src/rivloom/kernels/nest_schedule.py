"""Which axis of a nest goes in the lanes, and in how many."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, inf, prod
from typing import NamedTuple

from rivloom.expr import (
    LANE,
    Expr,
    as_dim,
    as_index,
    fold,
    greatest,
    linear_in,
    load,
    loads_in,
    substitute,
    var,
    vector_var,
    walk,
)
from rivloom.expr.dtypes import INDEX
from rivloom.graph.fused import anchor_result
from rivloom.kernels.axes import Axis, Nest
from rivloom.kernels.choices import Menu
from rivloom.kernels.estimate import Estimate, Tiling
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.locality import Operand, estimate_loops, line_of, step_of
from rivloom.kernels.prefetch import LINES_AHEAD, line_bytes
from rivloom.kernels.pressure import VECTOR_REGISTERS, registers_needed, widest_bits
from rivloom.targets import Target

_UNROLLS, _DISTANCES = (2, 4, 8), (0, 4, 8, 16, 32, 64)
_MISSING = 0.2
"""The share of such lines that are taken to have left the first cache before their next use."""
_LOOP_CYCLES = 6
"""Roughly what an iteration costs besides its own work: stepping pointers, and exposed latency."""


class Schedule(NamedTuple):
    axis: int = 0
    """Which lies along the lanes, counting from 1 through the axes and then the reduced ones."""
    lanes: int = 0
    unroll: int = 1
    prefetch: int = 0
    """How many lines ahead."""

    def variable(self, nest: Nest) -> Expr | None:
        return (nest.axes + nest.reduced)[self.axis - 1].variable if self.axis else None


def choose_nest_schedule(builder: KernelBuilder, nest: Nest, tunable: bool) -> Schedule:
    schedules = [Schedule(), *_vector_schedules(builder, nest)]
    cycles = {schedule: _cycles(builder, nest, schedule) for schedule in schedules}
    # If none is possible, the refusal should say what the vector unit lacks, where there is one.
    hopeless = min(cycles.values()) == inf
    schedule = schedules[:2][-1] if hopeless else min(schedules, key=cycles.__getitem__)
    if tunable and not hopeless:
        repeats = builder.repeats

        def estimate(each: Schedule) -> Estimate:
            work = next(cycles[plain] for plain in schedules if plain[:2] == each[:2])
            return _estimate(builder.target, nest, each, work) * repeats

        return builder.decide(Menu("nest", schedule, partial(_options, nest, cycles), estimate))
    return schedule


def has_a_schedule(builder: KernelBuilder, nest: Nest) -> bool:
    schedules = (Schedule(), *_vector_schedules(builder, nest))
    return any(_cycles(builder, nest, schedule) < inf for schedule in schedules)


def in_first_lane(element: Expr) -> Expr:
    return load(element.value, element.dtype, element.args[0] + LANE)


def lanes_for_scalar(builder: KernelBuilder, place: Expr, value: Expr) -> int:
    """The size of a vector whose first lane can compute what scalar code cannot. Otherwise 0."""
    if place.varying or place.op != "load" or builder.selector.cost(value, 0, place) < inf:
        return 0
    parts = walk(*builder.selector.in_machine_types(value))
    widths = builder.vector_widths(
        max((p.dtype.bits for p in parts if p.dtype is not INDEX), default=8)
    )
    return next(
        (n for n in widths if builder.selector.cost(value, n, in_first_lane(place)) < inf), 0
    )


def _vector_schedules(builder: KernelBuilder, nest: Nest) -> Iterator[Schedule]:
    bounds = [as_index(end) for axis in nest.reduced for end in (axis.start, axis.stop)]
    axes, ahead = nest.axes + nest.reduced, LINES_AHEAD if line_bytes(builder) else 0
    for number, axis in enumerate(axes, 1):
        if len(nest.axes) < number < len(axes):
            continue
        if axis.size < 1 or any(axis.variable in bound.variables for bound in bounds):
            continue
        spread = nest.substituted({axis.variable: axis.variable + LANE})
        values = builder.selector.in_machine_types(*spread.expressions)
        for lanes in builder.vector_widths(widest_bits(*values)) if values else ():
            needs = (registers_needed(each, lanes, builder.selector) for each in values)
            total = 0 if nest.term is None else builder.selector.group_size(nest.term.dtype, lanes)
            if max(needs) + total <= VECTOR_REGISTERS:
                yield Schedule(number, lanes, prefetch=ahead)
            if lanes >= axis.size:
                break


def _options(nest: Nest, cycles: Mapping[Schedule, float]) -> Iterator[Schedule]:
    """Only whole vectors along the innermost axis are unrolled."""
    for schedule in (each for each in cycles if cycles[each] < inf):
        unrolls = [1]
        if nest.term is None and schedule.axis == len(nest.axes) > 0:
            extent = nest.axes[-1].stop
            unrolls += [n for n in _UNROLLS if as_dim(extent % (n * schedule.lanes)) == 0]
        for unroll, ahead in product(unrolls, _DISTANCES if schedule.prefetch else [0]):
            yield schedule._replace(unroll=unroll, prefetch=ahead)


def _estimate(target: Target, nest: Nest, schedule: Schedule, work: float) -> Estimate:
    along, lanes, axes = schedule.variable(nest), max(schedule.lanes, 1), nest.axes + nest.reduced
    loops = {str(a.variable): a.size / lanes if a.variable is along else a.size for a in axes}
    is_early = schedule.prefetch >= target.core.outstanding_misses

    def operand(access: Expr, moving: Sequence[Axis], reads: bool) -> Operand:
        steps = {str(axis.variable): step_of(access, axis.variable) for axis in moving}
        size, apart = max(access.dtype.bits // 8, 1), steps.get(str(along), 0)
        steps |= {str(along): apart * lanes} if apart else {}
        steps |= {"lane": apart} if apart > size else {}
        size *= lanes if 0 < apart <= size else 1
        return Operand(size, steps, reads, not reads, is_warm=reads, is_prefetched=is_early)

    operands = [operand(each, axes, True) for each in loads_in(*nest.expressions[:-2])]
    operands += [operand(each, nest.axes, True) for each in loads_in(nest.value)]
    operands += [operand(each, nest.axes, False) for each in loads_in(nest.place)[-1:]]
    loops["lane"], line = lanes, line_of(target)
    accesses = sum(
        prod(loops[name] for name in each.steps)
        * ceil(each.size / line)
        * (2 if each.reads and schedule.prefetch else 1)
        for each in operands
    )
    stores = prod(loops[str(axis.variable)] for axis in nest.axes)
    work -= stores * (1 - 1 / schedule.unroll) * _LOOP_CYCLES / 2
    columns = next((axis.size for axis in axes if axis.variable is along), 1)
    depth = prod(axis.size for axis in nest.reduced if axis.variable is not along)
    extents = prod(axis.size for axis in axes) // max(columns * depth, 1), columns, depth
    tiling = Tiling(extents, extents, (1, lanes, schedule.unroll), schedule.axis, schedule.prefetch)
    estimate = estimate_loops(target, loops, operands, work, accesses, tiling)
    # An iteration that asks for more lines than can be on their way stops until they are.
    asked = schedule.unroll * sum(each.size / line for each in operands if each.reads)
    blocked = max(1 - target.core.outstanding_misses / max(asked, 1), 0)
    return replace(estimate, stalls=estimate.stalls + blocked * min(work, estimate.stalls) / 2)


def _cycles(builder: KernelBuilder, nest: Nest, schedule: Schedule) -> float:
    """Leaving out the misses that every schedule would have."""
    selector, lanes, along = builder.selector, schedule.lanes, schedule.variable(nest)

    def iterations(axes: tuple[Axis, ...]) -> int:
        return prod(ceil(a.size / lanes) if a.variable is along else a.size for a in axes)

    if along is not None:
        nest = nest.substituted({along: along + LANE})
    value, cycles, count = nest.value, float(_LOOP_CYCLES), iterations(nest.axes)
    if nest.term is not None:
        total = (vector_var if lanes else var)("total", nest.term.dtype)
        step = selector.cost(nest.step(total), lanes) + _LOOP_CYCLES
        step += _scattering(builder, lanes, nest.term)
        cycles += max(iterations(nest.reduced), 1) * step
        if any(axis.variable is along for axis in nest.reduced):
            initial = var("total", total.dtype)
            cycles += selector.cost(fold(nest.combine, initial, total), lanes) * 2
        else:
            value = substitute(value, {anchor_result(total.dtype): total})
    place = nest.place
    cycles += _scattering(builder, lanes, value, place, place)  # a store may have to fetch first
    if single := lanes_for_scalar(builder, place, value):
        place, lanes = in_first_lane(place), single
    return max(count, 1) * (cycles + selector.cost(value, lanes if place.varying else 0, place))


def _scattering(builder: KernelBuilder, lanes: int, *values: Expr) -> float:
    """What strided accesses lose by using only a part of each cache line that they touch."""
    caches, cycles = builder.target.caches, 0.0
    for access in (each for value in values for each in loads_in(value) if len(caches) > 1):
        size, linear = access.dtype.bits / 8, linear_in(access.args[0], LANE)
        apart = min(abs(greatest(linear[0])) * size if linear else inf, caches[0].line or 0)
        cycles += lanes * max(apart - size, 0) / caches[1].bandwidth * _MISSING
        cycles += caches[1].latency if lanes and apart == caches[0].line else 0
    return cycles
