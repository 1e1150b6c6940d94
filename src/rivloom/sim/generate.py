"""Writes each instruction's behaviour as a C function.

An instruction has a general body, which honours masks and computes floats exactly, with flags.
Where either matters to it, it has quicker ones that do without.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from rivloom.expr import LANE, Expr, binary, cast, substitute, var
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import BOOL, U8, DType
from rivloom.isa.behaviour import MEMORY, VL, Behaviour, Do, Jump, Lanes, Set, Statement, When
from rivloom.isa.description import Description
from rivloom.isa.elaborate import behaviour_of, operand_types
from rivloom.isa.extensions import identifier
from rivloom.isa.instruction import VECTOR_KINDS, Instruction, Kind
from rivloom.isa.instruction_set import element_widths
from rivloom.isa.npu_modes import EVENTS, MOST_PARAMETERS, MOST_SIGNALS, TABLE_BYTES, Mode, Scaling
from rivloom.sim.c_expressions import CExpressions, c_type, canonical_nan

_SUPPORT = (
    "softfloat.c",
    "estimates.c",
    "host_float.h",
    "integers.h",
    "lanes.h",
    "memory.c",
    "system.c",
)
_MODELS = ("npu", "gemmini")
_STATE = {
    "pc": "(Word)hart->r.pc",
    "next_pc": "(Word)(hart->r.pc + op->size)",
    "vl": "(int64_t)hart->r.vl",
    "vlmax": "(int64_t)hart->vlmax",
    "vlenb": "(int64_t)hart->r.vlenb",
    "vxrm": "vxrm",
    "lane": "lane",
}


class Variant(Enum):
    GENERAL = "general"
    MASKED = "masked"
    """With the host's floats, if it has any."""
    FAST = "fast"
    """With the host's floats, and unmasked."""


@dataclass(frozen=True)
class Batch:
    """Bodies that are compiled together, since a program that needs one tends to need others."""

    file: str
    variant: Variant
    sew: int | None
    """None for the bodies that do not depend on it."""
    segments: bool
    """Segment accesses are many and seldom used, so they go apart."""


def variant_for(
    instruction: Instruction, types: tuple[DType, ...], *, masked: bool, host_floats: bool
) -> Variant:
    has_floats = any(dtype.is_float for dtype in types)
    if instruction.fields > 1 or (has_floats and not host_floats):
        return Variant.GENERAL
    return Variant.MASKED if masked else Variant.FAST


def batch_of(instruction: Instruction, sew: int, variant: Variant) -> Batch:
    width = sew if instruction.uses_sew else None
    return Batch(instruction.file, variant, width, instruction.fields > 1)


def body_name(instruction: Instruction, sew: int) -> str:
    stem = "".join(
        c if c.isascii() and c.isalnum() else f"_{ord(c):x}_" for c in instruction.mnemonic
    )
    return f"do_{stem.replace('_2e_', '_')}{f'_e{sew}' if instruction.uses_sew else ''}"


def core_source(xlen: int) -> str:
    return "\n".join([*_prelude(xlen), '#include "pipeline.c"', ""])


def batch_source(description: Description, xlen: int, batch: Batch) -> str:
    lines = [*_prelude(xlen), *_accelerator_models(description, batch.file)]
    for instruction in description.instructions:
        elsewhere = instruction.file != batch.file or instruction.full_form is not None
        if elsewhere or not instruction.exists_on(xlen):
            continue
        for sew in element_widths(instruction):
            if batch_of(instruction, sew, batch.variant) != batch:
                continue
            types = operand_types(instruction, xlen, sew)
            if types is not None and batch.variant in _variants(instruction, types):
                lines += _Body(instruction, types, batch.variant).function(xlen, sew)
    return "\n".join(lines) + "\n"


def _prelude(xlen: int) -> list[str]:
    return [
        "#include <stdint.h>",
        f"#define XLEN {xlen}",
        "#define SOFT_LINKAGE static",
        f"typedef int{xlen}_t Word;",
        f"typedef uint{xlen}_t UWord;",
        *(f'#include "{name}"' for name in _SUPPORT),
    ]


def _accelerator_models(description: Description, file: str) -> Iterator[str]:
    """The C of those that the file's behaviours call, which knows each command by its funct7."""
    callers = [each for each in description.instructions if each.file == file]
    for model in (name for name in _MODELS if any(each.mentions(name) for each in callers)):
        own = (x for x in description.instructions if x.mentions(model) and not x.is_custom)
        numbers = {identifier(each.mnemonic): each.encoding.match >> 25 for each in own}
        numbers |= {f"mode_{name}": int(bit) for name, bit in Mode.__members__.items()}
        numbers |= {f"rounding_{each.name}": int(each) for each in Scaling}
        numbers |= {"most_parameters": MOST_PARAMETERS, "table_bytes": TABLE_BYTES}
        numbers |= {"events": EVENTS, "most_signals": MOST_SIGNALS}
        yield f"enum {{ {', '.join(f'{name.upper()} = {n}' for name, n in numbers.items())} }};"
        yield f'#include "{model}.c"'


