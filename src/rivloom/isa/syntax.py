"""How each kind of operand is spelt in GNU assembly, in both directions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache

from rivloom.errors import Error
from rivloom.isa.instruction import REGISTER_KINDS, Instruction, Kind, Operand
from rivloom.isa.registers import CSRS, REGISTER_NAMES, REGISTER_NUMBERS, ROUNDING_MODES, VType

Argument = int | str
"""An operand's value, or a label for an offset."""

FILES = {kind: {Kind.X: "x", Kind.F: "f"}.get(kind, "v") for kind in REGISTER_KINDS}

_ORDERINGS = {
    "".join(letter for bit, letter in enumerate("iorw") if value & 8 >> bit) or "0": value
    for value in range(16)
}
_VTYPES = {str(vtype): bits for bits in range(256) if (vtype := VType.decode(bits))}
_NAMED: dict[Kind, Mapping[str, int]] = {
    Kind.MASK: {", v0.t": 0, "": 1},
    Kind.ROUNDING: {f", {name}": mode for name, mode in ROUNDING_MODES.items()} | {"": 7},
    Kind.CSR: CSRS,
    Kind.VTYPE: _VTYPES,
    Kind.ORDERING: _ORDERINGS,
}
_SPELLINGS = {kind: {value: name for name, value in _NAMED[kind].items()} for kind in _NAMED}
_PATTERNS = {Kind.MASK: r"(?:,v0\.t)?", Kind.ROUNDING: r"(?:,\w+)?", Kind.VTYPE: r"[\w,]+"}
_ANY_OPERAND = r"[^,()]*"


def format_operand(kind: Kind, value: Argument) -> str:
    if isinstance(value, str):
        return value
    if kind in FILES:
        return REGISTER_NAMES[FILES[kind]][value]
    if kind is Kind.OFFSET:
        return f". {'-' if value < 0 else '+'} {abs(value)}"
    return _SPELLINGS.get(kind, {}).get(
        value, f", {value}" if kind is Kind.ROUNDING else str(value)
    )


def format_instruction(instruction: Instruction, values: Sequence[Argument]) -> str:
    spelt = {
        operand.name: format_operand(operand.kind, value)
        for operand, value in zip(instruction.operands, values, strict=True)
    }
    if instruction.exact and (at := instruction.position_of(Kind.ROUNDING)) is not None:
        name = instruction.operands[at].name
        spelt[name] = {", rne": "", "": ", dyn"}.get(spelt[name], spelt[name])
    return f"{instruction.mnemonic} {instruction.syntax.format_map(spelt)}".rstrip()


@cache
def template_pattern(syntax: str, kinds: tuple[tuple[str, Kind], ...] = ()) -> re.Pattern[str]:
    """Matches operands written to `syntax`, once their spaces are removed."""
    patterns = {name: _PATTERNS.get(kind, _ANY_OPERAND) for name, kind in kinds}
    parts = re.split(r"\{(\w+)\}", syntax.replace(" ", ""))
    parts[0::2] = map(re.escape, parts[0::2])
    parts[1::2] = (f"(?P<{name}>{patterns.get(name, _ANY_OPERAND)})" for name in parts[1::2])
    return re.compile("".join(parts))


def parse_operands(instruction: Instruction, text: str) -> tuple[Argument, ...] | None:
    """The operands' values, or None if the text has another shape than the instruction's."""
    kinds = tuple((operand.name, operand.kind) for operand in instruction.operands)
    found = template_pattern(instruction.syntax, kinds).fullmatch("".join(text.split()))
    if found is None:
        return None
    return tuple(
        _parse_operand(operand.kind, found[operand.name] or _when_omitted(instruction, operand))
        if operand.field.pieces
        else operand.field.bias
        for operand in instruction.operands
    )


def _when_omitted(instruction: Instruction, operand: Operand) -> str:
    if operand.kind is Kind.ROUNDING and instruction.exact:
        return ",rne"
    return "0" if f"{{{operand.name}}}(" in instruction.syntax else ""


def _parse_operand(kind: Kind, text: str) -> Argument:
    if kind in FILES:
        file, number = REGISTER_NUMBERS.get(text, ("", 0))
        if file != FILES[kind]:
            raise Error(f"{text!r} is not one of the {FILES[kind]} registers")
        return number
    if (named := _NAMED.get(kind, {}).get(text.replace(",", ", "))) is not None:
        return named
    if kind is not Kind.OFFSET or not text:
        return parse_integer(text.removeprefix(","))
    if re.fullmatch(r"\.?[-+]?(\d\w*)?", text):
        return parse_integer(text.removeprefix(".") or "0")
    return text


def parse_integer(text: str) -> int:
    try:
        return int(text, 0)
    except ValueError:
        raise Error(f"{text!r} is not a number or a known name") from None
