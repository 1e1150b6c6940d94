"""The assembler: from text, or straight from the compiler's listing, to machine code."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from rivloom.errors import Error, suggestion
from rivloom.isa.description import read_description
from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.registers import REGISTER_NUMBERS
from rivloom.isa.syntax import (
    Argument,
    format_instruction,
    parse_integer,
    parse_operands,
    template_pattern,
)

_LABEL = re.compile(r"\s*([A-Za-z_.$][\w.$]*):")
_OPPOSITE = {"beq": "bne", "blt": "bge", "bltu": "bgeu"}
_OPPOSITE |= {opposite: branch for branch, opposite in _OPPOSITE.items()}
_RA = REGISTER_NUMBERS["ra"][1]
_RAW_WORD = """
@instruction(".insn {size}, {word}", "word[{top}:0]", unit="",
             each=table("size top", (2, 15), (4, 31)))
def raw(word: UImm): pass
"""
_RAW_WORDS = read_description([("", _RAW_WORD)]).instructions
"""How the disassembler writes what is no instruction of the target's."""


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Line:
    instruction: Instruction
    arguments: tuple[Argument, ...]
    comment: str = ""

    def __str__(self) -> str:
        return format_instruction(self.instruction, self.arguments)


Item = Label | Line


@dataclass(frozen=True)
class Assembly:
    code: bytes
    labels: dict[str, int]
    """The offset of each label in `code`."""
    items: tuple[Item, ...]
    """Exactly what was encoded, with far branches rewritten."""


def assemble(text: str, isa: InstructionSet) -> Assembly:
    items: list[Item] = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            for statement in line.partition("#")[0].split(";"):
                items += _parse_statement(statement, isa)
        except Error as error:
            raise Error(f"line {number}: {error}") from None
    return link(items, isa)


def _parse_statement(text: str, isa: InstructionSet) -> Iterator[Item]:
    while label := _LABEL.match(text):
        yield Label(label[1])
        text = text[label.end() :]
    if not text.strip():
        return
    mnemonic, operands, *_ = *text.split(None, 1), ""
    mnemonic = mnemonic.lower()
    if mnemonic == "li" and (found := template_pattern("{rd},{value}").fullmatch(_tight(operands))):
        yield from _load_immediate(found["rd"], parse_integer(found["value"]), isa)
        return
    instruction = isa.instructions.get(mnemonic)
    for form in _RAW_WORDS if mnemonic == ".insn" else filter(None, [instruction]):
        if (arguments := parse_operands(form, operands)) is not None:
            form.encode([0 if isinstance(a, str) else a for a in arguments])  # while it has a line
            yield Line(form, arguments)
            return
    for alias in isa.description.aliases:
        name, _, syntax = alias.spelling.partition(" ")
        if name == mnemonic and (found := template_pattern(syntax).fullmatch(_tight(operands))):
            yield from _parse_statement(alias.meaning.format_map(found.groupdict()), isa)
            return
    if instruction:
        raise Error(f"expected {mnemonic} {instruction.syntax}")
    raise Error(f"{isa.name} has no {mnemonic!r}. {suggestion(mnemonic, isa.instructions)}")


def _tight(text: str) -> str:
    return "".join(text.split())


def split_immediate(value: int) -> tuple[int, int]:
    """An upper part and a signed 12-bit lower part, with `value = (upper << 12) + lower`."""
    upper = value + 0x800 >> 12
    return upper, value - (upper << 12)


def immediate_steps(value: int, xlen: int) -> list[tuple[str, int]]:
    """The instructions, each with its immediate, that build `value` in a register.

    The first starts from nothing, and each later one works on the result of the one before.
    """
    value = (value + (1 << xlen - 1)) % (1 << xlen) - (1 << xlen - 1)
    upper, lower = split_immediate(value)
    if upper == 0:
        return [("addi", lower)]
    last = [("addi", lower)] if lower else []
    if xlen == 32 or -(1 << 19) <= upper < 1 << 19:
        return [("lui", upper & 0xFFFFF), *last]
    zeros = (upper & -upper).bit_length() - 1
    return [*immediate_steps(upper >> zeros, xlen), ("slli", 12 + zeros), *last]


