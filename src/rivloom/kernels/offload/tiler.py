"""The loops and tasks of a layer on an accelerator. Every kind of accelerator gets the same.

With double buffers, each step first asks for the operands of the next, and then for its own
product. What the core has left to do on a tile, it does while the accelerator works on the next.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

from rivloom.expr import DType, Expr, as_index, const, minimum, substitute, var
from rivloom.expr.dtypes import I32
from rivloom.isa.npu_modes import TABLE_BYTES
from rivloom.kernels.axes import Nest, new_axis
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.nest import emit_nest
from rivloom.kernels.offload.layer import PARAMETER, UNFINISHED
from rivloom.kernels.offload.operands import Operands, Pocket, far_tile, taps_along
from rivloom.kernels.offload.output_stage import one_scale_of
from rivloom.kernels.offload.plan import Flow, Plan
from rivloom.kernels.offload.steps import Step
from rivloom.kernels.rings import Ring
from rivloom.loops import ir, tasks
from rivloom.loops.tasks import Queue, Task, Tile


def emit_tiles(builder: KernelBuilder, plan: Plan) -> None:
    _Tiler(builder, plan).emit()


class _Tiler:
    def __init__(self, builder: KernelBuilder, plan: Plan) -> None:
        self._builder, self._plan, self._layer = builder, plan, plan.layer
        layer, results, self._numbers = plan.layer, plan.results, count()
        self._operands = Operands(builder, plan, self._ring)
        self._is_ahead = plan.tiles.buffers > 1
        self._sums = Pocket(
            builder, plan, "sums", I32, plan.result_shape, results, ir.Space.ACCUMULATOR
        )
        self._sums_ring = self._ring("sums", Queue.EXECUTE, Queue.STORE, results)
        self._extras_ring = self._ring("extras", Queue.LOAD, Queue.STORE, results)
        self._unfinished_ring = self._ring("staged", Queue.STORE, Queue.HOST, results)
        near = ir.Space.SCRATCHPAD if plan.engine.address else None
        self._unfinished = self._row_major_pocket(
            "staged", layer.stage.dtype, plan.result_shape, near
        )
        self._table = None
        if layer.table is not None:
            size = TABLE_BYTES * plan.engine.units
            self._table = builder.scratch("table", layer.table.dtype, size, ir.Space.SCRATCHPAD)

    def _ring(self, name: str, producer: Queue, consumer: Queue, flow: Flow) -> Ring:
        return Ring(self._builder, name, next(self._numbers), producer, consumer, flow.slots)

    def _row_major_pocket(
        self, name: str, dtype: DType, shape: tuple[int, int, int], space: ir.Space | None
    ) -> Pocket:
        plan = self._plan
        return Pocket(self._builder, plan, name, dtype, shape, plan.results, space, in_blocks=False)

    def emit(self) -> None:
        builder, (*outer, depth) = self._builder, self._plan.loops
        first = Step(dict.fromkeys(self._plan.loops, const(0)))
        self._on_each_unit(first, self._begin)
        with builder.loops("tile", [loop.count for loop in outer]) as indices:
            tile = Step(first.indices | dict(zip(outer, indices, strict=True)))
            with builder.loop("step", depth.count) as index:
                self._step(Step(tile.indices | {depth: index}))
            self._on_each_unit(tile, self._finish)
            if self._layer.rest is not None and self._is_ahead:
                with builder.when(~tile.is_first(outer)):
                    self._on_each_unit(tile.neighbour(builder, outer, -1), self._complete)
            elif self._layer.rest is not None:
                self._on_each_unit(tile, self._complete)
            elif not self._is_ahead:
                self._on_each_unit(tile, self._await)
        if self._layer.rest is not None and self._is_ahead:
            last = Step({loop: as_index(loop.count - 1) for loop in self._plan.loops})
            self._on_each_unit(last, self._complete)
        builder.emit(tasks.Drain())

    def _on_each_unit(self, step: Step, emit: Callable[[Step], None]) -> None:
        with self._builder.loop("unit", self._plan.engine.units, kind=ir.Parallel) as unit:
            emit(replace(step, unit=unit))

    def _begin(self, step: Step) -> None:
        if (table := self._table_of(step)) and self._layer.table is not None:
            source = replace(table, first=self._layer.table)
            self._builder.emit(Task(Queue.LOAD, tasks.Move(), table, source))
        if self._is_ahead:
            self._operands.load(step)

    def _table_of(self, step: Step) -> Tile | None:
        if self._table is None:
            return None
        shape = const(1), const(1), const(TABLE_BYTES)
        return Tile(self._table[step.unit * TABLE_BYTES], shape, (0, 0))

    def _step(self, step: Step) -> None:
        builder, loops = self._builder, self._plan.loops
        if self._is_ahead:
            with builder.when(~step.is_last(loops)):
                self._on_each_unit(step.neighbour(builder, loops, 1), self._operands.load)
        else:
            self._on_each_unit(step, self._operands.load)
        if not self._layer.is_direct:
            self._on_each_unit(step, self._compute)

    def _shape(self, step: Step) -> tuple[Expr, Expr, Expr]:
        lines, rows, columns = map(step.extent, self._layer.result_variables)
        return lines, rows, columns

    def _like_results(self, element: Expr, step: Step) -> Tile:
        return far_tile(element, step, self._layer.result_variables[:2], self._shape(step))

    def _compute(self, step: Step) -> None:
        builder, layer, depth = self._builder, self._layer, self._plan.loops[-1:]
        sums, number = self._sums.tile(step, self._shape(step)), step.number(self._plan.results)
        with self._sums_ring.filling(number, step.is_first(depth), step.is_last(depth)):
            with builder.when(step.is_first(depth)):
                for at, (element, scale) in enumerate(layer.addends):
                    action = tasks.Accumulate(at > 0, scale)
                    builder.emit(
                        Task(Queue.EXECUTE, action, sums, self._like_results(element, step))
                    )
            if layer.left is not None:
                adds = minimum(step.indices[depth[0]] + len(layer.addends), 1)
                with self._operands.using(step) as tiles:
                    builder.emit(Task(Queue.EXECUTE, self._action(adds), sums, *tiles))

    def _action(self, adds: Expr) -> tasks.Multiply | tasks.Combine:
        layer, right = self._layer, self._layer.right
        assert layer.left is not None
        windows, zeros = taps_along(layer), (layer.left.zero, right.zero if right else 0)
        if layer.combine != "multiply":
            flags = bool(layer.addends), layer.is_transposed, right.pairing if right else ""
            return tasks.Combine(layer.combine, windows, zeros, *flags)
        assert right is not None
        is_coded = right.steps_in_a_row > 1
        return tasks.Multiply(windows, zeros, adds, right.is_transposed, is_coded, right.group)

    def _finish(self, step: Step) -> None:
        builder, layer = self._builder, self._layer
        stage, shape = layer.stage, self._shape(step)
        if layer.combine == "pool":
            with self._operands.using(step) as (source, *_):
                result = self._like_results(layer.place, step)
                builder.emit(Task(Queue.STORE, tasks.Pool(taps_along(layer)), result, source))
            return
        residual, parameters = extras = self._load_extras(step)
        adding = (stage.residual.zero if stage.residual else 0), stage.residual_scale
        scale = 1.0 if parameters else one_scale_of(stage) or 1.0
        action = tasks.Finish(stage.scaling, stage.dtype, stage.zero, stage.limits, scale, adding)
        with ExitStack() as rings:
            if layer.is_direct:
                sums = rings.enter_context(self._operands.using(step))[0]
            else:
                rings.enter_context(self._sums_ring.using())
                sums = self._sums.tile(step, shape)
            if any(extras):
                rings.enter_context(self._extras_ring.using())
            if layer.rest is None:
                result = self._like_results(layer.place, step)
            else:
                rings.enter_context(self._unfinished_ring.filling(step.number(self._plan.results)))
                result = self._unfinished.tile(step, shape)
            table = self._table_of(step)
            builder.emit(Task(Queue.STORE, action, result, sums, residual, parameters, table))

    def _load_extras(self, step: Step) -> tuple[Tile | None, Tile | None]:
        """The residual and the parameters."""
        layer, plan, near = self._layer, self._plan, ir.Space.SCRATCHPAD
        moves: list[tuple[Tile, Tile] | None] = [None, None]
        if residual := layer.stage.residual:
            source = self._like_results(residual.element, step)
            pocket = self._row_major_pocket("residual", source.dtype, plan.result_shape, near)
            moves[0] = pocket.tile(step, source.shape), source
        if layer.parameters is not None:
            shape = const(1), const(plan.parameters_shape[1]), self._shape(step)[2]
            source = far_tile(layer.parameters, step, (None, PARAMETER), shape, {PARAMETER: 0})
            pocket = self._row_major_pocket("factors", I32, plan.parameters_shape, near)
            moves[1] = pocket.tile(step, shape), source
        if any(moves):
            with self._extras_ring.filling(step.number(plan.results)):
                for result, source in filter(None, moves):
                    self._builder.emit(Task(Queue.LOAD, tasks.Move(), result, source))
        return moves[0] and moves[0][0], moves[1] and moves[1][0]

    def _await(self, step: Step) -> None:
        """Without overlap, nothing is loaded until the last results have left."""
        event = tasks.Event(2 * next(self._numbers), "results.stored")
        self._builder.emit(tasks.Signal(Queue.STORE, event))
        self._builder.emit(tasks.Wait(Queue.LOAD, event))

    def _complete(self, step: Step) -> None:
        """The core's part."""
        layer, shape = self._layer, self._shape(step)
        assert layer.rest is not None
        axes = [new_axis(name, n) for name, n in zip(("line", "row", "column"), shape, strict=True)]
        inside = [const(0) if axis.stop == 1 else axis.variable for axis in axes]
        moved: dict[Expr, Expr | int] = {
            own: step.start(own) + offset
            for own, offset in zip(layer.result_variables, inside, strict=True)
        }
        tile = self._unfinished.tile(step, shape)
        offset = inside[0] * tile.steps[0] + inside[1] * tile.steps[1] + inside[2]
        result = tile.first.value[tile.first.args[0] + offset]
        value = substitute(step.at(layer.rest, moved), {var(UNFINISHED, result.dtype): result})
        with (
            self._unfinished_ring.using(),
            self._builder.when(step.is_inside(self._plan.loops[:-1])),
        ):
            loops = tuple(axis for axis in axes if axis.stop != 1)
            emit_nest(self._builder, Nest(loops, step.at(layer.place, moved), value))
