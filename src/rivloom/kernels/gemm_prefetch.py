"""What a GEMM's tile prefetches: the next tile's inputs and sums, what its own epilogue will read,
and its part of the next block of weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, prod

from rivloom.expr import LANE, Dim, Expr, substitute
from rivloom.expr.index import dot
from rivloom.graph.views import strides_of
from rivloom.kernels.gemm_schedule import GemmSchedule
from rivloom.kernels.gemm_steps import Steps
from rivloom.kernels.panels import block_shape
from rivloom.kernels.prefetch import line_bytes, prefetch, prefetch_each, prefetch_share

_TILES_THAT_HIDE_A_MISS = 100
"""Where this many tiles read a block of weights, it matters little that the first must wait."""
_LINES_AHEAD = 16
"""How far a lone tile, which reads its weights once, prefetches them."""


@dataclass(frozen=True)
class TilePrefetch:
    steps: Steps
    schedule: GemmSchedule
    slot: Expr
    tiles: int
    """How many read the same block of weights. `slot` is this one's number among them."""
    next_sums: Expr | None
    epilogue_inputs: Callable[[Dim], list[Expr]]
    """For each row."""

    def emit(self, k: Expr) -> None:
        """One iteration's share of it all."""
        steps, builder, lanes = self.steps, self.steps.lanes.builder, self.schedule.lanes
        if not line_bytes(builder) or not steps.lanes.in_vectors:
            return
        *line_taps, depth, _, _ = shape = block_shape(steps.contraction, self.schedule)
        counts = (*line_taps, max(depth // self.schedule.unroll, 1))
        taps = [steps.point[line.tap] for line in steps.contraction.lines]
        trip, trips = dot([*taps, k], strides_of(counts)), prod(counts)
        prefetch_share(builder, self.epilogue_inputs, steps.run.rows, lanes, (trip, trips))
        if self.tiles > 1:
            self._inputs(k * self.schedule.unroll)
        if self.tiles > 1 and self.next_sums is not None:
            share = ceil(steps.run.rows * lanes / trips)
            prefetch(builder, substitute(self.next_sums, {LANE: trip * share + LANE}), share)
        if (following := steps.weights.following) and self.tiles < _TILES_THAT_HIDE_A_MISS:
            share = ceil(prod(shape) / (self.tiles * trips))
            start = (self.slot * trips + trip) * share
            if self.tiles == 1:
                ahead = _LINES_AHEAD * line_bytes(builder) * 8 // following(0).dtype.bits
                start += share + ahead - prod(shape)
            prefetch(builder, following(start + LANE), share)

    def _inputs(self, k: Expr) -> None:
        """Those that the next tile reads and this one does not."""
        steps, builder, rows = self.steps, self.steps.lanes.builder, self.steps.run.rows
        window = steps.contraction.width.window
        row_end = steps.scalar(self.schedule.depth_block, 0)
        if window.size == 1 and row_end is steps.scalar(0, window.stride):  # they lie in one piece
            following = steps.scalar(k * rows + LANE, rows * window.stride)
            prefetch(builder, following, rows * self.schedule.unroll)
            return
        taps = range(0, window.span, window.dilation)
        soon = {row * window.stride + tap for row in range(rows, 2 * rows) for tap in taps}
        new = sorted(soon.difference(*steps.run.reads))
        prefetch_each(builder, [steps.scalar(k, distance) for distance in new])
