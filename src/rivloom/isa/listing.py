"""Disassembly for people: with labels and aliases, as text that assembles to the same bytes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from rivloom.isa.aliases import with_alias
from rivloom.isa.binaries import Code
from rivloom.isa.disassembler import Decoded, disassemble
from rivloom.isa.instruction import Kind
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.syntax import Argument, format_instruction


@dataclass(frozen=True)
class Row:
    section: str
    address: int
    labels: tuple[str, ...]
    encoding: str
    """In hexadecimal, with the highest digit first."""
    text: str


def rows_of(sections: Sequence[Code], isa: InstructionSet, aliases: bool = True) -> Iterator[Row]:
    taken: set[str] = set()
    for code in sections:
        decoded, section = dict(disassemble(code.content, isa)), _as_symbol(code.section)
        labels = _labels(code, decoded, taken)
        for offset, found in decoded.items():
            content = code.content[offset : offset + found.size]
            if len(content) < found.size:
                text = ".byte " + ", ".join(f"{byte:#04x}" for byte in content)
            else:
                text = _text(found, offset, labels)
            text = with_alias(text, isa) if aliases else text
            here = tuple(labels.get(offset, ()))
            yield Row(section, code.address + offset, here, content[::-1].hex(), text)


def listing_text(rows: Sequence[Row]) -> str:
    lines, section = [".option norvc"] if rows and rows[0].section else [], ""
    for row in rows:
        if row.section != section:
            section = row.section
            lines += ["", f'.section {section}, "ax"']
        lines += [f"{label}:" for label in row.labels]
        mnemonic, _, operands = row.text.partition(" ")
        lines.append(f"    {mnemonic:<11} {operands:<31} # {row.address:x}: {row.encoding}")
    return "".join(line + "\n" for line in lines)


def hex_text(rows: Sequence[Row]) -> str:
    """With the addresses and encodings first, as an assembler's listing has them."""
    lines = []
    for row in rows:
        lines += [f"{label}:" for label in row.labels]
        lines.append(f"{row.address:8x}:  {row.encoding:<8}  {row.text}")
    return "".join(line + "\n" for line in lines)


def _destination(found: Decoded, offset: int) -> tuple[int, int] | None:
    """The position of a jump's operand, and the offset that it leads to."""
    at = found.instruction.position_of(Kind.OFFSET) if found.instruction else None
    return None if at is None else (at, offset + found.values[at])


def _labels(code: Code, decoded: dict[int, Decoded], taken: set[str]) -> dict[int, list[str]]:
    """The symbols, and a label for every other instruction that something jumps to."""
    labels: dict[int, list[str]] = defaultdict(list)

    def add(offset: int, stem: str) -> None:
        names = (f"{stem}.{number}" if number else stem for number in count())
        name = next(name for name in names if name not in taken)
        taken.add(name)
        labels[offset].append(name)

    for offset, name in code.symbols:
        if offset in decoded:
            add(offset, _as_symbol(name))
    for offset, found in decoded.items():
        if (to := _destination(found, offset)) and to[1] in decoded and to[1] not in labels:
            add(to[1], f".L{code.address + to[1]:x}")
    return dict(labels)


def _as_symbol(name: str) -> str:
    return re.sub(r"[^\w.$]|^(?=\d)|^\.$", "_", name, flags=re.ASCII)


def _text(found: Decoded, offset: int, labels: dict[int, list[str]]) -> str:
    to = _destination(found, offset)
    if found.instruction is None or to is None or to[1] not in labels:
        return str(found)
    arguments: list[Argument] = list(found.values)
    arguments[to[0]] = labels[to[1]][0]
    return format_instruction(found.instruction, arguments)
