"""Which operand values are legal, beyond fitting their fields (RVV 1.0, sections 5.2 and 5.3).

The validator and the simulator both judge instructions by these rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations

from rivloom.expr import DType
from rivloom.expr.dtypes import BOOL
from rivloom.isa.instruction import VECTOR_KINDS, Instruction, Kind, Operand
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.registers import ROUNDING_MODES, VType


@dataclass(frozen=True)
class Group:
    """The vector registers that one operand occupies."""

    first: int
    emul: float
    element_bits: int
    scales_with_lmul: bool = False
    fields: int = 1
    """A segment access has a group for each field, one after another."""

    @cached_property
    def alignment(self) -> int:
        return max(1, int(self.emul))

    @cached_property
    def registers(self) -> range:
        return range(self.first, self.first + self.alignment * self.fields)

    def overlaps(self, other: Group) -> bool:
        return self.first in other.registers or other.first in self.registers


_MASK = Group(0, 1, 1)
_group = cache(Group)
"""Few groups are possible, and every vector instruction asks for several."""


def _group_of(operand: Operand, dtype: DType, register: int, vtype: VType | None) -> Group:
    if operand.kind is Kind.V and dtype is not BOOL and vtype is not None:
        return _group(
            register, vtype.lmul * dtype.bits / vtype.sew, dtype.bits, True, operand.count
        )
    return _group(register, operand.count, 1 if dtype is BOOL else dtype.bits)


def groups_of(
    instruction: Instruction, types: Sequence[DType], values: Sequence[int], vtype: VType | None
) -> dict[int, Group]:
    """The group of each vector operand, by its position."""
    return {
        position: _group_of(operand, types[position], values[position], vtype)
        for position, operand in enumerate(instruction.operands)
        if operand.kind in VECTOR_KINDS
    }


def group_shapes(
    instruction: Instruction, types: Sequence[DType], vtype: VType | None
) -> dict[int, Group]:
    """As `groups_of`, where only their sizes matter."""
    return groups_of(instruction, types, [0] * len(types), vtype)


def is_masked(instruction: Instruction, values: Sequence[int]) -> bool:
    position = instruction.position_of(Kind.MASK)
    return position is not None and values[position] == 0


def immediate_problem(
    isa: InstructionSet, instruction: Instruction, values: Sequence[int]
) -> str | None:
    """Why a field holds a reserved value, if one does."""
    for operand, value in zip(instruction.operands, values, strict=True):
        if operand.kind is Kind.ROUNDING and value not in ROUNDING_MODES.values():
            return f"rounding mode {value} is reserved"
        if operand.kind is Kind.VTYPE:
            vtype = VType.decode(value)
            if vtype is None or not vtype.is_supported(isa.elen):
                return f"the target does not support the vector type {vtype or hex(value)}"
    return None


def vector_problem(
    isa: InstructionSet, instruction: Instruction, values: Sequence[int], vtype: VType | None
) -> str | None:
    """Why a vector instruction is illegal under `vtype`, if it is. None stands for `vill`."""
    if problem := trapping_problem(isa, instruction, values, vtype):
        return problem
    types = isa.types_under(instruction, vtype) or ()
    groups = groups_of(instruction, types, values, vtype)
    sources = [groups[position] for position in instruction.reads if position in groups]
    for one, other in combinations(sources + [_MASK] * is_masked(instruction, values), 2):
        if one.overlaps(other) and one.element_bits != other.element_bits:
            return f"it reads v{max(one.first, other.first)} at two element widths"
    return None


def trapping_problem(
    isa: InstructionSet, instruction: Instruction, values: Sequence[int], vtype: VType | None
) -> str | None:
    """As `vector_problem`, but one register may be read at two element widths. That is reserved
    too, yet its result is plain, and other compilers' programs need not trap on it."""
    if instruction.uses_vtype and vtype is None:
        return "no valid vector type is set"
    types = isa.types_under(instruction, vtype)
    if types is None:
        return f"the target has no form of it for {vtype}"
    groups = groups_of(instruction, types, values, vtype)
    for group in groups.values():
        if group.emul < 1 / 8 or len(group.registers) > 8:
            return f"it needs a group of {group.emul * group.fields:g} registers"
        if group.first % group.alignment or group.registers.stop > 32:
            return f"v{group.first} cannot start a group of {len(group.registers)} registers"
    for position in instruction.writes:
        if instruction.operands[position].kind is not Kind.V:
            continue
        destination = groups[position]
        may_hold_mask = types[position] is BOOL and not instruction.disjoint
        if destination.first == 0 and is_masked(instruction, values) and not may_hold_mask:
            return "its destination overlaps the mask in v0"
        for read in set(instruction.reads) & groups.keys() - {position}:
            if destination.overlaps(groups[read]) and (
                instruction.disjoint or not _may_overlap(destination, groups[read])
            ):
                return f"its destination overlaps the source v{groups[read].first}"
    return None


def _may_overlap(destination: Group, source: Group) -> bool:
    if destination.element_bits < source.element_bits:
        return destination.first == source.first
    if destination.element_bits > source.element_bits:
        at_the_top = source.registers.stop == destination.registers.stop
        return source.element_bits > 1 and source.emul >= 1 and at_the_top
    return True
