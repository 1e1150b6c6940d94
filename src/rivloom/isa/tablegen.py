"""LLVM's instruction definitions and selection patterns, in TableGen."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from rivloom.expr import DType, Expr
from rivloom.expr.dtypes import BOOL
from rivloom.isa.extensions import (
    STATEFUL,
    by_extension,
    extension_of,
    heading_comments,
    identifier,
    line_comment,
    range_test,
    vector_types,
)
from rivloom.isa.instruction import REGISTER_KINDS, VECTOR_KINDS, Instruction, Kind, Operand
from rivloom.isa.instruction_set import ELEMENT_WIDTHS, InstructionSet
from rivloom.isa.legality import group_shapes
from rivloom.isa.registers import LMUL_NAMES, VType
from rivloom.isa.selection_dag import DagWriter, NoPatternError

_REGISTERS = Path(__file__).with_name("registers.td")
_KEYWORDS = re.compile(
    "assert|bits?|class|code|dag|def(m|set|type|var)?|dump|else|false|field|foreach|if|in|include"
    "|int|let|list|multiclass|string|then|true|outs|ins|syntax|size"
)


class Pattern(Protocol):
    """What the compiler's own selector reads off a behaviour."""

    @property
    def instruction(self) -> Instruction: ...
    @property
    def sew(self) -> int: ...
    @property
    def types(self) -> tuple[DType, ...]: ...
    @property
    def tree(self) -> Expr: ...
    @property
    def leaves(self) -> Mapping[Expr, int]: ...
    @property
    def rounding(self) -> int: ...


def tablegen(
    isa: InstructionSet, instructions: Sequence[Instruction], patterns: Sequence[Pattern]
) -> tuple[str, dict[str, str]]:
    """The text, and why it has no pattern for each instruction that has none."""
    writer = _Writer(isa)
    blocks, unselected = [], {}
    for instruction in instructions:
        text, reason = writer.instruction(
            instruction, [each for each in patterns if each.instruction is instruction]
        )
        blocks.append(text)
        if reason:
            unselected[instruction.mnemonic] = reason
    title = f"{', '.join(by_extension(instructions, isa))} on {isa.name}, written by Rivloom."
    opening = [line_comment(title), 'include "llvm/Target/Target.td"']
    opening += [f"defvar XLenVT = i{isa.xlen};", _REGISTERS.read_text("utf-8").rstrip()]
    shared = "\n".join(writer.shared.values())
    return "\n\n".join(filter(None, [*opening, shared, *blocks])) + "\n", unselected


def _name(instruction: Instruction, position: int) -> str:
    name = instruction.operands[position].name
    is_free = re.fullmatch("[a-z][a-z0-9]*", name) and not _KEYWORDS.fullmatch(name)
    return name if is_free else f"operand_{position}"


