"""Reads an ELF executable, and puts it into a simulated machine."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.output.content import Content
from rivloom.sim.machine import Machine
from rivloom.targets import Target


@dataclass(frozen=True)
class Segment:
    address: int
    size: int
    content: Array
    """The file's own bytes, not a copy. The rest of `size` is zeros."""
    flags: int


@dataclass(frozen=True)
class Executable:
    name: str
    xlen: int
    entry: int
    segments: tuple[Segment, ...]
    symbols: dict[str, range]
    """The addresses that each covers."""

    def symbol(self, name: str) -> range:
        if name not in self.symbols:
            raise Error(f"{self.name} has no symbol {name}. Compile the model again.")
        return self.symbols[name]

    def content_of(self, name: str) -> Array:
        """The bytes that the file gives a symbol."""
        span = self.symbol(name)
        for segment in self.segments:
            if 0 <= span.start - segment.address < segment.size:
                return segment.content[span.start - segment.address :][: len(span)]
        return np.zeros(0, np.uint8)


def read_executable(name: str, content: Content) -> Executable:
    try:
        elf = ELFFile(content.open())
        segments = []
        for header in elf.iter_segments("PT_LOAD"):
            stored = np.frombuffer(content.view(header["p_offset"], header["p_filesz"]), np.uint8)
            if not len(stored) == header["p_filesz"] <= header["p_memsz"]:
                raise ELFError("a segment is cut short")
            segments.append(
                Segment(header["p_vaddr"], header["p_memsz"], stored, header["p_flags"])
            )
        symbols = {
            symbol.name: range(symbol["st_value"], symbol["st_value"] + symbol["st_size"])
            for table in elf.iter_sections()
            if isinstance(table, SymbolTableSection)
            for symbol in table.iter_symbols()
        }
    except ELFError as error:
        raise Error(f"{name} is truncated, or is not an ELF file ({error})") from None
    return Executable(name, elf.elfclass, elf["e_entry"], tuple(segments), symbols)


def boot(executable: Executable, target: Target) -> Machine:
    """A machine that is about to run the first instruction."""
    if executable.xlen != target.xlen:
        raise Error(f"{executable.name} is for RV{executable.xlen}, but {target.name} is not")
    machine = Machine(target)
    for segment in executable.segments:
        content, writable = segment.content, bool(segment.flags & P_FLAGS.PF_W)
        if writable or len(content) < segment.size:
            content = np.zeros(segment.size, np.uint8)
            content[: len(segment.content)] = segment.content
        is_code = bool(segment.flags & P_FLAGS.PF_X)
        machine.map(segment.address, content, writable=writable, executable=is_code)
    machine.registers.pc = executable.entry
    return machine
