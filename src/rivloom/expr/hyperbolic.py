"""The hyperbolic functions and their inverses, for f32 and f64, by way of `expm1` and `log1p`."""

from __future__ import annotations

import math

from rivloom.expr.build import binary, fma, select, unary
from rivloom.expr.node import Expr

_LARGE = 2.0**28
"""From here on, 1 is lost beside the square."""
_ONE_SIDED = 40
"""From here on, exp(-x) is lost beside exp(x)."""


def _excess(size: Expr) -> Expr:
    """exp(size) - 1. Past `_ONE_SIDED` it is exp(size - 1), which overflows after sinh does."""
    return unary("expm1", select(size > _ONE_SIDED, size - 1, size))


def sinh(x: Expr) -> Expr:
    size = unary("abs", x)
    excess = _excess(size)
    near = (excess + excess / (excess + 1)) * 0.5
    return binary("copysign", select(size > _ONE_SIDED, excess * (math.e / 2), near), x)


def cosh(x: Expr) -> Expr:
    size = unary("abs", x)
    excess = _excess(size)
    return select(
        size > _ONE_SIDED, excess * (math.e / 2), fma(excess + 1, 0.5, 0.5 / (excess + 1))
    )


def _inverse(size: Expr, excess: Expr) -> Expr:
    """log(1 + excess), which for a large size is log(2 size)."""
    logarithm = unary("log1p", select(size > _LARGE, size - 1, excess))
    return select(size > _LARGE, logarithm + math.log(2), logarithm)


def asinh(x: Expr) -> Expr:
    size = unary("abs", x)
    excess = size + size * size / (unary("sqrt", fma(size, size, 1)) + 1)
    return binary("copysign", _inverse(size, excess), x)


def acosh(x: Expr) -> Expr:
    above = x - 1
    excess = above + unary("sqrt", fma(above, above, above * 2))
    return select(x < 1, math.nan, _inverse(x, excess))


def atanh(x: Expr) -> Expr:
    size = unary("abs", x)
    return binary("copysign", unary("log1p", size / (1 - size) * 2) * 0.5, x)
