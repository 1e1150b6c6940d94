"""The machine IR: the target's own instructions over registers that are not yet assigned.

It is not in SSA form. A loop's counters and accumulators are registers written more than once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

from rivloom.errors import MalformedError
from rivloom.isa.instruction import REGISTER_KINDS, Instruction, Kind
from rivloom.isa.registers import REGISTER_NAMES, REGISTER_NUMBERS, VType
from rivloom.isa.syntax import FILES, format_instruction

IMMEDIATES = range(-2048, 2048)
"""What `addi` can add, and how far a scalar load or store reaches from its base."""


@dataclass(eq=False)
class Register:
    file: str
    size: int = 1
    """How many consecutive vector registers it takes."""
    number: int | None = None
    """Set from the start for one that the architecture or the ABI fixes, else by allocation."""

    def units(self) -> list[tuple[str, int]]:
        """The physical registers that it occupies."""
        assert self.number is not None
        return [(self.file, self.number + offset) for offset in range(self.size)]


@cache
def physical(name: str) -> Register:
    file, number = REGISTER_NUMBERS[name]
    return Register(file, 1, number)


ZERO, RA, SP, V0 = map(physical, ("zero", "ra", "sp", "v0"))
Argument = Register | int | str


@dataclass(frozen=True)
class VectorState:
    length: Register | int
    vtype: VType


@dataclass(eq=False)
class Operation:
    instruction: Instruction
    arguments: list[Argument]
    state: VectorState | None = None
    """What `vl` and `vtype` must be for a vector instruction, or become after a `vsetvli`."""
    buffer: object = None
    """What it loads from or stores to. Accesses to different buffers are independent."""
    is_copy: bool = False
    early_result: bool = False
    """Whether its result must not share a register with its sources."""
    also_reads: tuple[Register, ...] = ()
    also_writes: tuple[Register, ...] = ()
    comment: str = ""

    @cached_property
    def reads(self) -> list[Register]:
        return [*self._registers(self.instruction.reads), *self.also_reads]

    @cached_property
    def writes(self) -> list[Register]:
        return [*self._registers(self.instruction.writes), *self.also_writes]

    def rename(self, old: Register, new: Register) -> None:
        """The only way to change the registers of an operation that is in a finished function."""
        self.arguments = [new if each is old else each for each in self.arguments]
        self.reads = [new if each is old else each for each in self.reads]
        self.writes = [new if each is old else each for each in self.writes]

    def _registers(self, positions: tuple[int, ...]) -> list[Register]:
        found = (self.arguments[position] for position in positions)
        return [each for each in found if isinstance(each, Register) and each is not ZERO]

    @property
    def label(self) -> str | None:
        last = self.arguments[-1] if self.arguments else None
        return last if isinstance(last, str) else None


@dataclass(eq=False)
class Block:
    label: str
    depth: int
    """How many loops lie around it."""
    operations: list[Operation] = field(default_factory=list)
    terminator: Operation | None = None
    """A branch, a jump or a call. Unless it is a jump, the next block may follow."""

    def __iter__(self) -> Iterator[Operation]:
        yield from self.operations
        if self.terminator:
            yield self.terminator


@dataclass(eq=False)
class MachineFunction:
    name: str
    blocks: list[Block]
    """The first is entered, and the last returns."""
    frame_bytes: int = 0

    def reserve(self, size: int) -> int:
        """The offset of a new, aligned slot in the frame."""
        offset = self.frame_bytes + -self.frame_bytes % min(size, 16)
        self.frame_bytes = offset + size
        return offset

    def operations(self) -> Iterator[Operation]:
        for block in self.blocks:
            yield from block

    def successors(self) -> dict[Block, list[Block]]:
        by_label = {block.label: block for block in self.blocks}
        table: dict[Block, list[Block]] = {}
        for block, following in zip(self.blocks, [*self.blocks[1:], None], strict=True):
            last = block.terminator
            target = by_label.get(last.label or "") if last else None
            jumps = last and target and not last.instruction.is_branch
            table[block] = [each for each in (target, None if jumps else following) if each]
        return table


def format_machine_function(function: MachineFunction) -> str:
    names: dict[Register, str] = {}

    def spell(argument: Argument) -> int | str:
        if not isinstance(argument, Register):
            return argument
        if argument.number is not None:
            return REGISTER_NAMES[argument.file][argument.number]
        return names.setdefault(argument, f"%{argument.file}{len(names)}")

    lines = [f"function {function.name}, frame of {function.frame_bytes} bytes:"]
    for block in function.blocks:
        lines.append(f"{block.label}:")
        for op in block:
            text = format_instruction(op.instruction, list(map(spell, op.arguments)))
            state = f"vl = {spell(op.state.length)}, {op.state.vtype}" if op.state else ""
            lines.append(f"    {text:44}{'# ' * bool(state)}{state}".rstrip())
    return "\n".join(lines) + "\n"


def verify_machine_function(function: MachineFunction) -> None:
    """Operands are of the right kinds, branches have somewhere to go, and each register that is
    read is written."""
    written = {register for op in function.operations() for register in op.writes}
    labels = {block.label for block in function.blocks}
    for op in function.operations():
        problem = _operand_problem(op)
        if op.label and op.label not in labels and RA not in op.writes:
            problem = "goes to no block of the function"
        if any(each.number is None and each not in written for each in op.reads):
            problem = "reads a register that nothing writes"
        if op.instruction.uses_vtype and op.state is None:
            problem = "does not say what vector state it needs"
        if problem:
            raise MalformedError(f"{function.name}: {op.instruction} {problem}")


def _operand_problem(op: Operation) -> str | None:
    if len(op.arguments) != len(op.instruction.operands):
        return "has the wrong number of operands"
    for operand, argument in zip(op.instruction.operands, op.arguments, strict=True):
        if operand.kind in REGISTER_KINDS:
            fits = isinstance(argument, Register) and argument.file == FILES[operand.kind]
        else:
            fits = isinstance(argument, str if operand.kind is Kind.OFFSET else int)
        if not fits:
            return f"has the wrong kind of {operand.name}"
    return None
