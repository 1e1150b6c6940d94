"""Identities that let a chip with few instructions do one operation by means of others.

Some are each other's inverses. So that selection ends, an operation that one of them brings in may
be replaced only by a later one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import xor

from rivloom.backend.soft_floats import binary_on_bits
from rivloom.expr import Expr, binary, bitcast, cast, fma, rint, select, unary
from rivloom.expr.dtypes import F32, I32, integer


def _by_other_arithmetic(value: Expr) -> Expr | None:
    """A multiply-add gives the others exactly, down to the sign of a zero. They give it with one
    rounding more."""
    if value.op == "fma":
        return value.args[0] * value.args[1] + value.args[2]
    if not value.dtype.is_float or value.op not in ("add", "sub", "mul"):
        return None
    left, right = value.args
    if value.op == "mul":
        return fma(left, right, -0.0)
    return fma(right, 1 if value.op == "add" else -1, left)


def _mirror_extremum(value: Expr) -> Expr | None:
    if value.op not in ("min", "max") or not value.dtype.is_float:
        return None
    return -binary("max" if value.op == "min" else "min", -value.args[0], -value.args[1])


def _sign_by_bits(value: Expr) -> Expr | None:
    if value.op not in ("neg", "abs", "copysign") or not value.dtype.is_float:
        return None
    bits = [bitcast(arg, integer(value.dtype.bits)) for arg in value.args]
    sign, magnitude = bits[0].dtype.limits
    if value.op == "neg":
        return bitcast(bits[0] ^ sign, value.dtype)
    signs = [each & sign for each in bits[1:]]
    return bitcast(reduce(xor, signs, bits[0] & magnitude), value.dtype)


def _compare_by_bits(value: Expr) -> Expr | None:
    is_comparison = value.op in ("eq", "ne", "lt", "le", "min", "max")
    if not is_comparison or value.args[0].dtype is not F32 or value.varying:
        return None
    result = binary_on_bits(value.op, *(bitcast(arg, I32) for arg in value.args))
    return bitcast(result, F32) if value.dtype is F32 else result


def _truncate_by_rounding(value: Expr) -> Expr | None:
    """Rounds to nearest, and steps back where that went away from zero."""
    if value.op != "cast" or value.dtype is not I32 or value.args[0].dtype is not F32:
        return None
    (number,), nearest = value.args, rint(value.args[0], I32)
    overshot = unary("abs", number) < unary("abs", cast(nearest, F32))
    return select(overshot, select(nearest < 0, nearest + 1, nearest - 1), nearest)


def _integer_identity(value: Expr) -> Expr | None:
    if len(value.args) != 2 or not (dtype := value.args[0].dtype).is_integer:
        return None
    left, right = value.args
    signed = integer(dtype.bits)
    match value.op:
        case "or":
            return left ^ right ^ left & right
        case "xor":
            return (left | right) - (left & right)
        case "sub":
            return ~right + (left + 1) if left.op == "const" else left + ~right + 1
        case "rem":
            return left - left / right * right
        case "shl" if right.op == "const":
            return left * (1 << int(right.value) % dtype.bits)
        case "shr" if right.op == "const" and not dtype.is_signed:
            amount = int(right.value) % dtype.bits
            return cast(cast(left, signed) >> amount, dtype) & (1 << dtype.bits - amount) - 1
        case "lt" if not dtype.is_signed:
            return cast(left, signed) ^ signed.limits[0] < cast(right, signed) ^ signed.limits[0]
    return None


IDENTITIES: tuple[Callable[[Expr], Expr | None], ...] = (
    _truncate_by_rounding,
    _mirror_extremum,
    _by_other_arithmetic,
    _compare_by_bits,
    _sign_by_bits,
    _integer_identity,
)
