"""The instruction set's manual, in Markdown."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from rivloom.isa.aliases import printed_aliases
from rivloom.isa.extensions import by_extension, one_line, spelling_of, summary_of, vector_types
from rivloom.isa.instruction import REGISTER_KINDS, Instruction, Kind, Operand, Scope
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.registers import LMUL_NAMES, VType

Cycles = Callable[[Instruction, VType | None], tuple[float, float] | None]
"""An instruction's latency and occupancy, if the target times it."""

_KINDS = {
    Kind.X: "integer register",
    Kind.F: "float register",
    Kind.V: "vector register group",
    Kind.FIRST: "element 0 of a vector register",
    Kind.WHOLE: "whole vector registers",
    Kind.IMMEDIATE: "immediate",
    Kind.UNSIGNED: "immediate",
    Kind.OFFSET: "distance to a label",
    Kind.MASK: "0 if `v0` chooses the active lanes",
    Kind.ROUNDING: "rounding mode",
    Kind.CSR: "CSR",
    Kind.VTYPE: "vector type",
    Kind.ORDERING: "set of `iorw`",
}
_NUMBERS = (Kind.IMMEDIATE, Kind.UNSIGNED, Kind.OFFSET)
_CONVENTIONS = """\
Encodings run from the highest bit down. In a behaviour, a vector operand stands for its element at
`lane`, and assigning to one sets each active lane below `vl`. `Word` and `UWord` have XLEN bits;
`Int`, `UInt` and `Float` have SEW bits. Timings are those of the target's model, in cycles: the
latency until the result can be used, and the occupancy of the instruction's pipe."""


def manual(
    name: str, isa: InstructionSet, instructions: Sequence[Instruction], cycles: Cycles
) -> str:
    groups = by_extension(instructions, isa)
    blocks = [
        f"# The instructions of {_text(name)}",
        f"Instruction set: {_code(isa.name)}. Instructions in this manual: {len(instructions)}.",
        _CONVENTIONS,
        _table(
            ["Extension", "Instructions"],
            (
                [_text(group), " ".join(_code(i.mnemonic) for i in groups[group])]
                for group in groups
            ),
        ),
    ]
    for group, members in groups.items():
        blocks.append(f"## {_text(group)}")
        for instruction in members:
            blocks += _entry(instruction, isa, cycles)
    if helpers := _helpers(instructions):
        blocks += ["## Functions that the behaviours call", _fenced("\n\n".join(helpers), "python")]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _entry(instruction: Instruction, isa: InstructionSet, cycles: Cycles) -> Iterator[str]:
    yield f"### {_code(instruction.mnemonic)}"
    yield _text(summary_of(instruction))
    yield _fenced(spelling_of(instruction), "asm")
    yield _diagram(instruction)
    if instruction.operands:
        rows = (_operand_row(instruction, at) for at in range(len(instruction.operands)))
        yield _table(["Operand", "Kind", "Type", "Use"], rows)
    yield _fenced("\n".join(map(ast.unparse, _behaviour(instruction))) or "pass", "python")
    if instruction.disjoint:
        yield "The destination must not overlap a vector source."
    if aliases := printed_aliases(isa).get(instruction.mnemonic):
        spellings = (re.sub(r"[{}]", "", each.spelling.replace("{vm}", "")) for each in aliases)
        yield f"Aliases: {', '.join(map(_code, spellings))}."
    yield from _timing(instruction, isa, cycles)


def _diagram(instruction: Instruction) -> str:
    encoding = instruction.encoding
    fields = []
    for name, pieces in encoding.fields.items():
        for piece in pieces:
            is_whole = len(pieces) == 1 and piece.value_bit == 0
            part = "" if is_whole else f"[{_span(piece.value_bit, piece.width)}]"
            fields.append((piece.word_bit, piece.width, name + part))

    def run_of(bit: int) -> tuple[int, bool]:
        return encoding.mask >> bit & 1, bit < (7 if encoding.bits == 32 else 2)  # the opcode

    for (is_fixed, _), run in groupby(range(encoding.bits), run_of):
        bits = list(run)
        if is_fixed:
            digits = "".join(str(encoding.match >> bit & 1) for bit in reversed(bits))
            fields.append((bits[0], len(bits), digits))
    fields.sort(reverse=True)
    heading = [_span(low, width) for low, width, _ in fields]
    return _table(heading, [[_code(content) for _, _, content in fields]], ":-:")


