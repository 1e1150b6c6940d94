"""How each kind of operand is spelt in GNU assembly, in both directions."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache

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
_OTHER_CSRS = {
    name: first + step
    for first, names in {
        0x100: "sstatus",
        0x104: "sie stvec scounteren",
        0x140: "sscratch sepc scause stval sip",
        0x180: "satp",
        0x301: "misa medeleg mideleg mie mtvec mcounteren",
        0x320: "mcountinhibit",
        0x340: "mscratch mepc mcause mtval mip",
        0x3A0: "pmpcfg0",
        0x3B0: "pmpaddr0",
        0xB80: "mcycleh",
        0xB82: "minstreth",
        0xF11: "mvendorid marchid mimpid",
    }.items()
    for step, name in enumerate(names.split())
}
"""Those that start-up code names, though the simulator has no use for them."""
_NAMED: dict[Kind, Mapping[str, int]] = {
    Kind.MASK: {", v0.t": 0, "": 1},
    Kind.ROUNDING: {f", {name}": mode for name, mode in ROUNDING_MODES.items()} | {"": 7},
    Kind.CSR: CSRS | _OTHER_CSRS,
    Kind.VTYPE: _VTYPES,
    Kind.ORDERING: _ORDERINGS,
}
_SPELLINGS = {kind: {value: name for name, value in _NAMED[kind].items()} for kind in _NAMED}
_PATTERNS = {
    **dict.fromkeys(FILES, r"\w+"),
    Kind.MASK: r"(?:, ?v0\.t)?",
    Kind.ROUNDING: r"(?:, ?\w+)?",
    Kind.VTYPE: r".+?",
}
_ANY_OPERAND = r"[^,]*?"
_VTYPE = re.compile(r"(e\d+)(, mf?\d)?(, t[au])?(, m[au])?")


@lru_cache(maxsize=1 << 14, typed=True)
def _format_operand(kind: Kind, value: Argument) -> str:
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
        operand.name: _format_operand(operand.kind, value)
        for operand, value in zip(instruction.operands, values, strict=True)
    }
    if instruction.exact and (at := instruction.position_of(Kind.ROUNDING)) is not None:
        name = instruction.operands[at].name
        spelt[name] = {", rne": "", "": ", dyn"}.get(spelt[name], spelt[name])
    return f"{instruction.mnemonic} {instruction.syntax.format_map(spelt)}".rstrip()


def match_operands(
    syntax: str, kinds: tuple[tuple[str, Kind], ...], text: str
) -> dict[str, str] | None:
    """The text of each of the syntax's placeholders, or None if `text` has another shape."""
    found = _pattern(syntax, kinds).fullmatch(" ".join(text.split()))
    if found is None:
        return None
    texts = {name: written.strip() for name, written in found.groupdict().items()}
    return {name: texts[name] or ("0" if f"{{{name}}}(" in syntax else "") for name in texts}


@cache
def _pattern(syntax: str, kinds: tuple[tuple[str, Kind], ...]) -> re.Pattern[str]:
    patterns = {name: _PATTERNS.get(kind, _ANY_OPERAND) for name, kind in kinds}
    parts, seen = [], set()
    for name, literal in re.findall(r"\{(\w+)\}|(\w+|\S)", syntax):
        if name in seen:
            parts.append(f"(?P={name})")
        elif name:
            parts.append(f"(?P<{name}>{patterns.get(name, _ANY_OPERAND)})")
            seen.add(name)
        elif register := REGISTER_NUMBERS.get(literal):
            synonyms = (other for other, same in REGISTER_NUMBERS.items() if same == register)
            parts.append(f"(?:{'|'.join(synonyms)})")
        else:
            parts.append(re.escape(literal))
    return re.compile(" ?".join(parts), re.IGNORECASE)


def parse_operands(
    instruction: Instruction, text: str, number: Callable[[Kind, str], int]
) -> tuple[int, ...] | None:
    """The operands' values, or None if the text has another shape than the instruction's.

    `number` gives the value of whatever is not a name from the architecture.
    """
    kinds = tuple((operand.name, operand.kind) for operand in instruction.operands)
    texts = match_operands(instruction.syntax, kinds, text)
    if texts is None:
        return None
    return tuple(
        _parse_operand(instruction, operand, texts[operand.name], number)
        if operand.field.pieces
        else operand.field.bias
        for operand in instruction.operands
    )


def _parse_operand(
    instruction: Instruction, operand: Operand, text: str, number: Callable[[Kind, str], int]
) -> int:
    kind, name = operand.kind, re.sub(" ?, ?", ", ", text.lower())
    if kind in FILES:
        file, register = REGISTER_NUMBERS.get(name, ("", 0))
        if file != FILES[kind]:
            raise Error(f"{text!r} is not one of the {FILES[kind]} registers")
        return register
    if kind is Kind.ROUNDING and instruction.exact:
        name = name or ", rne"
    elif kind is Kind.VTYPE and (parts := _VTYPE.fullmatch(name)):
        name = f"{parts[1]}{parts[2] or ', m1'}{parts[3] or ', tu'}{parts[4] or ', mu'}"
    if (named := _NAMED.get(kind, {}).get(name)) is not None:
        return named
    if kind is Kind.VTYPE and ("," in name or _VTYPE.fullmatch(name)):
        raise Error(f"{text!r} is not a vector type such as e32, m4, ta, ma")
    return number(kind, text.removeprefix(","))
