"""Checks machine code from its final bytes, trusting nothing that the compiler believed."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping

from rivloom.isa.disassembler import Decoded, disassemble
from rivloom.isa.instruction import Kind
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.legality import immediate_problem, vector_problem
from rivloom.isa.registers import REGISTER_NUMBERS, VType
from rivloom.validate.rules import Rule, ValidationError

_RESERVED = {REGISTER_NUMBERS[name][1] for name in ("gp", "tp")}


def validate_code(code: bytes, isa: InstructionSet, functions: Mapping[int, str]) -> None:
    """`functions` says where each function starts, and how messages should refer to it."""
    program = dict(disassemble(code, isa))
    starts = sorted(functions)
    for offset, rule, detail in _problems(program, starts, isa):
        where = functions[starts[bisect_right(starts, offset) - 1]]
        raise ValidationError(where, rule, f"`{program[offset]}` at offset {offset:#x}: {detail}")


def _problems(
    program: dict[int, Decoded], starts: list[int], isa: InstructionSet
) -> Iterator[tuple[int, Rule, str]]:
    checked: set[int] = set()
    for offset, decoded in program.items():
        if decoded.word not in checked and (problem := _word_problem(decoded, isa)):
            yield offset, *problem
        checked.add(decoded.word)
        destination = _destination(program, offset)
        if destination is not None and destination not in program:
            yield offset, Rule.JUMP, f"no instruction starts at offset {destination:#x}"
    legal: set[tuple[int, VType | None]] = set()
    for offset, vtype in _reachable_states(program, starts):
        decoded = program[offset]
        assert decoded.instruction is not None
        if decoded.instruction.is_vector and (decoded.word, vtype) not in legal:
            if detail := vector_problem(isa, decoded.instruction, decoded.values, vtype):
                yield offset, Rule.REGISTER_GROUP, detail
            legal.add((decoded.word, vtype))
        for following in _successors(program, offset):
            if following not in program:
                yield offset, Rule.JUMP, "execution runs off the end of the code"


def _word_problem(decoded: Decoded, isa: InstructionSet) -> tuple[Rule, str] | None:
    instruction, values = decoded.instruction, decoded.values
    if instruction is None:
        return Rule.INSTRUCTION, f"{isa.name} has no such instruction"
    if detail := immediate_problem(isa, instruction, values):
        return Rule.IMMEDIATE, detail
    for position in instruction.writes:
        if instruction.operands[position].kind is Kind.X and values[position] in _RESERVED:
            return Rule.RESERVED_REGISTER, "it writes a register that belongs to the caller"
    return None


def _destination(program: dict[int, Decoded], offset: int) -> int | None:
    """Where a branch, a jump or a call goes, if the code itself says."""
    decoded, before = program[offset], program.get(offset - 4)
    assert decoded.instruction is not None
    if (position := decoded.instruction.position_of(Kind.OFFSET)) is not None:
        return offset + decoded.values[position]
    if str(decoded.instruction) == "jalr" and before and str(before.instruction) == "auipc":
        upper = (before.values[1] ^ 0x80000) - 0x80000
        return offset - 4 + (upper << 12) + decoded.values[2]
    return None


def _is_call(decoded: Decoded) -> bool:
    instruction = decoded.instruction
    assert instruction is not None
    return instruction.mentions("jump") and any(decoded.values[at] for at in instruction.writes)


def _successors(program: dict[int, Decoded], offset: int) -> list[int]:
    """What may run next within the same function."""
    decoded = program[offset]
    assert decoded.instruction is not None
    if not decoded.instruction.mentions("jump") or _is_call(decoded):
        return [offset + decoded.size]
    destination = _destination(program, offset)
    taken = [] if destination is None else [destination]
    return [*taken, offset + decoded.size] if decoded.instruction.is_branch else taken


def _reachable_states(
    program: dict[int, Decoded], starts: list[int]
) -> Iterator[tuple[int, VType | None]]:
    """Each instruction with each vector type that can reach it. None is in force on entry to a
    function, or after a call."""
    pending: list[tuple[int, VType | None]] = [(start, None) for start in starts]
    seen = set(pending)
    while pending:
        offset, vtype = pending.pop()
        yield offset, vtype
        decoded = program[offset]
        assert decoded.instruction is not None
        if (position := decoded.instruction.position_of(Kind.VTYPE)) is not None:
            vtype = VType.decode(decoded.values[position])
        elif _is_call(decoded):
            vtype = None
        for following in _successors(program, offset):
            if (following, vtype) not in seen:
                seen.add((following, vtype))
                pending.append((following, vtype))
