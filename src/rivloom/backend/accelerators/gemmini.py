"""Tasks as instructions of Gemmini, each of which takes at most a square of the array's size.

Gemmini orders the uses of its own memories by itself, so only the core's waits leave a trace.
"""

from __future__ import annotations

from collections.abc import Callable

from rivloom.backend.accelerators.commands import Commands, address_of, float_bits
from rivloom.expr import Dim, Expr, as_index, ceildiv, greatest, minimum
from rivloom.isa.npu_modes import Scaling
from rivloom.loops import tasks
from rivloom.loops.tasks import Command, Queue, Task, Tile
from rivloom.targets.accelerator import GEMMINI

_IN_ACCUMULATOR, _ACCUMULATES, _FULL_WIDTH, _NOWHERE = 1 << 31, 1 << 30, 1 << 29, (1 << 32) - 1
_CONFIG_EXECUTE, _CONFIG_LOAD, _CONFIG_STORE = range(3)
_WEIGHT_STATIONARY, _RELU, _NARROW, _B_TRANSPOSED = 1 << 2, 1 << 2, 1 << 2, 1 << 9
_ALL_ACCESSES = 0b1111


def _operand(address: Dim, rows: Dim, columns: Dim) -> Expr:
    return as_index(address + columns * (1 << 32) + rows * (1 << 48))


