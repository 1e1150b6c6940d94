"""The machine IR: the target's own instructions over registers that are not yet assigned.

It is not in SSA form. A loop's counters and accumulators are registers written more than once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import NamedTuple

from rivloom.errors import MalformedError
from rivloom.isa.instruction import REGISTER_KINDS, Instruction, Kind
from rivloom.isa.registers import REGISTER_NAMES, REGISTER_NUMBERS, VType
from rivloom.isa.syntax import FILES, format_instruction

IMMEDIATES = range(-2048, 2048)
"""What `addi` can add, and how far a scalar load or store reaches from its base."""


@dataclass(eq=False, slots=True)
class Register:
    file: str
    size: int = 1
    """How many consecutive vector registers it takes."""
    number: int | None = None
    """Set from the start for one that the architecture or the ABI fixes, else by allocation."""
    within: tuple[Register, int] | None = None
    """If it is only one register of a group, for reading: that group, and which one."""

    def units(self) -> tuple[tuple[str, int], ...]:
        """The physical registers that it occupies."""
        return _units(self.file, self.number, self.size)


@cache
def _units(file: str, first: int, size: int) -> tuple[tuple[str, int], ...]:
    return tuple((file, first + offset) for offset in range(size))


@cache
def physical(name: str) -> Register:
    file, number = REGISTER_NUMBERS[name]
    return Register(file, 1, number)


ZERO, RA, SP, V0 = map(physical, ("zero", "ra", "sp", "v0"))
Argument = Register | int | str


class VectorState(NamedTuple):
    length: Register | int
    vtype: VType


@dataclass(eq=False, slots=True)
class Operation:
    """Its registers never change: a pass that needs others makes a new one."""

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
    reads: list[Register] = field(init=False)
    writes: list[Register] = field(init=False)
    by_file: dict[str, tuple[list[Register], list[Register]]] = field(init=False)
    """What it reads and writes, for each file that it touches."""

    def __post_init__(self) -> None:
        self.reads, self.writes, self.by_file = [*self.also_reads], [*self.also_writes], {}
        sides = (self.reads, self.instruction.reads), (self.writes, self.instruction.writes)
        for side, (registers, positions) in enumerate(sides):
            for position in positions:
                if isinstance(each := self.arguments[position], Register) and each is not ZERO:
                    registers.append(each.within[0] if each.within else each)
            for each in registers:
                self.by_file.setdefault(each.file, ([], []))[side].append(each)

    def renamed(self, old: Register, new: Register) -> Operation:
        def moved(each: Argument) -> Argument:
            if isinstance(each, Register) and each.within and each.within[0] is old:
                return replace(each, within=(new, each.within[1]))
            return new if each is old else each

        return replace(self, arguments=list(map(moved, self.arguments)))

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
        return iter([*self.operations, self.terminator] if self.terminator else self.operations)

    @property
    def length(self) -> int:
        return len(self.operations) + bool(self.terminator)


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
        return chain.from_iterable(self.blocks)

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
        if argument.within:
            return f"{spell(argument.within[0])}.{argument.within[1]}"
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
        if (label := op.label) and label not in labels and RA not in op.writes:
            problem = "goes to no block of the function"
        if not written.issuperset([each for each in op.reads if each.number is None]):
            problem = "reads a register that nothing writes"
        if op.instruction.uses_vtype and op.state is None:
            problem = "does not say what vector state it needs"
        if problem:
            raise MalformedError(f"{function.name}: {op.instruction} {problem}")


def _operand_problem(op: Operation) -> str | None:
    kinds = [each.file if isinstance(each, Register) else type(each) for each in op.arguments]
    if kinds == (wanted := _kinds_for(op.instruction)):
        return None
    if len(kinds) != len(wanted):
        return "has the wrong number of operands"
    triples = zip(op.instruction.operands, kinds, wanted, strict=True)
    return next(f"has the wrong kind of {o.name}" for o, kind, right in triples if kind != right)


@cache
def _kinds_for(instruction: Instruction) -> list[str | type]:
    """For each operand, its register file, or else its argument's type."""
    return [_kind_for(each.kind) for each in instruction.operands]


def _kind_for(kind: Kind) -> str | type:
    if kind in REGISTER_KINDS:
        return FILES[kind]
    return str if kind is Kind.OFFSET else int
