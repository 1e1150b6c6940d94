"""Sorts a target's instructions by extension, for the tools that write one out."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from rivloom.errors import Error, suggestion
from rivloom.isa.instruction import ACCELERATOR_FUNCTIONS, Instruction, Kind
from rivloom.isa.instruction_set import ELEMENT_WIDTHS, InstructionSet
from rivloom.isa.legality import group_shapes
from rivloom.isa.registers import LMUL_NAMES, VType

STATEFUL = (
    *("read_csr", "write_csr", "configure_vectors", "stop_at_fault", "vxrm", "saturate"),
    *("reserve", "release", "prefetch", "environment_call", "environment_break"),
    *ACCELERATOR_FUNCTIONS,
)
"""The names by which a behaviour touches state that another compiler cannot see in its operands."""


def _implied_by(name: str, isa: InstructionSet) -> set[str]:
    found: set[str] = set()
    pending = [name]
    while pending:
        fresh = isa.description.extensions.get(pending.pop(), frozenset()) - found
        found |= fresh
        pending += fresh
    return found - {name}


def _rank(name: str) -> tuple[int, str]:
    """The order of an ISA string: single letters, standard extensions, and then the user's."""
    return "imafdcvz".find(name[:1].lower()) % 9, name


def extension_of(instruction: Instruction, isa: InstructionSet) -> str:
    """The extensions that bring it, less those that the others imply: `D`, not `F + D`."""
    needs = instruction.needs - {"rv32", "rv64"}
    if instruction.is_custom:
        needs = frozenset(name for name in needs if name.startswith("x")) or needs
    implied = {other for name in needs for other in _implied_by(name, isa)}
    names = sorted(needs - implied - {"i"} or needs, key=_rank)
    return " + ".join(identifier(name).capitalize() for name in names) or "Custom"


def instructions_in(isa: InstructionSet, extension: str | None) -> list[Instruction]:
    """Those of an extension; without one, the user's own."""
    everything = isa.instructions.values()
    if extension is None:
        chosen = [each for each in everything if each.is_custom]
        if not chosen:
            raise Error(
                "the target has no instructions of its own. "
                "Name a description file, a target that has one, or an --extension."
            )
        return chosen
    name = extension.lower()
    if name not in isa.extensions:
        hint = suggestion(name, isa.extensions)
        raise Error(f"the target has no extension {extension!r}. {hint}")
    names = {name}
    if not any(name in each.needs for each in everything):  # it only gathers others, as V does
        names = _implied_by(name, isa)
        if vectors := {other for other in names if other.startswith("zv")}:
            names = vectors
    if chosen := [each for each in everything if each.needs & names]:
        return chosen
    raise Error(f"the target has no instruction of the extension {extension!r}")


def by_extension(
    instructions: Iterable[Instruction], isa: InstructionSet
) -> dict[str, list[Instruction]]:
    groups: dict[str, list[Instruction]] = {}
    for each in instructions:
        groups.setdefault(extension_of(each, isa), []).append(each)
    return {name: groups[name] for name in sorted(groups, key=_rank)}


def vector_types(instruction: Instruction, isa: InstructionSet) -> Iterator[VType | None]:
    """Those under which the target can run it, or just None if it does not use `vtype`."""
    if not instruction.uses_vtype:
        yield None
        return
    for sew in ELEMENT_WIDTHS:
        types = isa.types(instruction, sew)
        for vtype in (VType(sew, lmul_log2) for lmul_log2 in LMUL_NAMES):
            if types is not None and vtype.is_supported(isa.elen):
                groups = group_shapes(instruction, types, vtype).values()
                if all(1 / 8 <= group.emul <= 8 and len(group.registers) <= 8 for group in groups):
                    yield vtype


def identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def one_line(text: str) -> str:
    """With nothing that ends a line, or that a terminal obeys."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def line_comment(text: str) -> str:
    """For C and TableGen. A backslash at its end, or the trigraph of one, would join lines."""
    return "// " + re.sub(r"(\\|\?\?/)$", r"\1 .", one_line(text))


def summary_of(instruction: Instruction) -> str:
    return one_line(ast.get_docstring(instruction.definition) or "")


def heading_comments(instruction: Instruction) -> list[str]:
    texts = spelling_of(instruction), summary_of(instruction)
    return [line_comment(text) for text in texts if text]


def range_test(name: str, values: range) -> str:
    """In C, whether `name` is one of the values."""
    test = f"{name} >= {values[0]} && {name} <= {values[-1]}"
    return test + f" && {name} % {values.step} == 0" * (values.step > 1)


def spelling_of(instruction: Instruction) -> str:
    """The syntax as a manual gives it: `vadd.vv vd, vs2, src[, v0.t]`."""
    optional = {Kind.MASK: "[, v0.t]", Kind.ROUNDING: "[, {}]"}
    names = {
        operand.name: optional.get(operand.kind, "{}").format(operand.name)
        for operand in instruction.operands
    }
    return f"{instruction.mnemonic} {instruction.syntax.format_map(names)}".rstrip()
