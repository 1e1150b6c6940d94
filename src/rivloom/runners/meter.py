"""Reads a simulated machine's counters as energy, and as the load on each of its parts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from rivloom.isa.instruction import Instruction
from rivloom.isa.registers import VType
from rivloom.output.chip import ISSUE
from rivloom.ppa.energy import CORE_COMPONENTS, Energy, Prices
from rivloom.sim.machine import Machine
from rivloom.targets.timing import timing_of


@dataclass(frozen=True)
class Reading:
    """Readings subtract and add, so that a layer can be given what was used while it ran."""

    cycles: int = 0
    core: Counter[str] = field(default_factory=Counter)
    traffic: Counter[str] = field(default_factory=Counter)
    work: Counter[str] = field(default_factory=Counter)
    occupied: Counter[str] = field(default_factory=Counter)
    """In cycles: of the issue slots, and of each pipe, memory and accelerator's queue."""

    @property
    def busy(self) -> dict[str, float]:
        return {name: round(n / max(self.cycles, 1), 4) for name, n in self.occupied.items()}

    def __add__(self, other: Reading) -> Reading:
        return Reading(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __sub__(self, other: Reading) -> Reading:
        return Reading(
            *(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class Meter:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._prices = machine, Prices(machine.target)
        target = machine.target
        pipes = sorted({unit.pipe for unit in target.core.units.values() if unit.pipe})
        self._pipes, self._slots = pipes, [ISSUE, *(f"{pipe} pipe" for pipe in pipes)]
        self._row_of = cache(self._row)
        self._rows = np.zeros((0, len(CORE_COMPONENTS) + len(self._slots)))
        # The first cache has the load pipe to speak for it.
        self._ports = {name: x.bandwidth for name, x in target.memory.items() if x.level != 1}
        self._line = target.caches[0].line or 0 if target.caches else 0

    def _row(self, instruction: Instruction, vtype: VType | None) -> tuple[float, ...]:
        """What one execution adds: its energies, and then its cycles."""
        target = self._machine.target
        timing = timing_of(target, instruction, vtype)
        cycles = (timing.occupancy * (pipe == timing.pipe) for pipe in self._pipes)
        return (
            *self._prices.of_instruction(instruction, vtype),
            1 / target.core.issue_width,
            *cycles,
        )

    def read(self) -> Reading:
        """Since the machine started."""
        machine, operations, engine = (
            self._machine,
            self._machine.operations,
            self._machine.accelerator,
        )
        if fresh := operations.kinds[len(self._rows) :]:
            self._rows = np.concatenate([self._rows, [self._row_of(*kind) for kind in fresh]])
        totals = iter((operations.executions() @ self._rows).tolist())
        core, occupied = (
            dict(zip(x, totals, strict=False)) for x in (CORE_COMPONENTS, self._slots)
        )
        if engine and machine.target.engine:
            units = machine.target.engine.units
            occupied |= {f"{queue} queue": n / units for queue, n in engine.busy().items()}
        served = machine.traffic()
        occupied |= {
            f"{name} port": served[name].bytes / rate for name, rate in self._ports.items()
        }
        # A miss writes a line into the cache.
        traffic = {name: each.bytes + each.misses * self._line for name, each in served.items()}
        counts = core, traffic, engine.work() if engine else {}, occupied
        return Reading(machine.registers.cycle, *map(Counter, counts))

    def energy(self, reading: Reading) -> Energy:
        return self._prices.energy(reading.cycles, reading.core, reading.traffic, reading.work)
