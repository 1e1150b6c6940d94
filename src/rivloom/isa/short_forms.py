"""Derives a 16-bit form from the instruction that it stands for, whose behaviour it shares."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace

from rivloom.errors import suggestion
from rivloom.isa.encoding import Encoding, Field
from rivloom.isa.instruction import Instruction, Kind, Operand
from rivloom.isa.registers import REGISTER_NUMBERS


def shortened(full: Instruction, encoding: Encoding, given: Mapping[str, ast.expr]) -> Instruction:
    """`full` in another encoding. For an operand, `given` may have the register or the number that
    it always is, another operand that it repeats, or `Imm` or `UImm` for how its field extends."""
    names = [operand.name for operand in full.operands]
    for name in sorted(given.keys() - names):
        raise ValueError(f"{full} has no operand {name!r}. {suggestion(name, names)}")
    repeats = {
        name: cell
        for name, cell in given.items()
        if isinstance(cell, ast.Name) and cell.id in encoding.fields
    }
    operands = tuple(
        replace(operand, field=_field(operand, encoding, given.get(operand.name)))
        for operand in full.operands
        if operand.name not in repeats
    )
    scope = {**full.scope, **repeats}
    return replace(full, encoding=encoding, operands=operands, scope=scope, full_form=full)


def _field(operand: Operand, encoding: Encoding, given: ast.expr | None) -> Field:
    match given:
        case ast.Constant(int(number)):
            return Field((), bias=number)
        case ast.Name(register) if register in REGISTER_NUMBERS:
            return Field((), bias=REGISTER_NUMBERS[register][1])
        case None:
            return encoding.field(operand.name, operand.field.signed)
        case ast.Name(Kind.UNSIGNED.value):
            return encoding.field(operand.name, signed=False)
        case ast.Name(Kind.IMMEDIATE.value):
            extends_to = 0 if operand.field.signed else operand.field.width
            return replace(encoding.field(operand.name, signed=True), extends_to=extends_to)
    raise ValueError(f"{operand.name} must be a register, a number, an operand, Imm or UImm")
