"""Depthwise convolution and pooling of channels-first data, with positions in the lanes.

Lanes cannot leave out a tap one by one, so a block of each plane is first copied into a frame of
padding, small enough for the first cache. The taps are then one expression over that.
"""

from __future__ import annotations

from itertools import product
from math import ceil

from rivloom.backend.selector import Selector
from rivloom.expr import Dim, Expr, as_dim, binary, fma, greatest, linear_in, minimum, substitute
from rivloom.graph.fused import anchor_result
from rivloom.graph.ops import Conv, Pool, Window, identity_of
from rivloom.graph.passes.layout import MOST_PLANAR_TAPS
from rivloom.kernels.axes import Axis, Nest, new_axis
from rivloom.kernels.caches import balanced
from rivloom.kernels.contraction import Contraction, Point, contraction_of
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.nest import emit_nest

_FEWEST_POSITIONS = 8
_BYTES_WITHOUT_A_CACHE = 4096


def planar_kernel(problem: Problem, selector: Selector) -> Solution | None:
    anchor, operands = problem.op.anchor, problem.op.operands
    if not isinstance(anchor, Conv | Pool) or not operands[0].element.dtype.is_float:
        return None
    if isinstance(anchor, Conv) and anchor.groups != operands[0].shape[1]:
        return None
    contraction = contraction_of(builder := KernelBuilder(problem, selector))
    if contraction is None or contraction.groups or not _is_suited(contraction):
        return None
    *outer, down, along = contraction.slides
    lines = _block_of_lines(builder, contraction)
    frame = _Frame(builder, contraction, lines)
    frame.clear()
    with (
        builder.loops("plane", [*(s.outputs for s in outer), contraction.columns.stop]) as plane,
        builder.loop("block", ceil(greatest(down.outputs) / lines)) as block,
    ):
        variables = [*(slide.variable for slide in outer), contraction.columns.variable]
        point: dict[Expr, Dim] = dict(zip(variables, plane, strict=True))
        point |= {contraction.depth.variable: 0} | {slide.tap: 0 for slide in outer}
        first = minimum(block * lines, down.outputs - lines)
        frame.fill(point, down.window.position(first, 0))
        line, position = new_axis("y", lines), new_axis("x", along.outputs)
        total = {anchor_result(contraction.accumulator): frame.total(point, line, position)}
        point |= {down.variable: first + line.variable, along.variable: position.variable}
        place, value = (substitute(e, point) for e in (contraction.place, contraction.epilogue))
        nest = Nest((line, position), place, substitute(value, total))
        schedule = emit_nest(builder, nest, tunable=True)
    kind = "pool" if contraction.right is None else "depthwise"
    return Solution(kind, f"{lines} lines at a time, {schedule}", (builder.kernel(),))


def _is_suited(contraction: Contraction) -> bool:
    left, slides = contraction.left, contraction.slides
    has_one_channel = contraction.columns.stop == contraction.depth.stop == 1
    if not (contraction.is_channelwise or has_one_channel) or left.op != "load" or len(slides) < 2:
        return False
    if left.dtype is not contraction.accumulator:
        return False
    sizes = [slide.inputs for slide in slides[-2:]]
    if contraction.taps > MOST_PLANAR_TAPS or any(
        slide.window != Window() for slide in slides[:-2]
    ):
        return False
    steps = (linear_in(each.args[0], slides[-1].variable) for each in (left, contraction.place))
    is_dense = all(step is not None and as_dim(step[0]) == 1 for step in steps)
    is_wide = greatest(slides[-1].outputs) >= _FEWEST_POSITIONS
    return is_dense and is_wide and all(isinstance(size, int) for size in sizes)


def _block_of_lines(builder: KernelBuilder, contraction: Contraction) -> int:
    """Of the output. Blocks are equal, and the last overlaps the one before."""
    *_, down, along = contraction.slides
    caches, outputs = builder.caches(), greatest(down.outputs)
    room = caches[0].size // 2 if caches else _BYTES_WITHOUT_A_CACHE
    inputs = room * 8 // (greatest(along.inputs) * contraction.left.dtype.bits)
    fitting = max((inputs - down.window.span) // down.window.stride + 1, down.window.span)
    return balanced(outputs, fitting)


class _Frame:
    def __init__(self, builder: KernelBuilder, contraction: Contraction, outputs: int) -> None:
        self._builder, self._contraction = builder, contraction
        *_, self._down, self._along = contraction.slides
        down, along = self._down.window, self._along.window
        self._lines = (outputs - 1) * down.stride + down.span
        self._pitch = along.before + greatest(self._along.inputs) + along.after
        self._buffer = builder.scratch("frame", contraction.accumulator, self._lines * self._pitch)
        self._padding = identity_of(contraction.combine, contraction.accumulator)

    def clear(self) -> None:
        everything = new_axis("x", self._buffer.size)
        emit_nest(
            self._builder, Nest((everything,), self._buffer[everything.variable], self._padding)
        )

    def fill(self, point: Point, top: Dim) -> None:
        """The lines from `top` on. Those in the padding may hold an earlier block's."""
        builder, down, position = self._builder, self._down, new_axis("x", self._along.inputs)
        with builder.loop("line", self._lines) as line:
            at = {**point, down.variable: line + top, self._along.variable: position.variable}
            place = self._buffer[line * self._pitch + self._along.window.before + position.variable]
            with builder.when(inside := (line + top >= 0) & (line + top < down.inputs)):
                emit_nest(builder, Nest((position,), place, substitute(self._contraction.left, at)))
            with builder.otherwise(inside):
                emit_nest(builder, Nest((position,), place, self._padding))

    def total(self, point: Point, line: Axis, position: Axis) -> Expr:
        """The taps of one output, combined."""
        contraction, down, along = self._contraction, self._down, self._along
        total: Expr | None = None
        for y, x in product(range(down.window.size), range(along.window.size)):
            row = down.window.position(line.variable, y) + down.window.before
            column = along.window.position(position.variable, x) + along.window.before
            term = self._buffer[row * self._pitch + column]
            if contraction.right is None:
                total = term if total is None else binary(contraction.combine, total, term)
                continue
            weight = substitute(contraction.right, {**point, down.tap: y, along.tap: x})
            weight = self._builder.let("w", weight)
            total = term * weight if total is None else fma(term, weight, total)
        assert total is not None
        return total
