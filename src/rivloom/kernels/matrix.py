"""Products and convolutions on a matrix instruction, which multiplies two small tiles at a time.

    for each band of lines                 its input is copied into planes, in the second cache
      for each panel of columns
        for each block of the depth        its weights stay in the first cache
          for each tile of positions
            for each part of the panel     a few tiles of sums stay in registers
              for each tap and each step

The sums then go through scratch memory, since a register holds a few columns of several rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    TRUE,
    Dim,
    Expr,
    as_dim,
    as_index,
    ceildiv,
    const,
    equal,
    greatest,
    loads_in,
    minimum,
    substitute,
)
from rivloom.expr.dots import Dot, part_of
from rivloom.expr.dtypes import integer
from rivloom.expr.index import dot as dot_product
from rivloom.graph.views import strides_of
from rivloom.kernels.blocks import Blocks, blocks_of
from rivloom.kernels.contraction import Contraction, Point, contraction_of
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.matrix_schedule import MatrixSchedule, choose_matrix_schedule, unroll_for
from rivloom.kernels.panels import Stored, stored_block
from rivloom.kernels.planes import Band, Planes, planes_for
from rivloom.kernels.prefetch import line_bytes, prefetch
from rivloom.kernels.tiles import Row, finish_stored_rows, panel_length
from rivloom.loops.ir import Buffer

_FEW_TILES = 40
"""With more in a band, neither the last one's height nor the first one's misses matter."""


class _Part(NamedTuple):
    """Which sums the registers hold."""

    point: Point
    tile: Expr
    part: Expr
    block: Expr
    down: int
    tap: Dim = 0
    """Of the lines."""


def _tiles(first: Expr, count: int) -> Expr:
    """That many tiles from a byte on, as one vector."""
    buffer: Buffer = first.value
    return buffer.viewed_as(integer(8 * count, signed=False))[first.args[0] // count + LANE]


def matrix_kernel(problem: Problem, selector: Selector) -> Solution | None:
    dot: Dot | None = getattr(problem.op.anchor, "dot", None)
    if dot is None or not dot.side:
        return None
    contraction = contraction_of(builder := KernelBuilder(problem, selector))
    if contraction is None or contraction.is_channelwise or not contraction.can_bundle(dot.depth):
        return None
    if (planes := planes_for(contraction, dot)) is None:
        return None
    schedule = choose_matrix_schedule(builder, planes, dot)
    _Matrix(builder, planes.contraction, planes, dot, schedule).emit()
    tile = f"{schedule.down * dot.side}x{schedule.across * dot.side}"
    shape, depth = f"{dot.side}x{dot.side}x{dot.depth}", schedule.steps * dot.depth
    text = f"{tile} tile of {shape}, depth block {depth}"
    return Solution(problem.kind, text, (builder.kernel(),))


@dataclass(frozen=True)
class _Matrix:
    builder: KernelBuilder
    contraction: Contraction
    planes: Planes
    dot: Dot
    schedule: MatrixSchedule

    @property
    def _rows(self) -> int:
        return self.schedule.down * self.dot.side

    @property
    def _lanes(self) -> int:
        return self.dot.side * self.dot.depth

    @property
    def _most_tiles(self) -> int:
        return greatest(ceildiv(self.planes.positions(self.schedule.band), self._rows))

    @cached_property
    def _blocks(self) -> Blocks:
        return blocks_of(self.contraction, self.schedule.panel, self.schedule.steps, self.dot.depth)

    @cached_property
    def _band(self) -> Band:
        return Band(self.builder, self.planes, self.schedule.band, self._most_tiles * self._rows)

    def emit(self) -> None:
        builder, contraction, planes = self.builder, self.contraction, self.planes
        axes = [(axis.variable, axis.stop) for axis in contraction.groups]
        axes += [(slide.variable, slide.outputs) for slide in planes.outer]
        self._band.clear()
        with (
            builder.loops("group", [size for _, size in axes]) as outer,
            builder.loop("band", ceildiv(planes.lines.outputs, self.schedule.band)) as number,
        ):
            point: Point = dict(zip((variable for variable, _ in axes), outer, strict=True))
            first = number * self.schedule.band
            lines = as_dim(minimum(planes.lines.outputs - first, self.schedule.band))
            self._band.fill(point, first, lines)
            with builder.loops("panel", (self._blocks.panels, self._blocks.blocks)) as index:
                index = (*outer[: len(contraction.groups)], *index)
                self._block({**point, planes.lines.variable: first}, lines, index)

    def _block(self, point: Point, lines: Dim, index: tuple[Expr, ...]) -> None:
        builder, contraction, (panel, block) = self.builder, self.contraction, index[-2:]
        weights = stored_block(builder, contraction, self._blocks, index)
        point = {**point, contraction.columns.variable: panel * self.schedule.panel}
        positions = self.planes.positions(lines)
        with builder.loop("tile", ceildiv(positions, self._rows)) as tile:
            with builder.vector(self._lanes, self._lanes):
                for condition, down in self._heights(tile, positions):
                    with builder.when(condition), builder.loop("part", self._parts) as part:
                        self._part(_Part(point, tile, part, block, down), weights)
            with builder.when(equal(block, self._blocks.blocks - 1)):
                length = panel_length(contraction, panel, self.schedule.panel)
                rows = partial(self._finished_rows, point, tile, positions)
                finish_stored_rows(builder, contraction, point, length, rows)

    @property
    def _parts(self) -> int:
        return self.schedule.panel // (self.schedule.across * self.dot.side)

    def _heights(self, tile: Expr, positions: Dim) -> list[tuple[Expr, int]]:
        """A band of a few tiles gives the last one code of its own, if that is shorter."""
        down, few = self.schedule.down, _FEW_TILES * self._rows
        if not isinstance(positions, int) or positions > few:
            return [(TRUE, down)]
        whole, rest = divmod(ceil(positions / self.dot.side), down)
        return [(tile < whole, down), (tile >= whole, rest)][: 1 + bool(rest)]

    def _sums(self, tile: Dim, down: Dim, column: Dim) -> Expr:
        """Where a column of one of the instruction's tiles starts. It has a sum for each row."""
        slot = tile if self._blocks.blocks > 1 else 0
        shape = self._most_tiles, self.schedule.down, self.schedule.panel, self.dot.side
        return dot_product((slot, down, column, 0), strides_of(shape))

    @cached_property
    def _scratch(self) -> Buffer:
        tiles = self._most_tiles if self._blocks.blocks > 1 else 1
        return self.builder.scratch("sums", self.dot.sum, tiles * self._rows * self.schedule.panel)

    def _part(self, at: _Part, weights: Stored) -> None:
        """One block's share of the sums in the registers."""
        builder, side, across = self.builder, self.dot.side, self.schedule.across
        bits = self._scratch.viewed_as(integer(side * self.dot.sum.bits // self.dot.depth))
        totals, places = [], []
        for down, along in product(range(at.down), range(across)):
            start = self._sums(at.tile, down, (at.part * across + along) * side)
            totals.append(builder.mutable("sum", bits.dtype, vector=True))
            places.append(bits[start * self._lanes // side**2 + LANE])
        with builder.when(is_first := equal(at.block, 0)):
            for total in totals:
                builder.assign(total, const(0, total.dtype))
        with builder.otherwise(is_first):
            for total, place in zip(totals, places, strict=True):
                builder.assign(total, place)
        self._prefetch_residuals(at)
        steps = minimum(self.planes.steps - at.block * self._blocks.steps, self._blocks.steps)
        with builder.loop("tap", self.planes.lines.window.size) as tap:
            self._steps(at._replace(tap=tap), weights, totals, as_dim(steps))
        for total, place in zip(totals, places, strict=True):
            builder.assign(place, total)

    def _steps(self, at: _Part, weights: Stored, totals: Sequence[Expr], steps: Dim) -> None:
        """A step's operands are loaded during the one before, into the other set of registers."""
        builder, taps = self.builder, self._blocks.width_taps
        unroll = min(unroll_for(taps), greatest(steps))
        first = self._operands(at, weights, 0, 0)
        sets = [[builder.mutable("tiles", x.dtype, vector=True) for x in first] for _ in range(2)]

        def load(number: int, values: Sequence[Expr]) -> None:
            for variable, value in zip(sets[number % 2], values, strict=True):
                builder.assign(variable, value)

        def iteration(k: Dim, count: int, is_last: bool) -> None:
            """After an odd number of steps, the next iteration's set is not free yet."""
            for number in range(1, count * taps + 1):
                following = self._operands(at, weights, k + number // taps, number % taps)
                is_end = number == count * taps
                if not (is_end and (is_last or number % 2)):
                    load(number, following)
                self._multiply(totals, *sets[(number - 1) % 2])
                if is_end and number % 2 and not is_last:
                    load(0, following)

        load(0, first)
        with builder.loop("k", steps // unroll) as k:
            self._prefetch(at, weights, k, unroll)
            iteration(k * unroll, unroll, steps == unroll)
        with builder.loop("k", steps, steps // unroll * unroll) as k:
            iteration(k, 1, False)

    def _operands(self, at: _Part, weights: Stored, step: Dim, tap: int) -> tuple[Expr, Expr]:
        """Each is several tiles in one load, which then lasts long enough to overlap the work."""
        blocks, across = self._blocks, self.schedule.across
        row = (at.tap * blocks.steps + step) * blocks.width_taps + tap
        start = weights.start + row * blocks.row + at.part * across * self._lanes
        inputs = self._inputs(at, step, tap)
        return _tiles(weights.buffer[start], across), _tiles(inputs, at.down)

    def _inputs(self, at: _Part, step: Dim, tap: int, offset: Dim = 0) -> Expr:
        taps = {self.planes.lines.tap: at.tap, self.contraction.width.tap: tap}
        return self._band.element(
            taps, at.block * self._blocks.steps + step, at.tile * self._rows, offset
        )

    def _multiply(self, totals: Sequence[Expr], weights: Expr, x: Expr) -> None:
        pairs = product(*(range(each.dtype.bits // 8) for each in (x, weights)))
        for total, (down, along) in zip(totals, pairs, strict=True):
            step = self.dot.transposed.add_words(total, part_of(weights, along), part_of(x, down))
            self.builder.assign(total, step)

    def _prefetch(self, at: _Part, weights: Stored, k: Expr, unroll: int) -> None:
        """One iteration's share of the next tile's inputs and sums, and of the next weights."""
        builder, size, blocks = self.builder, self._rows * self.dot.depth, self._blocks
        if not line_bytes(builder):
            return
        counts = self._parts, blocks.line_taps, max(blocks.steps // unroll, 1)
        trip, trips = dot_product((at.part, at.tap, k), strides_of(counts)), prod(counts)
        each = ceil(unroll / self._parts)
        for step in range(each):
            ahead = self._inputs(
                at, (at.part * counts[-1] + k) * each + step, blocks.width_taps - 1, 2 * size - 1
            )
            prefetch(builder, ahead)
        if blocks.blocks > 1:
            share = ceil(self._rows * self.schedule.panel / trips)
            prefetch(
                builder, self._scratch[self._sums(at.tile + 1, 0, 0) + trip * share + LANE], share
            )
        if self._most_tiles < _FEW_TILES:
            share = ceil(weights.following_size / (self._most_tiles * trips))
            prefetch(builder, weights.following((at.tile * trips + trip) * share + LANE), share)

    def _prefetch_residuals(self, at: _Part) -> None:
        """One part's share of what the epilogue reads for each row."""
        builder, contraction = self.builder, self.contraction
        moving = {slide.variable for slide in contraction.slides[-2:]}
        own = [each for each in loads_in(contraction.epilogue) if moving & each.variables]
        column, share = contraction.columns.variable, ceil(self._rows / self._parts)
        if not own or not line_bytes(builder):
            return
        with builder.when(equal(at.block, self._blocks.blocks - 1)):
            for row, found in product(range(share), own):
                point = self._output(at.point, at.tile * self._rows + at.part * share + row)
                element = substitute(found, {**point, column: point[column] + LANE})
                prefetch(builder, element, self.schedule.panel, to_the_end=True)

    def _output(self, point: Point, position: Expr) -> Point:
        """Of a position in the band that starts at `point`."""
        line, pitch = self.planes.lines.variable, self.planes.pitch
        width = self.contraction.width.variable
        return {**point, line: point[line] + position // pitch, width: position % pitch}

    def _finished_rows(self, point: Point, tile: Expr, positions: Dim) -> Iterator[Row]:
        """Loops over those of a tile's rows that are outputs."""
        builder, width, side = self.builder, self.contraction.width, self.dot.side
        first = tile * self._rows
        with (
            builder.loop(
                "down", minimum(ceildiv(positions - first, side), self.schedule.down)
            ) as down,
            builder.loop("row", minimum(positions - first - down * side, side)) as row,
        ):
            at = self._output(point, first + down * side + row)
            with builder.when(as_index(at[width.variable]) < width.outputs):
                yield at, lambda column: self._scratch[self._sums(tile, down, column) + row]
