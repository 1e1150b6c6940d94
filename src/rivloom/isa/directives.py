"""Reads assembly text into sections of pieces, obeying its directives. None has an address yet."""

from __future__ import annotations

import re
import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rivloom.errors import Error, suggestion
from rivloom.isa.arithmetic import Symbols, Value, evaluate
from rivloom.isa.expansion import Expander
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.linker import Line
from rivloom.isa.source import SYMBOL, Statement, statements, strings

Content = list[Line] | bytes

_INTEGERS = {".byte": 1, ".half": 2, ".short": 2, ".2byte": 2, ".word": 4, ".long": 4}
_INTEGERS |= {".4byte": 4, ".dword": 8, ".quad": 8, ".8byte": 8}
_FLOATS = {".float": "<f", ".double": "<d"}
_FOR_LINKERS = re.compile(
    r"\.(globa?l|local|weak|hidden|protected|extern|type|size|file|loc|ident|attribute"
    r"|variant_cc|addrsig|addrsig_sym|cfi_\w+)"
)
"""Directives that change no byte of a program that stands alone."""
_PASSIVE_OPTIONS = ("relax", "norelax", "pic", "nopic", "arch")
_UNLOADED = (".note", ".comment", ".debug")
_MAX_SPACE = 1 << 28


class _UnplacedError(Exception):
    """A value depends on an address, or on a symbol that is yet to be defined."""


@dataclass(eq=False)
class Piece:
    line: int
    index: int
    """Its place in the text, which decides what `1b` or a redefined symbol means to it."""
    content: Content = b""
    make: Callable[[Symbols], Content] | None = None
    """Gives the content, if that depends on addresses."""
    label: str = ""
    alignment: int = 1
    fill: int | None = None
    most_padding: int = _MAX_SPACE
    address: int = 0
    size: int = 0


@dataclass
class Section:
    is_code: bool
    is_loaded: bool = True
    pieces: list[Piece] = field(default_factory=list)


@dataclass(frozen=True)
class Definition:
    piece: Piece
    meaning: int | str | None
    """A constant, an expression that needs addresses, or None for a label."""


