"""Brings what a kernel on the core reads from a slow memory into a fast one, a block at a time.

An accelerator's load queue brings the next block while the core works on this one. A core without
one copies the block itself, which pays where it then reads the block several times.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    Expr,
    as_index,
    ceildiv,
    const,
    greatest,
    minimum,
    replace_loads,
    substitute,
    var,
)
from rivloom.expr.bounds import Knowledge
from rivloom.kernels.footprints import Footprint, footprint_of, trips_of
from rivloom.kernels.kernel import Allowance, Input, Kernel, Parameter, Problem, Scratch
from rivloom.loops import ir, tasks
from rivloom.loops.builder import LoopBuilder
from rivloom.loops.tasks import Queue, Task, Tile
from rivloom.targets import Memory
from rivloom.targets.accelerator import SCRATCHPAD

_MUCH_SLOWER = 4
_PARTS_OF_THE_MEMORY = {Allowance.AMPLE: 16, Allowance.BLOCKS: 64}
_BLOCK_BYTES = 8192
"""Enough that asking for a block costs little beside working on it."""
_LEAST_USE, _LEAST_REUSE, _FEWEST_LOADS = 0.25, 2, 4
_MOST_BUFFERS, _ARGUMENTS = 4, 16


def staged(kernel: Kernel, problem: Problem, selector: Selector) -> Kernel:
    target = selector.target
    if target.caches or problem.allowance is Allowance.NONE or ir.has_tasks(kernel.body):
        return kernel
    has_queue = target.engine is not None and target.interface.has_signals
    if not (has_queue or target.instruction_set.elen):
        return kernel
    data, weights = (target.memory_of(each) for each in ("data", "weights"))
    near = target.addressable.get(SCRATCHPAD, data)

    def is_far(parameter: Parameter) -> bool:
        is_data = (
            isinstance(parameter, Input) and not problem.inputs[parameter.position].is_constant
        )
        return _is_much_slower(data if is_data else weights, near, has_queue)

    widest = 64 if has_queue else target.instruction_set.elen
    read = [
        x
        for x in kernel.parameters
        if not x.writable and 8 <= x.dtype.bits <= min(widest, target.xlen)
    ]
    far = [buffer for buffer in read if is_far(kernel.parameters[buffer])]
    dims = problem.dims
    if not far or not problem.can_be_replayed:
        return kernel
    far = far[: max(min(_MOST_BUFFERS, _ARGUMENTS - len(kernel.parameters) - len(dims)), 0)]
    room = near.size // _PARTS_OF_THE_MEMORY[problem.allowance]
    space = ir.Space.SCRATCHPAD if near is not data else None
    stager = _Stager(selector, has_queue, room, space, dims)
    body = stager.rewrite(kernel.body, far)
    return Kernel(kernel.parameters | dict.fromkeys(stager.copies.values(), Scratch()), body)


def _is_much_slower(far: Memory, near: Memory, has_queue: bool) -> bool:
    is_narrower = far.bandwidth * _MUCH_SLOWER <= near.bandwidth
    return is_narrower or (has_queue and far.latency >= near.latency * _MUCH_SLOWER**2)


@dataclass(frozen=True)
class _Block:
    """Of one buffer, for some iterations of a loop."""

    buffer: ir.Buffer
    footprint: Footprint
    iterations: int

    @property
    def pitch(self) -> int:
        """Gaps between the iterations' parts are left out."""
        return min(self.footprint.step, self.footprint.width)

    @property
    def size(self) -> int:
        return (self.iterations - 1) * self.pitch + self.footprint.width

    @property
    def bytes(self) -> int:
        return self.size * self.buffer.dtype.bits // 8


