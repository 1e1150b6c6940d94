"""Functions and their control flow, recovered from machine code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.registers import REGISTER_NUMBERS
from rivloom.isa.syntax import format_instruction
from rivloom.validate.rules import Rule, ValidationError

_RA = REGISTER_NUMBERS["ra"][1]


class Step(NamedTuple):
    """One instruction, and where execution may go from it."""

    instruction: Instruction
    values: tuple[int, ...]
    successors: tuple[int, ...]
    """Within the function. A return has none."""
    callee: int | None = None


@dataclass(frozen=True)
class Routine:
    start: int
    where: str
    steps: dict[int, Step]
    """By offset in the program."""

    def error(self, offset: int, rule: Rule, detail: str) -> ValidationError:
        text = format_instruction(self.steps[offset].instruction, self.steps[offset].values)
        return ValidationError(self.where, rule, f"`{text}` at offset {offset:#x}: {detail}")


def upper_immediate(value: int) -> int:
    """What the field of `lui` or `auipc` stands for."""
    return (value ^ 0x80000) - 0x80000 << 12


def step_at(
    offset: int, instruction: Instruction, values: tuple[int, ...], before: Step | None
) -> Step | None:
    """None for a jump whose destination the code itself does not tell."""
    following = offset + instruction.size
    if not instruction.mentions("jump"):
        return Step(instruction, values, (following,))
    if (position := instruction.position_of(Kind.OFFSET)) is not None:
        destination = offset + values[position]
    elif before and before.instruction.mnemonic == "auipc" and before.values[0] == values[1] != 0:
        destination = offset - 4 + upper_immediate(before.values[1]) + values[2]
    else:
        return Step(instruction, values, ()) if values == (0, _RA, 0) else None
    if instruction.is_branch:
        return Step(instruction, values, (destination, following))
    if values[0] == 0:
        return Step(instruction, values, (destination,))
    return Step(instruction, values, (following,), destination) if values[0] == _RA else None