class _Writer:
    def __init__(self, isa: InstructionSet) -> None:
        self._isa = isa
        self.shared: dict[str, str] = {}
        """The definitions of immediates and constants, by name."""

    def instruction(self, instruction: Instruction, patterns: list[Pattern]) -> tuple[str, str]:
        extension = extension_of(instruction, self._isa).replace(" + ", "_")
        name = identifier(f"{extension}_{instruction.mnemonic}").upper()
        lines = heading_comments(instruction)
        forms = (self._isa.types(instruction, sew) for sew in ELEMENT_WIDTHS)
        types = next((found for found in forms if found is not None), None)
        if types is None:
            reason = "the target lacks its operands' types"
            return "\n".join([*lines, line_comment(f"No definition: {reason}.")]), reason
        lines += self._encoding(instruction, types, name)
        lines.append(f"def {name} : {name}_Encoding<{self._signature(instruction, types, None)}>;")
        selections, reason = [], "its behaviour is not one expression of its operands"
        for vtype in vector_types(instruction, self._isa):
            for pattern in patterns:
                if vtype is None or not instruction.uses_sew or pattern.sew == vtype.sew:
                    try:
                        selections += self._selection(pattern, name, vtype)
                        break
                    except NoPatternError as error:
                        reason = f"there is no translation into LLVM's nodes for {error}"
        if selections:
            return "\n".join(lines + selections), ""
        return "\n".join([*lines, line_comment(f"No pattern: {reason}.")]), reason

    def _encoding(
        self, instruction: Instruction, types: Sequence[DType], name: str
    ) -> Iterator[str]:
        encoding = instruction.encoding
        yield f"class {name}_Encoding<dag outs, dag ins, string syntax>"
        yield f"    : Encoded<outs, ins, syntax, {instruction.size}> {{"
        yield f"  bits<{encoding.bits}> Inst = {encoding.match:#0{2 + encoding.bits // 4}x};"
        for position, operand in enumerate(instruction.operands):
            field = _name(instruction, position)
            if operand.field.pieces:
                yield f"  bits<{operand.field.width}> {field};"
            for piece in reversed(operand.field.pieces):
                word_bits = f"{piece.word_bit + piece.width - 1}...{piece.word_bit}"
                value_bits = f"{piece.value_bit + piece.width - 1}...{piece.value_bit}"
                yield f"  let Inst{{{word_bits}}} = {field}{{{value_bits}}};"
        yield from (
            f"  let {key} = {value};" for key, value in _properties(instruction, types).items()
        )
        yield "}"

    def _signature(
        self, instruction: Instruction, types: Sequence[DType], vtype: VType | None
    ) -> str:
        """The operand lists and the syntax. A form for one `vtype` is unmasked."""
        outs, ins, spelt = [], [], {}
        for position, operand in enumerate(instruction.operands):
            name = _name(instruction, position)
            kind = self._class(instruction, position, types, vtype)
            spelt[operand.name] = f"${{{name}}}"
            if operand.kind is Kind.MASK and vtype is not None:
                spelt[operand.name] = ""
            elif position in instruction.writes and operand.field.pieces:
                is_tied = position in instruction.reads
                outs.append(f"{kind}:${name}{'_new' * is_tied}")
                ins += [f"{kind}:${name}"] * is_tied
            elif operand.field.pieces or operand.name == "v0":
                ins.append(f"{kind}:${name}")
        syntax = f"{instruction.mnemonic}\\t{instruction.syntax.format_map(spelt)}"
        lists = f"{_dag('outs', outs)}, {_dag('ins', ins)}"
        return f'{lists},\n    "{syntax if instruction.syntax else instruction.mnemonic}"'

    def _class(
        self, instruction: Instruction, position: int, types: Sequence[DType], vtype: VType | None
    ) -> str:
        operand = instruction.operands[position]
        if operand.kind in VECTOR_KINDS:
            groups = group_shapes(instruction, types, vtype)
            size = int(groups[position].emul)
            is_grouped = size in (2, 4, 8) and (vtype is not None or operand.kind is Kind.WHOLE)
            return "VMV0" if operand.name == "v0" else f"VRM{size}" if is_grouped else "VR"
        if operand.kind in REGISTER_KINDS:
            kind = "GPR" if operand.kind is Kind.X else f"FPR{max(types[position].bits, 16)}"
            return self._narrowed(kind, operand)
        named = {Kind.MASK: "VMaskOp", Kind.ROUNDING: "frmarg"}
        return named.get(operand.kind) or self._immediate(operand)

    def _narrowed(self, kind: str, operand: Operand) -> str:
        """The class of the registers that a short field can name."""
        values = operand.field.values
        if len(values) in (1, 32):
            return kind
        name = f"{kind}_{values[0]}_{values[-1]}"
        suffix = {"GPR": "", "FPR16": "_H", "FPR32": "_F", "FPR64": "_D"}[kind]
        members = ", ".join(f"{'F' if suffix else 'X'}{number}{suffix}" for number in values)
        self.shared[name] = f"def {name} : Class<{kind}.RegTypes, {kind}.Size, (add {members})>;"
        return name

    def _immediate(self, operand: Operand) -> str:
        values = operand.field.values
        name = f"{'s' if operand.field.signed else 'u'}imm{operand.field.width}"
        name += f"_lsb{'0' * (values.step.bit_length() - 1)}" * (values.step > 1)
        if operand.kind is Kind.OFFSET:
            self.shared[f"{name}_label"] = f"def {name}_label : Operand<OtherVT>;"
            return f"{name}_label"
        test = range_test("Imm", values)
        self.shared[name] = (
            f"def {name} : Operand<XLenVT>, ImmLeaf<XLenVT, [{{ return {test}; }}]>;"
        )
        return name

    def _selection(self, pattern: Pattern, name: str, vtype: VType | None) -> list[str]:
        """A pattern; for vectors, with the form of the instruction for these register groups."""
        instruction, operands = pattern.instruction, pattern.instruction.operands
        spelt = {
            at: f"{self._class(instruction, at, pattern.types, vtype)}:${_name(instruction, at)}"
            for at in range(len(operands))
        }
        source = self._source(pattern, spelt, vtype)
        arguments = []
        for at, operand in enumerate(operands):
            if operand.kind is Kind.ROUNDING:
                arguments.append(str(pattern.rounding))
            elif operand.kind is Kind.OFFSET:
                source = f"(brcond {source}, bb:${_name(instruction, at)})"
                arguments.append(spelt[at])
            elif operand.kind is not Kind.MASK and (
                at in instruction.reads or at not in instruction.writes
            ):
                if not re.search(rf"{re.escape(spelt[at])}\b", source):
                    raise NoPatternError(f"the part that {operand.name} plays")
                arguments.append(spelt[at])
        lines = []
        if vtype is not None:
            form = f"{name}_E{vtype.sew}_{LMUL_NAMES[vtype.lmul_log2].upper()}"
            settings = "isCodeGenOnly = 1"
            if (mask := instruction.position_of(Kind.MASK)) is not None:
                settings += f", {_name(instruction, mask)} = 1"
            signature = self._signature(instruction, pattern.types, vtype)
            lines += [f"let {settings} in", f"def {form} : {name}_Encoding<{signature}>;"]
            name = form
        return [*lines, f"def : Pat<{source},\n          {_dag(name, arguments)}>;"]

    def _source(self, pattern: Pattern, spelt: Mapping[int, str], vtype: VType | None) -> str:
        instruction, operands = pattern.instruction, pattern.instruction.operands
        for operand, dtype in zip(operands, pattern.types, strict=True):
            is_raw = operand.kind in (Kind.X, Kind.F) and dtype.is_float != (operand.kind is Kind.F)
            is_fixed = not operand.field.pieces and operand.name != "v0"
            is_flag = (
                operand.kind is Kind.X and dtype is BOOL and instruction.mentions(operand.name)
            )
            if is_raw or is_fixed or is_flag or operand.kind in (Kind.FIRST, Kind.WHOLE):
                raise NoPatternError(f"an operand such as {operand.name}")
        is_vector = any(operands[at].kind is Kind.V for at in instruction.writes)
        leaves = pattern.leaves.items()
        source = DagWriter(
            self._isa.xlen,
            vtype.lanes(64) if vtype else 0,
            {leaf: spelt[at] for leaf, at in leaves},
            [leaf for leaf, at in leaves if operands[at].kind not in REGISTER_KINDS],
            self.shared,
        ).result(pattern.tree, is_vector)
        if source.count("(") < 2:
            raise NoPatternError("a plain copy")
        return source