def _variants(instruction: Instruction, types: tuple[DType, ...]) -> set[Variant]:
    return {
        variant_for(instruction, types, masked=masked, host_floats=host_floats)
        for masked in {False, instruction.position_of(Kind.MASK) is not None}
        for host_floats in (False, True)
    }


class _Body(CExpressions):
    def __init__(
        self, instruction: Instruction, types: tuple[DType, ...], variant: Variant
    ) -> None:
        super().__init__(host_floats=variant is not Variant.GENERAL)
        self._instruction = instruction
        self._types = types
        self._fast = variant is Variant.FAST
        self._access = "field" if instruction.fields > 1 else "element"
        self._positions = {operand.name: at for at, operand in enumerate(instruction.operands)}
        self._locals: set[Expr] = set()

    def function(self, xlen: int, sew: int) -> Iterator[str]:
        instruction = self._instruction
        statements = list(self._block(behaviour_of(instruction, xlen, sew)))
        cold = "" if self._host_floats else "__attribute__((cold)) "
        name = body_name(instruction, sew)
        yield f"EXPORT {cold}void {name}(Hart *hart, Operation *op) {{"
        if any(dtype.is_float for dtype in self._types):
            yield "hart->r.status.rounding = op->rounding;"
        yield from map(self._read_operand, range(len(instruction.operands)))
        yield from sorted(f"{c_type(local.dtype)} {self.leaf(local)};" for local in self._locals)
        if instruction.mentions("vxrm"):
            yield "const uint8_t vxrm = hart->r.vxrm;"
        if instruction.mentions("saturate"):
            statements = ["uint8_t saturated = 0;", *statements, "hart->r.vxsat |= saturated;"]
        yield from statements
        yield from filter(None, map(self._write_operand, instruction.writes))
        yield "}"

    def _read_operand(self, position: int) -> str:
        operand, dtype = self._instruction.operands[position], self._types[position]
        value = f"op->operands[{position}]"
        if operand.kind in VECTOR_KINDS:
            element = "uint8_t" if dtype is BOOL else c_type(dtype)
            return f"{element} *o{position} = (void *)(hart->r.v + {value} * hart->r.vlenb);"
        if operand.kind is Kind.X:
            value = f"hart->r.x[{value}]"
        elif operand.kind is Kind.F:
            value = f"hart->r.f[{value}]"
            if dtype.is_float:
                value = f"unbox({value}, {dtype.bits}, {canonical_nan(dtype)})"
        return f"{c_type(dtype)} o{position} = {value};"

    def _write_operand(self, position: int) -> str | None:
        kind, register = self._instruction.operands[position].kind, f"op->operands[{position}]"
        if kind is Kind.X:
            return f"hart->r.x[{register}] = (Word)o{position};"
        if kind is Kind.F:
            return f"hart->r.f[{register}] = box(o{position}, {self._types[position].bits});"
        return None

    def _element(self, found: Expr) -> tuple[str, str] | None:
        """The vector and the subscript, if `found` is an element of a vector operand."""
        position = self._positions.get(found.value)
        if position is None or self._instruction.operands[position].kind not in VECTOR_KINDS:
            return None
        if not found.args:
            return f"o{position}", "lane" if found.varying else "0"
        return f"o{position}", f"within({self.text(found.args[0])}, {self._room(position)})"

    def _room(self, position: int) -> str:
        """How many elements lie between an operand's start and the end of the register file."""
        bits = 1 if self._types[position] is BOOL else self._types[position].bits
        return f"room_from(hart, op->operands[{position}], {bits})"

    def leaf(self, found: Expr) -> str:
        if found.op == "number":
            return f"op->operands[{self._positions[found.value]}]"
        if found.op == "call":
            return f"{found.value}({', '.join(['hart', *map(self.text, found.args)])})"
        if found.op == "load" and found.value == MEMORY:
            address, size = self.text(found.args[0]), found.dtype.bits // 8
            return f"load_{self._access}(hart, op, {address}, {size})"
        if element := self._element(found):
            return ("mask_bit({}, {})" if found.dtype is BOOL else "{}[{}]").format(*element)
        if found.value in self._positions:
            return f"o{self._positions[found.value]}"
        return _STATE.get(found.value) or f"local_{found.value.encode().hex()}"

    def _block(self, statements: Behaviour) -> Iterator[str]:
        for statement in statements:
            yield from self._statement(statement)

    def _statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Set(target, value) if value.op == "fold":
                total = var("total", value.dtype)
                step = Set(total, binary(value.value, total, value.args[1]))
                yield from self._block((Set(total, value.args[0]), Lanes(VL, (step,))))
                yield self._assign(target, self.text(total))
            case Set(target, value):
                yield self._assign(target, self.text(value))
            case Jump(address):
                yield f"jump(hart, {self.text(address)});"
            case Do(call):
                yield f"{self.leaf(call)};"
            case When(condition, then, otherwise):
                yield f"if ({self.text(condition)}) {{"
                yield from (*self._block(then), "} else {", *self._block(otherwise), "}")
            case Lanes(_, [Set(target, value)]) if value.op == "matmul":
                yield from self._matrix_product(target, value)
            case Lanes():
                yield from self._lanes(statement)

    def _assign(self, target: Expr, value: str) -> str:
        if target.op == "load" and target.value == MEMORY:
            address, size = self.text(target.args[0]), target.dtype.bits // 8
            return f"store_{self._access}(hart, op, {address}, {size}, {value});"
        if (element := self._element(target)) and target.dtype is BOOL:
            return f"set_mask_bit({', '.join(element)}, {value});"
        if target.value not in self._positions and target.value not in _STATE:
            self._locals.add(target)
        return f"{self.leaf(target)} = {value};"

    def _matrix_product(self, target: Expr, product: Expr) -> Iterator[str]:
        dot: Dot = product.value
        total, a, b = var("the sum", dot.sum), var("the left", U8), var("the right", U8)
        self._locals |= {total, a, b}
        result, sums, left, right = (
            f"o{self._positions[x.value]}" for x in (target, *product.args)
        )
        side, depth = dot.side, dot.depth
        yield f"if (!has_matrix_shape(hart, {side * depth})) return;"
        yield f"{{ {c_type(dot.sum)} sums[{side * side}];"
        yield f"__builtin_memcpy(sums, {sums}, sizeof sums);"
        yield f"for (int i = 0; i < {side}; i++) for (int j = 0; j < {side}; j++) {{"
        yield f"{self.leaf(total)} = sums[i * {side} + j];"
        yield f"for (int k = 0; k < {depth}; k++) {{"
        yield f"{self.leaf(a)} = ((uint8_t *){left})[(i + {dot.first_row}) * {depth} + k];"
        yield f"{self.leaf(b)} = ((uint8_t *){right})[j * {depth} + k];"
        yield f"{self.leaf(total)} = {self.text(dot.add_product(total, a, b))}; }}"
        yield f"sums[i * {side} + j] = {self.leaf(total)}; }}"
        yield f"__builtin_memcpy({result}, sums, sizeof sums); }}"

    def _count(self, loop: Lanes) -> str:
        """No description may reach the host's memory. `vl` lanes are known to fit a `V` group."""
        count = self.text(loop.count)
        for position, operand in enumerate(self._instruction.operands):
            if operand.kind is Kind.WHOLE or (operand.kind is Kind.V and loop.count is not VL):
                count = f"at_most({count}, {self._room(position)})"
        return count

    def _lanes(self, loop: Lanes) -> Iterator[str]:
        count = self._count(loop)
        if self._fast and (block := self._block_transfer(loop.body, count)):
            yield block
            return
        match loop.body:
            case [Set(target, value)] if self._fast and _is_mask(target) and not value.loads:
                yield f"FILL_MASK(o{self._positions[target.value]}, {count}, {self.text(value)});"
                return
        yield f"{{ int64_t count = {count};"
        if self._fast and _lanes_are_independent(loop.body):
            yield "INDEPENDENT_ITERATIONS"
        yield "for (int64_t lane = 0; lane < count; lane++) {"
        mask = self._instruction.position_of(Kind.MASK)
        if mask is not None and loop.count is VL and not self._fast:
            yield f"if (!o{mask} && !mask_bit(hart->r.v, lane)) continue;"
        yield from (*self._block(loop.body), "}}")

    def _block_transfer(self, body: Behaviour, count: str) -> str | None:
        """One copy in place of a loop that moves consecutive elements to or from memory."""
        match body:
            case [Set(target, value)] if {target.op, value.op} == {"load", "vector"}:
                access, vector = (target, value) if target.op == "load" else (value, target)
            case _:
                return None
        address, size = access.args[0], access.dtype.bits // 8
        base = substitute(address, {LANE: 0})
        if access.value != MEMORY or address is not base + cast(LANE, address.dtype) * size:
            return None
        registers = f"(uint8_t *)o{self._positions[vector.value]}"
        write = int(access is target)
        return f"move_block(hart, op, {self.text(base)}, {count} * {size}, {write}, {registers});"


def _is_mask(target: Expr) -> bool:
    return target.op == "vector" and target.dtype is BOOL


def _lanes_are_independent(body: Behaviour) -> bool:
    """Whether several lanes may read their sources before any of them writes. Where widths differ,
    the overlaps that RVV allows only ever overwrite elements that have been read."""
    match body:
        case [Set(target, value)]:
            return target.op == "vector" and target.dtype is not BOOL and not value.loads
    return False
