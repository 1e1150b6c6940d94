"""Places `vsetvli`: before each vector instruction that needs another state than the one that
reaches it, and nowhere else."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from rivloom.backend.machine import (
    ZERO,
    Argument,
    Block,
    MachineFunction,
    Operation,
    Register,
    VectorState,
)
from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.registers import VType
from rivloom.targets import Target


def needs_no_register(target: Target, length: int, lanes: int) -> bool:
    """Whether an instruction can state the length by itself."""
    return length == lanes or (length < 32 and "vsetivli" in target.instruction_set.instructions)


def request(
    target: Target, length: Register | int, lanes: int, wanted: Register | None = None
) -> Operation:
    """Asks for a state ahead of the code that needs it, which keeps `vsetvli` out of its loops.

    With `wanted`, the hardware chooses the length for that many elements and writes it to `length`.
    """
    vtype = VType(8, (lanes * 8).bit_length() - target.vlen.bit_length())
    arguments: list[Argument] = [length, wanted, 0] if wanted else [ZERO, ZERO, 0]
    return Operation(target.instruction_set["vsetvli"], arguments, VectorState(length, vtype))


def sets_state(op: Operation) -> bool:
    return _sets_state(op.instruction)


@cache
def _sets_state(instruction: Instruction) -> bool:
    return instruction.position_of(Kind.VTYPE) is not None


def place_vsetvli(function: MachineFunction, target: Target) -> None:
    _share_element_widths(function)
    successors = function.successors()
    entering: dict[Block, VectorState | None] = {function.blocks[0]: None}
    pending = [function.blocks[0]]
    while pending:
        block = pending.pop()
        leaving = _rewritten(block, entering[block], target)[1]
        for successor in successors[block]:
            merged = leaving if entering.get(successor, leaving) == leaving else None
            if successor not in entering or entering[successor] != merged:
                entering[successor] = merged
                pending.append(successor)
    for block in function.blocks:
        block.operations = _rewritten(block, entering.get(block), target)[0]


def _same_lanes(first: VectorState | None, second: VectorState) -> bool:
    if first is None or first.length != second.length:
        return False
    return first.vtype.lmul / first.vtype.sew == second.vtype.lmul / second.vtype.sew


def _share_element_widths(function: MachineFunction) -> None:
    """Where only the number of lanes matters, ask for the width that the next arithmetic needs."""
    upcoming: VectorState | None = None
    for op in reversed(list(function.operations())):
        if op.state is None:
            continue
        if op.instruction.uses_sew or not _same_lanes(upcoming, op.state):
            upcoming = op.state
        op.state = upcoming


def _rewritten(
    block: Block, state: VectorState | None, target: Target
) -> tuple[list[Operation], VectorState | None]:
    """The block's operations with what they need inserted, and the state after them."""
    result: list[Operation] = []
    for op in block.operations:
        needed = op.state
        if needed is None:
            if state is not None and state.length in op.writes:
                state = None
        elif sets_state(op) and op.writes:
            op, state = replace(op, arguments=[*op.arguments[:2], needed.vtype.encode()]), needed
        elif state != needed and (
            op.instruction.uses_sew or sets_state(op) or not _same_lanes(state, needed)
        ):
            result.append(_transition(state, needed, target))
            state = needed
        if op.writes or needed is None or not sets_state(op):
            result.append(op)
    return result, state


def _transition(old: VectorState | None, new: VectorState, target: Target) -> Operation:
    isa, length, bits = target.instruction_set, new.length, new.vtype.encode()
    if _same_lanes(old, new):
        return Operation(isa["vsetvli"], [ZERO, ZERO, bits], new)
    if isinstance(length, Register):
        return Operation(isa["vsetvli"], [ZERO, length, bits], new)
    if length == new.vtype.lanes(target.vlen):
        return Operation(isa["vsetvli"], [Register("x"), ZERO, bits], new)
    return Operation(isa["vsetivli"], [ZERO, length, bits], new)