class GemminiCommands(Commands):
    def synchronize(self, statement: tasks.Signal | tasks.Wait | tasks.Drain) -> None:
        is_waiting = isinstance(statement, tasks.Wait) and statement.queue is Queue.HOST
        if is_waiting or isinstance(statement, tasks.Drain):
            self.builder.emit(Command("fence", (_ALL_ACCESSES, _ALL_ACCESSES)))

    def task(self, task: Task) -> None:
        match task.action:
            case tasks.Move():
                self._move_in(task, 0, 1.0)
            case tasks.Accumulate(adds, scale):
                self._move_in(task, _IN_ACCUMULATOR + _ACCUMULATES * adds, scale)
            case tasks.Multiply() | tasks.Combine():
                self._product(task, task.action)
            case tasks.Finish():
                self._move_out(task, task.action)
            case tasks.Pool():
                self._pool(task, task.action)

    def _configure(self, first: Dim, second: Dim) -> None:
        self.builder.emit(Command("gemmini.config", (as_index(first), as_index(second)), True))

    def _local(self, tile: Tile, line: Dim, row: Dim, block: Dim) -> Expr:
        """The number of a row in its private memory."""
        width, size = self.engine.array, tile.dtype.bits // 8
        offset = line * tile.steps[0] + row * tile.steps[1] + block * (tile.block or 0)
        return (address_of(tile.first) + offset * size) // (width * size)

    def _far(self, tile: Tile, line: Dim, row: Dim, column: Dim) -> Expr:
        """An address in main memory. A row of padding serves for every block."""
        offset = line * tile.steps[0] + row * tile.steps[1] + column * (tile.block is None)
        return address_of(tile.first) + offset * (tile.dtype.bits // 8)

    def _in_pieces(self, total: Dim, size: int, emit: Callable[[Dim, Dim], None]) -> None:
        """Calls `emit` with the number and the length of each. The whole ones share a loop."""
        builder, total = self.builder, as_index(total)
        if greatest(total) <= size:
            with builder.when(total > 0):
                emit(0, total)
            return
        with builder.loop("piece", total // size) as piece:
            emit(piece, size)
        with builder.when((total > 0) & (total % size > 0)):
            emit(total // size, total % size)

    def _move_in(self, task: Task, flags: int, scale: float) -> None:
        to, source, width = task.result, task.source, self.engine.array
        size, (lines, rows, columns) = source.dtype.bits // 8, to.shape
        blocks = max((GEMMINI.largest_move or 0) // (width * size), 1)
        config = _CONFIG_LOAD + _NARROW * (size == 1) + ((to.block or 0) // width << 16)
        self._configure(config + (float_bits(scale) << 32), source.steps[1] * size)
        wide = blocks * width
        with self.builder.loops("move", (ceildiv(columns, wide), lines)) as (part, line):
            count = minimum(columns - part * wide, wide)

            def move(piece: Dim, length: Dim) -> None:
                place = self._local(to, line, piece * width, part * blocks) + flags
                origin = self._far(source, line, piece * width, part * wide)
                self.command("gemmini.mvin", origin, _operand(place, length, count))

            self._in_pieces(rows, width, move)

    def _move_out(self, task: Task, action: tasks.Finish) -> None:
        to, width, (lines, rows, columns) = task.result, self.engine.array, task.result.shape
        flags = _IN_ACCUMULATOR + _FULL_WIDTH * (to.dtype.bits == 32)
        scale = action.scale if action.scaling is Scaling.FLOAT else 1.0
        stride = to.steps[1] * (to.dtype.bits // 8)
        relu = _RELU * (to.dtype.bits == 8 and action.limits[0] == 0)
        self._configure(_CONFIG_STORE + relu, stride + (float_bits(scale) << 32))
        with self.builder.loops("move", (ceildiv(columns, width), lines)) as (block, line):
            count = minimum(columns - block * width, width)

            def move(piece: Dim, length: Dim) -> None:
                sums = self._local(task.source, line, piece * width, block) + flags
                place = self._far(to, line, piece * width, block * width)
                self.command("gemmini.mvout", place, _operand(sums, length, count))

            self._in_pieces(rows, width, move)

    def _pool(self, task: Task, action: tasks.Pool) -> None:
        """One line at a time, since only that leaves the distance between lines free."""
        to, source, width = task.result, task.source, self.engine.array
        window, (lines, rows, columns) = action.windows[1], to.shape
        size, stride = greatest(window.size), window.stride
        config = _CONFIG_STORE + (stride << 4) + (size << 6) + (1 << 32) + (size << 48)
        pixels = greatest(source.steps[0]) // width << 56
        self._configure(rows * (1 << 40) + config + pixels, to.steps[1])
        with self.builder.loops("pool", (ceildiv(columns, width), lines)) as (block, line):
            count = minimum(columns - block * width, width)
            covered = _operand(self._local(source, line * stride, 0, block), 0, count)
            self.command("gemmini.mvout", self._far(to, line, 0, block * width), covered)

    def _product(self, task: Task, action: tasks.Multiply | tasks.Combine) -> None:
        """Each square of weights stays in the array while all the rows pass it."""
        assert task.other is not None
        width, (down, across) = self.engine.array, action.windows
        is_dense, columns = isinstance(action, tasks.Multiply), task.result.shape[2]
        config = _CONFIG_EXECUTE + _WEIGHT_STATIONARY + _B_TRANSPOSED * action.is_transposed
        self._configure(config + (across.stride << 16), 1 << 48)
        depth = task.source.shape[2]
        counts = ceildiv(columns, width), down.size, across.size, ceildiv(depth, width)
        with self.builder.loops("square", counts if is_dense else (*counts[:3], 1)) as square:
            block, y, x, part = square
            own = part if is_dense else block
            wide = minimum(columns - block * width, width)
            deep = minimum(depth - own * width, width)
            row, column = (block, part) if action.is_transposed else (part, block)
            weights = self._local(task.other, y * across.size + x, row * width, column)
            adds = minimum(y + x + part + action.adds, 1) * _ACCUMULATES

            def step(line: Dim, row: Dim, length: Dim, is_first: bool = False) -> None:
                sums = self._local(task.result, line, row, block) + _IN_ACCUMULATOR + adds
                at = (
                    line * down.stride + y * down.dilation,
                    row * across.stride + x * across.dilation,
                )
                factors = _operand(self._local(task.source, *at, own), length, deep)
                held = _operand(weights, deep, wide) if is_first else _NOWHERE
                self.command("gemmini.preload", held, _operand(sums, length, wide))
                kind = "preloaded" if is_first else "accumulated"
                self.command(f"gemmini.compute.{kind}", factors, _NOWHERE)

            lines, rows, _ = task.result.shape
            step(0, 0, minimum(rows, width), is_first=True)
            self._in_pieces(rows - width, width, lambda at, n: step(0, (at + 1) * width, n))
            with self.builder.loop("line", lines, 1) as line:
                self._in_pieces(rows, width, lambda at, n: step(line, at * width, n))
