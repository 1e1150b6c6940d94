"""C intrinsics for instructions that no compiler knows, through the assembler's `.insn`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import log2

from rivloom.expr import DType
from rivloom.expr.dtypes import BOOL
from rivloom.isa.encoding import Piece
from rivloom.isa.extensions import (
    STATEFUL,
    by_extension,
    heading_comments,
    identifier,
    line_comment,
    range_test,
    vector_types,
)
from rivloom.isa.instruction import REGISTER_KINDS, VECTOR_KINDS, Instruction, Kind, Operand
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.legality import group_shapes
from rivloom.isa.registers import LMUL_NAMES, ROUNDING_MODES, VType

_RD, _RS1, _RS2, _RS3 = (Piece(bit, 0, 5) for bit in (7, 15, 20, 27))
_FLOATS = {16: "_Float16", 32: "float", 64: "double"}
_SCALAR_GUARDS = {"f16": "defined(__riscv_zfhmin)", "f64": "__riscv_flen >= 64"}
_VECTOR_GUARDS = {
    "f16": "defined(__riscv_zvfhmin)",
    "bf16": "defined(__riscv_zvfbfmin)",
    "f32": "__riscv_v_elen_fp >= 32",
    "f64": "__riscv_v_elen_fp >= 64",
}
_EFFECTS = (*STATEFUL, "load", "store", "pc")
_REQUIRE = """\
#ifdef __cplusplus
#define RIVLOOM_REQUIRE static_assert
#else
#define RIVLOOM_REQUIRE _Static_assert
#endif"""


def header(isa: InstructionSet, instructions: Sequence[Instruction]) -> tuple[str, dict[str, str]]:
    """The text, and why it leaves out each instruction that it does."""
    groups = by_extension(instructions, isa)
    guard = f"RIVLOOM_{identifier('_'.join(groups).replace(' + ', '_')).upper()}_H"
    lines = [
        line_comment(f"Intrinsics for {', '.join(groups)} on {isa.name}, written by Rivloom."),
        *(f"#ifndef {guard}", f"#define {guard}", ""),
        *(f"#if __riscv_xlen != {isa.xlen}", f'#error "this header is for RV{isa.xlen}"', "#endif"),
        *("", "#include <stddef.h>", "#include <stdint.h>"),
        *["#include <riscv_vector.h>"] * any(each.is_vector for each in instructions),
    ]
    if any(_immediates_of(each) for each in instructions):
        lines += ["", *_REQUIRE.splitlines()]
    omitted = {}
    for instruction in instructions:
        lines += ["", *heading_comments(instruction)]
        obstacle = _obstacle(instruction)
        forms = [] if obstacle else list(_forms(instruction, isa))
        if not forms:
            reason = obstacle or "the target lacks its operands' types"
            omitted[instruction.mnemonic] = reason
            lines.append(line_comment(f"No intrinsic: {reason}."))
        for form in forms:
            lines += form.lines()
    return "\n".join([*lines, "", "#endif", ""]), omitted


def _obstacle(instruction: Instruction) -> str | None:
    if instruction.size != 4:
        return "it has 16 bits"
    if instruction.mentions("jump"):
        return "it jumps"
    if len(instruction.writes) > 1:
        return "it has several results"
    for operand in instruction.operands:
        if operand.kind is Kind.V and operand.count > 1:
            return f"{operand.name} is a tuple of register groups"
        is_in_a_slot = operand.field.pieces in [(slot,) for slot in (_RD, _RS1, _RS2, _RS3)]
        if operand.kind in REGISTER_KINDS and not (is_in_a_slot or operand.name == "v0"):
            return f".insn has no place for the register {operand.name}"
    return None


def _immediates_of(instruction: Instruction) -> list[Operand]:
    others = (*REGISTER_KINDS, Kind.MASK, Kind.ROUNDING)
    return [operand for operand in instruction.operands if operand.kind not in others]


def _forms(instruction: Instruction, isa: InstructionSet) -> Iterator[_Intrinsic]:
    """One for each vector type that makes a difference, unmasked and masked."""
    seen = set()
    maskings = (False,) if instruction.position_of(Kind.MASK) is None else (False, True)
    for vtype in vector_types(instruction, isa):
        if (types := isa.types_under(instruction, vtype)) is None:
            continue
        for masked in maskings:
            form = _Intrinsic(instruction, isa.xlen, types, vtype, masked)
            if form.name not in seen:
                seen.add(form.name)
                yield form