class Source:
    """A file's sections and symbols, and the faults found in it."""

    def __init__(self, text: str, isa: InstructionSet) -> None:
        self._isa = isa
        self._section = Section(is_code=True)
        self.sections = {".text": self._section}
        self.definitions: dict[str, list[Definition]] = defaultdict(list)
        self.faults: list[tuple[int, str]] = []
        self._compress = [False]
        self._constants = Symbols(self._constant, isa.xlen)
        for index, statement in enumerate(statements(text)):
            self._piece = Piece(statement.line, index)
            self._section.pieces.append(self._piece)
            try:
                self._read(statement)
            except Error as error:
                self.faults.append((statement.line, str(error)))

    def definition(self, name: str, user: Piece) -> Definition | None:
        """The last one before `user`, or else the first after it."""
        direction = name[-1] if name[0].isdigit() else ""
        known = self.definitions.get(name.removesuffix(direction), [])
        at = bisect_left(known, user.index, key=lambda each: each.piece.index)
        before, after = known[max(at - 1, 0) : at], known[at : at + 1]
        return next(iter({"b": before, "f": after}.get(direction, before + after)), None)

    def _constant(self, name: str) -> Value:
        found = self.definition(name, self._piece)
        if found is None or not isinstance(found.meaning, int):
            raise _UnplacedError
        return Value(found.meaning)

    def _read(self, statement: Statement) -> None:
        name, operands = statement.name, statement.operands
        if name == ":":
            self._label(operands)
        elif name in _DIRECTIVES:
            _DIRECTIVES[name](self, name, operands)
        elif name == ".insn" or not name.startswith("."):
            isa, compress = self._isa, self._compress[-1]
            self._emit(
                lambda symbols: Expander(
                    isa, symbols, compress, is_placed=symbols is not self._constants
                ).expand(name, operands)
            )
        elif self._section.is_loaded and not _FOR_LINKERS.fullmatch(name):
            raise Error(f"unknown directive {name}. {suggestion(name, _DIRECTIVES)}")

    def _emit(self, make: Callable[[Symbols], Content]) -> None:
        try:
            self._piece.content = make(self._constants)
        except _UnplacedError:
            self._piece.make = make

    def _label(self, name: str) -> None:
        if not name.isdigit():
            if name in self.definitions:
                raise Error(f"the label {name} is defined twice")
            self._piece.label = name
        self.definitions[name].append(Definition(self._piece, None))

    def _assign(self, directive: str, operands: str) -> None:
        name, comma, text = (part.strip() for part in operands.partition(","))
        if not comma or name == "." or not re.fullmatch(SYMBOL, name):
            raise Error(f"expected {directive} NAME, VALUE")
        if any(each.meaning is None for each in self.definitions.get(name, ())[:1]):
            raise Error(f"{name} is already a label")
        try:
            meaning: int | str = evaluate(text, self._constants).number
        except _UnplacedError:
            meaning = text
        self.definitions[name].append(Definition(self._piece, meaning))

    def _switch(self, directive: str, operands: str) -> None:
        name, flags, *_ = *(part.strip(' \t"') for part in operands.split(",")), ""
        if directive != ".section":
            name, flags = directive, ""
        if not name:
            raise Error("expected .section NAME")
        is_code = "x" in flags or name.startswith(".text")
        new = Section(is_code, is_loaded="a" in flags or not name.startswith(_UNLOADED))
        self._section = self.sections.setdefault(name, new)

    def _option(self, directive: str, operands: str) -> None:
        option, *changes = (part.strip() for part in operands.lower().split(","))
        if option == "push":
            self._compress.append(self._compress[-1])
        elif option == "pop":
            if len(self._compress) == 1:
                raise Error(".option pop has no .option push")
            self._compress.pop()
        elif option in ("rvc", "norvc"):
            self._compress[-1] = option == "rvc"
        elif option not in _PASSIVE_OPTIONS:
            known = ("push", "pop", "rvc", "norvc", *_PASSIVE_OPTIONS)
            raise Error(f"unknown option {option!r}. {suggestion(option, known)}")
        for change in changes:
            if change[1:] in ("c", "zca"):
                self._compress[-1] = change[0] == "+"

    def _numbers(self, directive: str, operands: str) -> list[int | None]:
        """Operands that the layout depends on, and so cannot depend on it."""
        texts = [text.strip() for text in operands.split(",")]
        try:
            return [evaluate(t, self._constants).number if t else None for t in [*texts, "", ""]]
        except _UnplacedError:
            raise Error(f"{directive} takes only constants that are defined before it") from None

    def _align(self, directive: str, operands: str) -> None:
        amount, fill, most, *_ = self._numbers(directive, operands)
        if amount is not None and directive != ".balign":
            amount = 1 << amount if 0 <= amount < 32 else None
        if amount is None or not 0 <= amount <= _MAX_SPACE or amount.bit_count() > 1:
            raise Error(f"{directive} must align to a power of two, up to {_MAX_SPACE:,} bytes")
        self._piece.alignment, self._piece.fill = amount or 1, fill
        self._piece.most_padding = most or _MAX_SPACE

    def _space(self, directive: str, operands: str) -> None:
        count, fill, *_ = self._numbers(directive, operands)
        if count is None or not 0 <= count <= _MAX_SPACE:
            raise Error(f"{directive} takes a size from 0 to {_MAX_SPACE:,} bytes")
        self._piece.content = bytes([(fill or 0) & 0xFF]) * count

    def _integers(self, directive: str, operands: str) -> None:
        self._emit(partial(_integer_bytes, operands.split(","), _INTEGERS[directive]))

    def _floats(self, directive: str, operands: str) -> None:
        try:
            numbers = [struct.pack(_FLOATS[directive], float(t)) for t in operands.split(",")]
        except (ValueError, OverflowError):
            raise Error(f"{directive} cannot hold {operands!r}") from None
        self._piece.content = b"".join(numbers)

    def _strings(self, directive: str, operands: str) -> None:
        end = b"" if directive == ".ascii" else b"\0"
        self._piece.content = b"".join(text + end for text in strings(operands))


def _integer_bytes(texts: list[str], size: int, symbols: Symbols) -> bytes:
    content, limit = bytearray(), 1 << 8 * size
    for position, text in enumerate(texts):
        value = evaluate(text, _moved(symbols, position * size)).number
        if not -limit // 2 <= value < limit:
            raise Error(f"{value:#x} does not fit in {8 * size} bits")
        content += (value % limit).to_bytes(size, "little")
    return bytes(content)


def _moved(symbols: Symbols, distance: int) -> Symbols:
    """In a list of data, `.` is the address of each entry in turn."""

    def value_of(name: str) -> Value:
        value = symbols.value_of(name)
        return Value(value.number + distance, True) if name == "." else value

    return Symbols(value_of, symbols.xlen, symbols.distances)


_DIRECTIVES: dict[str, Callable[[Source, str, str], None]] = {
    **dict.fromkeys((".section", ".text", ".data", ".rodata", ".bss"), Source._switch),
    **dict.fromkeys((".equ", ".set"), Source._assign),
    **dict.fromkeys((".balign", ".align", ".p2align"), Source._align),
    **dict.fromkeys((".zero", ".space", ".skip"), Source._space),
    **dict.fromkeys((".ascii", ".asciz", ".string"), Source._strings),
    **dict.fromkeys(_INTEGERS, Source._integers),
    **dict.fromkeys(_FLOATS, Source._floats),
    ".option": Source._option,
}
