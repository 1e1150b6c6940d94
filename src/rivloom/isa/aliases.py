"""Which aliases a target has, and which of them best spells an instruction."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

from rivloom.isa.description import Alias
from rivloom.isa.instruction import Kind
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.syntax import match_operands

ALIAS_KINDS = (
    ("vm", Kind.MASK),
    ("rm", Kind.ROUNDING),
    *((name, Kind.X) for name in ("rd", "rs", "rt")),
)
"""The names that say what shape an alias's operand has. Any other ends at a comma."""


def _mnemonics_in(alias: Alias) -> list[str]:
    return [part.strip().partition(" ")[0] for part in alias.meaning.split(";")]


@cache
def aliases_of(isa: InstructionSet) -> dict[str, list[Alias]]:
    """By the mnemonic of their spelling."""
    table = defaultdict(list)
    for alias in _available(isa):
        table[alias.spelling.partition(" ")[0]].append(alias)
    return dict(table)


@cache
def printed_aliases(isa: InstructionSet) -> dict[str, list[Alias]]:
    """By the mnemonic of the one instruction that they mean."""
    table = defaultdict(list)
    for alias in _available(isa):
        if alias.printed and len(meant := _mnemonics_in(alias)) == 1:
            table[meant[0]].append(alias)
    return dict(table)


def _available(isa: InstructionSet) -> list[Alias]:
    features = isa.extensions | {f"rv{isa.xlen}"}
    return [
        alias
        for alias in isa.description.aliases
        if alias.needs <= features
        and all(name in isa.instructions for name in _mnemonics_in(alias))
    ]


def with_alias(text: str, isa: InstructionSet) -> str:
    """An instruction's text as people would write it: `ret` for `jalr zero, 0(ra)`."""
    mnemonic, _, operands = text.partition(" ")
    for alias in printed_aliases(isa).get(mnemonic, ()):
        texts = match_operands(alias.meaning.partition(" ")[2], ALIAS_KINDS, operands)
        if texts is not None:
            return alias.spelling.format_map(texts)
    return text
