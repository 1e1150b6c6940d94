"""3x3 convolutions by Winograd's method, which takes a quarter to a half of the products.

    for each block of tiles
      transform the inputs             down the lines, then along them
      one matrix product for each point of a tile
      transform the products           along the lines, then down them, and apply the epilogue

Channels lie in the lanes. Between its two passes, a transform's values stay in the first cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    TRUE,
    Dim,
    Expr,
    as_dim,
    const,
    greatest,
    linear_in,
    load,
    loads_in,
    maximum,
    minimum,
    select,
    substitute,
    vector_var,
)
from rivloom.expr.dtypes import F32
from rivloom.graph import ops
from rivloom.graph.fused import Formula, Fused, anchor_result
from rivloom.graph.ir import TensorType, axes_of
from rivloom.kernels.caches import spread_pitch
from rivloom.kernels.contraction import Contraction, contraction_of, substituted
from rivloom.kernels.gemm import emit_gemm
from rivloom.kernels.general import emit_primitive
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.prefetch import line_bytes, prefetch
from rivloom.kernels.tiles import Epilogue
from rivloom.kernels.winograd_matrices import TAPS
from rivloom.kernels.winograd_schedule import WinogradSchedule, choose_winograd_schedule


def winograd_kernel(problem: Problem, selector: Selector) -> Solution | None:
    anchor, builder = problem.op.anchor, KernelBuilder(problem, selector)
    if not isinstance(anchor, ops.Conv) or anchor.groups != 1 or anchor.accumulator is not F32:
        return None
    taps = [(w.size, w.stride, w.dilation, max(w.before, w.after) < TAPS) for w in anchor.windows]
    if taps != [(TAPS, 1, 1, True)] * 2 or not (widths := builder.vector_widths(F32.bits)):
        return None
    contraction = contraction_of(builder)
    # Wider vectors would not fit the registers.
    lanes = Lanes(builder, F32, widths[1], in_vectors=True)
    if contraction is None or not _is_suited(contraction, lanes):
        return None
    if (schedule := choose_winograd_schedule(contraction, lanes)) is None:
        return None
    whole = substituted(contraction, {group.variable: 0 for group in contraction.groups})
    products = _Winograd(whole, lanes, schedule).emit()
    return Solution("conv", f"{schedule}, {products}", (builder.kernel(),))


def _is_suited(contraction: Contraction, lanes: Lanes) -> bool:
    left = contraction.left
    if (
        contraction.weights is None
        or contraction.weights.encoding
        or left.op != "load"
        or left.dtype is not F32
    ):
        return False
    along = linear_in(left.args[0], contraction.depth.variable)
    is_static = all(isinstance(slide.inputs, int) for slide in contraction.slides[1:])
    if contraction.is_channelwise or not is_static or along is None or as_dim(along[0]) != 1:
        return False
    x = vector_var("x", F32)
    return lanes.cost(x * 2 + x - x) < inf and Epilogue(contraction, lanes).in_lanes


class _Strip(NamedTuple):
    """One line of tiles of the block, for one vector of channels."""

    line: Expr
    channel: Expr


@dataclass(frozen=True)
class _Winograd:
    contraction: Contraction
    lanes: Lanes
    schedule: WinogradSchedule

    def emit(self) -> str:
        """Gives a description of the products' schedule."""
        builder, contraction, schedule = self.lanes.builder, self.contraction, self.schedule
        inputs = self._points("inputs", contraction.depth.stop)
        products = self._points("products", contraction.columns.stop)
        with (
            builder.loop("image", contraction.slides[0].outputs) as image,
            builder.loop("block", ceil(schedule.lines / schedule.line_block)) as block,
        ):
            first = minimum(block * schedule.line_block, schedule.lines - schedule.line_block)
            self._clear_borders()
            with self._strips(contraction.depth.stop) as (strip, following):
                self._read_lines(image, first, strip, following)
                self._spread_over_points(inputs, strip)
            described = self._multiply(inputs, products)
            with self._strips(contraction.columns.stop) as (strip, following):
                self._gather_from_points(products, strip, following)
                self._write_lines(image, first, strip, following)
        return described

    def _points(self, name: str, channels: Dim) -> Formula:
        """For each point, a matrix of tiles by channels. Each starts in another set of a cache."""
        builder, schedule = self.lanes.builder, self.schedule
        shape = schedule.form.size**2, schedule.line_block * schedule.tiles, greatest(channels)
        pitch = spread_pitch(builder, shape[1] * shape[2], F32)
        point, tile, channel = axes_of(shape)
        buffer = builder.scratch(name, F32, shape[0] * pitch)
        return Formula(shape, buffer[point * pitch + tile * shape[2] + channel])

    def _between(self, point: Dim, position: Dim) -> Expr:
        """A vector that has been transformed along one axis."""
        schedule, count = self.schedule, self.lanes.count
        width = (schedule.tiles * schedule.form.outputs + TAPS - 1) | 1
        buffer = self.lanes.builder.scratch("between", F32, schedule.form.size * width * count)
        return buffer[(point * width + position) * count + LANE]

    @contextmanager
    def _strips(self, channels: Dim) -> Iterator[tuple[_Strip, _Strip]]:
        """Gives each, and the one after it."""
        builder, count = self.lanes.builder, self.lanes.count
        panels = ceil(greatest(channels) / count)
        with (
            builder.loop("line", self.schedule.line_block) as line,
            builder.loop("panel", panels) as panel,
            builder.vector(minimum(channels - panel * count, count), count),
        ):
            following = _Strip(line + (panel + 1) // panels, (panel + 1) % panels * count + LANE)
            yield _Strip(line, panel * count + LANE), following

    def _named(self, values: Sequence[Expr]) -> list[Expr]:
        return [self._name(value) for value in values]

    def _name(self, value: Expr) -> Expr:
        return value if value.op == "vector" else self.lanes.builder.let("v", value, vector=True)

    def _prefetch(self, values: Sequence[Expr]) -> None:
        for value in values if line_bytes(self.lanes.builder) else ():
            prefetch(self.lanes.builder, value, self.lanes.count, to_the_end=True)

    def _clear_borders(self) -> None:
        builder, form, width = self.lanes.builder, self.schedule.form, self.contraction.width
        end = self.schedule.tiles * form.outputs + TAPS - 1
        with self.lanes.region(self.lanes.count), builder.loop("point", form.size) as point:
            for start, stop in (0, width.window.before), (width.window.before + width.inputs, end):
                with builder.loop("position", stop, start) as position:
                    builder.assign(self._between(point, position), const(0, F32))

    def _read_lines(self, image: Expr, first: Expr, strip: _Strip, following: _Strip) -> None:
        """A line in the padding is read from the nearest one inside, and multiplied by zero."""
        builder = self.lanes.builder
        form = self.schedule.form
        batch, down, along = self.contraction.slides

        def lines_of(each: _Strip) -> list[Expr]:
            top = (first + each.line) * form.outputs - down.window.before
            return [top + offset for offset in range(form.size)]

        def element(line: Expr, position: Expr, channel: Expr) -> Expr:
            where = {batch.variable: image, down.variable: line, along.variable: position}
            return substitute(
                self.contraction.left, where | {self.contraction.depth.variable: channel}
            )

        with builder.loop("position", along.inputs) as position:
            new = lines_of(following)
            self._prefetch([element(line, position, following.channel) for line in new])
            data = []
            for line in lines_of(strip):
                value = element(minimum(maximum(line, 0), down.inputs - 1), position, strip.channel)
                inside = (line >= 0) & (line < down.inputs)
                data.append(value if inside is TRUE else value * select(inside, const(1, F32), 0))
            for point, value in enumerate(form.inputs(self._named(data), self._name)):
                builder.assign(self._between(point, position + along.window.before), value)

    def _spread_over_points(self, inputs: Formula, strip: _Strip) -> None:
        builder, form, tiles = self.lanes.builder, self.schedule.form, self.schedule.tiles
        with builder.loops("tile", (form.size, tiles)) as (down, tile):
            data = [self._between(down, tile * form.outputs + at) for at in range(form.size)]
            for along, value in enumerate(form.inputs(self._named(data), self._name)):
                index = down * form.size + along, strip.line * tiles + tile, strip.channel
                builder.assign(inputs.at(index), value)

    def _multiply(self, inputs: Formula, products: Formula) -> str:
        builder, weights, form = self.lanes.builder, self.contraction.weights, self.schedule.form
        assert weights is not None
        shape = inputs.shape[0], inputs.shape[2], products.shape[2]
        position = builder.derived(
            weights.position,
            TensorType(F32, shape),
            lambda data: form.weights(weights.dense(data)[0, 0]),
        )
        operands = inputs, Formula(shape, load(position, F32, *axes_of(shape)))
        op = Fused(ops.MatMul(F32), operands, Formula(products.shape, anchor_result(F32)))
        with builder.stage(op, products):
            return emit_gemm(builder) or emit_primitive(builder)

    def _gather_from_points(self, products: Formula, strip: _Strip, following: _Strip) -> None:
        builder, form, tiles = self.lanes.builder, self.schedule.form, self.schedule.tiles
        with builder.loops("tile", (form.size, tiles)) as (down, tile):

            def data_of(each: _Strip) -> list[Expr]:
                points = (down * form.size + along for along in range(form.size))
                return [products.at((at, each.line * tiles + tile, each.channel)) for at in points]

            self._prefetch(data_of(following))
            for at, value in enumerate(form.results(self._named(data_of(strip)), self._name)):
                builder.assign(self._between(down, tile * form.outputs + at), value)

    def _write_lines(self, image: Expr, first: Expr, strip: _Strip, following: _Strip) -> None:
        builder, form, contraction = self.lanes.builder, self.schedule.form, self.contraction
        batch, down, along = contraction.slides
        with builder.loop("position", along.outputs) as position:

            def at(template: Expr, each: _Strip, offset: int) -> Expr:
                line = (first + each.line) * form.outputs + offset
                where = {batch.variable: image, down.variable: line, along.variable: position}
                return substitute(template, where | {contraction.columns.variable: each.channel})

            residuals = [x for x in loads_in(contraction.epilogue) if along.variable in x.variables]
            self._prefetch([at(x, following, n) for x in residuals for n in range(form.outputs)])
            data = self._named([self._between(point, position) for point in range(form.size)])
            for offset, result in enumerate(self._named(form.results(data, self._name))):
                with builder.when((first + strip.line) * form.outputs + offset < down.outputs):
                    value = substitute(
                        at(contraction.epilogue, strip, offset), {anchor_result(F32): result}
                    )
                    builder.assign(at(contraction.place, strip, offset), value)
