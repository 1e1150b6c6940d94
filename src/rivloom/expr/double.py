"""Expansions for f64 of the exponential, the logarithm and the activations built on them.

Models seldom need them to be fast, so most use Taylor's coefficients, and they divide.
"""

from __future__ import annotations

import math
from decimal import Decimal

from rivloom.expr.build import binary, bitcast, cast, equal, fma, select, unary
from rivloom.expr.dtypes import F64, I32, I64
from rivloom.expr.node import Expr, const
from rivloom.expr.series import (
    FRACTION_BITS,
    clamped,
    magnitude_up_to,
    polynomial,
    power_of_two,
    rounder,
)

_EXPM1 = [1 / math.factorial(power) for power in range(2, 14)]
_ATANH = [2 / power for power in range(3, 23, 2)]
# From tools/fit_polynomials.py, lowest power first.
# fmt: off
_LOG_ERFC = (
    -1.1283791670955126, -1.418099922374831, -1.644361652826145, -0.42014104477579595,
    0.8576334219055133, 0.45204575111196743, -0.9566477043786691, -0.6953825907877677,
    1.2566234030776284, 1.121471741227747, -1.4430254341322561, -3.7555115367190877,
    9.96193102545763, -21.838088468133606, 64.45102390137589, -146.85816557311114,
    222.26769013742046, -226.0920446887632, 154.94360002888996, -69.05823841966178,
    18.112312461988573, -2.115816957855257,
)
# fmt: on
_LN2 = round(math.log(2) * 2**32) / 2**32
"""Short enough that its product with any exponent is exact."""
_LN2_REST = float(Decimal(2).ln() - Decimal(_LN2))
_BITS = FRACTION_BITS[F64]
_ROUNDER = rounder(F64)


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """The n and the small e for which exp(x) = 2**n * (1 + e)."""
    n = fma(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    rest = fma(n, -_LN2_REST, fma(n, -_LN2, x))
    return n, fma(rest * rest, polynomial(rest, _EXPM1), rest)


def exp(x: Expr) -> Expr:
    n, excess = _reduce(clamped(x, -750, 710))
    # Two factors reach the results whose own exponent is out of range.
    half = fma(n, 0.5, _ROUNDER)
    return (excess + 1) * power_of_two(half) * power_of_two(n - (half - _ROUNDER) + _ROUNDER)


def expm1(x: Expr) -> Expr:
    n, excess = _reduce(clamped(x, -40, 710))
    half = power_of_two(n + (_ROUNDER - 1))
    return binary("copysign", fma(half, excess, half - 0.5) * 2, x)


def log(x: Expr) -> Expr:
    """n ln 2 + 2 atanh(f / (2 + f)), where x = 2**n * (1 + f) and f is small."""
    normalized = bitcast(x * 2.0**_BITS, I64) - (_BITS << _BITS)
    least = bitcast(const(math.sqrt(0.5), F64), I64)
    offset = select(x < 2.0**-1022, normalized, bitcast(x, I64)) - least
    rest = bitcast((offset & (1 << _BITS) - 1) + least, F64) - 1
    ratio = rest / (rest + 2)
    square = ratio * ratio
    log1p = fma(ratio, fma(square, polynomial(square, _ATANH), -rest), rest)
    n = cast(cast(offset >> _BITS, I32), F64)
    result = select(x < math.inf, fma(n, _LN2, fma(n, _LN2_REST, log1p)), x)
    return select(x > 0, result, select(equal(x, 0), const(-math.inf, F64), math.nan))


def tanh(x: Expr) -> Expr:
    excess = expm1(unary("abs", x) * -2)
    return binary("copysign", excess / (excess + 2), x)


def erf(x: Expr) -> Expr:
    """1 - exp(log(erfc |x|)), with that logarithm a polynomial in |x| / (|x| + 4)."""
    size = magnitude_up_to(x, 6)
    logarithm = polynomial(size / (size + 4), _LOG_ERFC) * fma(size * 0.25, size, size)
    return binary("copysign", expm1(logarithm), x)


def sigmoid(x: Expr) -> Expr:
    power = exp(binary("copysign", x, -1))
    return select(x < 0, power, 1) / (power + 1)
