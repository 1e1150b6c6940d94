"""Checks machine code from its final bytes, trusting nothing that the compiler believed."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from rivloom.isa.disassembler import Decoded, disassemble
from rivloom.isa.instruction import Kind
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.legality import immediate_problem, vector_problem
from rivloom.isa.registers import REGISTER_NUMBERS, VType
from rivloom.targets import Target
from rivloom.validate.flow import Routine, Step, step_at
from rivloom.validate.frames import validate_frames
from rivloom.validate.rules import Rule, ValidationError

_RESERVED = {REGISTER_NUMBERS[name][1] for name in ("gp", "tp")}
_SYSTEM = ("environment_call", "environment_break", "write_csr")
_NO_VTYPE = 1 << 31
"""A reserved encoding. Vector types are followed as their bits, which are quick to compare."""


def validate_code(
    code: bytes, target: Target, functions: Mapping[int, str], stack_bytes: int
) -> None:
    """`functions` says where each function starts, and how messages should refer to it."""
    isa, starts = target.instruction_set, sorted(functions)
    checked: set[int] = set()
    routines = {
        start: _decode(code[start:stop], start, functions[start], isa, checked)
        for start, stop in zip(starts, [*starts[1:], len(code)], strict=True)
    }
    legal: set[tuple[object, ...]] = set()
    for routine in routines.values():
        _check_jumps(routine, functions.keys())
        _check_vector_types(routine, isa, legal)
    validate_frames(routines, isa, target.vlen, stack_bytes)


def _decode(code: bytes, start: int, where: str, isa: InstructionSet, checked: set[int]) -> Routine:
    """`checked` gathers the words that need no second look."""
    if not code:
        raise ValidationError(where, Rule.JUMP, f"there is no code at offset {start:#x}")
    steps: dict[int, Step] = {}
    for distance, decoded in disassemble(code, isa):
        offset, problem = start + distance, None
        if distance + decoded.size > len(code):
            problem = Rule.INSTRUCTION, "it is cut short"
        elif decoded.word not in checked:
            problem = _word_problem(decoded, isa)
            checked.add(decoded.word)
        step = None
        if problem is None and decoded.instruction is not None:
            step = step_at(offset, decoded.instruction, decoded.values, steps.get(offset - 4))
        if step is None:
            rule, detail = problem or (Rule.JUMP, "it is no direct jump, call or return")
            raise ValidationError(where, rule, f"`{decoded}` at offset {offset:#x}: {detail}")
        steps[offset] = step
    return Routine(start, where, steps)


def _word_problem(decoded: Decoded, isa: InstructionSet) -> tuple[Rule, str] | None:
    instruction, values = decoded.instruction, decoded.values
    if instruction is None:
        return Rule.INSTRUCTION, f"{isa.name} has no such instruction"
    if detail := immediate_problem(isa, instruction, values):
        return Rule.IMMEDIATE, detail
    for position in instruction.writes:
        if instruction.operands[position].kind is Kind.X and values[position] in _RESERVED:
            return Rule.RESERVED_REGISTER, "it writes a register that belongs to the caller"
    if any(map(instruction.mentions, _SYSTEM)):
        return Rule.RESERVED_REGISTER, "a model has no business with the system"
    return None


def _check_jumps(routine: Routine, starts: Collection[int]) -> None:
    for offset, step in routine.steps.items():
        if step.callee is not None and step.callee not in starts:
            raise routine.error(offset, Rule.JUMP, f"no function starts at {step.callee:#x}")
        for successor in step.successors:
            landing = routine.steps.get(successor)
            if landing is None:
                detail = f"it goes on at {successor:#x}, where the function has no instruction"
                raise routine.error(offset, Rule.JUMP, detail)
            is_far = landing.instruction.mnemonic == "jalr" and landing.successors
            if is_far and successor != offset + 4:
                raise routine.error(offset, Rule.JUMP, "it lands in the middle of a far jump")


def _check_vector_types(
    routine: Routine, isa: InstructionSet, legal: set[tuple[object, ...]]
) -> None:
    """Tries each instruction with each vector type that can reach it. None is in force on entry to
    a function, or after a call. `legal` gathers the pairs that have passed."""
    pending = [(routine.start, _NO_VTYPE)]
    seen = set(pending)
    while pending:
        offset, vtype = pending.pop()
        step, problem = routine.steps[offset], None
        if (position := step.instruction.position_of(Kind.VTYPE)) is not None:
            old, vtype = VType.decode(vtype), step.values[position]
            keeps_length = step.instruction.mnemonic == "vsetvli" and step.values[:2] == (0, 0)
            if keeps_length and _ratio(old) != _ratio(VType.decode(vtype)):
                problem = f"it cannot keep vl, coming from {old or 'no vector type'}"
        elif step.callee is not None:
            vtype = _NO_VTYPE
        elif step.instruction.is_vector and (step.instruction, step.values, vtype) not in legal:
            problem = vector_problem(isa, step.instruction, step.values, VType.decode(vtype))
            legal.add((step.instruction, step.values, vtype))
        if problem:
            raise routine.error(offset, Rule.REGISTER_GROUP, problem)
        for following in step.successors:
            if (following, vtype) not in seen:
                seen.add((following, vtype))
                pending.append((following, vtype))


def _ratio(vtype: VType | None) -> float | None:
    return vtype.sew / vtype.lmul if vtype else None
