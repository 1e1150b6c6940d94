"""Correlation of one signal or image: each tap is a scalar, times a vector of samples.

Lines of the input pass through a small ring, where they get their borders and whatever conversion
was fused before the filter. Long lines are taken in blocks, so that the ring stays in the cache.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    Dim,
    Expr,
    as_dim,
    as_index,
    ceildiv,
    const,
    fma,
    greatest,
    least,
    loads_in,
    maximum,
    minimum,
    substitute,
    var,
    walk,
)
from rivloom.expr.dtypes import F32
from rivloom.graph.filters import is_filter
from rivloom.graph.fused import Formula, anchor_result
from rivloom.graph.ops import Conv, Window
from rivloom.kernels.axes import Nest, new_axis
from rivloom.kernels.filter_schedule import Sweep, choose_block, choose_tile
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.nest import emit_nest
from rivloom.kernels.prefetch import line_bytes, prefetch


def filter_kernel(problem: Problem, selector: Selector) -> Solution | None:
    op = problem.op
    if not (isinstance(op.anchor, Conv) and is_filter(op.anchor, op.operands[1].type)):
        return None
    builder = KernelBuilder(problem, selector)
    schedule = _Filter(builder, op.anchor).emit()
    return Solution("filter", schedule, (builder.kernel(),))


def _at(formula: Formula, image: Dim, line: Dim, column: Dim) -> Expr:
    """A signal is an image of one line."""
    return formula.at((image, 0, line, column) if len(formula.shape) == 4 else (image, 0, column))


def _up_to(most: int, total: Dim, first: Dim) -> Dim:
    """How many are left from `first` on, which is a multiple of `most`."""
    return most if as_dim(total % most) == 0 else as_dim(minimum(as_index(total - first), most))


class _Filter:
    def __init__(self, builder: KernelBuilder, conv: Conv) -> None:
        self._builder, op = builder, builder.problem.op
        self._input, self._taps, self._epilogue = map(
            builder.in_memory, (*op.operands, op.epilogue)
        )
        down, along = (Window(), *conv.windows)[-2:]
        sizes = self._input.shape[-1], along.before, along.after
        self._pixel = along.dilation if all(as_dim(n % along.dilation) == 0 for n in sizes) else 1
        """A line is filled by whole pixels, whose channels may come from planes."""
        self._tile = tile = choose_tile(builder, down, along, self._epilogue)
        self._block = choose_block(builder, tile, greatest(self._epilogue.shape[-1]), self._pixel)
        self._pitch = self._block + along.span - 1
        self._ring = builder.scratch("ring", F32, tile.slots * self._pitch)
        self._sums = [builder.mutable("sum", F32, vector=tile.lanes > 0) for _ in range(tile.rows)]

    def emit(self) -> str:
        builder, tile, (images, *_, lines, width) = self._builder, self._tile, self._epilogue.shape
        above = tile.down.span - 1
        with builder.loops("part", (images, ceildiv(width, self._block))) as (image, number):
            first = number * self._block
            count = _up_to(self._block, width, first)
            with builder.loop("band", ceildiv(lines, tile.lines)) as band:
                top = band * tile.lines
                start = top + above * minimum(band, 1)  # the ring holds those above it already
                with builder.loop(
                    "line", top + above + _up_to(tile.lines, lines, top), start
                ) as line:
                    self._fill(image, line, first // self._pixel, count // self._pixel)
                with builder.loop("tile", ceildiv(count, tile.outputs)) as at:
                    self._sum(image, top, first, at * tile.outputs)
                    self._store(image, top, first + at * tile.outputs)
        lanes = f"{tile.lanes} lanes" if tile.lanes else "scalar"
        return f"{self._block} samples at a time, {tile.rows} rows x {lanes}"

    def _fill(self, image: Dim, line: Expr, first: Dim, count: Dim) -> None:
        """What `count` pixels of output from `first` on read of one line of the padded input."""
        builder, along, pixel = self._builder, self._tile.along, self._pixel
        before, after, overlap = (n // pixel for n in (along.before, along.after, along.span - 1))
        source, width = line - self._tile.down.before, as_dim(self._input.shape[-1] // pixel)
        origin = first - before

        def copy(start: Dim, stop: Dim, is_padding: bool) -> None:
            low, high = maximum(origin, start), minimum(origin + count + overlap, stop)
            if min(greatest(stop - start), greatest(high - low)) <= 0:
                return
            x, part = new_axis("x", high - low), new_axis("part", pixel)
            place = self._slot(line) + (low - origin + x.variable) * pixel + part.variable
            # A variable with the span's own range lets a border's clamps cancel where they can.
            column = var("column", interval=(least(start), greatest(stop) - 1))
            value = _at(self._input, image, source, column * pixel + part.variable)
            value = const(0, F32) if is_padding else substitute(value, {column: low + x.variable})
            nest = Nest((x, part) if pixel > 1 else (x,), self._ring[place], value)
            with builder.when(as_index(high - low) > 0):
                emit_nest(builder, nest if pixel > 1 else nest.substituted({part.variable: 0}))

        edge = overlap if least(width) > 2 * overlap and _clamps(self._input) else 0
        with builder.when(inside := (source >= 0) & (source < self._input.shape[-2])):
            copy(-before, 0, is_padding=True)
            for start, stop in ((0, edge), (edge, width - edge), (width - edge, width)):
                copy(start, stop, is_padding=False)
            copy(width, width + after, is_padding=True)
        with builder.otherwise(inside):
            copy(-before, width + after, is_padding=True)

    def _slot(self, line: Dim) -> Dim:
        return line % self._tile.slots * self._pitch

    def _lanes(self, count: Dim) -> AbstractContextManager[None]:
        return self._builder.vector(count, self._tile.lanes) if self._tile.lanes else nullcontext()

    def _shifted(self, line: Dim, column: Dim, rows: Dim) -> tuple[Dim, Dim]:
        tile = self._tile
        return (line, column + rows * tile.width) if tile.is_folded else (line + rows, column)

    def _sum(self, image: Dim, top: Dim, first: Dim, x: Dim) -> None:
        """Beyond the last output it sums whatever the ring holds, and that is never stored."""
        with self._lanes(self._tile.lanes):
            for row, total in enumerate(self._sums):
                self._prefetch(image, *self._shifted(top, first + x, row))
                self._builder.assign(total, const(0, F32))
            for sweep in self._tile.sweeps():
                self._sweep(sweep, top, x + LANE if self._tile.lanes else x)

    def _sweep(self, sweep: Sweep, top: Dim, x: Dim) -> None:
        builder, tile = self._builder, self._tile
        with builder.loops("tap", (sweep.groups, len(sweep.columns))) as (group, number):
            first, column = sweep.top + group * sweep.height, sweep.columns.start + number
            places = (self._shifted(0, column, first + at) for at in range(sweep.height))
            taps = [builder.let("weight", _at(self._taps, 0, *place)) for place in places]
            for below, uses in tile.reads(sweep).items():
                rows = first * tile.down.dilation + below
                line, at = self._shifted(top, x + column * tile.along.dilation, rows)
                sample = builder.let("sample", self._ring[self._slot(line) + at])
                for row, tap in uses:
                    builder.assign(self._sums[row], fma(sample, taps[tap], self._sums[row]))

    def _prefetch(self, image: Dim, line: Dim, column: Dim) -> None:
        """The input that takes this place in the ring next."""
        tile, width = self._tile, greatest(self._input.shape[-1])
        if not (tile.lanes and line_bytes(self._builder)):
            return
        if tile.is_folded:
            column += self._block
        else:
            line += tile.lines + tile.down.span - 1 - tile.down.before
        margin = tile.along.span - 1
        inner = var("column", interval=(margin, max(width - 1 - margin, margin)))
        value = substitute(_at(self._input, image, line, inner), {inner: column + LANE})
        prefetch(self._builder, value, tile.lanes)

    def _store(self, image: Dim, top: Dim, first: Dim) -> None:
        builder, tile, (*_, lines, width) = self._builder, self._tile, self._epilogue.shape
        for row, total in enumerate(self._sums):
            line, column = self._shifted(top, first, row)
            at = image, line, column + LANE if tile.lanes else column
            value = substitute(_at(self._epilogue, *at), {anchor_result(F32): total})
            count = _up_to(tile.width, width, column)
            is_inside = (as_index(line) < lines) & (
                as_index(column) + max(least(count), 1) <= width
            )
            with builder.when(is_inside), self._lanes(count):
                builder.assign(_at(builder.output, *at), value)


def _clamps(formula: Formula) -> bool:
    subscripts = (index for found in loads_in(formula.element) for index in found.args)
    return any(part.op in ("min", "max") for part in walk(*subscripts))
