"""Tasks as instructions of Xnpu: some writes to a queue's registers, and then one command."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from rivloom.backend.accelerators.commands import Commands, address_of, float_bits
from rivloom.expr import Dim, Expr, as_index
from rivloom.isa.npu_modes import Mode
from rivloom.loops import ir, tasks
from rivloom.loops.tasks import Command, Queue, Task, Tile
from rivloom.targets.accelerator import Accelerator

_Registers = dict[str, Dim]


class NpuCommands(Commands):
    def __init__(self, engine: Accelerator) -> None:
        super().__init__(engine)
        self._settled: dict[tuple[Queue, str], Expr] = {}

    def rewrite(self, block: ir.Block) -> ir.Block:
        """A register that all tasks of its queue give the same number is set only at the start."""
        values: dict[tuple[Queue, str], set[Expr]] = defaultdict(set)
        for task in (each for each in ir.walk_block(block) if isinstance(each, Task)):
            for name, value in self._registers(task).items():
                values[task.queue, name].add(as_index(value))
        single = {key: value for key, (value, *others) in values.items() if not others}
        self._settled = {key: value for key, value in single.items() if value.op == "const"}
        with self.builder.block() as start, self.builder.loop("unit", self.engine.units) as unit:
            # Counting down leaves unit 0 chosen.
            self.command("npu.unit", self.engine.units - 1 - unit)
            for (queue, name), value in self._settled.items():
                self._set(queue, name, value)
        return (*start, *super().rewrite(block))

    def _set(self, queue: Queue, name: str, value: Dim) -> None:
        self.builder.emit(Command(f"npu.set.{name}", (int(queue), as_index(value)), True))

    def task(self, task: Task) -> None:
        for name, value in self._registers(task).items():
            if (task.queue, name) not in self._settled:
                self._set(task.queue, name, value)
        match task.action:
            case tasks.Move():
                self.builder.emit(Command("npu.move", (int(task.queue),)))
            case tasks.Combine(operator):
                self.command(f"npu.{operator}")
            case action:
                self.command(f"npu.{type(action).__name__.lower()}")

    def synchronize(self, statement: tasks.Signal | tasks.Wait | tasks.Drain) -> None:
        mnemonic = f"npu.{type(statement).__name__.lower()}"
        if isinstance(statement, tasks.Drain):
            self.command(mnemonic)
        else:
            self.builder.emit(Command(mnemonic, (int(statement.queue), statement.event.number)))

    def _registers(self, task: Task) -> _Registers:
        registers: _Registers = dict(
            zip(("lines", "rows", "columns"), task.result.shape, strict=True)
        )
        tiles = {"to": task.result, "a": task.source, "b": task.other, "c": task.parameters}
        is_move = isinstance(task.action, tasks.Move)
        for name, tile in tiles.items():
            registers.update(self._tile(name, tile, is_move) if tile else ())
        if is_move:
            return registers | {"columns": registers["columns"] * _size(task.result)}
        return registers | _settings(task)

    def _tile(self, name: str, tile: Tile, in_bytes: bool) -> Iterator[tuple[str, Dim]]:
        size = _size(tile)
        contiguous = self.engine.array * (1 if in_bytes else size)
        yield name, address_of(tile.first)
        yield f"{name}.line", tile.steps[0] * size
        yield f"{name}.row", tile.steps[1] * size
        yield f"{name}.block", contiguous if tile.block is None else tile.block * size


def _size(tile: Tile) -> int:
    return tile.dtype.bits // 8


def _settings(task: Task) -> _Registers:
    action, other = task.action, task.other
    mode = Mode.A_SIGNED * task.source.dtype.is_signed
    mode += Mode.B_SIGNED * bool(other and other.dtype.is_signed)
    if isinstance(action, tasks.Finish):
        return _finishing(task, action, mode)
    assert isinstance(action, tasks.Multiply | tasks.Combine)
    mode += Mode.TRANSPOSED * action.is_transposed
    registers: _Registers = {"a.zero": action.zeros[0], "b.zero": action.zeros[1]}
    for axis, window in zip(("line", "row"), action.windows, strict=True):
        names = (f"{name}.{axis}" for name in ("taps", "stride", "dilation"))
        registers.update(zip(names, window, strict=True))
    if isinstance(action, tasks.Combine):
        mode += bool(other) * (Mode.PAIRED if action.pairing else Mode.WEIGHTED)
        mode += Mode.SUMMED * (action.pairing == "add")
        return registers | {"mode": mode + Mode.ACCUMULATES * action.adds}
    mode += Mode.INT4 * action.is_coded
    depth = task.source.shape[2]
    adding = action.adds * int(Mode.ACCUMULATES)
    return registers | {"mode": adding + mode, "depth": depth, "group": action.group}


def _finishing(task: Task, action: tasks.Finish, mode: int) -> _Registers:
    mode += Mode.ROUNDING * action.scaling + Mode.WIDE * (action.dtype.bits == 32)
    mode += Mode.A_FLOAT * task.source.dtype.is_float
    registers: _Registers = {
        "to.zero": action.zero,
        "low": action.limits[0],
        "high": action.limits[1],
    }
    registers["depth"] = task.parameters.shape[1] if task.parameters else 0
    if task.other:
        mode += Mode.PAIRED + Mode.B_FLOAT * task.other.dtype.is_float
        registers |= {"b.zero": action.residual[0], "b.scale": float_bits(action.residual[1])}
    if task.table:
        mode += Mode.TABLE
        registers["table"] = address_of(task.table.first)
    return registers | {"mode": mode}
