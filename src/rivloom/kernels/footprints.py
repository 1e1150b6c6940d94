"""Which part of a buffer one iteration of a loop reads."""

from __future__ import annotations

from dataclasses import dataclass

from rivloom.expr import LANE, Expr, as_dim, linear_in, substitute
from rivloom.loops import ir
from rivloom.loops.reach import Inside, accesses_in


@dataclass(frozen=True)
class Footprint:
    """Iteration `i` reads within `width` elements from `start + i * step`. An iteration of strips
    is one lane."""

    start: Expr
    step: int
    width: int
    reads: int
    """How many elements it loads, counting repeats."""


def footprint_of(buffer: ir.Buffer, loop: ir.For | ir.Strips, lanes: int) -> Footprint | None:
    """None unless all reads move alike with the loop. `lanes` is that of any vector around it."""
    is_strips, variable = isinstance(loop, ir.Strips), loop.variable
    movements, ends, reads = set[tuple[Expr, int]](), list[int](), 0
    for found, _, inside in accesses_in(loop.body, Inside().with_lanes(1 if is_strips else lanes)):
        if found.value.whole != buffer:
            continue
        index = found.args[0]
        if found.value != buffer or (linear := linear_in(index, variable)) is None:
            return None
        step, (outer, *span) = as_dim(linear[0]), inside.span(linear[1])
        is_whole = not is_strips or _lanes_are_iterations(index, variable)
        if not isinstance(step, int) or step < 0 or not is_whole:
            return None
        movements.add((outer, step))
        ends, reads = ends + span, reads + inside.elements(found)
    if len(movements) != 1:
        return None
    ((outer, step),) = movements
    return Footprint(outer + min(ends), step, max(ends) - min(ends) + 1, reads)


def _lanes_are_iterations(index: Expr, strip: Expr) -> bool:
    """Whether the lane moves the index just as the strip's position does."""
    return substitute(index, {strip: strip - LANE}) is substitute(index, {LANE: 0})


def trips_of(loop: ir.For | ir.Strips) -> Expr | None:
    """None unless it counts from 0."""
    if isinstance(loop, ir.Strips):
        return loop.extent
    return loop.stop if as_dim(loop.start) == 0 else None
