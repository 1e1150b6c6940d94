"""Software prefetching, for accesses that the hardware would foresee too late or not at all.

A core can wait for only a few lines at once, and stops if it is asked for more. So a tile does not
ask for the next one's operands all at once: each iteration of its inner loop asks for a share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import ceil
from typing import NamedTuple

from rivloom.expr import (
    LANE,
    Dim,
    Expr,
    as_dim,
    as_index,
    greatest,
    linear_in,
    load,
    loads_in,
    minimum,
    substitute,
)
from rivloom.expr.index import constant_of
from rivloom.kernels.kernel import KernelBuilder
from rivloom.loops import ir

LINES_AHEAD = 16
"""How far a stream is fetched ahead of its use: enough to keep every miss slot busy."""


class Stride(NamedTuple):
    """How one loop advances."""

    variable: Expr
    step: int
    trips: int


def line_bytes(builder: KernelBuilder) -> int:
    """The size of a cache line, or 0 if the target has no use or no instruction for prefetches."""
    caches = builder.target.caches
    return (caches[0].line or 0) if caches and builder.selector.prefetch_step else 0


def prefetch(builder: KernelBuilder, value: Expr, lanes: int = 1, to_the_end: bool = False) -> None:
    """Asks for the lines that `value` reads on that many lanes, unless those are scattered.

    A vector that is not aligned ends in one line more. In a stream, the next request covers that.
    """
    for found in loads_in(value):
        linear = linear_in(found.args[0], LANE)
        per_line = line_bytes(builder) * 8 // found.dtype.bits
        if (
            linear is None
            or found.args[0].loads
            or as_dim(linear[0]) not in range(per_line // 4 + 1)
        ):
            continue
        first, last = linear[1], greatest(linear[0]) * (lanes - 1)
        offsets = [*range(0, last + 1, per_line)]
        if to_the_end and last and as_dim(first % min(per_line, last + 1)) != 0:
            offsets.append(last)
        for offset in offsets:
            builder.emit(ir.Prefetch(load(found.value, found.dtype, first + offset)))


def prefetch_each(builder: KernelBuilder, values: Iterable[Expr]) -> None:
    """For scalars. Of those that lie within a line of each other, the first speaks for all."""
    last: Expr | None = None
    for found in sorted(loads_in(*values), key=lambda each: constant_of(each.args[0])):
        gap = None if last is None else as_dim(found.args[0] - last)
        if not isinstance(gap, int) or gap * found.dtype.bits >= line_bytes(builder) * 8:
            prefetch(builder, found)
            last = found.args[0]


def prefetch_ahead(
    builder: KernelBuilder,
    value: Expr,
    point: Mapping[Expr, Expr],
    loops: Sequence[Stride],
    lanes: int,
    distance: int,
) -> None:
    """What a nest of loops will load `distance` lines later, if it is long enough to gain."""
    moving = (each for each in loads_in(value) if loops[-1].variable in each.variables)
    accesses = [each for each in moving if not builder.stays_in_cache(each.value)]
    lines = sum(ceil(lanes * each.dtype.bits / 8 / line_bytes(builder)) for each in accesses)
    for variable, step, trips in reversed(loops if accesses else ()):
        if trips >= 2 * (ahead := ceil(distance / lines)):
            later = {**point, variable: point[variable] + ahead * step}
            for each in (each for each in accesses if not each.args[0].loads):
                prefetch(builder, substitute(each, later), lanes, to_the_end=step == 1)
            return
        lines *= max(trips, 1)


def prefetch_share(
    builder: KernelBuilder,
    values_at: Callable[[Expr], Iterable[Expr]],
    count: int,
    lanes: int,
    trip: tuple[Dim, int],
) -> None:
    """One iteration's share of `count` vectors. `trip` is its number, and how many there are."""
    number, trips = trip
    each = ceil(count / trips)
    first = as_index(number * each)
    if trips > 2 * count:
        first = as_index(number // (1 << (trips // count).bit_length() - 1))
    if greatest(first) >= 2 * count:  # running on that far would push out what is needed sooner
        first = minimum(first, count - each)
    for offset in range(each):
        for value in values_at(first + offset):
            prefetch(builder, value, lanes, to_the_end=True)
