"""Finds the machine code in what a user gives the disassembler: an ELF file, bytes or words."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from rivloom.errors import Error
from rivloom.isa.disassembler import size_of

HEX_WORD = re.compile(r"(0x)?[0-9a-f]{1,8}", re.IGNORECASE)


@dataclass(frozen=True)
class Code:
    content: bytes
    address: int = 0
    section: str = ""
    symbols: tuple[tuple[int, str], ...] = ()
    """Each with its offset."""


def code_of_words(words: Sequence[str]) -> Code:
    content = b""
    for text in words:
        word = int(text, 16)
        if word >> 8 * size_of(word):
            raise Error(
                f"{text} is not one instruction: its low bits say that it has 16 bits. "
                "Write words as objdump does, with the highest digit first."
            )
        content += word.to_bytes(size_of(word), "little")
    return Code(content)


def code_of_file(name: str, content: bytes) -> tuple[list[Code], int | None]:
    """The executable sections and XLEN of an ELF file. Any other file is code throughout."""
    if not content.startswith(b"\x7fELF"):
        return [Code(content)], None
    try:
        file = ELFFile(io.BytesIO(content))
        if file["e_machine"] != "EM_RISCV":
            raise Error(f"{name} holds code for {file.get_machine_arch()}, not RISC-V")
        sections = _executable_sections(file)
    except (ELFError, ValueError, OverflowError) as error:
        raise Error(f"{name} is a damaged ELF file: {error}") from None
    if not sections:
        raise Error(f"{name} has no section of code")
    return sections, file.elfclass


def _executable_sections(file: ELFFile) -> list[Code]:
    tables = [each for each in file.iter_sections() if isinstance(each, SymbolTableSection)]
    symbols = [
        symbol
        for table in tables
        for symbol in table.iter_symbols()
        if symbol.name and not symbol.name.startswith(("$", ".L"))  # the assembler's own marks
    ]
    found = []
    for index, section in enumerate(file.iter_sections()):
        has_bytes = section["sh_type"] == "SHT_PROGBITS" and section["sh_size"]
        if has_bytes and section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR:
            address = section["sh_addr"]
            own = ((x["st_value"] - address, x.name) for x in symbols if x["st_shndx"] == index)
            found.append(Code(section.data(), address, section.name, tuple(dict.fromkeys(own))))
    return found
