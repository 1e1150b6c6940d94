"""Brings the tiles of a layer's two operands into the scratchpad, padding included."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from rivloom.expr import TRUE, Dim, DType, Expr, as_index, ceildiv, const, maximum, minimum
from rivloom.kernels.axes import new_axis
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.offload.layer import Layer
from rivloom.kernels.offload.plan import Flow, Plan, reach
from rivloom.kernels.offload.right_operands import ROW, TAP
from rivloom.kernels.offload.steps import Step
from rivloom.kernels.offload.windows import step_of, taps_of
from rivloom.kernels.rings import Ring
from rivloom.kernels.sliding import Slide
from rivloom.loops import ir, tasks
from rivloom.loops.tasks import Queue, Task, Tile

Shape = tuple[Expr, Expr, Expr]
_ONE = const(1)


class Pocket:
    """The slots of one kind of tile, for all units."""

    def __init__(
        self,
        builder: KernelBuilder,
        plan: Plan,
        name: str,
        dtype: DType,
        shape: tuple[int, int, int],
        flow: Flow,
        space: ir.Space | None = ir.Space.SCRATCHPAD,
        in_blocks: bool = True,
    ) -> None:
        """The array reads and writes a block of columns at a time, so those lie together."""
        self._flow, self._room = flow, plan.room(shape)
        row = plan.engine.array if in_blocks else shape[2]
        self._steps = (shape[1] * row, row)
        self._block = shape[0] * shape[1] * row if in_blocks else None
        self._buffer = builder.scratch(
            name, dtype, self._room * flow.slots * plan.engine.units, space
        )

    def tile(self, step: Step, shape: Shape, line: Expr | int = 0, row: Expr | int = 0) -> Tile:
        offset = step.slot(self._flow) * self._room + line * self._steps[0] + row * self._steps[1]
        return Tile(self._buffer[offset], shape, self._steps, self._block)


def far_tile(
    element: Expr,
    step: Step,
    axes: tuple[Expr | None, Expr | None],
    shape: Shape,
    corner: dict[Expr, Expr | int] | None = None,
) -> Tile:
    """In a tensor, whose lines and rows lie along those variables."""
    lines, rows = (0 if axis is None else _step(element, axis) for axis in axes)
    return Tile(step.at(element, corner), shape, (lines, rows))


def _step(element: Expr, variable: Expr) -> Dim:
    step = step_of(element, variable)
    assert step is not None
    return step


def taps_along(layer: Layer) -> tasks.Windows:
    down, across = layer.lines.window, layer.rows.window
    return (
        tasks.Taps(taps_of(layer.lines), down.stride, down.dilation),
        tasks.Taps(taps_of(layer.rows), across.stride, across.dilation),
    )


class _Span(NamedTuple):
    """The positions of an input tile along one axis."""

    origin: Expr
    """Of the first, in the input. It may lie in the padding."""
    first: Expr
    stop: Expr
    """Those between lie inside the input."""
    length: Expr


class Operands:
    def __init__(
        self, builder: KernelBuilder, plan: Plan, ring: Callable[[str, Queue, Queue, Flow], Ring]
    ) -> None:
        self._builder, self._plan, self._layer = builder, plan, plan.layer
        left, right = plan.layer.left, plan.layer.right
        consumer = Queue.STORE if plan.layer.is_direct else Queue.EXECUTE
        self._rings: list[tuple[Ring, Flow, Callable[[Step], None]]] = []
        if left is not None:
            self._left = Pocket(
                builder,
                plan,
                "left",
                left.element.dtype,
                plan.left_shape,
                plan.left,
                in_blocks=left.element.dtype.bits == 8,
            )
            self._rings.append(
                (ring("left", Queue.LOAD, consumer, plan.left), plan.left, self._load_left)
            )
        if right is not None:
            dtype, flow = right.element.dtype, plan.right
            self._right = Pocket(builder, plan, "right", dtype, plan.right_shape, flow)
            self._multipliers = Pocket(builder, plan, "groups", dtype, plan.multipliers_shape, flow)
            self._rings.append((ring("right", Queue.LOAD, consumer, flow), flow, self._load_right))

    def load(self, step: Step) -> None:
        """Those that are not there from an earlier step."""
        for ring, flow, load in self._rings:
            with self._builder.when(step.is_first(flow.reuses)), ring.filling(step.number(flow)):
                load(step)

    @contextmanager
    def using(self, step: Step) -> Iterator[tuple[Tile, Tile | None, Tile | None]]:
        """Gives the left tile, the right one, and its multipliers."""
        with ExitStack() as rings:
            for ring, flow, _ in self._rings:
                rings.enter_context(
                    ring.using(step.is_first(flow.reuses), step.is_last(flow.reuses))
                )
            down, across = (self._span(slide, step).length for slide in self._slides)
            right, multipliers, *_ = *(near for near, _ in self._right_moves(step)), None, None
            yield self._left.tile(step, self._left_shape(step, down, across)), right, multipliers

    def _move(self, result: Tile, source: Tile) -> None:
        self._builder.emit(Task(Queue.LOAD, tasks.Move(), result, source))

    @property
    def _slides(self) -> tuple[Slide, Slide]:
        return self._layer.lines, self._layer.rows

    def _span(self, slide: Slide, step: Step) -> _Span:
        window = slide.window
        origin = as_index(window.position(step.start(slide.variable), 0))
        length = as_index(reach(slide, step.extent(slide.variable)))
        first = minimum(maximum(-origin, 0), length) if window.before else const(0)
        stop = maximum(minimum(slide.inputs - origin, length), first) if window.after else length
        return _Span(origin, first, stop, length)

    def _left_shape(self, step: Step, lines: Expr, rows: Expr) -> Shape:
        layer = self._layer
        inner = step.extent(
            (layer.depth if layer.combine == "multiply" else layer.columns).variable
        )
        return (lines, inner, rows) if layer.is_transposed else (lines, rows, inner)

    def _load_left(self, step: Step) -> None:
        layer, (down, across) = self._layer, (self._span(slide, step) for slide in self._slides)
        assert layer.left is not None
        shape = self._left_shape(step, down.stop - down.first, across.stop - across.first)
        line, row = layer.lines.variable, layer.rows.variable
        corner: dict[Expr, Expr | int] = {
            line: down.origin + down.first,
            row: across.origin + across.first,
        }
        axes = line, layer.columns.variable if layer.is_transposed else row
        source = far_tile(layer.left.element, step, axes, shape, corner)
        self._move(self._left.tile(step, shape, down.first, across.first), source)
        for first, stop in (const(0), down.first), (down.stop, down.length):
            self._pad(step, (stop - first, shape[1], shape[2]), first, across.first)
        lines, depth, flow = down.length, shape[2], self._plan.left
        is_steady = isinstance(layer.rows.outputs, int) and all(
            loop.count == 1 and not loop.is_shared
            for loop in self._plan.loops
            if loop.variable is row
        )
        if is_steady:  # nothing overwrites the sides, so each slot gets them once
            lines, depth = const(self._plan.left_shape[0]), const(self._plan.left_shape[2])
        with self._builder.when(step.number(flow) < flow.slots if is_steady else TRUE):
            for first, stop in (const(0), across.first), (across.stop, across.length):
                self._pad(step, (lines, stop - first, depth), const(0), first)

    def _pad(self, step: Step, shape: Shape, line: Expr, row: Expr) -> None:
        """It is copied from one constant row, which leaves the sums or the maxima as they are."""
        layer, builder = self._layer, self._builder
        assert layer.left is not None
        dtype = layer.left.element.dtype
        fill = const(
            dtype.limits[0] if layer.combine in ("max", "pool") else layer.left.zero, dtype
        )
        length = max(self._plan.engine.array, builder.target.interface.largest_move or 0)
        first = builder.tabulated("padding", [fill], [new_axis("byte", length)], const(0)).value[0]
        with builder.when((shape[0] > 0) & (shape[1] > 0)):
            self._move(self._left.tile(step, shape, line, row), Tile(first, shape, (0, 0), 0))

    def _load_right(self, step: Step) -> None:
        for result, source in self._right_moves(step):
            self._move(result, source)

    def _right_moves(self, step: Step) -> Iterator[tuple[Tile, Tile]]:
        layer, right = self._layer, self._layer.right
        if right is None:
            return
        k, column = layer.depth.variable, layer.columns.variable
        taps, columns = const(layer.taps), step.extent(column)

        def rows_of(element: Expr, steps: int) -> Tile:
            rows = as_index(ceildiv(step.extent(k), steps) * right.diagonal)
            corner: dict[Expr, Expr | int] = {TAP: 0, ROW: step.start(k) // steps}
            return far_tile(element, step, (TAP, ROW), (taps, rows, columns), corner)

        if right.pairing:
            axes = layer.lines.variable, layer.rows.variable
            shape = step.extent(axes[0]), step.extent(axes[1]), columns
            source = far_tile(right.element, step, axes, shape)
        elif right.is_transposed:
            steps = 0, _step(right.element, column)
            source = replace(
                rows_of(right.element, 1), shape=(_ONE, columns, step.extent(k)), steps=steps
            )
        else:
            source = rows_of(right.element, right.steps_in_a_row)
        yield self._right.tile(step, source.shape), source
        if right.multipliers is not None:
            source = rows_of(right.multipliers, right.group)
            yield self._multipliers.tile(step, source.shape), source
