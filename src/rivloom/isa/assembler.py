"""The assembler: from text, or straight from the compiler's listing, to machine code."""

from __future__ import annotations

from functools import partial

from rivloom.errors import Error, suggestion
from rivloom.isa.arithmetic import Symbols, Value, evaluate
from rivloom.isa.directives import Content, Definition, Piece, Section, Source
from rivloom.isa.expansion import encode
from rivloom.isa.immediates import immediate_steps
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.linker import Assembly, Item, Label, Line, length_of, link

__all__ = ["Assembly", "Item", "Label", "Line", "assemble", "immediate_steps", "link"]

_FAULTS_SHOWN = 20
_MAX_DEFINITION_DEPTH = 32


def assemble(text: str, isa: InstructionSet, file: str = "", base: int = 0) -> Assembly:
    """An image to load at `base`: the code sections, and then the others."""
    source = Source(text, isa)
    layout = _Layout(source, isa, base)
    if faults := sorted(source.faults + layout.settle()):
        where = f"{file}:" if file else "line "
        shown = [f"{where}{line}: {message}" for line, message in faults[:_FAULTS_SHOWN]]
        more = [f"and {len(faults) - len(shown)} more"] if len(faults) > len(shown) else []
        raise Error("\n".join(shown + more))
    return layout.assembly()


def _length(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else length_of(content)


class _Layout:
    """Gives each piece an address. Pieces only ever grow, so the addresses settle."""

    def __init__(self, source: Source, isa: InstructionSet, base: int) -> None:
        self._source, self._isa, self._base = source, isa, base
        loaded = [section for section in source.sections.values() if section.is_loaded]
        self._sections = sorted(loaded, key=lambda section: not section.is_code)
        self._distances: dict[int, int] = {}
        self._values: dict[Piece, Value] = {}

    def settle(self) -> list[tuple[int, str]]:
        """Returns the faults that remain at the final addresses."""
        pieces = [piece for section in self._sections for piece in section.pieces]
        dependent = [piece for piece in pieces if piece.make]
        for piece in pieces:
            piece.size = _length(piece.content)
        while True:
            self._place()
            faults = self._remake(dependent)
            if faults and self._distances:  # a %pcrel_lo may come before its %pcrel_hi
                faults = self._remake(dependent)
            grown = [piece for piece in dependent if _length(piece.content) > piece.size]
            if not grown:
                return faults
            for piece in grown:
                piece.size = _length(piece.content)

    def _place(self) -> None:
        self._distances.clear()
        self._values.clear()
        address = self._base
        for section in self._sections:
            address += -address % max((piece.alignment for piece in section.pieces), default=1)
            for piece in section.pieces:
                if piece.alignment > 1:
                    padding = -address % piece.alignment
                    piece.size = padding if padding <= piece.most_padding else 0
                piece.address = address
                address += piece.size

    def _remake(self, pieces: list[Piece]) -> list[tuple[int, str]]:
        faults = []
        for piece in pieces:
            assert piece.make is not None
            try:
                piece.content = piece.make(self._symbols(piece, 0))
            except Error as error:
                faults.append((piece.line, str(error)))
        return faults

    def _symbols(self, user: Piece, depth: int) -> Symbols:
        return Symbols(partial(self._value_of, user, depth), self._isa.xlen, self._distances)

    def _value_of(self, user: Piece, depth: int, name: str) -> Value:
        found = Definition(user, None) if name == "." else self._source.definition(name, user)
        if found is None:
            known = [other for other in self._source.definitions if not other.isdigit()]
            raise Error(f"{name} is not defined. {suggestion(name, known)}".rstrip())
        if found.meaning is None:
            return Value(found.piece.address, is_address=True)
        if isinstance(found.meaning, int):
            return Value(found.meaning)
        if depth > _MAX_DEFINITION_DEPTH:
            raise Error(f"{name} is defined in terms of itself")
        if found.piece not in self._values:
            symbols = self._symbols(found.piece, depth + 1)
            self._values[found.piece] = evaluate(found.meaning, symbols)
        return self._values[found.piece]

    def assembly(self) -> Assembly:
        code, labels = bytearray(), {}
        items: list[Item] = []
        for section in self._sections:
            for piece in section.pieces:
                if piece.size:
                    code += bytes(piece.address - self._base - len(code))
                if piece.label:
                    labels[piece.label] = piece.address - self._base
                    items.append(Label(piece.label))
                for content in (piece.content, *self._padding(piece, section)):
                    if isinstance(content, bytes):
                        code += content
                    else:
                        code += b"".join(map(encode, content))
                        items += content
        return Assembly(bytes(code), labels, tuple(items))

    def _padding(self, piece: Piece, section: Section) -> list[Content]:
        """Code may run through its padding, so that is made of instructions that do nothing."""
        size = piece.size - _length(piece.content)
        if not size or piece.fill is not None or (piece.alignment > 1 and not section.is_code):
            return [bytes([(piece.fill or 0) & 0xFF]) * size]
        half = b""
        if size & 2:
            is_compressed = any(each.size == 2 for each in self._isa.instructions.values())
            half = assemble("c.nop", self._isa).code if is_compressed else bytes(2)
        return [bytes(size & 1) + half, [Line(self._isa["addi"], (0, 0, 0))] * (size // 4)]
