"""Prepares an instruction word for the core: its body, operands, dependencies and timing.

The core asks once for each distinct word and mode. Decoding here, and not in C, keeps the
instruction subset, the register rules and the timings as data that the compiler shares.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from rivloom.expr import DType
from rivloom.isa.disassembler import Decoded
from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.legality import groups_of, is_masked, trapping_problem
from rivloom.isa.registers import ROUNDING_MODES, VType
from rivloom.isa.syntax import FILES
from rivloom.sim.build import body_library
from rivloom.sim.generate import batch_of, body_name, variant_for
from rivloom.sim.structures import (
    MODE_FRM,
    MODE_FRM_SHIFT,
    MODE_VECTOR,
    SCOREBOARD,
    TICKS,
    Operation,
)
from rivloom.targets import Target
from rivloom.targets.timing import timing_of

_DYNAMIC = ROUNDING_MODES["dyn"]


class IllegalInstructionError(Exception):
    """The word cannot execute in this mode. The message says why."""


def predecode(decoded: Decoded, mode: int, target: Target, host_floats: bool) -> Operation:
    isa = target.instruction_set
    if decoded.instruction is None:
        raise IllegalInstructionError(f"{isa.name} has no such instruction")
    instruction, values = decoded.instruction.expand(decoded.values)
    size = decoded.instruction.size
    vtype = VType.decode(mode & MODE_VECTOR) if instruction.uses_vtype else None
    if instruction.is_vector and (problem := trapping_problem(isa, instruction, values, vtype)):
        raise IllegalInstructionError(problem)
    sew = vtype.sew if vtype else 8
    types = isa.types(instruction, sew) or ()
    rounding, mode_mask = _rounding(instruction, types, values, mode)
    mode_mask |= MODE_VECTOR if instruction.uses_vtype else 0
    masked = is_masked(instruction, values)
    variant = variant_for(
        instruction, types, masked=masked, host_floats=host_floats and not rounding
    )
    library = body_library(isa.description, isa.xlen, batch_of(instruction, sew, variant))
    timing = timing_of(target, instruction, vtype, masked)
    sources, results = _dependencies(instruction, types, values, vtype)
    return Operation(
        body=ctypes.cast(getattr(library, body_name(instruction, sew)), ctypes.c_void_p),
        operands=values,
        word=decoded.word,
        mode=mode & mode_mask,
        mode_mask=mode_mask,
        latency=timing.latency,
        occupancy=round(timing.occupancy * TICKS) if timing.pipe else 0,
        turnaround=round(timing.turnaround * TICKS),
        unit=list(target.core.units).index(instruction.unit),
        size=size,
        rounding=rounding,
        is_branch=instruction.is_branch,
        is_plain=size == 4 and not instruction.mentions("jump"),
        pipe=target.core.pipes.index(timing.pipe) + 1 if timing.pipe else 0,
        first_result=results[0] if results else SCOREBOARD["discarded"],
        result_count=len(results),
        sources=sources,
    )


def _rounding(
    instruction: Instruction, types: Sequence[DType], values: Sequence[int], mode: int
) -> tuple[int, int]:
    """The rounding mode in force, and the bits of `mode` on which that depends."""
    position = instruction.position_of(Kind.ROUNDING)
    if position is not None:
        rounding = values[position]
    else:
        rounding = _DYNAMIC if instruction.is_vector and any(t.is_float for t in types) else 0
    mode_mask = MODE_FRM if rounding == _DYNAMIC else 0
    if mode_mask:
        rounding = mode >> MODE_FRM_SHIFT
    if rounding > ROUNDING_MODES["rmm"]:
        raise IllegalInstructionError(f"rounding mode {rounding} is reserved")
    return rounding, mode_mask


def _dependencies(
    instruction: Instruction, types: Sequence[DType], values: Sequence[int], vtype: VType | None
) -> tuple[tuple[int, ...], Sequence[int]]:
    """The scoreboard entries that it waits for, and the consecutive ones that it sets."""
    groups = groups_of(instruction, types, values, vtype)

    def entries(position: int) -> list[int]:
        first = SCOREBOARD[FILES[instruction.operands[position].kind]]
        registers = groups[position].registers if position in groups else [values[position]]
        return [first + register for register in registers if first + register]  # not x0

    sources = {entry for position in instruction.reads for entry in entries(position)}
    if is_masked(instruction, values):
        sources.add(SCOREBOARD["v"])
    if instruction.uses_vtype:
        sources.add(SCOREBOARD["vtype"])
    results = entries(instruction.writes[0]) if instruction.writes else []
    if instruction.is_vector:  # it also waits for an earlier write to its destination
        sources.update(results)
    return tuple(sorted(sources)), results
