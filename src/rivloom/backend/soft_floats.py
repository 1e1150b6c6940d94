"""f32 arithmetic on integers, for cores with no FPU. Each float is the i32 of its bits.

Results are IEEE 754's, rounded to nearest even, and a NaN is RISC-V's canonical one. The exception
is a multiply-add, which rounds twice.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from rivloom.expr import DType, Expr, bitcast, cast, const, equal, maximum, minimum, select, walk
from rivloom.expr.build import binary, rebuild
from rivloom.expr.dtypes import F32, I32, INDEX, U32
from rivloom.expr.node import node
from rivloom.isa.instruction_set import MissingInstructionError
from rivloom.loops.ir import Buffer

_SIGN, _INFINITY, _NAN = -(1 << 31), 0x7F800000, 0x7FC00000
_SPARE = 7
"""Bits below the last place. A normal significand then has its top at bit 30."""


def integer_buffer(buffer: Buffer) -> Buffer:
    return replace(buffer, dtype=I32) if buffer.dtype is F32 else buffer


def on_integers(root: Expr) -> Expr:
    parts: dict[Expr, Expr] = {}
    for value in walk(root):
        args = tuple(parts[arg] for arg in value.args)
        has_floats = any(each.dtype is F32 for each in (value, *value.args))
        parts[value] = _translate(value, args) if has_floats else rebuild(value, args)
    return parts[root]


@dataclass(frozen=True)
class _Float:
    bits: Expr

    @property
    def magnitude(self) -> Expr:
        return self.bits & ~_SIGN

    @property
    def is_nan(self) -> Expr:
        return self.magnitude > _INFINITY

    @property
    def is_infinite(self) -> Expr:
        return equal(self.magnitude, _INFINITY)

    @property
    def is_zero(self) -> Expr:
        return equal(self.magnitude, 0)

    @property
    def key(self) -> Expr:
        """An integer that orders as the number does, with -0 below 0."""
        return self.bits ^ self.bits >> 31 & ~_SIGN

    def parts(self) -> tuple[Expr, Expr]:
        """The biased exponent and the significand. A subnormal's top is below bit 30."""
        exponent = maximum(self.magnitude >> 23, 1)
        return exponent, self.magnitude - (exponent - 1 << 23) << _SPARE


def _normalized(exponent: Expr, significand: Expr) -> tuple[Expr, Expr]:
    """The same number, unless it is zero, with the top of its significand at bit 30."""
    for step in (16, 8, 4, 2, 1):
        shift = cast(significand < 1 << 31 - step, I32) << step.bit_length() - 1
        exponent, significand = exponent - shift, significand << shift
    return exponent, significand


def _shifted_right(significand: Expr, amount: Expr | int) -> Expr:
    """Any bit that is lost sets the lowest, which is all that rounding needs to know."""
    amount = minimum(const(amount, I32) if isinstance(amount, int) else amount, 31)
    kept = cast(cast(significand, U32) >> cast(amount, U32), I32)
    return kept | cast(~equal(kept << amount, significand), I32)


def _rounded(exponent: Expr, significand: Expr) -> Expr:
    """The magnitude's bits, from a normalized significand. A carry runs into the exponent."""
    significand = _shifted_right(significand, maximum(1 - exponent, 0))
    halves = (significand >> 1 | significand & 1) + (significand >> _SPARE & 1)
    fraction = halves + (1 << _SPARE - 2) - 1 >> _SPARE - 1
    return select(exponent > 254, _INFINITY, (maximum(exponent, 1) - 1 << 23) + fraction)


def _add(a: _Float, b: _Float) -> Expr:
    swap = a.magnitude < b.magnitude
    large, small = _Float(select(swap, b.bits, a.bits)), _Float(select(swap, a.bits, b.bits))
    (exponent, first), (other, second) = large.parts(), small.parts()
    second, opposite = _shifted_right(second >> 1, exponent - other), a.bits ^ b.bits < 0
    total = (first >> 1) + select(opposite, -second, second)
    result = large.bits & _SIGN | _rounded(*_normalized(exponent + 1, total))
    result = select(equal(total, 0), a.bits & b.bits & _SIGN, result)
    result = select(large.is_infinite, large.bits, result)
    return select(large.is_nan | small.is_infinite & opposite, _NAN, result)


def _multiply(a: _Float, b: _Float) -> Expr:
    (first_exponent, first), (second_exponent, second) = (_normalized(*x.parts()) for x in (a, b))
    high = cast(binary("mulh", cast(first << 1, U32), cast(second, U32)), I32)
    product = high | cast(~equal((first << 1) * second, 0), I32)
    low = cast(product < 1 << 30, I32)
    magnitude = _rounded(first_exponent + second_exponent - 126 - low, product << low)
    is_zero, is_infinite = a.is_zero | b.is_zero, a.is_infinite | b.is_infinite
    return _special(a, b, magnitude, is_zero, is_infinite)


