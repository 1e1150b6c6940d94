"""A writer of little-endian RISC-V ELF files, 32 and 64 bits, that need no relocations."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from elftools.elf.constants import E_FLAGS, P_FLAGS, SH_FLAGS
from elftools.elf.enums import ENUM_E_MACHINE, ENUM_E_TYPE, ENUM_P_TYPE_BASE, ENUM_SH_TYPE_RISCV

from rivloom.isa.instruction_set import InstructionSet
from rivloom.output.content import Content, Piece
from rivloom.targets import Target

CONSTANT = SH_FLAGS.SHF_ALLOC
CODE = SH_FLAGS.SHF_ALLOC | SH_FLAGS.SHF_EXECINSTR
DATA = SH_FLAGS.SHF_ALLOC | SH_FLAGS.SHF_WRITE

_PAGE = 4096
_GLOBAL, _OBJECT, _FUNCTION = 1 << 4, 1, 2
_FLOAT_ABI = {
    "f": E_FLAGS.EF_RISCV_FLOAT_ABI_SINGLE,
    "d": E_FLAGS.EF_RISCV_FLOAT_ABI_DOUBLE,
}
# The records of the System V ABI, chapters 4 and 5. W is a word of XLEN bits.
_FILE_HEADER = "4sBBB9xHHIWWWIHHHHHH"
_SECTION_HEADER = "IIWWWWIIWW"
_PROGRAM_HEADER = {32: "8I", 64: "IIQQQQQQ"}
_SYMBOL = {32: "IIIBxH", 64: "IBxHQQ"}
_LETTER_VERSIONS = {"i": "2p1", "m": "2p0", "a": "2p1", "f": "2p2", "d": "2p2", "c": "2p0"}


@dataclass(frozen=True)
class Symbol:
    name: str
    offset: int
    """From the start of its section. In a section of code it is a function, otherwise an object."""
    size: int
    is_global: bool = True


@dataclass(frozen=True)
class Section:
    name: str
    flags: int
    content: Piece | int
    """Its bytes, or the size of a section that takes no room in the file."""
    symbols: tuple[Symbol, ...] = ()
    alignment: int = 1
    address: int = 0
    type: str = "SHT_PROGBITS"
    link: int = 0
    info: int = 0
    entry_size: int = 0

    @property
    def size(self) -> int:
        return self.content if isinstance(self.content, int) else len(self.content)

    @property
    def stored(self) -> Piece:
        return b"" if isinstance(self.content, int) else self.content


@dataclass
class _Strings:
    content: bytearray = field(default_factory=lambda: bytearray(1))

    def add(self, text: str) -> int:
        offset = len(self.content)
        self.content += text.encode() + b"\0"
        return offset


def write_elf(target: Target, sections: Sequence[Section], entry: int | None = None) -> Content:
    """With an `entry`, an executable with a segment for each section; otherwise an object file."""
    xlen, strings = target.xlen, _Strings()
    sections = [*sections, _symbol_table(sections, strings, xlen)]
    names = [strings.add(name) for name in (*(section.name for section in sections), ".strtab")]
    sections.append(Section(".strtab", 0, bytes(strings.content), type="SHT_STRTAB"))
    loaded = [at for at, s in enumerate(sections) if s.flags and s.size and entry is not None]
    header_size, segment_size, section_size = (
        _record(layout, xlen).size
        for layout in (_FILE_HEADER, _PROGRAM_HEADER[xlen], _SECTION_HEADER)
    )

    body: list[Piece] = []
    offsets, end = [], header_size + segment_size * len(loaded)
    for at, section in enumerate(sections):
        # A loader maps whole pages, so a segment's offset and address must agree within one.
        padding = (section.address - end) % (_PAGE if at in loaded else section.alignment)
        body += [bytes(padding), section.stored]
        offsets.append(end + padding)
        end += padding + len(section.stored)
    body.append(bytes(-end % 8 + section_size))  # with the null section's header
    body += [_section_header(*row, xlen) for row in zip(sections, names, offsets, strict=True)]

    header = _record(_FILE_HEADER, xlen).pack(
        *(b"\x7fELF", xlen // 32, 1, 1, ENUM_E_TYPE["ET_REL" if entry is None else "ET_EXEC"]),
        *(ENUM_E_MACHINE["EM_RISCV"], 1, entry or 0, header_size if loaded else 0, end + -end % 8),
        *(_flags(target), header_size, segment_size if loaded else 0, len(loaded)),
        *(section_size, len(sections) + 1, len(sections)),
    )
    segments = [_program_header(sections[at], offsets[at], xlen) for at in loaded]
    return Content(header, *segments, *body)


def attributes(isa: InstructionSet) -> Section:
    """The section that tells a disassembler which extensions to decode (RISC-V psABI, 8.11)."""
    letters = [letter for letter in "imafdcv" if letter in isa.extensions]
    words = sorted(name for name in isa.extensions if len(name) > 1)
    versions = (name + _LETTER_VERSIONS.get(name, "1p0") for name in letters + words)
    architecture = b"\x05" + f"rv{isa.xlen}{'_'.join(versions)}\0".encode()
    of_file = struct.pack("<BI", 1, 5 + len(architecture)) + architecture
    content = struct.pack("<cI6s", b"A", 10 + len(of_file), b"riscv") + of_file
    return Section(".riscv.attributes", 0, content, type="SHT_RISCV_ATTRIBUTES")


def _flags(target: Target) -> int:
    compressed = E_FLAGS.EF_RISCV_RVC if "c" in target.instruction_set.extensions else 0
    return compressed | _FLOAT_ABI.get(target.abi[-1], E_FLAGS.EF_RISCV_FLOAT_ABI_SOFT)


def _record(layout: str, xlen: int) -> struct.Struct:
    return struct.Struct("<" + layout.replace("W", "Q" if xlen == 64 else "I"))


def _symbol_table(sections: Sequence[Section], strings: _Strings, xlen: int) -> Section:
    """It expects to follow `sections`, and to be followed by the strings."""
    record = _record(_SYMBOL[xlen], xlen)
    placed = [
        (replace(symbol, offset=section.address + symbol.offset), index, section.flags == CODE)
        for index, section in enumerate(sections, 1)
        for symbol in section.symbols
    ]
    content = bytes(record.size)
    for symbol, index, is_function in sorted(placed, key=lambda row: row[0].is_global):
        kind = (_GLOBAL * symbol.is_global | (_FUNCTION if is_function else _OBJECT), index)
        extent = (symbol.offset, symbol.size)
        content += record.pack(
            strings.add(symbol.name), *(kind + extent if xlen == 64 else extent + kind)
        )
    return Section(
        ".symtab",
        0,
        content,
        alignment=xlen // 8,
        type="SHT_SYMTAB",
        link=len(sections) + 2,
        info=1 + sum(not symbol.is_global for symbol, _, _ in placed),
        entry_size=record.size,
    )


def _section_header(section: Section, name: int, offset: int, xlen: int) -> bytes:
    type = ENUM_SH_TYPE_RISCV["SHT_NOBITS" if isinstance(section.content, int) else section.type]
    return _record(_SECTION_HEADER, xlen).pack(
        *(name, type, section.flags, section.address, offset, section.size),
        *(section.link, section.info, section.alignment, section.entry_size),
    )


def _program_header(section: Section, offset: int, xlen: int) -> bytes:
    flags = P_FLAGS.PF_R | {CODE: P_FLAGS.PF_X, DATA: P_FLAGS.PF_W}.get(section.flags, 0)
    extent = (offset, section.address, section.address, len(section.stored), section.size)
    fields = (flags, *extent) if xlen == 64 else (*extent, flags)
    return _record(_PROGRAM_HEADER[xlen], xlen).pack(ENUM_P_TYPE_BASE["PT_LOAD"], *fields, _PAGE)