class _Stager:
    def __init__(
        self,
        selector: Selector,
        has_queue: bool,
        room: int,
        space: ir.Space | None,
        dims: frozenset[Expr],
    ) -> None:
        self._selector, self._has_queue, self._room = selector, has_queue, room
        self._space, self._dims, self._slots = space, dims, 2 if has_queue else 1
        self._builder, self._events = LoopBuilder("staging_"), count()
        self.copies: dict[ir.Buffer, ir.Buffer] = {}

    def rewrite(self, body: ir.Block, far: list[ir.Buffer]) -> ir.Block:
        """A small buffer comes whole, as if the kernel were a loop of one iteration."""
        whole = ir.For(var("staging_whole", interval=(0, 0)), const(0), const(1), body)
        blocks = self._blocks(whole, far, Knowledge(), 0)
        small = [
            x for x in blocks if x.bytes <= 2 * _BLOCK_BYTES or x.footprint.reads >= 2 * x.size
        ]
        event = tasks.Event(next(self._events), "constants.full")
        self._fetch(small, event, const(0), const(1), const(0))
        self._await(small, event)
        rest = [buffer for buffer in far if buffer not in self.copies]
        self._walk(
            self._redirected(body, small, whole.variable, whole.variable, const(0)),
            rest,
            Knowledge(),
            0,
        )
        return self._builder.finish()

    def _walk(self, block: ir.Block, far: list[ir.Buffer], known: Knowledge, lanes: int) -> None:
        """Each buffer is staged at the outermost loop whose iterations read little enough of it."""
        for statement in block:
            far = [buffer for buffer in far if buffer not in self.copies]
            match statement:
                case ir.For() | ir.Strips() if blocks := self._moving(statement, far, known, lanes):
                    self._in_blocks(statement, blocks, far, known, lanes)
                case ir.For(variable, start, stop, body) if self._is_plain(stop - start, known):
                    inside = known.within(variable, start, stop - 1)
                    self._builder.emit(
                        replace(statement, body=self._nested(body, far, inside, lanes))
                    )
                case ir.Vector(length, _, body) if self._has_queue:  # a copy is vector code itself
                    inner = self._nested(body, far, known, greatest(length))
                    self._builder.emit(replace(statement, body=inner))
                case _:
                    self._builder.emit(statement)

    def _nested(
        self, body: ir.Block, far: list[ir.Buffer], known: Knowledge, lanes: int
    ) -> ir.Block:
        with self._builder.block() as statements:
            self._walk(body, far, known, lanes)
        return tuple(statements)

    def _is_plain(self, index: Expr, known: Knowledge) -> bool:
        """Whether it depends on nothing but the dimensions and the loops around it."""
        return not index.loads and index.variables <= self._dims | known.ranges.keys()

    def _moving(
        self, loop: ir.For | ir.Strips, far: list[ir.Buffer], known: Knowledge, lanes: int
    ) -> list[_Block]:
        """All of one length, which is whole vectors for strips."""
        blocks = [x for x in self._blocks(loop, far, known, lanes) if x.footprint.step]
        if not blocks:
            return []
        widest = max(each.pitch * each.buffer.dtype.bits // 8 for each in blocks)
        unit = loop.lanes if isinstance(loop, ir.Strips) else 1
        iterations = max(min(_BLOCK_BYTES, self._room // 4) // widest // unit, 1) * unit
        return [replace(each, iterations=iterations) for each in blocks]

    def _blocks(
        self, loop: ir.For | ir.Strips, far: list[ir.Buffer], known: Knowledge, lanes: int
    ) -> list[_Block]:
        """For single iterations, of the buffers that are worth it."""
        if (trips := trips_of(loop)) is None or not self._is_plain(trips, known):
            return []
        blocks = []
        for buffer in far:
            part = footprint_of(buffer, loop, lanes)
            if part is None or not self._is_plain(part.start, known):
                continue
            block, end = _Block(buffer, part, 1), part.start + (trips - 1) * part.step + part.width
            is_worth = part.reads >= part.width * (_LEAST_USE if self._has_queue else _LEAST_REUSE)
            is_worth &= part.reads * greatest(trips) >= _FEWEST_LOADS
            is_inside = known.proves(0, part.start) and known.proves(end, buffer.size)
            if is_worth and is_inside and block.bytes <= self._room:
                blocks.append(block)
        return blocks

    def _in_blocks(
        self,
        loop: ir.For | ir.Strips,
        blocks: list[_Block],
        far: list[ir.Buffer],
        known: Knowledge,
        lanes: int,
    ) -> None:
        builder, length, trips = self._builder, blocks[0].iterations, trips_of(loop)
        assert trips is not None
        event = tasks.Event(next(self._events), "block.full")
        total = as_index(ceildiv(trips, length))

        def fetch(number: Expr) -> None:
            with builder.when(number < total):
                extent = minimum(trips - number * length, length)
                self._fetch(
                    blocks, event, number * length, extent, number % self._slots, self._slots
                )

        if self._has_queue:
            fetch(const(0))
        with builder.loop("block", total) as number:
            fetch(number + self._has_queue)
            self._await(blocks, event)
            first, extent = number * length, minimum(trips - number * length, length)
            offset = var(f"{loop.variable.value}_staged", interval=(0, length - 1))
            body = self._redirected(loop.body, blocks, loop.variable, first, number % self._slots)
            body = ir.with_expressions(
                body, lambda x: substitute(x, {loop.variable: first + offset})
            )
            if isinstance(loop, ir.Strips):
                builder.emit(ir.Strips(offset, extent, loop.lanes, body))
                return
            inside = known.within(number, 0, total - 1) if number.op == "var" else known
            inside = inside.within(offset, 0, extent - 1)
            builder.emit(ir.For(offset, const(0), extent, self._nested(body, far, inside, lanes)))

    def _redirected(
        self, body: ir.Block, blocks: list[_Block], variable: Expr, first: Expr, slot: Expr
    ) -> ir.Block:
        by_buffer: Mapping[ir.Buffer, _Block] = {block.buffer: block for block in blocks}

        def from_copy(found: Expr) -> Expr:
            if (block := by_buffer.get(found.value)) is None:
                return found
            within = found.args[0] - block.footprint.start - variable * block.footprint.step
            return self.copies[block.buffer][
                slot * block.size + (variable - first) * block.pitch + within
            ]

        return ir.with_expressions(body, lambda each: replace_loads(each, from_copy))

    def _fetch(
        self,
        blocks: list[_Block],
        event: tasks.Event,
        first: Expr,
        iterations: Expr,
        slot: Expr,
        slots: int = 1,
    ) -> None:
        """The core has finished with the slot by the time that it asks for this."""
        for block in blocks:
            buffer, part = block.buffer, block.footprint
            copy = ir.Buffer(
                f"{buffer.name}_near", buffer.dtype, slots * block.size, True, space=self._space
            )
            shape = const(1), iterations, const(part.width)
            if part.step <= part.width:
                shape = const(1), const(1), (iterations - 1) * part.step + part.width
            result = Tile(
                self.copies.setdefault(buffer, copy)[slot * block.size], shape, (0, block.pitch)
            )
            self._move(result, Tile(buffer[part.start + first * part.step], shape, (0, part.step)))
        if blocks and self._has_queue:
            self._builder.emit(tasks.Signal(Queue.LOAD, event))

    def _await(self, blocks: list[_Block], event: tasks.Event) -> None:
        if blocks and self._has_queue:
            self._builder.emit(tasks.Wait(Queue.HOST, event))

    def _move(self, result: Tile, source: Tile) -> None:
        builder, (_, rows, columns) = self._builder, result.shape
        if self._has_queue:
            builder.emit(Task(Queue.LOAD, tasks.Move(), result, source))
            return
        lanes = 8 * self._selector.target.vlen // result.dtype.bits
        with builder.loop("row", rows) as row, builder.strips("strip", columns, lanes) as strip:
            to, origin = (
                x.first.value[x.first.args[0] + row * x.steps[1] + strip + LANE]
                for x in (result, source)
            )
            builder.assign(to, origin)