def _load_immediate(register: str, value: int, isa: InstructionSet) -> Iterator[Item]:
    if not -(1 << isa.xlen - 1) <= value < 1 << isa.xlen:
        raise Error(f"{value:#x} does not fit in {isa.xlen} bits")
    source = "zero"
    for mnemonic, immediate in immediate_steps(value, isa.xlen):
        operands = (
            (register, str(immediate)) if mnemonic == "lui" else (register, source, immediate)
        )
        yield from _parse_statement(f"{mnemonic} {', '.join(map(str, operands))}", isa)
        source = register


def link(items: Sequence[Item], isa: InstructionSet) -> Assembly:
    """Resolve labels and encode. A branch that cannot reach its label jumps there instead, and a
    jump that cannot goes through `ra`, which a call overwrites in any case."""
    reach = [0] * len(items)  # how many times each item has been lengthened
    while True:
        sizes = (_size(item, extra) for item, extra in zip(items, reach, strict=True))
        offsets = list(accumulate(sizes, initial=0))
        labels = _labels(items, offsets)
        short = [
            at
            for at, item in enumerate(items)
            if isinstance(item, Line) and not _reaches(item, reach[at], offsets[at], labels, isa)
        ]
        if not short:
            break
        for at in short:
            reach[at] += 1
    final: list[Item] = []
    code = bytearray()
    for item, extra in zip(items, reach, strict=True):
        if isinstance(item, Label):
            final.append(item)
            continue
        for line in _lengthen(item, extra, len(code), labels, isa) if extra else [item]:
            values = [labels[a] - len(code) if isinstance(a, str) else a for a in line.arguments]
            code += line.instruction.encode(values).to_bytes(line.instruction.size, "little")
            final.append(line)
    return Assembly(bytes(code), labels, tuple(final))


def _size(item: Item, extra: int) -> int:
    return 0 if isinstance(item, Label) else item.instruction.size + 4 * extra


def _labels(items: Sequence[Item], offsets: Sequence[int]) -> dict[str, int]:
    labels: dict[str, int] = {}
    for item, offset in zip(items, offsets, strict=False):
        if isinstance(item, Label):
            if item.name in labels:
                raise Error(f"the label {item.name} is defined twice")
            labels[item.name] = offset
    return labels


def _reaches(
    line: Line, extra: int, offset: int, labels: dict[str, int], isa: InstructionSet
) -> bool:
    label = line.arguments[-1] if line.arguments else 0
    if not isinstance(label, str):
        return True
    if label not in labels:
        raise Error(f"the label {label} is not defined. {suggestion(label, labels)}")
    is_branch = line.instruction.mnemonic in _OPPOSITE
    if extra > is_branch or not (is_branch or line.instruction.mnemonic == "jal"):
        return True
    jump = isa["jal"] if extra else line.instruction
    position = jump.position_of(Kind.OFFSET)
    assert position is not None
    return labels[label] - offset - 4 * extra in jump.operands[position].field.values


def _lengthen(
    line: Line, extra: int, offset: int, labels: dict[str, int], isa: InstructionSet
) -> list[Line]:
    *registers, label = line.arguments
    if line.instruction.mnemonic in _OPPOSITE:
        opposite = isa[_OPPOSITE[line.instruction.mnemonic]]
        skip = replace(line, instruction=opposite, arguments=(*registers, 4 + 4 * extra))
        jump = Line(isa["jal"], (0, label))
        return [skip, *(_lengthen(jump, 1, offset + 4, labels, isa) if extra > 1 else [jump])]
    upper, lower = split_immediate(labels[str(label)] - offset)
    return [
        Line(isa["auipc"], (_RA, upper & 0xFFFFF), line.comment),
        Line(isa["jalr"], (registers[0], _RA, lower), f"to {label}"),
    ]