def _dag(operator: str, arguments: Sequence[str]) -> str:
    return f"({operator} {', '.join(arguments)})" if arguments else f"({operator})"


def _properties(instruction: Instruction, types: Sequence[DType]) -> dict[str, object]:
    operands, jumps = instruction.operands, instruction.mentions("jump")
    has_result = bool(instruction.writes) or jumps or instruction.mentions("store")
    properties: dict[str, object] = {
        "mayLoad": int(instruction.mentions("load")),
        "mayStore": int(instruction.mentions("store")),
        "hasSideEffects": int(not has_result or any(map(instruction.mentions, STATEFUL))),
    }
    if jumps:
        properties |= {"isCall": 1} if instruction.writes else {"isBranch": 1, "isTerminator": 1}
    uses = ["VL", "VTYPE"] * instruction.uses_vtype
    for key, positions, state in (
        ("Uses", instruction.reads, uses),
        ("Defs", instruction.writes, []),
    ):
        fixed = [operands[at] for at in positions if not operands[at].field.pieces]
        registers = [_register(each) for each in fixed if key == "Defs" or each.name != "v0"]
        if registers + state:
            properties[key] = f"[{', '.join(registers + state)}]"
    constraints = []
    for at in (at for at in instruction.writes if operands[at].field.pieces):
        name, is_tied = _name(instruction, at), at in instruction.reads
        constraints += [f"${name} = ${name}_new"] * is_tied
        if operands[at].kind is Kind.V and _must_stand_apart(instruction, types):
            constraints.append(f"@earlyclobber ${name}{'_new' * is_tied}")
    if constraints:
        properties["Constraints"] = f'"{",".join(constraints)}"'
    return properties


def _must_stand_apart(instruction: Instruction, types: Sequence[DType]) -> bool:
    """Groups of different element widths may overlap only in ways that LLVM cannot express."""
    typed = zip(instruction.operands, types, strict=True)
    widths = {1 if dtype is BOOL else dtype.bits for each, dtype in typed if each.kind is Kind.V}
    return instruction.disjoint or len(widths) > 1


def _register(operand: Operand) -> str:
    number = operand.field.bias
    return {Kind.X: f"X{number}", Kind.F: f"F{number}_D"}.get(operand.kind, f"V{number}")
