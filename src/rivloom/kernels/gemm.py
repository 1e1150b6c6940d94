"""Matrix products and convolutions, tiled for the registers and two levels of cache.

    for each block of rows                 its input, or a copy, stays in the second cache
      for each block of panels             by default, of one panel of columns
        for each block of the depth
          for each panel of the block      its weights stay in the first cache
            for each tile of the block     its sums stay in registers
              for each tap and each k      one vector of weights times one scalar for each row

The two outermost loops may change places. A convolution reads its input in place: there is no
im2col copy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    Dim,
    Expr,
    as_dim,
    as_index,
    cast,
    ceildiv,
    const,
    equal,
    greatest,
    least,
    maximum,
    minimum,
)
from rivloom.graph.ops import MOST_PARTIAL_TERMS
from rivloom.kernels import panels
from rivloom.kernels.contraction import Contraction, Point, contraction_of, in_words
from rivloom.kernels.gemm_blocks import (
    SHORT_ROWS,
    GemmSchedule,
    blocked_extent,
    may_be_short,
    tiles_in_block,
)
from rivloom.kernels.gemm_prefetch import TilePrefetch
from rivloom.kernels.gemm_schedule import choose_gemm_schedule, gemm_widths
from rivloom.kernels.gemm_steps import Steps
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.row_copies import RowCopies, with_copied_rows
from rivloom.kernels.sliding import Run, tile_count, tile_runs
from rivloom.kernels.tiles import (
    Epilogue,
    Row,
    finish_stored_rows,
    is_tileable,
    panel_count,
    panel_length,
    tap_loops,
)

_FEWEST_STEPS = 8
"""Of the depth, in a block of partial sums."""


def gemm_kernel(problem: Problem, selector: Selector) -> Solution | None:
    builder = KernelBuilder(problem, selector)
    schedule = emit_gemm(builder)
    return Solution(problem.kind, schedule, (builder.kernel(),)) if schedule else None


def emit_gemm(builder: KernelBuilder) -> str | None:
    """Gives a description of the schedule, or emits nothing if the problem does not suit it."""
    contraction = contraction_of(builder)
    if contraction is None or contraction.is_channelwise or not is_tileable(builder, contraction):
        return None
    if least(contraction.depth.stop) < 1:  # with no block of depth, no tile would be stored
        return None
    if (dot := contraction.dot) and dot.left.bits == 8 and not dot.side:
        words = in_words(contraction, dot.depth) if contraction.can_bundle(dot.depth) else None
        contraction = words or contraction
    depth = contraction.depth.stop
    if (
        not isinstance(depth, int)
        or contraction.taps * min(depth, _FEWEST_STEPS) > MOST_PARTIAL_TERMS
    ):
        contraction = replace(contraction, partial_sums=None)
    if not (widths := gemm_widths(builder, contraction)):
        return None
    copying = with_copied_rows(builder, contraction)
    contraction = copying or contraction
    if (chosen := choose_gemm_schedule(contraction, widths, bool(copying))) is None:
        return None
    schedule, lanes = chosen
    copies = RowCopies(builder, copying, schedule) if copying else None
    _Gemm(contraction, schedule, lanes, copies).emit()
    return str(schedule)


class _Tile(NamedTuple):
    run: Run
    point: Point
    slot: Expr
    """Its number within the row block."""
    place: Expr
    """The same among the tiles of all the block's panels."""
    block: Expr
    length: Dim
    """How many columns it has."""