@dataclass(frozen=True)
class _Intrinsic:
    instruction: Instruction
    xlen: int
    types: tuple[DType, ...]
    vtype: VType | None
    masked: bool

    @property
    def name(self) -> str:
        """As in `riscv_vector.h`, it ends in the type of its first group of registers."""
        name = f"rv_{identifier(self.instruction.mnemonic)}"
        if self.vtype is not None:
            operands = self.instruction.operands
            vectors = [at for at, each in enumerate(operands) if each.kind in VECTOR_KINDS]
            groups = [at for at in vectors if operands[at].kind is Kind.V]
            chosen = next(
                (at for at in groups if self.types[at] is not BOOL), [*groups, *vectors][0]
            )
            name += f"_{self._vector_suffix(chosen)}"
        return name + "_m" * self.masked

    def lines(self) -> list[str]:
        definition = self._macro() if self._immediates else self._function()
        guards = sorted(set(filter(None, self._guards())))
        return [f"#if {' && '.join(guards)}", *definition, "#endif"] if guards else definition

    @property
    def _immediates(self) -> list[Operand]:
        return _immediates_of(self.instruction)

    @property
    def _ratio(self) -> int:
        assert self.vtype is not None
        return int(self.vtype.sew / self.vtype.lmul)

    def _guards(self) -> Iterator[str | None]:
        """A compiler has only the types of the extensions that its `-march` names."""
        if self.vtype and not self.vtype.is_supported(32):
            yield "__riscv_v_elen >= 64"
        for operand, dtype in zip(self.instruction.operands, self.types, strict=True):
            if operand.kind is Kind.F:
                yield _SCALAR_GUARDS.get(f"f{dtype.bits}")
            elif operand.kind in VECTOR_KINDS:
                yield _VECTOR_GUARDS.get(dtype.name, "__riscv_v_elen >= 64" * (dtype.bits == 64))

    def _vector_suffix(self, position: int) -> str:
        if self.types[position] is BOOL:
            return f"b{self._ratio}"
        groups = group_shapes(self.instruction, self.types, self.vtype)
        return f"{self.types[position]}{LMUL_NAMES[int(log2(groups[position].emul))]}"

    def _c_type(self, position: int) -> str:
        operand, dtype = self.instruction.operands[position], self.types[position]
        if operand.kind in VECTOR_KINDS:
            suffix = self._vector_suffix(position)
            kind = {"b": "bool", "i": "int", "u": "uint", "f": "float"}[suffix[0]]
            return f"vbfloat{suffix[2:]}_t" if suffix[:2] == "bf" else f"v{kind}{suffix[1:]}_t"
        if operand.kind is Kind.F:
            return "__bf16" if dtype.name == "bf16" else _FLOATS[max(dtype.bits, 16)]
        if f"({{{operand.name}}})" in self.instruction.syntax:
            return "void *" if self.instruction.mentions("store") else "const void *"
        if dtype is BOOL or dtype.is_float:
            return "long"
        return f"{'' if dtype.is_signed else 'u'}int{min(dtype.bits, self.xlen)}_t"

    def _parameters(self) -> list[tuple[str, str]]:
        """Each with its type. That of an immediate is empty."""
        parameters = [(f"vbool{self._ratio}_t", "_mask")] if self.masked else []
        for at, operand in enumerate(self.instruction.operands):
            if at in self.instruction.reads:
                parameters.append((self._c_type(at), _variable(operand)))
            elif operand in self._immediates:
                parameters.append(("", _variable(operand)))
        return parameters + [("size_t", "_vl")] * (self.vtype is not None)

    def _function(self) -> list[str]:
        writes = self.instruction.writes
        result = self._c_type(writes[0]) if writes else "void"
        parameters = ", ".join(_declaration(*each) for each in self._parameters()) or "void"
        body = self._statements()
        body += [f"return {_variable(self.instruction.operands[at])};" for at in writes]
        heading = f"static inline {_declaration(result, self.name)}({parameters}) {{"
        return [heading, *(f"    {line}" for line in body), "}"]

    def _macro(self) -> list[str]:
        """An immediate must be a constant where the `asm` stands, which rules out a function."""
        parameters = self._parameters()
        body = [f"{_declaration(kind, name)} = ({name}_);" for kind, name in parameters if kind]
        body += [f"enum {{ {name} = ({name}_) }};" for kind, name in parameters if not kind]
        for operand in self._immediates:
            name = _variable(operand)
            test = range_test(name, operand.field.values)
            message = f"{self.name}: {name[1:]} is out of range"
            body.append(f'RIVLOOM_REQUIRE({test}, "{message}");')
        body += self._statements()
        body += [f"{_variable(self.instruction.operands[at])};" for at in self.instruction.writes]
        names = ", ".join(f"{name}_" for _, name in parameters)
        lines = [f"#define {self.name}({names}) __extension__({{", *(f"    {s}" for s in body)]
        return [*(f"{line} \\" for line in lines), "})"]

    def _statements(self) -> list[str]:
        instruction = self.instruction
        fresh = [at for at in instruction.writes if at not in instruction.reads]
        declarations = [
            _declaration(self._c_type(at), _variable(instruction.operands[at])) + ";"
            for at in fresh
        ]
        text, inputs = self._insn()
        outputs = [self._constraint(at) for at in instruction.writes]
        inputs += [self._constraint(at) for at in instruction.reads if at not in instruction.writes]
        inputs += ['"vm"(_mask)'] * self.masked
        has_effects = not outputs or any(map(instruction.mentions, _EFFECTS))
        clobbers = ['"memory"'] * has_effects
        if self.vtype is not None:
            text = f"vsetvli zero, %[vl], {self.vtype}\\n\\t{text}"
            inputs.append('[vl] "r"(_vl)')
        if self.vtype is not None or instruction.mentions("configure_vectors"):
            clobbers += ['"vl"', '"vtype"']
        lists = [f"    : {', '.join(each)}".rstrip() for each in (outputs, inputs, clobbers)]
        lists = lists if clobbers else lists[:2]
        opening = f'__asm__{" __volatile__" * has_effects}("{text}"'
        return [*declarations, opening, *lists[:-1], f"{lists[-1]});"]

    def _constraint(self, position: int) -> str:
        instruction = self.instruction
        operand = instruction.operands[position]
        letters = (
            "vm" if operand.name == "v0" else {Kind.X: "r", Kind.F: "f"}.get(operand.kind, "vr")
        )
        if position in instruction.writes:
            typed = zip(instruction.operands, self.types, strict=True)
            shapes = {(o.kind, t.bits, t is BOOL) for o, t in typed if o.kind in VECTOR_KINDS}
            apart = letters == "vr" and (instruction.disjoint or self.masked or len(shapes) > 1)
            letters = f"{'+' if position in instruction.reads else '='}{'&' * apart}{letters}"
        return f'[{_variable(operand)}] "{letters}"({_variable(operand)})'

    def _insn(self) -> tuple[str, list[str]]:
        """Any 32-bit word can be written in the R format, with `x7` for five bits that hold 7."""
        operands = self.instruction.operands
        slots = {o.field.pieces[:1]: o for o in operands if o.kind in REGISTER_KINDS}
        has_rs3 = (_RS3,) in slots
        fields = [Piece(0, 0, 7), Piece(12, 0, 3), Piece(25, 0, 2 if has_rs3 else 7)]
        texts, inputs = [], []
        for piece in [*fields, _RD, _RS1, _RS2, *[_RS3] * has_rs3]:
            prefix, value = "" if piece in fields else "x", self._bits_at(piece)
            if (piece,) in slots:
                texts.append(f"%[{_variable(slots[piece,])}]")
            elif value.isdigit():
                texts.append(prefix + value if prefix else hex(int(value)))
            else:
                texts.append(f"{prefix}%[bits{piece.word_bit}]")
                inputs.append(f'[bits{piece.word_bit}] "i"({value})')
        return f".insn {'r4' if has_rs3 else 'r'} {', '.join(texts)}", inputs

    def _bits_at(self, place: Piece) -> str:
        """A C expression for part of the word."""
        word, terms = self.instruction.encoding.match, []
        for operand in self.instruction.operands:
            if operand.kind is Kind.MASK:
                word |= operand.field.insert(not self.masked)
            elif operand.kind is Kind.ROUNDING:
                word |= operand.field.insert(ROUNDING_MODES["dyn"])
        for operand in self._immediates:
            for piece in operand.field.pieces:
                low = max(piece.word_bit, place.word_bit)
                high = min(piece.word_bit + piece.width, place.word_bit + place.width)
                if low < high:
                    part = f"{_variable(operand)} >> {piece.value_bit + low - piece.word_bit}"
                    terms.append(f"(({part}) & {(1 << high - low) - 1}) << {low - place.word_bit}")
        fixed = word >> place.word_bit & (1 << place.width) - 1
        return " | ".join([*terms, *[str(fixed)] * (bool(fixed) or not terms)])


def _variable(operand: Operand) -> str:
    """Clear of C's keywords, and of the names in the arguments of a macro."""
    return f"_{identifier(operand.name)}"


def _declaration(c_type: str, name: str) -> str:
    return f"{c_type}{' ' * (c_type[-1] != '*')}{name}"
