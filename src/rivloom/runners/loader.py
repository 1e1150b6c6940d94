"""Reads a static ELF executable, and puts it into a simulated machine."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.output.content import Content
from rivloom.sim.machine import Machine
from rivloom.targets import Target

_PIE_BASE = 0x40_0000


@dataclass(frozen=True)
class Segment:
    address: int
    load_address: int
    """Where a bare-metal loader puts it. Start-up code copies it from there, if it must."""
    size: int
    content: Array
    """The file's own bytes, not a copy. The rest of `size` is zeros."""
    writable: bool
    executable: bool


@dataclass(frozen=True)
class Executable:
    name: str
    xlen: int
    entry: int
    segments: tuple[Segment, ...]
    program_headers: tuple[int, int, int]
    """Their address, or 0 if they are not loaded, the size of each, and their number."""
    symbols: dict[str, range]
    """The addresses that each covers."""
    functions: tuple[tuple[range, str], ...]
    """In the order of their addresses. A bare label outside any function counts as one."""

    def symbol(self, name: str) -> range:
        if name not in self.symbols:
            raise Error(f"{self.name} has no symbol {name}. Compile the model again.")
        return self.symbols[name]

    def content_of(self, name: str) -> Array:
        """The bytes that the file gives a symbol."""
        return self.content_at(self.symbol(name))

    def content_at(self, span: range) -> Array:
        for segment in self.segments:
            if 0 <= span.start - segment.address < segment.size:
                return segment.content[span.start - segment.address :][: len(span)]
        return np.zeros(0, np.uint8)

    def function_at(self, address: int) -> tuple[str, int] | None:
        """Its name, and how far into it the address lies."""
        at = bisect_right(self.functions, address, key=lambda function: function[0].start)
        span, name = self.functions[at - 1] if at else (range(0), "")
        return (name, address - span.start) if address in span else None


def read_executable(name: str, content: Content) -> Executable:
    try:
        elf = ELFFile(content.open())
        if problem := _unsuitable(elf):
            raise Error(f"{name} {problem}")
        executable = _read(name, elf, content)
    except Error:
        raise
    except Exception as error:  # on a damaged file, pyelftools fails in many ways
        raise Error(f"{name} is truncated, or is not an ELF file ({error})") from None
    entry = executable.entry
    if entry % 2 or not any(0 <= entry - at.address < at.size for at in executable.segments):
        raise Error(f"{name} is damaged: there is no instruction at its entry point, {entry:#x}")
    return executable


def _unsuitable(elf: ELFFile) -> str | None:
    if elf["e_machine"] != "EM_RISCV" or not elf.little_endian:
        return f"is for {elf.get_machine_arch()}, not little-endian RISC-V"
    if elf["e_type"] not in ("ET_EXEC", "ET_DYN"):
        return "is not an executable. Link it first."
    dynamic: Any = next(elf.iter_segments("PT_DYNAMIC"), None)
    if list(elf.iter_segments("PT_INTERP")) or (dynamic and list(dynamic.iter_tags("DT_NEEDED"))):
        return "is dynamically linked. Link it with -static."
    if elf["e_type"] == "ET_DYN" and not elf["e_entry"]:
        return "is a shared library, not a static executable"
    return None


def _read(name: str, elf: ELFFile, content: Content) -> Executable:
    base = _PIE_BASE if elf["e_type"] == "ET_DYN" else 0  # such a program relocates itself
    headers = [header for header in elf.iter_segments("PT_LOAD") if header["p_memsz"]]
    segments = tuple(_segment(header, content, base, elf.elfclass) for header in headers)
    table = [
        base + header["p_vaddr"] + elf["e_phoff"] - header["p_offset"]
        for header in headers
        if 0 <= elf["e_phoff"] - header["p_offset"] < header["p_filesz"]
    ]
    tables: Any = elf.iter_sections("SHT_SYMTAB")
    symbols = [
        (range(start := base + each["st_value"], start + each["st_size"]), each.name)
        for symbol_table in tables
        for each in symbol_table.iter_symbols()
        if each["st_info"]["type"] in ("STT_FUNC", "STT_OBJECT", "STT_NOTYPE")
        and each["st_shndx"] != "SHN_UNDEF"
        and not each.name.startswith(("$", ".L"))
    ]
    return Executable(
        *(name, elf.elfclass, base + elf["e_entry"], segments),
        program_headers=(table[0] if table else 0, elf["e_phentsize"], elf["e_phnum"]),
        symbols={name: span for span, name in symbols},
        functions=_functions(symbols, segments),
    )


def _segment(header: Any, content: Content, base: int, xlen: int) -> Segment:
    stored = np.frombuffer(content.view(header["p_offset"], header["p_filesz"]), np.uint8)
    addresses, size = (base + header["p_vaddr"], base + header["p_paddr"]), header["p_memsz"]
    if not len(stored) == header["p_filesz"] <= size:
        raise ValueError("a segment is cut short")
    if max(addresses) + size > 1 << xlen:
        raise ValueError("a segment runs past the end of the address space")
    writable, executable = (bool(header["p_flags"] & bit) for bit in (P_FLAGS.PF_W, P_FLAGS.PF_X))
    return Segment(addresses[0], addresses[1], size, stored, writable, executable)


def _functions(
    symbols: Sequence[tuple[range, str]], segments: Sequence[Segment]
) -> tuple[tuple[range, str], ...]:
    code = [range(at.address, at.address + at.size) for at in segments if at.executable]
    functions, covered = [], 0
    for span, name in sorted(symbols, key=lambda symbol: (symbol[0].start, -symbol[0].stop)):
        segment = next((each for each in code if span.start in each), None)
        if name and segment and span.start >= covered:
            functions.append((span or range(span.start, segment.stop), name))
            covered = max(span.stop, span.start + 1)
    return tuple(functions)


def boot(executable: Executable, target: Target) -> Machine:
    """A machine that has the segments and no other memory, about to run the first instruction."""
    if executable.xlen != target.xlen:
        raise Error(f"{executable.name} is for RV{executable.xlen}, but {target.name} is not")
    machine = Machine(target)
    for at in executable.segments:
        content = at.content
        if at.writable or len(content) < at.size:
            content = np.zeros(at.size, np.uint8)
            content[: len(at.content)] = at.content
        machine.map(at.address, content, writable=at.writable, executable=at.executable)
    machine.registers.pc = executable.entry
    return machine
