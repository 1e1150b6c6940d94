"""Turns the loop IR's expressions into ones over machine types, which patterns can match.

Indices become register-wide integers, subscripts become addresses, booleans in memory become
bytes, and elementary functions become arithmetic.
"""

from __future__ import annotations

from functools import reduce
from operator import mul

from rivloom.expr import (
    LANE,
    DType,
    Expr,
    binary,
    cast,
    const,
    greatest,
    least,
    linear_in,
    select,
    var,
    walk,
)
from rivloom.expr.build import rebuild
from rivloom.expr.dtypes import BOOL, I32, INDEX, U8, U32, integer
from rivloom.expr.index import polynomial, scaled, terms_of
from rivloom.expr.math import FUNCTIONS, expand_functions
from rivloom.expr.node import load, node
from rivloom.isa.instruction_set import MissingInstructionError
from rivloom.loops.ir import Buffer

_ZERO = const(0)


class WordLowering:
    """On its own it serves to estimate costs. Code generation overrides how indices and addresses
    are computed."""

    def __init__(self, word: DType) -> None:
        self.word, self._lane = word, cast(LANE, word)
        self._lowered: dict[Expr, Expr] = {}

    def lower(self, value: Expr) -> Expr:
        """Lower the expression of one statement."""
        self._lowered = {}
        return self._lower(value)

    def lower_store(self, element: Expr, value: Expr) -> tuple[Expr, Expr]:
        stored = self.lower(select(value, const(1, U8), 0) if value.dtype is BOOL else value)
        return self.access(element), stored

    def _lower(self, value: Expr) -> Expr:
        if not value.args and value.dtype is not INDEX and value.op != "load":
            return value
        if value not in self._lowered:
            self._lowered[value] = self._translate(value)
        return self._lowered[value]

    def _translate(self, value: Expr) -> Expr:
        if value.op == "load":
            access = self.access(value)
            return cast(access, BOOL) if value.dtype is BOOL else access
        if value.dtype is INDEX:
            return self.index(value)
        if value.op in FUNCTIONS:
            return self._lower(expand_functions(value))
        args = tuple(map(self._lower, value.args))
        if value.op == "mulh":  # as descriptions state it
            wide = integer(2 * value.dtype.bits, value.dtype.is_signed)
            return cast(cast(args[0], wide) * cast(args[1], wide) >> value.dtype.bits, value.dtype)
        if value.op == "sub" and args[1].op == "const" and value.dtype.is_integer:
            return args[0] + -int(args[1].value)
        return rebuild(value, args)

    def access(self, element: Expr) -> Expr:
        buffer: Buffer = element.value
        dtype = U8 if buffer.dtype is BOOL else buffer.dtype
        index, size = element.args[0], dtype.bits // 8
        if size == 1 and index.varying and (entry := _entry_of_table(index)) is not None:
            base, _ = self.address(buffer, index - entry, with_offset=False)
            return load(buffer, dtype, base + self.index(entry))
        linear = linear_in(index, LANE) if index.varying else (_ZERO, index)
        is_scattered = linear is None or linear[1].varying
        if dtype.bits % 8 or (is_scattered and not _has_narrow_lanes(scaled(index, size))):
            raise MissingInstructionError(f"the target has no instruction that accesses {element}")
        if linear is None or is_scattered:
            offsets = _across_lanes(scaled(index, size))
            base, _ = self.address(buffer, scaled(index, size) - offsets, with_offset=False)
            apart = cast(_LaneLowering(self).index(offsets), U32)
            return load(buffer, dtype, base + cast(apart, self.word))
        stride, first = linear[0], scaled(linear[1], size)
        if stride is _ZERO:
            base, offset = self.address(buffer, first, with_offset=True)
            return load(buffer, dtype, node("add", self.word, (base, const(offset, self.word))))
        base, _ = self.address(buffer, first, with_offset=False)
        return load(buffer, dtype, base + self._lane * self.index(scaled(stride, size)))

    def address(self, buffer: Buffer, offset: Expr, with_offset: bool) -> tuple[Expr, int]:
        """A register and, if the instruction has room for one, a constant to add to it."""
        return self.index(offset) if offset.loads else var("address", self.word), 0

    def variable(self, index: Expr) -> Expr:
        """Names alone do not tell variables apart: a model may call a dimension anything."""
        if index is LANE:
            return self._lane
        return node(index.op, self.word, value=f"{index.value} in {index.interval}")

    def depth(self, index: Expr) -> int:
        """Sums add their terms in this order, so that partial sums can leave inner loops."""
        return 0

    def index(self, index: Expr) -> Expr:
        match index.op:
            case "const":
                return const(index.value, self.word)
            case "var" | "vector":
                return self.variable(index)
            case "sum":
                return self._sum(index)
            case "product":
                return reduce(mul, map(self.index, sorted(index.args, key=self.depth)))
            case "floordiv" | "mod":
                return self._division(index)
            case "cast" | "rint":
                return rebuild(node(index.op, self.word), (self._lower(index.args[0]),))
            case "select":
                return select(*map(self._lower, index.args))
        return binary(index.op, *map(self.index, index.args))

    def _sum(self, index: Expr) -> Expr:
        terms, constant = terms_of(index)
        parts = []
        for term in sorted(terms, key=self.depth):
            scale, part = abs(terms[term]), self.index(term)
            part = part << scale.bit_length() - 1 if scale.bit_count() == 1 else part * scale
            parts.append(part if terms[term] > 0 else -part)
        return reduce(_add_or_subtract, parts) + constant

    def _division(self, index: Expr) -> Expr:
        dividend, divisor = map(self.index, index.args)
        if divisor.op == "const" and divisor.value.bit_count() == 1:
            mask: int = divisor.value - 1
            return dividend & mask if index.op == "mod" else dividend >> mask.bit_length()
        result = binary("rem" if index.op == "mod" else "div", dividend, divisor)
        if least(index.args[0]) >= 0:
            return result
        # Truncation rounded a negative quotient up wherever it left a negative remainder.
        rounded_up = binary("rem", dividend, divisor) >> self.word.bits - 1
        return result + (rounded_up & divisor if index.op == "mod" else rounded_up)


