"""The disassembler: machine code back to instructions and text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from rivloom.isa.instruction import Instruction
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.syntax import format_instruction


@dataclass(frozen=True)
class Decoded:
    word: int
    instruction: Instruction | None
    """None if the word is no instruction of the target's."""
    values: tuple[int, ...]

    @property
    def size(self) -> int:
        return size_of(self.word)

    def __str__(self) -> str:
        if self.instruction is None:
            return f".insn {self.size}, {self.word:#0{2 + 2 * self.size}x}"
        return format_instruction(self.instruction, self.values)


def size_of(word: int) -> int:
    """The length of an instruction in bytes, which its lowest two bits tell."""
    return 4 if word & 3 == 3 else 2


@lru_cache(maxsize=1 << 16)
def decode(word: int, isa: InstructionSet) -> Decoded:
    instruction = isa.identify(word)
    return Decoded(word, instruction, instruction.decode(word) if instruction else ())


def disassemble(code: bytes, isa: InstructionSet) -> Iterator[tuple[int, Decoded]]:
    """Each instruction with its offset."""
    offset = 0
    while offset < len(code):
        size = size_of(code[offset])
        word = int.from_bytes(code[offset : offset + size], "little")
        yield offset, decode(word, isa)
        offset += size
