"""The instructions that one target has, chosen from descriptions by its ISA string."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from rivloom.errors import Error, suggestion
from rivloom.expr import DType
from rivloom.expr.dtypes import BF16, F16, F32, F64
from rivloom.isa.description import Description, built_in_description
from rivloom.isa.elaborate import operand_types
from rivloom.isa.instruction import VECTOR_KINDS, Instruction, Kind
from rivloom.isa.registers import VType

_ISA_STRING = re.compile(r"rv(32|64)([ig](?:_?[a-wy])*)((?:_?[xz][a-z0-9]+)(?:_[xz][a-z0-9]+)*)?")
_VERSION = re.compile(r"\d+p\d+")
_PASSED_OVER = re.compile(
    r"z(icntr|ihpm|icond|icbo[mz]|ihint\w+|icc\w+|ic64b|a64rs|awrs|imop|cmop|cb|fa|b[cs]|bk[bcx]"
    r"|k[nrst]\w*|vb[bc]|vk\w+)"
)
"""Standard extensions that a chip may have, and that nothing here describes or needs."""
_VECTOR_FLOATS = {F16: "zvfh", BF16: "zvfbfmin", F32: "zve32f", F64: "zve64d"}
_VECTOR_LENGTHS = {f"zvl{1 << power}b": 1 << power for power in range(5, 17)}
_SELECTORS = 0x707F
"""The opcode and funct3."""
ELEMENT_WIDTHS = (8, 16, 32, 64)


class MissingInstructionError(Error):
    """The target has no instruction, nor any known sequence, for something that must be done."""


@dataclass(frozen=True, eq=False)
class InstructionSet:
    name: str
    xlen: int
    extensions: frozenset[str]
    """In lower case, with everything implied."""
    description: Description
    subset: frozenset[str] | None = None
    """The only mnemonics that it has of the extensions' own, if it does not have them all."""
    least_vlen: int = 0
    """What its extensions demand. A Zvl names no instruction, so `extensions` omits it."""

    @cached_property
    def instructions(self) -> dict[str, Instruction]:
        available = self.extensions | {f"rv{self.xlen}"}
        return {
            each.mnemonic: each
            for each in (*self._borrowed(), *self.description.instructions)
            if each.needs <= available and (self.subset is None or each.mnemonic in self.subset)
        }

    def _borrowed(self) -> Iterator[Instruction]:
        """Instructions that an extension includes from another, which the target may lack."""
        for name in sorted(self.extensions & self.description.borrowed.keys()):
            for each in self.description.instructions:
                if each.mnemonic in self.description.borrowed[name]:
                    yield replace(each, needs=each.needs & {"rv32", "rv64"} | {name})

    def __getitem__(self, mnemonic: str) -> Instruction:
        if mnemonic not in self.instructions:
            raise MissingInstructionError(f"the target has no {mnemonic}")
        return self.instructions[mnemonic]

    @property
    def elen(self) -> int:
        """The widest vector element; 0 without a vector unit."""
        return 64 if "zve64x" in self.extensions else 32 if "zve32x" in self.extensions else 0

    @property
    def flen(self) -> int:
        return 64 if "d" in self.extensions else 32 if "f" in self.extensions else 0

    def types(self, instruction: Instruction, sew: int) -> tuple[DType, ...] | None:
        """The operands' types at this element width, or None if the target lacks one of them."""
        if (instruction, sew) not in self._known_types:
            self._known_types[instruction, sew] = self._types(instruction, sew)
        return self._known_types[instruction, sew]

    def types_under(
        self, instruction: Instruction, vtype: VType | None
    ) -> tuple[DType, ...] | None:
        """As `types`. Without a `vtype`, they are those at the least width."""
        return self.types(instruction, vtype.sew if vtype else 8)

    @cached_property
    def _known_types(self) -> dict[tuple[Instruction, int], tuple[DType, ...] | None]:
        return {}

    def _types(self, instruction: Instruction, sew: int) -> tuple[DType, ...] | None:
        types = operand_types(instruction, self.xlen, sew if instruction.uses_sew else 8)
        if sew in instruction.needs_at:
            return types if instruction.needs_at[sew] <= self.extensions else None
        for operand, dtype in zip(instruction.operands, types or (), strict=False):
            in_lanes = operand.kind in VECTOR_KINDS or (
                operand.kind is Kind.F and instruction.is_vector
            )
            if in_lanes and not self._holds_in_vectors(dtype):
                return None
        return types

    def _holds_in_vectors(self, dtype: DType) -> bool:
        if dtype.is_float:
            return _VECTOR_FLOATS.get(dtype) in self.extensions
        return dtype.bits <= self.elen

    def identify(self, word: int) -> Instruction | None:
        """The instruction that a word encodes, if the target has it."""
        if (key := word & _SELECTORS) not in self._candidates:
            self._candidates[key] = [
                each
                for each in self._most_specific_first
                if not (key ^ each.encoding.match) & each.encoding.mask & _SELECTORS
            ]
        for each in self._candidates[key]:
            if each.matches(word):
                return each
        return None

    @cached_property
    def _candidates(self) -> dict[int, list[Instruction]]:
        return {}

    @cached_property
    def _most_specific_first(self) -> list[Instruction]:
        """Where one encoding is a special case of another, it comes first."""
        return sorted(self.instructions.values(), key=lambda each: -each.encoding.mask.bit_count())


def element_widths(instruction: Instruction) -> tuple[int, ...]:
    """Those at which its behaviour may differ. One stands for all if it does not use SEW."""
    return ELEMENT_WIDTHS if instruction.uses_sew else ELEMENT_WIDTHS[:1]


@cache
def instruction_set(
    isa: str, description: Description | None = None, more: frozenset[str] = frozenset()
) -> InstructionSet:
    """The instructions named by a string such as `rv64gcv_zba`, and by `more` extensions."""
    description = description or built_in_description()
    parsed = _ISA_STRING.fullmatch(_VERSION.sub("", isa.lower()))
    if parsed is None:
        raise Error(f"{isa!r} is not an ISA string such as rv32imf or rv64gcv_zba")
    pending = [*parsed[2].replace("_", ""), *filter(None, (parsed[3] or "").split("_")), *more]
    lengths = [_VECTOR_LENGTHS[name] for name in pending if name in _VECTOR_LENGTHS]
    pending = [name for name in pending if name not in _VECTOR_LENGTHS]
    pending = [n for n in pending if n in description.extensions or not _PASSED_OVER.fullmatch(n)]
    extensions: set[str] = set()
    while pending:
        if (name := pending.pop()) not in description.extensions:
            hint = suggestion(name, description.extensions)
            raise Error(f"no description defines the extension {name!r} of {isa}. {hint}")
        extensions.add(name)
        pending += description.extensions[name] - extensions
    if lengths and "zve32x" not in extensions:
        raise Error(f"{isa} gives a vector length but no vectors. Add v or a zve extension")
    chosen = InstructionSet(isa.lower(), int(parsed[1]), frozenset(extensions), description)
    return replace(chosen, least_vlen=max(128 if "v" in extensions else 0, chosen.elen, *lengths))