class _LaneLowering(WordLowering):
    """Computes the offsets of an indexed access in 32 bits, whatever the width of an address."""

    def __init__(self, outer: WordLowering) -> None:
        super().__init__(I32)
        self._outer = outer

    def access(self, element: Expr) -> Expr:
        return self._outer.access(element)

    def index(self, index: Expr) -> Expr:
        if index.varying or index.op == "const":
            return super().index(index)
        return cast(self._outer.index(index), I32)


def _across_lanes(index: Expr) -> Expr:
    """The terms that differ from lane to lane, moved so that they are never negative."""
    varying = polynomial(
        {term: scale for term, scale in terms_of(index)[0].items() if term.varying}
    )
    return varying - min(least(varying), 0)


def _has_narrow_lanes(index: Expr) -> bool:
    """Sums may wrap on their way to a small result, but what is compared or divided may not."""
    parts = [part for part in walk(index) if part.varying and part.dtype is INDEX]
    operands = (
        arg for part in parts if part.op in ("min", "max", "floordiv", "mod") for arg in part.args
    )
    exact = (
        each for each in (_across_lanes(index), *operands) if each.op not in ("cast", "select")
    )
    is_named = any(part.op == "vector" and part is not LANE for part in parts)
    return not is_named and all(
        I32.limits[0] <= least(x) <= greatest(x) <= I32.limits[1] for x in exact
    )


def _entry_of_table(subscript: Expr) -> Expr | None:
    """The part that differs from lane to lane, if it is an unsigned byte."""
    match [(term, scale) for term, scale in terms_of(subscript)[0].items() if term.varying]:
        case [(term, 1)] if term.op == "cast" and term.args[0].dtype is U8:
            return term
    return None


def _add_or_subtract(total: Expr, part: Expr) -> Expr:
    negated = part.op == "sub" and part.args[0].op == "const" and part.args[0].value == 0
    return total - part.args[1] if negated else total + part
