"""The most arithmetic that a target can do, to measure layers against."""

from __future__ import annotations

from rivloom.isa.registers import VType
from rivloom.targets.model import Target
from rivloom.targets.timing import timing_of


def peak_macs(target: Target) -> float | None:
    """f32 multiply-adds a cycle, issued back to back. None if the target has no floats."""
    isa = target.instruction_set
    forms = [("fmadd.s", None), *(("vfmacc.vf", VType(32, lmul_log2)) for lmul_log2 in range(4))]
    rates = []
    for mnemonic, vtype in forms:
        if mnemonic in isa.instructions:
            timing = timing_of(target, isa[mnemonic], vtype)
            interval = max(timing.occupancy if timing.pipe else 0, 1 / target.core.issue_width)
            rates.append((vtype.lanes(target.vlen) if vtype else 1) / interval)
    return max(rates, default=None)


def array_macs(target: Target) -> int | None:
    """A cycle, in all the arrays of its accelerator."""
    engine = target.engine
    return engine.array**2 * engine.units if engine and engine.types else None
