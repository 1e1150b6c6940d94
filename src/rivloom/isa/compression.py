"""Finds the 16-bit form of an instruction, among the short forms that the descriptions give."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from rivloom.expr.build import COMMUTATIVE
from rivloom.isa.behaviour import Set, When
from rivloom.isa.elaborate import behaviour_of
from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.linker import Line


def compressed(line: Line, isa: InstructionSet) -> Line | None:
    for same in _equivalents(line, isa):
        full = same.instruction
        named = {o.name: int(a) for o, a in zip(full.operands, same.arguments, strict=True)}
        for short in _short_forms(isa).get(full.mnemonic, ()):
            values = tuple(named[operand.name] for operand in short.operands)
            fits = all(o.field.holds(named[o.name]) for o in short.operands)
            if fits and short.expand(values)[1] == same.arguments and not _is_hint(short, values):
                return Line(short, values)
    return None


@cache
def _short_forms(isa: InstructionSet) -> dict[str, list[Instruction]]:
    table = defaultdict(list)
    for each in isa.instructions.values():
        if each.full_form is not None:
            table[each.full_form.mnemonic].append(each)
    return dict(table)


def _equivalents(line: Line, isa: InstructionSet) -> Iterator[Line]:
    instruction = line.instruction
    if instruction.mnemonic == "addi" and line.arguments[2] == 0 and "add" in isa.instructions:
        yield Line(isa["add"], (line.arguments[0], 0, line.arguments[1]))  # both are moves
    yield line
    if instruction.mnemonic in _short_forms(isa) and _commutes(instruction, isa.xlen):
        first, second = instruction.reads
        swapped = list(line.arguments)
        swapped[first], swapped[second] = swapped[second], swapped[first]
        yield Line(instruction, tuple(swapped))


def _commutes(instruction: Instruction, xlen: int) -> bool:
    if len(instruction.reads) != 2 or instruction.is_vector:
        return False
    match behaviour_of(instruction, xlen, 8):
        case [Set(_, value)] | [When(value, _, [])] if value.op in COMMUTATIVE:
            sources = {instruction.operands[position].name for position in instruction.reads}
            return {argument.value for argument in value.args} == sources
    return False


def _is_hint(short: Instruction, values: tuple[int, ...]) -> bool:
    """Forms that write to x0 or shift by nothing are set aside for other meanings."""
    return any(
        value == 0
        and operand.field.pieces
        and (
            (operand.kind is Kind.X and position in short.writes)
            or (operand.kind is Kind.UNSIGNED and len(short.operands) == 2)
        )
        for position, (operand, value) in enumerate(zip(short.operands, values, strict=True))
    )