def _span(low: int, width: int) -> str:
    return f"{low + width - 1}:{low}" if width > 1 else str(low)


def _operand_row(instruction: Instruction, position: int) -> list[str]:
    operand = instruction.operands[position]
    uses = ["read"] * (position in instruction.reads)
    uses += ["written"] * (position in instruction.writes)
    if operand.type is not None:
        dtype = _code(ast.unparse(_filled(operand.type, instruction.scope)))
    else:
        dtype = "`Word`" if operand.kind in (*REGISTER_KINDS, *_NUMBERS) else ""
    return [_code(operand.name), _kind_text(operand), dtype, " and ".join(uses)]


def _kind_text(operand: Operand) -> str:
    text, values = _KINDS.get(operand.kind, operand.kind.value), operand.field.values
    if operand.kind is Kind.WHOLE:
        return f"{text}: {operand.count}"
    if operand.kind in _NUMBERS or (operand.kind in REGISTER_KINDS and 1 < len(values) < 32):
        step = f" in steps of {values.step}" * (values.step > 1)
        return f"{text}, {values[0]} to {values[-1]}{step}"
    return text


class _CellFiller(ast.NodeTransformer):
    """Puts the cells of an instruction's table row in place of their columns' names."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def visit_Name(self, name: ast.Name) -> ast.AST:
        cell = self._scope.get(name.id)
        if not isinstance(cell, ast.expr) or not isinstance(name.ctx, ast.Load):
            return name
        return _filled(cell, self._scope)


def _filled(source: ast.AST, scope: Scope) -> ast.AST:
    filled: ast.AST = _CellFiller(scope).visit(copy.deepcopy(source))
    return filled


def _behaviour(instruction: Instruction) -> list[ast.AST]:
    definition = instruction.definition
    body = definition.body[ast.get_docstring(definition) is not None :]
    return [_filled(statement, instruction.scope) for statement in body]


def _helpers(instructions: Iterable[Instruction]) -> list[str]:
    used = {
        helper: None
        for instruction in instructions
        for name, helper in instruction.scope.items()
        if isinstance(helper, ast.FunctionDef) and instruction.mentions(name)
    }
    return list(map(ast.unparse, used))


def _timing(instruction: Instruction, isa: InstructionSet, cycles: Cycles) -> Iterator[str]:
    unit = f"Unit {_code(instruction.unit)}"
    vtypes = (
        x for x in vector_types(instruction, isa) if isa.types_under(instruction, x) is not None
    )
    figures = {vtype: found for vtype in vtypes if (found := cycles(instruction, vtype))}
    if not figures:
        yield f"{unit}. The target has no timing for it."
    elif None in figures:
        yield "{}: latency {:g}, occupancy {:g}.".format(unit, *figures[None])
    else:
        cells = {(v.sew, v.lmul_log2): "{:g} / {:g}".format(*figures[v]) for v in figures if v}
        widths, groupings = (sorted(set(column)) for column in zip(*cells, strict=True))
        yield f"{unit}: latency / occupancy."
        yield _table(
            ["SEW", *(LMUL_NAMES[lmul] for lmul in groupings)],
            ([str(sew), *(cells.get((sew, lmul), "") for lmul in groupings)] for sew in widths),
        )


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]], rule: str = "---") -> str:
    lines = [heading, [rule] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(text: str) -> str:
    """Prose, in which nothing but `code` is markup."""
    parts = re.split(r"(`[^`<>\\]+`)", one_line(text))
    marks = r"[\\`*_\[\]<>|&~#$!@]|^[-+=]|(?<=\d)[.)](?= )|:(?=//)|(?<=www)\."
    parts[0::2] = (re.sub(marks, lambda mark: f"&#{ord(mark[0])};", part) for part in parts[0::2])
    return "".join(parts)


def _code(text: str) -> str:
    text = one_line(text)
    return _text(text) if re.search(r"[`|]", text) else f"`{text}`"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
