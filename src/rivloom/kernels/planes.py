"""A band of a product's input, copied so that a matrix instruction loads each tile in one piece.

Each step of the depth has a plane of its own, in which the positions follow one another, padding
included. A tap is then only an offset, and a tile may run on from one line into the next. The sums
of the few positions that fall in the padding are dropped. A stride splits each plane by phase.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil

from rivloom.expr import (
    LANE,
    Dim,
    DType,
    Expr,
    as_dim,
    as_index,
    ceildiv,
    const,
    greatest,
    maximum,
    minimum,
    substitute,
)
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import U8, integer
from rivloom.graph.ops import Window
from rivloom.kernels.axes import Nest, new_axis
from rivloom.kernels.caches import spread_pitch
from rivloom.kernels.contraction import Contraction, Point, in_words, join_slides, unit_slide
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.nest import emit_nest
from rivloom.kernels.prefetch import LINES_AHEAD, line_bytes, prefetch
from rivloom.kernels.sliding import Slide
from rivloom.loops.ir import Buffer

_MANY_STEPS = 8
"""From these on, the copy goes along the depth. Across it, each lane would need a cache line."""


@dataclass(frozen=True)
class Planes:
    contraction: Contraction
    """Its last two slides are the lines and the width."""
    depth: int
    """The elements of one step."""

    @property
    def outer(self) -> tuple[Slide, ...]:
        return self.contraction.slides[:-2]

    @property
    def lines(self) -> Slide:
        return self.contraction.slides[-2]

    @property
    def steps(self) -> int:
        return greatest(self.contraction.depth.stop) // self.depth

    @cached_property
    def pitch(self) -> int:
        """Positions from one line to the next. Padding after a line may serve the next line too."""
        width = self.contraction.width
        spans = [
            _inside(width, phase, 0, _extent(width, width.outputs)) for phase in _phases(width)
        ]
        shared = min(greatest(start) for start, _ in spans)
        stops = (greatest(stop) for _, stop in spans)
        return max(
            greatest(width.outputs), greatest(_extent(width, width.outputs)) - shared, *stops
        )

    @property
    def bytes_per_line(self) -> int:
        phases = len(_phases(self.lines)) * len(_phases(self.contraction.width))
        return phases * self.steps * self.pitch * self.depth

    def positions(self, lines: Dim) -> Dim:
        """From the first output of so many lines to the last."""
        return as_dim((lines - 1) * self.pitch + self.contraction.width.outputs)


def planes_for(contraction: Contraction, dot: Dot) -> Planes | None:
    """None unless it slides along at most two axes, of which the last has a fixed size."""
    windows = [slide.window for slide in contraction.slides]
    if all(window == Window(stride=window.stride) for window in windows):
        contraction = join_slides(contraction, by_copying=True)
    slides = contraction.slides
    if len(slides) == 1 or (slides[-2].window == Window() and slides[-2].outputs == 1):
        contraction = replace(contraction, slides=(*slides, unit_slide(len(slides))))
    *outer, _, width = contraction.slides
    if any(slide.window != Window() for slide in outer) or not isinstance(width.inputs, int):
        return None
    return Planes(contraction, dot.depth) if in_words(contraction, 1) else None


@dataclass(frozen=True)
class Band:
    builder: KernelBuilder
    planes: Planes
    lines: int
    positions: int
    """As many as the tiles read at the first tap."""

    def element(self, taps: Point, step: Dim, position: Dim, offset: Dim) -> Expr:
        """A byte of the input that the output at `position` meets at those taps."""
        planes, phases, shifts = self.planes, [], []
        for slide in planes.contraction.slides[-2:]:
            distance = taps[slide.tap] * slide.window.dilation
            phases.append(distance % slide.window.stride)
            shifts.append(distance // slide.window.stride)
        first = (position + shifts[0] * planes.pitch + shifts[1]) * planes.depth
        return self._bytes[self._start(phases, step) + first + offset]

    def clear(self) -> None:
        """Once is enough for the padding at the ends of the lines, which is never written."""
        window = self.planes.contraction.width.window
        if window.is_padded:
            words = self._bytes.viewed_as(self._word)
            at = new_axis("word", words.size)
            emit_nest(self.builder, Nest((at,), words[at.variable], const(0, self._word)))

    def fill(self, point: Point, first: Dim, lines: Dim) -> None:
        """Copies what that many lines of outputs read, from `first` on."""
        planes, width = self.planes, self.planes.contraction.width
        count, window = _extent(planes.lines, lines), planes.lines.window
        for down, along in product(_phases(planes.lines), _phases(width)):
            top, bottom = _inside(planes.lines, down, first, count)
            columns = _inside(width, along, 0, _extent(width, width.outputs))
            self._write(
                (down, along), (top, bottom), columns, {**point, planes.lines.variable: first}
            )
            for is_padded, span in ((window.before, (0, top)), (window.after, (bottom, count))):
                if is_padded:
                    self._write((down, along), span, columns, None)

    def _write(
        self,
        phases: tuple[int, int],
        lines: tuple[Dim, Dim],
        columns: tuple[Dim, Dim],
        point: Point | None,
    ) -> None:
        """The input, or without a `point`, zeros."""
        planes, size = self.planes, self._word.bits // 8
        if min(greatest(stop - start) for start, stop in (lines, columns)) <= 0:
            return
        line, column = new_axis("y", lines[1] - lines[0]), new_axis("x", columns[1] - columns[0])
        step, part = new_axis("step", planes.steps), new_axis("part", planes.depth // size)
        y, x = lines[0] + line.variable, columns[0] + column.variable
        offset = self._start(phases, step.variable) + (y * planes.pitch + x) * planes.depth
        place = self._bytes.viewed_as(self._word)[offset // size + part.variable]
        value = const(0, self._word)
        if point is not None:
            words = in_words(planes.contraction, size)
            assert words is not None
            at = {words.depth.variable: step.variable * part.stop + part.variable}
            starts = point[planes.lines.variable] + y, x
            for slide, start, phase in zip(words.slides[-2:], starts, phases, strict=True):
                at[slide.variable] = as_index(
                    start * slide.window.stride + phase - slide.window.before
                )
            value = substitute(words.left, {**point, **at})
        nest = Nest((step, line, column, part), place, value)
        if point is None or planes.steps < _MANY_STEPS:
            with self.builder.when(as_index(line.stop) > 0):
                _emit(self.builder, nest)
            return
        with self.builder.loops("position", (line.stop, column.stop)) as (y, x):
            at = {line.variable: y, column.variable: x}
            if line_bytes(self.builder):
                along = column if column.stop != 1 else line
                ahead = ceil(LINES_AHEAD * line_bytes(self.builder) / (planes.steps * planes.depth))
                soon = {**at, along.variable: at[along.variable] + ahead}
                first = substitute(value, {**soon, step.variable: LANE, part.variable: 0})
                prefetch(self.builder, first, min(planes.steps, LINES_AHEAD * 8))
            _emit(self.builder, replace(nest, axes=(step, part)).substituted(at))

    def _start(self, phases: Sequence[Dim], step: Dim) -> Dim:
        (down, along), across = phases, max(_phases(self.planes.contraction.width)) + 1
        return ((down * across + along) * self.planes.steps + step) * self._plane

    @cached_property
    def _plane(self) -> int:
        """In bytes."""
        planes = self.planes
        below, beside = (greatest(_extent(slide, 0)) for slide in planes.contraction.slides[-2:])
        positions = max(self.positions, self.lines * planes.pitch) + below * planes.pitch + beside
        return spread_pitch(self.builder, positions * planes.depth, U8)

    @cached_property
    def _bytes(self) -> Buffer:
        """With one more plane, to be read ahead."""
        last = [max(_phases(slide)) for slide in self.planes.contraction.slides[-2:]]
        return self.builder.scratch("planes", U8, self._start(last, self.planes.steps + 1))

    @cached_property
    def _word(self) -> DType:
        """The widest in which the input can be copied."""
        isa, planes = self.builder.target.instruction_set, self.planes
        most = min(isa.elen // 8, isa.xlen // 8, planes.depth)
        size = next(n for n in (8, 4, 2, 1) if n <= most and in_words(planes.contraction, n))
        return integer(8 * size, signed=False)


def _emit(builder: KernelBuilder, nest: Nest) -> None:
    units = {axis.variable: 0 for axis in nest.axes if axis.stop == 1}
    emit_nest(
        builder, replace(nest, axes=tuple(a for a in nest.axes if a.stop != 1)).substituted(units)
    )


def _phases(slide: Slide) -> list[int]:
    window = slide.window
    return sorted({tap * window.dilation % window.stride for tap in range(window.size)})


def _extent(slide: Slide, outputs: Dim) -> Dim:
    """How many positions of a phase that many outputs read."""
    return outputs + (slide.window.span - 1) // slide.window.stride


def _inside(slide: Slide, phase: int, first: Dim, count: Dim) -> tuple[Dim, Dim]:
    """Which of `count` positions of a phase, from `first` on, lie in the input."""
    window = slide.window
    start, stop = (
        ceildiv(end + window.before - phase, window.stride) - first for end in (0, slide.inputs)
    )
    start = minimum(maximum(start, 0), count) if window.before else 0
    return as_dim(start), as_dim(maximum(minimum(stop, count), start))
