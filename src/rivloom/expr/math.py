"""Elementary functions, each with its exact meaning and an expansion into plain arithmetic.

An expansion is within 4 ulp wherever the result is a normal number, and treats infinities and NaN
as the reference does. A subnormal result may become zero. None of them divides, since a vector
division costs as much as a whole expansion.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rivloom.errors import Error
from rivloom.expr.build import (
    binary,
    bitcast,
    cast,
    equal,
    fma,
    maximum,
    minimum,
    select,
    transform,
    unary,
)
from rivloom.expr.dtypes import F32, F64, I32, Array
from rivloom.expr.node import Expr, const

# From tools/fit_polynomials.py, lowest power first.
# fmt: off
_EXP = (0.9999999, 0.50000226, 0.16667198, 0.041620117, 0.00831904, 0.0016311518)
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366258, 0.0013870646)
_LOG1P = (
    -0.4999999, 0.33333945, -0.25001773, 0.19962235, -0.16570395,
    0.149165, -0.14307174, 0.08737681,
)
_RECIPROCAL = (-0.956498, 0.6925051, -0.23708872)
_LOG_ERFC = (
    -1.1283792, -0.636615, -0.10283348, 0.019408708, -0.00039253698,
    -0.0010420952, 0.00025520008, -2.6742177e-06, -4.5296742e-06,
)
# fmt: on

_LN2 = float(np.float32(math.log(2)))
_LN2_REST = math.log(2) - _LN2
_FRACTION_BITS = 23
_ROUNDER = 1.5 * 2**_FRACTION_BITS + 127
"""Adding this rounds to an integer, and leaves it as a biased exponent in the low bits."""


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], F32)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _power_of_two(rounded: Expr) -> Expr:
    """2**n, given `n + _ROUNDER`."""
    return bitcast(bitcast(rounded, I32) << _FRACTION_BITS, F32)


def _exp_from(x: Expr, rounded: Expr) -> Expr:
    """exp(x) as 2**n * exp(x - n ln 2), given `n + _ROUNDER`."""
    n = rounded - _ROUNDER
    rest = fma(n, -_LN2_REST, fma(n, -_LN2, x))
    result = _polynomial(rest, (1, *_EXP)) * _power_of_two(rounded)
    return select(x < -126.4 * _LN2, 0, result)


def _exp(x: Expr) -> Expr:
    # With n held to 127, the polynomial covers the last binade and overflows by itself after it.
    return _exp_from(x, minimum(fma(x, 1 / math.log(2), _ROUNDER), _ROUNDER + 127))


def _one_minus_exp(x: Expr) -> Expr:
    """1 - exp(x) for -80 < x <= 0, without cancellation near zero."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    rest = fma(rounded - _ROUNDER, -_LN2, x)
    expm1 = fma(rest * rest, _polynomial(rest, _EXPM1), rest)
    scale = _power_of_two(rounded)
    return fma(-scale, expm1, 1 - scale)


def _reciprocal_of_one_plus(x: Expr) -> Expr:
    """1 / (1 + x) for 0 <= x <= 1: an estimate, then one step that cubes its error."""
    estimate = _polynomial(x, (1, *_RECIPROCAL))
    error = fma(-x, estimate, 1 - estimate)
    return fma(estimate, fma(error, error, error), estimate)


def _magnitude_up_to(x: Expr, limit: float) -> Expr:
    """Unlike `minimum`, this keeps a NaN."""
    magnitude = unary("abs", x)
    return select(magnitude > limit, limit, magnitude)


def _log(x: Expr) -> Expr:
    """n ln 2 + log(m), where x = 2**n * m and sqrt(1/2) <= m < sqrt(2)."""
    # A subnormal number gets a full fraction, under an exponent field that goes below zero.
    normalized = bitcast(x * 2.0**_FRACTION_BITS, I32) - (_FRACTION_BITS << _FRACTION_BITS)
    least = bitcast(const(math.sqrt(0.5), F32), I32)
    offset = select(x < 2.0**-126, normalized, bitcast(x, I32)) - least
    rest = bitcast((offset & (1 << _FRACTION_BITS) - 1) + least, F32) - 1
    log1p = fma(rest * rest, _polynomial(rest, _LOG1P), rest)
    result = fma(cast(offset >> _FRACTION_BITS, F32), _LN2, log1p)
    # This line lies below the logarithm of every finite number, and is infinite when x is.
    result = maximum(result, fma(x, 2.0**-126, -128))
    return select(x > 0, result, select(equal(x, 0), const(-math.inf, F32), math.nan))


def _tanh(x: Expr) -> Expr:
    """(1 - e) / (1 + e), where e = exp(-2 |x|)."""
    numerator = _one_minus_exp(_magnitude_up_to(x, 10) * -2)
    return binary("copysign", numerator * _reciprocal_of_one_plus(1 - numerator), x)


def _erf(x: Expr) -> Expr:
    """1 - exp(log(erfc |x|)): that logarithm is smooth enough for a single polynomial."""
    magnitude = _magnitude_up_to(x, 4)
    return binary("copysign", _one_minus_exp(magnitude * _polynomial(magnitude, _LOG_ERFC)), x)


def _sigmoid(x: Expr) -> Expr:
    """1 / (1 + e) to the right of zero and e / (1 + e) to the left, where e = exp(-|x|)."""
    falling = binary("copysign", x, -1)
    power = _exp_from(falling, fma(falling, 1 / math.log(2), _ROUNDER))
    reciprocal = _reciprocal_of_one_plus(power)
    return select(x < 0, power * reciprocal, reciprocal)


@dataclass(frozen=True)
class Function:
    reference: Callable[[Array], Array]
    """The function over float64 arrays."""
    expand: Callable[[Expr], Expr]
    """Its approximation over an f32 expression, free of branches and tables."""


FUNCTIONS: dict[str, Function] = {
    "exp": Function(np.exp, _exp),
    "log": Function(np.log, _log),
    "tanh": Function(np.tanh, _tanh),
    "erf": Function(np.vectorize(math.erf, otypes=[np.float64]), _erf),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), _sigmoid),
}


def expand_functions(root: Expr) -> Expr:
    """`root` with each of `FUNCTIONS` replaced by its expansion. Narrow floats go through f32."""

    def expand(found: Expr) -> Expr | None:
        if found.op not in FUNCTIONS:
            return None
        if found.dtype is F64:
            raise Error(f"{found.op} of f64 is not supported. Convert the model to f32.")
        return cast(FUNCTIONS[found.op].expand(cast(found.args[0], F32)), found.dtype)

    return transform(root, expand)
