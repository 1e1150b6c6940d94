"""Functions of single elements that several formats have, stated in the expression language."""

from __future__ import annotations

import math
from functools import reduce

import ml_dtypes

from rivloom.expr import Expr, binary, const, equal, fma, maximum, select, unary


def magnitude(x: Expr) -> Expr:
    if x.dtype.is_float:
        return unary("abs", x)
    return maximum(x, -x) if x.dtype.is_signed else x


def sign(x: Expr) -> Expr:
    return select(x > 0, const(1, x.dtype), select(x < 0, -1, x))


def round_to_even(x: Expr) -> Expr:
    """To the nearest integer, ties to even: a sum this large has no bits for a fraction."""
    whole = 2.0 ** ml_dtypes.finfo(x.dtype.numpy).nmant  # type: ignore[no-untyped-call]
    size = magnitude(x)
    return select(size < whole, binary("copysign", size + whole - whole, x), x)


def floor(x: Expr) -> Expr:
    return select(round_to_even(x) > x, round_to_even(x) - 1, round_to_even(x))


def ceiling(x: Expr) -> Expr:
    return select(round_to_even(x) < x, round_to_even(x) + 1, round_to_even(x))


def floored(rest: Expr, divisor: Expr) -> Expr:
    """The remainder that has the divisor's sign, given the one that has the dividend's."""
    differs = ~equal(rest, 0) & ((rest < 0) ^ (divisor < 0))
    result = select(differs, rest + divisor, rest)
    return binary("copysign", result, divisor) if rest.dtype.is_float else result


def power(x: Expr, y: Expr) -> Expr:
    if y.op == "const" and abs(y.value) in (0.5, *range(17)):
        factors = [unary("sqrt", x)] if abs(y.value) == 0.5 else [x] * int(abs(y.value))
        result = reduce(lambda a, b: a * b, factors) if factors else const(1, x.dtype)
        return 1 / result if y.value < 0 else result
    size = unary("exp", y * unary("log", magnitude(x)))
    whole, even = equal(round_to_even(y), y), equal(round_to_even(y * 0.5) * 2, y)
    signed = select(even, size, binary("copysign", size, x))
    result = select(whole, signed, select(x < 0, math.nan, size))
    is_one = equal(y, 0) | equal(x, 1) | equal(x, -1) & even  # an infinity counts as even
    return select(is_one, 1, result)


def exponential_unit(x: Expr, alpha: float, exponent: Expr) -> Expr:
    return select(x < 0, unary("expm1", exponent) * alpha, x)


def leaky_relu(x: Expr, alpha: float) -> Expr:
    if 0 < alpha <= 1:  # a maximum costs a quarter of a comparison and a selection
        return maximum(x, x * alpha)
    return select(x < 0, x * alpha, x)


def gelu(x: Expr, *, by_tanh: bool) -> Expr:
    if not by_tanh:
        return x * fma(unary("erf", x * 0.5**0.5), 0.5, 0.5)
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    return x * unary("sigmoid", x * fma(x * x, 0.044715 * slope, slope))
