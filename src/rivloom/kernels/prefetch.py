"""Software prefetching for the register-tiled kernels.

A core can wait for only a few lines at once, and stops if it is asked for more. So a tile does not
ask for the next one's operands all at once: each iteration of its inner loop asks for a share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import ceil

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
)
from rivloom.kernels.kernel import KernelBuilder
from rivloom.loops import ir


def line_bytes(builder: KernelBuilder) -> int:
    """The size of a cache line, or 0 if the target has no use or no instruction for prefetches."""
    caches = builder.target.caches
    return (caches[0].line or 0) if caches and builder.selector.prefetch_step else 0


def prefetch(builder: KernelBuilder, value: Expr, lanes: int = 1) -> None:
    """Asks for the lines that `value` reads on that many lanes, unless those are scattered."""
    for found in loads_in(value):
        linear = linear_in(found.args[0], LANE)
        if linear is None or found.args[0].loads or as_dim(linear[0]) not in (0, 1):
            continue
        stride, first = linear
        per_line = line_bytes(builder) * 8 // found.dtype.bits
        for offset in range(0, lanes if greatest(stride) else 1, per_line):
            builder.emit(ir.Prefetch(load(found.value, found.dtype, first + offset)))


def prefetch_each(builder: KernelBuilder, values: Iterable[Expr]) -> None:
    """For scalars in order of address. Of those that share a line, the first speaks for all."""
    last: Expr | None = None
    for found in loads_in(*values):
        gap = None if last is None else as_dim(found.args[0] - last)
        if not isinstance(gap, int) or abs(gap) * found.dtype.bits >= line_bytes(builder) * 8:
            prefetch(builder, found)
            last = found.args[0]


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
    if each * trips > 1.5 * count:  # running on that far would push out what is needed sooner
        first = minimum(first, count - each)
    for offset in range(each):
        for value in values_at(first + offset):
            prefetch(builder, value, lanes)
