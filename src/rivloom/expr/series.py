"""What the expansions of elementary functions share: polynomials, and the fields of a float."""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.expr.build import bitcast, fma, select, unary
from rivloom.expr.dtypes import F32, F64, DType, integer
from rivloom.expr.node import Expr, const

FRACTION_BITS = {F32: 23, F64: 52}
EXPONENT_BIAS = {F32: 127, F64: 1023}


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients come lowest power first."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def rounder(dtype: DType) -> float:
    """Adding this rounds to an integer, and leaves it as a biased exponent in the low bits."""
    return 1.5 * 2.0 ** FRACTION_BITS[dtype] + EXPONENT_BIAS[dtype]


def power_of_two(rounded: Expr) -> Expr:
    """2**n, given `n + rounder`."""
    dtype = rounded.dtype
    return bitcast(bitcast(rounded, integer(dtype.bits)) << FRACTION_BITS[dtype], dtype)


def magnitude_up_to(x: Expr, limit: float) -> Expr:
    """Unlike `minimum`, this keeps a NaN."""
    magnitude = unary("abs", x)
    return select(magnitude > limit, limit, magnitude)


def clamped(x: Expr, low: float, high: float) -> Expr:
    """This too keeps a NaN."""
    return select(x < low, low, select(x > high, high, x))