def _divide(a: _Float, b: _Float) -> Expr:
    """Long division, seven bits at a time."""
    (first_exponent, rest), (second_exponent, divisor) = (_normalized(*x.parts()) for x in (a, b))
    low = cast(rest < divisor, I32)
    rest, divisor, quotient = rest >> _SPARE << low, divisor >> _SPARE | 1 << 23, const(1, I32)
    rest -= divisor
    for _ in range(4):
        digit = (rest << 7) / divisor
        rest, quotient = (rest << 7) - digit * divisor, quotient << 7 | digit
    quotient = quotient << 2 | cast(~equal(rest, 0), I32)
    magnitude = _rounded(first_exponent - second_exponent + 127 - low, quotient)
    return _special(a, b, magnitude, a.is_zero | b.is_infinite, a.is_infinite | b.is_zero)


def _special(a: _Float, b: _Float, magnitude: Expr, is_zero: Expr, is_infinite: Expr) -> Expr:
    magnitude = select(is_zero, 0, select(is_infinite, _INFINITY, magnitude))
    is_nan = a.is_nan | b.is_nan | is_zero & is_infinite
    return select(is_nan, _NAN, (a.bits ^ b.bits) & _SIGN | magnitude)


def _square_root(a: _Float) -> Expr:
    """One bit of the root for every two of the significand."""
    exponent, significand = _normalized(*a.parts())
    pending, root, rest = significand << (~exponent & 1), const(0, I32), const(0, I32)
    for _ in range(26):
        rest, pending = rest << 2 | pending >> 30 & 3, pending << 2
        trial = root << 2 | 1
        fits = cast(rest >= trial, I32)
        rest, root = rest - (trial & -fits), root << 1 | fits
    result = _rounded(exponent + 127 >> 1, root << 5 | cast(~equal(rest, 0), I32))
    result = select(a.is_nan | (a.bits < 0), _NAN, select(a.is_infinite, a.bits, result))
    return select(a.is_zero, a.bits, result)


def _from_integer(number: Expr) -> Expr:
    bits = cast(number, I32)
    negative = bits >> 31 if number.dtype.is_signed else const(0, I32)
    magnitude = (bits ^ negative) - negative
    top = cast(magnitude < 0, I32)
    result = _rounded(*_normalized(top + 157, _shifted_right(magnitude, top)))
    return select(equal(bits, 0), 0, negative & _SIGN | result)


def _to_integer(a: _Float, dtype: DType, to_nearest: bool) -> Expr:
    exponent, significand = a.parts()
    quarters = _shifted_right(significand, maximum(155 - exponent, 0))
    rounded = cast(quarters, U32) + (cast(quarters >> 2 & 1, U32) + 1 if to_nearest else 0) >> 2
    whole = cast(significand >> 2 << (maximum(exponent, 155) - 155), U32)
    magnitude = select(exponent > 158, -1, select(exponent > 155, whole, rounded))
    low, high = dtype.limits
    negative = -minimum(magnitude, -low)
    return cast(select((a.bits < 0) & ~a.is_nan, negative, minimum(magnitude, high)), dtype)


def _translate(value: Expr, args: tuple[Expr, ...]) -> Expr:
    op, floats = value.op, [_Float(arg) for arg in args]
    source = value.args[0].dtype if args else F32
    match op:
        case "const":
            return bitcast(value, I32)
        case "var":
            return node(op, I32, value=f"{value.value}.bits")
        case "load":
            return integer_buffer(value.value)[args[0]]
        case "select":
            return select(*args)
        case "bitcast":
            return cast(args[0], I32 if value.dtype is F32 else value.dtype)
        case "cast" if source is INDEX:
            return _from_integer(cast(args[0], I32))
        case "cast" if not source.is_float and source.bits <= 32:
            return _from_integer(args[0])
        case "cast" | "rint" if value.dtype.is_integer and value.dtype.bits <= 32:
            return _to_integer(floats[0], value.dtype, op == "rint")
        case "neg" | "abs":
            return args[0] ^ _SIGN if op == "neg" else floats[0].magnitude
        case "sqrt":
            return _square_root(floats[0])
        case "fma":
            return _add(_Float(_multiply(floats[0], floats[1])), floats[2])
        case _ if len(floats) == 2 and op != "fold":
            return binary_on_bits(op, *args)
    raise MissingInstructionError(f"the target has no instruction for {op} of {source}")


def binary_on_bits(op: str, left: Expr, right: Expr) -> Expr:
    a, b = _Float(left), _Float(right)
    ordered, zeros = ~(a.is_nan | b.is_nan), a.is_zero & b.is_zero
    match op:
        case "add" | "sub":
            return _add(a, b if op == "add" else _Float(b.bits ^ _SIGN))
        case "mul" | "div":
            return _multiply(a, b) if op == "mul" else _divide(a, b)
        case "copysign":
            return a.magnitude | b.bits & _SIGN
        case "eq" | "ne":
            same = ordered & (equal(a.bits, b.bits) | zeros)
            return same if op == "eq" else ~same
        case "lt":
            return ordered & ~zeros & (a.key < b.key)
        case "le":
            return ordered & (zeros | (a.key <= b.key))
        case "min" | "max":
            first = b.is_nan | ~a.is_nan & (a.key < b.key if op == "min" else a.key > b.key)
            return select(a.is_nan & b.is_nan, _NAN, select(first, a.bits, b.bits))
    raise MissingInstructionError(f"the target has no instruction for {op} of f32")
