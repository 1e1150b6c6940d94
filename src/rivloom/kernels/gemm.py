"""Matrix products and convolutions, tiled for the registers and two levels of cache.

    for each block of rows                 its input stays in the second cache
      for each panel of columns
        for each block of the depth        its weights stay in the first cache
          for each tile of the block       its sums stay in registers
            for each tap and each k        one vector of weights times one scalar for each row

A convolution reads its input in place: there is no im2col copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    Array,
    Dim,
    Expr,
    as_dim,
    as_index,
    ceildiv,
    const,
    equal,
    greatest,
    least,
    maximum,
    minimum,
    product,
    substitute,
)
from rivloom.expr.index import dot
from rivloom.graph.views import strides_of
from rivloom.kernels.contraction import Contraction, Point, Weights, contraction_of
from rivloom.kernels.gemm_schedule import GemmSchedule, blocked_extent, choose_gemm_schedule
from rivloom.kernels.kernel import KernelBuilder, Packed, Problem, Solution
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.sliding import Run, tile_runs
from rivloom.kernels.tiles import (
    Epilogue,
    as_factor,
    factor_type,
    is_tileable,
    multiply_add,
    panel_count,
    panel_length,
    tap_loops,
)

_TILES_WORTH_PACKING = 3
"""A right operand that is not constant is copied to a panel if this many tiles will read it."""

Panel = Callable[[Point, Dim, int], Expr]
"""The vector of weights at some taps of the lines, a depth inside the block, and a tap."""


def gemm_kernel(problem: Problem, selector: Selector) -> Solution | None:
    builder = KernelBuilder(problem, selector)
    contraction = contraction_of(builder)
    if contraction is None or contraction.is_channelwise or not is_tileable(builder, contraction):
        return None
    if least(contraction.depth.stop) < 1:  # with no block of depth, no tile would be stored
        return None
    if (chosen := choose_gemm_schedule(builder, contraction)) is None:
        return None
    schedule, lanes = chosen
    _Gemm(contraction, schedule, lanes).emit()
    return Solution(type(problem.op.anchor).__name__.lower(), str(schedule), (builder.kernel(),))


def _pack(weights: Weights, taps: tuple[int, int], schedule: GemmSchedule, data: Array) -> Array:
    """Into (groups, panels, blocks, taps of the lines, depth, taps of the width, lanes)."""
    dense = weights.dense(data)
    depth, columns = dense.shape[-2:]
    padding = [(0, 0)] * (dense.ndim - 2)
    padding += [(0, -depth % schedule.depth_block), (0, -columns % schedule.lanes)]
    if any(after for _, after in padding):
        dense = np.pad(dense, padding)
    blocks, panels = dense.shape[-2] // schedule.depth_block, dense.shape[-1] // schedule.lanes
    split = dense.reshape(-1, *taps, blocks, schedule.depth_block, panels, schedule.lanes)
    return split.transpose(0, 5, 3, 1, 4, 2, 6)


class _Gemm:
    def __init__(self, contraction: Contraction, schedule: GemmSchedule, lanes: Lanes) -> None:
        self._builder, self._contraction, self._schedule = lanes.builder, contraction, schedule
        self._lanes = lanes
        self._dtype = contraction.accumulator
        self._factor = factor_type(contraction, lanes.in_vectors)
        self._runs = tile_runs(contraction.width, schedule.rows)
        self._tiles = sum(greatest(run.count) for run in self._runs)
        self._by_lines = blocked_extent(contraction, schedule.rows)[0]
        self._blocks = ceildiv(contraction.depth.stop, schedule.depth_block)
        self._epilogue = Epilogue(contraction, lanes)
        line_taps = tuple(line.window.size for line in contraction.lines)
        self._block_shape = (
            *line_taps,
            schedule.depth_block,
            contraction.width.window.size,
            schedule.lanes,
        )

    def emit(self) -> None:
        builder, contraction, schedule = self._builder, self._contraction, self._schedule
        outer = contraction.lines[:-1] if self._by_lines else contraction.lines
        last = self._runs[-1]
        extent = contraction.lines[-1].outputs if self._by_lines else last.first_tile + last.count
        with (
            builder.loops("group", [group.stop for group in contraction.groups]) as groups,
            builder.loops("line", [line.outputs for line in outer]) as lines,
            builder.loop("rows", self._row_blocks(extent)) as rows,
            builder.loop("panel", panel_count(contraction, schedule.lanes)) as panel,
            self._lanes.region(panel_length(contraction, panel, schedule.lanes)),
            builder.loop("block", self._blocks) as block,
        ):
            variables = [axis.variable for axis in contraction.groups] + [s.variable for s in outer]
            point: Point = {
                **dict(zip(variables, groups + lines, strict=True)),
                contraction.columns.variable: panel * schedule.lanes,
            }
            weights = self._panel(point, panel, block)
            first = rows * schedule.row_block
            stop = (
                extent
                if self._row_blocks(extent) == 1
                else minimum(first + schedule.row_block, extent)
            )
            for run, at, slot in self._tiles_of(first, as_index(stop), point):
                self._tile(run, at, slot, weights, panel, block)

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
                        yield run, {**point, width: run.first_output + tile * run.rows}, slot
            return
        for run in self._runs:
            begin, end = (
                maximum(first - run.first_tile, 0),
                minimum(stop - run.first_tile, run.count),
            )
            with builder.loop("tile", end, begin) as tile:
                slot = tile + run.first_tile - first
                yield run, {**point, width: run.first_output + tile * run.rows}, slot

    def _depth_of(self, block: Expr) -> Dim:
        size = self._schedule.depth_block
        return as_dim(minimum(self._contraction.depth.stop - block * size, size))

    def _panel(self, point: Point, panel: Expr, block: Expr) -> Panel:
        """Where the weights of one block come from. Emits their packing if that is needed."""
        builder, contraction, schedule = self._builder, self._contraction, self._schedule
        size, strides = product(self._block_shape), strides_of(self._block_shape)
        right = contraction.right
        assert right is not None

        def in_place(taps: Point, k: Dim, tap: Dim) -> Expr:
            column, depth = contraction.columns.variable, contraction.depth.variable
            where = {column: point[column] + LANE, depth: block * schedule.depth_block + k}
            return substitute(right, {**point, **taps, **where, contraction.width.tap: tap})

        def offset(taps: Point, k: Dim, tap: Dim) -> Expr:
            return dot([*(taps[line.tap] for line in contraction.lines), k, tap, LANE], strides)

        if contraction.weights is not None:
            shape = (
                *(g.stop for g in contraction.groups),
                panel_count(contraction, schedule.lanes),
                self._blocks,
            )
            taps = prod(self._block_shape[:-3]), self._block_shape[-2]
            pack = Packed(
                contraction.weights.position, partial(_pack, contraction.weights, taps, schedule)
            )
            packed = builder.packed(right.dtype, product(shape) * size, pack)
            index = [*(point[group.variable] for group in contraction.groups), panel, block]
            base = dot(index, strides_of(shape)) * size
            return lambda taps, k, tap: packed[base + offset(taps, k, tap)]
        tiles = schedule.row_block * (self._tiles if self._by_lines else 1)
        if tiles < _TILES_WORTH_PACKING or builder.problem.frugal or not builder.target.caches:
            return in_place
        copy = builder.scratch("panel", right.dtype, size)
        extents = (*self._block_shape[:-3], self._depth_of(block), self._block_shape[-2])
        with builder.loops("pack", extents) as (*line_taps, k, tap):
            at = {line.tap: value for line, value in zip(contraction.lines, line_taps, strict=True)}
            builder.assign(copy[offset(at, k, tap)], in_place(at, k, tap))
        return lambda taps, k, tap: copy[offset(taps, k, tap)]

    def _tile(
        self, run: Run, point: Point, slot: Expr, weights: Panel, panel: Expr, block: Expr
    ) -> None:
        """One block's share of one tile. Between blocks, its sums rest in scratch memory."""
        builder, contraction, schedule = self._builder, self._contraction, self._schedule
        totals = [builder.mutable("sum", self._dtype, vector=True) for _ in range(run.rows)]
        rows = schedule.row_block * (self._tiles if self._by_lines else 1) * schedule.rows
        resting = builder.scratch("sums", self._dtype, rows * schedule.lanes)
        places = [
            resting[(slot * schedule.rows + r) * schedule.lanes + LANE] for r in range(run.rows)
        ]
        with builder.when(is_first := equal(block, 0)):
            for total in totals:
                builder.assign(total, const(0, self._dtype))
        with builder.otherwise(is_first):
            for total, place in zip(totals, places, strict=True):
                builder.assign(total, place)
        with tap_loops(builder, contraction.lines, point) as inputs:
            self._accumulate(run, totals, inputs, weights, block)
        with builder.when(is_last := equal(block, self._blocks - 1)):
            self._epilogue.emit(totals, point, panel_length(contraction, panel, schedule.lanes))
        with builder.otherwise(is_last):
            for total, place in zip(totals, places, strict=True):
                builder.assign(place, total)

    def _accumulate(
        self, run: Run, totals: Sequence[Expr], point: Point, weights: Panel, block: Expr
    ) -> None:
        builder, unroll, depth = self._builder, self._schedule.unroll, self._depth_of(block)
        with builder.loop("k", depth // unroll) as k:
            for step in range(unroll):
                self._step(run, totals, point, weights, block, k * unroll + step)
        if as_dim(self._contraction.depth.stop % unroll) != 0:
            with builder.loop("k", depth, depth // unroll * unroll) as k:
                self._step(run, totals, point, weights, block, k)

    def _step(
        self, run: Run, totals: Sequence[Expr], point: Point, weights: Panel, block: Expr, k: Expr
    ) -> None:
        """One element of the depth, for every row and every tap of the width."""
        builder, contraction, width = self._builder, self._contraction, self._contraction.width
        origin = width.window.position(point[width.variable], 0)
        where = {**point, contraction.depth.variable: block * self._schedule.depth_block + k}
        left = as_factor(contraction.left, self._factor)
        scalars: dict[int, Expr] = {}
        for tap, distances in enumerate(zip(*run.reads, strict=True)):
            if all(distance is None for distance in distances):
                continue
            with builder.when(run.is_inside(width, origin, tap)):
                weight = as_factor(weights(point, k, tap), self._factor)
                vector = builder.let("w", weight, vector=True)
                for total, distance in zip(totals, distances, strict=True):
                    if distance is None:
                        continue
                    if distance not in scalars:
                        at = {**where, width.variable: origin + distance}
                        scalars[distance] = builder.let("x", substitute(left, at))
                    builder.assign(total, multiply_add(scalars[distance], vector, total))