class _Gemm:
    def __init__(
        self,
        contraction: Contraction,
        schedule: GemmSchedule,
        lanes: Lanes,
        copies: RowCopies | None,
    ) -> None:
        self._builder, self._contraction, self._schedule = lanes.builder, contraction, schedule
        self._lanes, self._copies = lanes, copies
        self._runs = tile_runs(contraction.width, schedule.rows)
        self._tiles = tile_count(contraction.width, schedule.rows)
        self._by_lines = blocked_extent(contraction, schedule.rows)[0]
        self._blocks = ceildiv(contraction.depth.stop, schedule.depth_block)
        self._epilogue = Epilogue(contraction, replace(lanes, dtype=contraction.accumulator))
        self._is_partial = lanes.dtype is not contraction.accumulator
        self._panels = panel_count(contraction, schedule.lanes)
        self._tiles_in_block = tiles_in_block(contraction, schedule.rows, schedule.row_block)

    def emit(self) -> None:
        builder, contraction, schedule = self._builder, self._contraction, self._schedule
        outer = contraction.lines[:-1] if self._by_lines else contraction.lines
        last = self._runs[-1]
        extent = contraction.lines[-1].outputs if self._by_lines else last.first_tile + last.count
        blocks = ceildiv(self._panels, schedule.panel_block)
        outside, inside = (blocks, 1) if schedule.panels_first else (1, blocks)
        with (
            builder.loops("group", [group.stop for group in contraction.groups]) as groups,
            builder.loops("line", [line.outputs for line in outer]) as lines,
            builder.loop("panel", outside) as early,
            builder.loop("rows", count := self._row_blocks(extent)) as rows,
        ):
            variables = [axis.variable for axis in contraction.groups] + [s.variable for s in outer]
            point: Point = dict(zip(variables, groups + lines, strict=True))
            first = rows * schedule.row_block
            span = (
                first,
                as_index(extent if count == 1 else minimum(first + schedule.row_block, extent)),
            )
            if self._copies:
                for run, at, slot in self._tiles_of(*span, point):
                    self._copies.fill(run.rows, at, slot)
            with builder.loop("panel", inside) as late:
                self._block(point, span, (early + late) * schedule.panel_block)

    def _block(self, point: Point, span: tuple[Expr, Expr], first_panel: Expr) -> None:
        builder, contraction, schedule = self._builder, self._contraction, self._schedule
        size = schedule.panel_block
        count = (
            size if as_dim(self._panels % size) == 0 else minimum(self._panels - first_panel, size)
        )
        with builder.loop("block", self._blocks) as block, builder.loop("member", count) as member:
            panel = first_panel + member
            point = {
                **point,
                contraction.columns.variable: panel * schedule.lanes,
                contraction.depth.variable: block * schedule.depth_block,
            }
            weights = self._weights(point, panel, block, member)
            length = panel_length(contraction, panel, schedule.lanes)
            with nullcontext() if self._is_partial else self._lanes.region(length):
                for run, at, slot in self._tiles_of(*span, point):
                    emit = self._partial_tile if self._is_partial else self._tile
                    place = member * self._tiles_in_block + slot
                    emit(_Tile(run, at, slot, place, block, length), weights)

    def _row_blocks(self, extent: Dim) -> Dim:
        whole = (
            self._schedule.row_block >= blocked_extent(self._contraction, self._schedule.rows)[1]
        )
        return 1 if whole else ceildiv(extent, self._schedule.row_block)

    def _tiles_of(self, first: Expr, stop: Expr, point: Point) -> Iterator[tuple[Run, Point, Expr]]:
        """Loops over a row block. Gives each tile's position, and its number within the block."""
        builder, width = self._builder, self._contraction.width.variable
        if self._by_lines:
            with builder.loop("line", stop, first) as line:
                point = {**point, self._contraction.lines[-1].variable: line}
                for run in self._runs:
                    with builder.loop("tile", run.count) as tile:
                        slot = (line - first) * self._tiles + run.first_tile + tile
                        yield run, {**point, width: run.output_of(tile)}, slot
            return
        for run in self._runs:
            begin = maximum(first - run.first_tile, 0)
            end = minimum(stop - run.first_tile, run.count)
            with builder.loop("tile", end, begin) as tile:
                slot = tile + run.first_tile - first
                yield run, {**point, width: run.output_of(tile)}, slot

    def _depth_of(self, block: Expr) -> Dim:
        size = self._schedule.depth_block
        return as_dim(minimum(self._contraction.depth.stop - block * size, size))

    def _weights(self, point: Point, panel: Expr, block: Expr, member: Expr) -> panels.Block:
        builder, contraction, schedule = self._builder, self._contraction, self._schedule
        if contraction.weights is not None:
            index = (*(point[group.variable] for group in contraction.groups), panel, block)
            size = schedule.panel_block
            ahead = self._blocks + (member + 1) // size * (1 - size * self._blocks)
            ahead = ahead if greatest(self._blocks) > 1 else as_index(1)
            return panels.packed_block(builder, contraction, schedule, index, ahead)
        if not panels.is_worth_copying(builder, contraction, schedule, self._tiles_in_block):
            return panels.block_in_place(contraction, schedule, point)
        return panels.copied_block(self._lanes, contraction, schedule, point, self._depth_of(block))

    def _resting(self, place: Dim, row: Dim, column: Dim = LANE) -> Expr:
        """Where a row of a tile's sums waits between blocks."""
        rows, lanes = self._schedule.rows, self._schedule.lanes
        size = self._schedule.panel_block * self._tiles_in_block * rows * lanes
        sums = self._builder.scratch("sums", self._contraction.accumulator, size)
        return sums[(place * rows + row) * lanes + column]

    def _tile(self, tile: _Tile, weights: panels.Block) -> None:
        """One block's share of one tile."""
        builder, totals = self._builder, self._totals(tile)
        with builder.when(is_first := equal(tile.block, 0)):
            for total in totals:
                builder.assign(total, const(0, total.dtype))
        with builder.otherwise(is_first):
            for row, total in enumerate(totals):
                builder.assign(total, self._resting(tile.place, row))
        self._accumulate(tile, totals, weights)
        with builder.when(is_last := equal(tile.block, self._blocks - 1)):
            self._epilogue.emit(totals, tile.point, tile.length)
        with builder.otherwise(is_last):
            for row, total in enumerate(totals):
                builder.assign(self._resting(tile.place, row), total)

    def _partial_tile(self, tile: _Tile, weights: panels.Block) -> None:
        """The same with narrow sums, which start from zero in each block. They join the wide ones
        by way of memory, since the registers have no room for both."""
        builder, lanes, totals = self._builder, self._lanes, self._totals(tile)
        is_first, is_last = equal(tile.block, 0), equal(tile.block, self._blocks - 1)
        with lanes.region(tile.length):
            for total in totals:
                builder.assign(total, const(0, total.dtype))
            self._accumulate(tile, totals, weights)
            for row, total in enumerate(totals):
                builder.assign(self._latest(row, LANE).args[0], total)
            with builder.when(~is_last), builder.loop("row", len(totals)) as at:
                place, latest = self._resting(tile.place, at), self._latest(at, LANE)
                with builder.when(is_first):
                    builder.assign(place, latest)
                with builder.otherwise(is_first):
                    builder.assign(place, place + latest)
        with builder.when(is_last):
            rows = partial(self._stored_rows, tile)
            finish_stored_rows(builder, self._contraction, tile.point, tile.length, rows)

    def _latest(self, row: Dim, column: Dim) -> Expr:
        """A narrow sum of the latest block, widened."""
        lanes = self._lanes
        sums = self._builder.scratch("tile", lanes.dtype, self._schedule.rows * lanes.count)
        return cast(sums[row * lanes.count + column], self._contraction.accumulator)

    def _stored_rows(self, tile: _Tile) -> Iterator[Row]:
        width = self._contraction.width.variable
        with self._builder.loop("row", tile.run.rows) as row:

            def total(column: Dim) -> Expr:
                if greatest(self._blocks) == 1:
                    return self._latest(row, column)
                return self._resting(tile.place, row, column) + self._latest(row, column)

            yield {**tile.point, width: tile.point[width] + row}, total

    def _totals(self, tile: _Tile) -> list[Expr]:
        dtype = self._lanes.dtype
        return [self._builder.mutable("sum", dtype, vector=True) for _ in range(tile.run.rows)]

    def _accumulate(self, tile: _Tile, totals: Sequence[Expr], weights: panels.Block) -> None:
        contraction, schedule = self._contraction, self._schedule
        run, point, slot, place, block, _ = tile
        left = self._copies.left(point, slot, block) if self._copies else contraction.left
        next_sums = self._resting(place + 1, 0) if greatest(self._blocks) > 1 else None
        residuals = partial(self._epilogue.row_inputs, point)
        with tap_loops(self._builder, contraction.lines, point) as inputs:
            steps = Steps(contraction, self._lanes, run, totals, inputs, left, weights)
            tiles = self._tiles_in_block
            if may_be_short(contraction):  # the first tiles must ask for all of the next weights
                tiles = min(tiles, -(-SHORT_ROWS // schedule.rows))
                slot = as_index(minimum(slot, tiles - 1))
            ahead = TilePrefetch(steps, schedule, slot, tiles, next_sums, residuals)
            steps.emit(self._depth_of(block), schedule.unroll, ahead.emit)
