"""The area of a chip, from the units, registers and memories that its target has."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from rivloom.isa.npu_modes import TABLE_BYTES
from rivloom.ppa.blocks import CUSTOM, PIPELINE, block_of, blocks_of
from rivloom.ppa.figures import Figure, total
from rivloom.targets import Target
from rivloom.targets.accelerator import NPU, Accelerator
from rivloom.targets.buildable import RESULT_ENTRIES, has_rtl, has_small_core

_MM2, _MIB, _WORD = 1e-6, 1 << 20, 32
_QUEUE_ENTRY_BITS = 39


@dataclass(frozen=True)
class Area:
    components: dict[str, Figure]
    """In mm2."""
    cells: Figure
    """Of those, the standard cells, which take a clock."""
    leakage: Figure
    """In mW."""

    @property
    def total(self) -> Figure:
        return total(self.components.values())


def area_of(target: Target) -> Area:
    of = partial(Figure.of, target.technology)
    logic = {name: area * _MM2 for name, area in (*_core(target), *_accelerator(target))}
    cells, sizes = total(logic.values()), dict(_sram_bytes(target))
    byte = of("sram_bit_area") * of("sram_periphery_factor") * (8 * _MM2)
    ports = sum(each.bandwidth for each in target.memory.values() if not each.is_on_chip)
    spacing = of("placement_factor")
    components = {
        **logic,
        "wiring": cells * replace(spacing, value=max(spacing.value - 1, 0)),
        **{name: byte * size for name, size in sizes.items()},
        "memory interface": of("interface_area") * (ports * _MM2),
    }
    leakage = cells * of("logic_leakage") + total(sizes.values()) * of("sram_leakage") * (1 / _MIB)
    return Area({name: area for name, area in components.items() if area.value}, cells, leakage)


def _core(target: Target) -> Iterator[tuple[str, Figure]]:
    of, isa, core = partial(Figure.of, target.technology), target.instruction_set, target.core
    if has_small_core(target):
        yield "scalar core", of("small_core_area")
        return
    scalar, vector, found = Figure(), Figure(), blocks_of(target)
    for name, instructions in found.items():
        is_vector = block_of(instructions[0]).is_vector or any(x.is_vector for x in instructions)
        bits = core.datapath if is_vector else isa.flen if "float" in name else isa.xlen
        copies = core.issue_width if name == PIPELINE.name else 1
        copies = len({each.unit for each in instructions}) if name == CUSTOM.name else copies
        gates = of(f"{name}_gates") * (copies * bits / _WORD)
        scalar, vector = (scalar, vector + gates) if is_vector else (scalar + gates, vector)
    bit = of("flip_flop_area") * of("register_factor")
    has_floats = any("float" in name for name in found)
    yield "scalar core", scalar * of("gate_area") + bit * (32 * (isa.xlen + isa.flen * has_floats))
    if vector.value:
        yield "vector unit", (vector + of("vector_control_gates")) * of("gate_area")
        yield "vector registers", bit * (32 * target.vlen)


def npu_logic_terms(engine: Accelerator) -> dict[str, int]:
    """How many of each part one unit has, by its coefficient."""
    width = engine.array * bool(engine.types)
    return {
        "npu_mac_area": width**2,
        "npu_column_area": width,
        "npu_depthwise_area": engine.depthwise,
        "npu_control_area": 1,
    }


def _accelerator(target: Target) -> Iterator[tuple[str, Figure]]:
    """Only a design like those that were synthesized has their checked error."""
    if (engine := target.engine) is None:
        return
    of, (name,) = partial(Figure.of, target.technology), target.accelerator
    logic = total(of(part) * count for part, count in npu_logic_terms(engine).items())
    if target.interface is not NPU or not engine.types:
        logic = replace(logic, source="assumed")
    yield name, (logic if has_rtl(target) else replace(logic, error=None)) * engine.units
    weights = max(engine.array, 2 * (engine.stream or 0)) * ("int4" in engine.types)
    floats = engine.array * ("float" in engine.rounding and bool(engine.types))
    gates = of("float_requantizer_gates") * floats + of("int4_gates") * weights
    yield f"{name} floats and int4", gates * of("gate_area") * engine.units


def _sram_bytes(target: Target) -> Iterator[tuple[str, Figure]]:
    """In bytes of plain SRAM that would take as much room."""
    of = partial(Figure.of, target.technology)
    for name, memory in target.memory.items():
        if memory.is_on_chip:
            yield name, (of("tags_factor") if memory.level else Figure(1)) * memory.size
    if engine := target.engine:
        yield "scratchpad", of("two_port_factor") * engine.scratchpad
        yield "accumulator", of("two_port_factor") * engine.accumulator
        yield "queues and tables", of("two_port_factor") * (engine.units * _buffer_bits(engine) / 8)


def _buffer_bits(engine: Accelerator) -> int:
    queues = sum(engine.queues.model_dump().values()) * _QUEUE_ENTRY_BITS
    return queues + bool(engine.types) * engine.array * (8 * TABLE_BYTES + RESULT_ENTRIES * _WORD)
