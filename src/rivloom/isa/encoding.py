"""Bit patterns: where an instruction's fixed bits and operand fields lie in its word."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property

_FIELD = re.compile(r"([A-Za-z_]\w*)(?:\[([\d:|]+)\]|')?")
_USUAL_WIDTHS = {"vm": 1, "rm": 3}
_REGISTER_WIDTH = 5
_PRIMED_WIDTH, _FIRST_PRIMED = 3, 8


@dataclass(frozen=True)
class Piece:
    """A run of an operand's bits that lie together in the word."""

    word_bit: int
    value_bit: int
    width: int


@dataclass(frozen=True)
class Field:
    """An operand's place in the word. With no pieces, the operand is always `bias`."""

    pieces: tuple[Piece, ...]
    signed: bool = False
    bias: int = 0
    reserved: tuple[int, ...] = ()
    """Values that make the word another instruction, or none."""
    extends_to: int = 0
    """If set, a signed field is spelt as an unsigned number of this many bits, as `c.lui`'s is."""

    @cached_property
    def width(self) -> int:
        return max((piece.value_bit + piece.width for piece in self.pieces), default=0)

    @cached_property
    def values(self) -> range:
        """The span of what the field `holds`. Low bits that it omits are zero."""
        step = 1 << min((piece.value_bit for piece in self.pieces), default=0)
        if self.extends_to:
            return range(0, 1 << self.extends_to, step)
        low = self.bias - (1 << self.width - 1 if self.signed else 0)
        return range(low, low + (1 << self.width), step)

    @cached_property
    def _runs(self) -> tuple[tuple[int, int, int], ...]:
        """Each piece's place in the word, its place in the value, and a mask of its width."""
        return tuple((p.word_bit, p.value_bit, (1 << p.width) - 1) for p in self.pieces)

    def holds(self, value: int) -> bool:
        fits = (
            self.extract(self.insert(value)) == value if self.extends_to else value in self.values
        )
        return fits and value not in self.reserved

    def insert(self, value: int) -> int:
        word = 0
        for word_bit, value_bit, mask in self._runs:
            word |= (value - self.bias >> value_bit & mask) << word_bit
        return word

    def extract(self, word: int) -> int:
        value = 0
        for word_bit, value_bit, mask in self._runs:
            value |= (word >> word_bit & mask) << value_bit
        if self.signed and value >> self.width - 1:
            value += (self.extends_to and 1 << self.extends_to) - (1 << self.width)
        return value + self.bias


@dataclass(frozen=True)
class Encoding:
    bits: int
    mask: int
    """Which bits are fixed."""
    match: int
    """Their values."""
    fields: dict[str, tuple[Piece, ...]]
    primed: frozenset[str] = frozenset()
    """The fields, such as `rd'`, whose three bits name registers 8 to 15."""

    def field(self, name: str, signed: bool) -> Field:
        if name not in self.fields:
            raise ValueError(f"operand {name} is not in the encoding")
        return Field(self.fields[name], signed, _FIRST_PRIMED if name in self.primed else 0)


def parse_encoding(text: str) -> Encoding:
    """Read a pattern such as `imm[12|10:5] rs2 rs1 000 imm[4:1|11] 1100011`, highest bit first.

    A field without bit numbers is five bits wide, except `vm` (one), and `rm` and a
    primed register such as `rd'` (three).
    """
    position = mask = match = 0
    fields: dict[str, list[Piece]] = defaultdict(list)
    for token in reversed(text.split()):
        if not token.strip("01"):
            mask |= (1 << len(token)) - 1 << position
            match |= int(token, 2) << position
            position += len(token)
            continue
        name, pieces = _field_at(token, position)
        fields[name] += pieces
        position = pieces[-1].word_bit + pieces[-1].width
    if position not in (16, 32):
        raise ValueError(f"the encoding has {position} bits, not 16 or 32")
    primed = frozenset(token[:-1] for token in text.split() if token.endswith("'"))
    return Encoding(position, mask, match, {name: tuple(fields[name]) for name in fields}, primed)


@cache
def _field_at(token: str, position: int) -> tuple[str, tuple[Piece, ...]]:
    """The name and pieces of a field whose lowest bit in the word is at `position`."""
    parsed = _FIELD.fullmatch(token)
    if parsed is None:
        raise ValueError(f"{token!r} in the encoding is neither bits nor a field")
    usual = _PRIMED_WIDTH if token.endswith("'") else _USUAL_WIDTHS.get(token, _REGISTER_WIDTH)
    name, runs = parsed.groups(f"{usual - 1}:0")
    pieces = []
    for run in reversed(runs.split("|")):
        high, _, low = run.partition(":")
        piece = Piece(position, int(low or high), int(high) - int(low or high) + 1)
        if piece.width < 1:
            raise ValueError(f"{token!r} must name its higher bit first")
        pieces.append(piece)
        position += piece.width
    return name, tuple(pieces)
