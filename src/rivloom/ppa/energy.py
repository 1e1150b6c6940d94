"""The energy of a run: what the simulator counted, times the technology's coefficients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import log

import numpy as np

from rivloom.expr import DType
from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.legality import group_shapes
from rivloom.isa.registers import VType
from rivloom.ppa.area import area_of
from rivloom.ppa.blocks import OF_BYTES, block_of
from rivloom.targets import Memory, Target
from rivloom.targets.accelerator import SCRATCHPAD

CORE_COMPONENTS = "scalar core", "vector unit", "vector registers"
_SRAMS = {"sram_8k_energy": 8 << 10, "sram_32k_energy": 32 << 10, "sram_1m_energy": 1 << 20}
_ACCESS_BYTES = 8


@dataclass(frozen=True)
class Energy:
    """An estimate, in pJ."""

    on_chip: dict[str, float]
    """By component."""
    off_chip: dict[str, float]
    """By memory."""
    error: float | None = None
    """In percent, as checked against a chip. It has not been."""

    @property
    def on_chip_pj(self) -> float:
        return sum(self.on_chip.values())

    @property
    def off_chip_pj(self) -> float:
        return sum(self.off_chip.values())

    @property
    def total_pj(self) -> float:
        return self.on_chip_pj + self.off_chip_pj


class Prices:
    """In pJ, on one target."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._of = {name: each.value for name, each in target.technology.resolved.items()}
        area = area_of(target)
        clock = area.cells.value * self._of["clock_pin_energy"] * self._of["clock_factor"]
        self._cycle = {"clock": clock, "leakage": area.leakage.value * 1e9 / target.core.clock}
        self._byte = {name: self._of_byte(each) for name, each in target.memory.items()}

    def of_instruction(self, instruction: Instruction, vtype: VType | None) -> tuple[float, ...]:
        """For each of `CORE_COMPONENTS`. As with its time, `vl` makes no difference."""
        target, issue = self._target, self._of["instruction_energy"]
        types = target.instruction_set.types_under(instruction, vtype) or ()
        arithmetic = partial(self._of_arithmetic, instruction)
        if not instruction.is_vector:
            floats = (
                t for x, t in zip(instruction.operands, types, strict=True) if x.kind is Kind.F
            )
            return issue + arithmetic(next(floats, None), target.xlen), 0, 0
        groups = group_shapes(instruction, types, vtype)
        sizes = {at: each.emul * each.fields * target.vlen / 8 for at, each in groups.items()}
        moved = sum(sizes.get(at, 0) for at in (*instruction.reads, *instruction.writes))
        bits = 8 if vtype is None or block_of(instruction).name in OF_BYTES else vtype.sew
        lanes = vtype.lanes(target.vlen) * vtype.sew / bits if vtype else 0
        element = min((each for each in types if each.is_float), key=lambda x: x.bits, default=None)
        return issue, lanes * arithmetic(element, bits), moved * self._of["vector_register_energy"]

    def _of_arithmetic(self, instruction: Instruction, real: DType | None, bits: int) -> float:
        """From the nearest width with a figure. An add grows with it, a product as its square."""
        bits, block = real.bits if real else bits, block_of(instruction)
        kind, near = ("f", 16 if bits <= 16 else 32) if real else ("int", 8 if bits <= 16 else 32)
        energy = block.adds * self._of[f"{kind}{near}_add_energy"] * bits / near
        energy += block.multiplies * self._of[f"{kind}{near}_multiply_energy"] * (bits / near) ** 2
        return energy * (self._of["division_factor"] if block.divides else 1)

    def _of_byte(self, memory: Memory) -> float:
        if memory.is_on_chip:
            return self._of_sram_byte(memory.size)
        return self._of[f"{memory.kind}_energy"] / _ACCESS_BYTES

    def _of_sram_byte(self, size: int) -> float:
        """A power law between the sizes that have figures, which goes on beyond the largest."""
        sizes, energies = np.log([*_SRAMS.values()]), np.log([self._of[x] or 1e-30 for x in _SRAMS])
        beyond = max(log(max(size, 1)) - sizes[-1], 0) * np.diff(energies)[-1] / np.diff(sizes)[-1]
        return float(np.exp(np.interp(log(max(size, 1)), sizes, energies) + beyond)) / _ACCESS_BYTES

    def energy(
        self,
        cycles: float,
        core: Mapping[str, float],
        traffic: Mapping[str, float],
        work: Mapping[str, float],
    ) -> Energy:
        """`core` has the instructions' own, `traffic` each memory's bytes, and `work` the counts
        of the accelerator."""
        moved = {name: traffic.get(name, 0) * price for name, price in self._byte.items()}
        off_chip = {n: x for n, x in moved.items() if not self._target.memory[n].is_on_chip}
        parts = {**core, **dict(self._of_accelerator(traffic, work))}
        parts |= {name: energy for name, energy in moved.items() if name not in off_chip}
        parts |= {name: price * cycles for name, price in self._cycle.items()}
        return Energy({name: energy for name, energy in parts.items() if energy}, off_chip)

    def _of_accelerator(
        self, traffic: Mapping[str, float], work: Mapping[str, float]
    ) -> Iterator[tuple[str, float]]:
        if (engine := self._target.engine) is None:
            return
        of, (name,) = self._of, self._target.accelerator
        add = of["int32_add_energy"]
        energy = (work["macs"] + work["terms"]) * (of["int8_multiply_energy"] + add)
        energy += work["fixed_results"] * (of["int32_multiply_energy"] + 6 * add)
        energy += work["float_results"] * 2 * (of["f32_multiply_energy"] + of["f32_add_energy"])
        yield name, energy
        near = traffic.get(SCRATCHPAD, 0) + work["scratchpad_bytes"]
        yield SCRATCHPAD, near * self._of_sram_byte(engine.scratchpad)
        yield "accumulator", work["accumulator_bytes"] * self._of_sram_byte(engine.accumulator)
