"""The host's side of a simulated accelerator: its memories, its counters and its traps."""

from __future__ import annotations

import ctypes

from rivloom.expr import Array
from rivloom.sim.address_space import untouched_zeros
from rivloom.sim.structures import ACCELERATOR_WORK, Design
from rivloom.targets import Target
from rivloom.targets.accelerator import SCRATCHPAD
from rivloom.targets.model import MAX_MEMORIES

_STATE_BYTES = 1 << 24
"""Enough for what all accelerators share, and as much again for one kind's own."""
_MARK_BYTES, _ROW_TIMES_BYTES = 12, 64
_LARGEST_MARKED = 1 << 34
_QUEUES = ("core", "load queue", "execute queue", "store queue")
_FAULTS = (
    "it reads {place}, which the {other} may still be writing. A wait is missing",
    "it overwrites {place}, which the {other} may still be reading. A wait is missing",
    "it overwrites {place}, which the {other} may still be writing. A wait is missing",
    "its tile at {place} overflows the scratchpad",
    "its tile at {place} overflows the accumulator",
    "it waits for a signal that no earlier instruction gives",
    "its event has more signals waiting than it can count",
    "this accelerator has no such operation, or not with those registers",
    "the layer ends while the {other} may still be at work. A wait is missing",
)
"""In the order of the core's `Fault`."""


class Accelerator:
    def __init__(self, target: Target) -> None:
        engine = target.engine
        assert engine is not None
        self.scratchpad = untouched_zeros(max(engine.scratchpad, 1))
        self._kept: list[Array] = []
        rows = (engine.scratchpad + engine.accumulator) // engine.array
        self.address = self._allocate(2 * _STATE_BYTES + rows * _ROW_TIMES_BYTES)
        self._design = design = Design.from_address(self.address)
        design.scratchpad, design.scratchpad_bytes = self.scratchpad.ctypes.data, engine.scratchpad
        design.accumulator = self._allocate(engine.accumulator)
        design.accumulator_marks = self._allocate(engine.accumulator * _MARK_BYTES)
        design.accumulator_bytes = engine.accumulator
        for at, memory in enumerate(target.addressable.values()):
            if memory.size <= _LARGEST_MARKED:
                design.marks[at] = self._allocate(memory.size * _MARK_BYTES)
        names = [*target.addressable]
        design.scratchpad_memory = names.index(SCRATCHPAD) if engine.address else MAX_MEMORIES
        design.array, design.units, design.depthwise = engine.array, engine.units, engine.depthwise
        design.stream, design.has_int4 = int(engine.stream or 0), "int4" in engine.types
        design.has_float, design.has_fixed = (x in engine.rounding for x in ("float", "fixed"))
        queues = engine.queues
        design.entries = (ctypes.c_uint32 * 4)(1, queues.load, queues.execute, queues.store)

    def _allocate(self, size: int) -> int:
        self._kept.append(untouched_zeros(max(size, 1)))
        return self._kept[-1].ctypes.data

    def busy(self) -> dict[str, int]:
        """The cycles for which each kind of queue has worked, summed over the units."""
        return dict(zip(("load", "execute", "store"), self._design.busy[1:], strict=True))

    def work(self) -> dict[str, int]:
        """What it has done, besides the transfers that the memories count."""
        return dict(zip(ACCELERATOR_WORK, self._design.work, strict=True))

    def explain_trap(self, address: int) -> str:
        unit, queue = divmod(self._design.other, len(_QUEUES))
        other = _QUEUES[queue] + (f" of unit {unit}" if self._design.units > 1 else "")
        return str(_FAULTS[self._design.fault].format(place=f"{address:#x}", other=other))
