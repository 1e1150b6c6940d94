"""Elementary functions, each with its exact meaning and an expansion into plain arithmetic.

An expansion is within 4 ulp wherever the result is a normal number, and treats infinities and NaN
as the reference does. A subnormal result may become zero. The two GELUs cancel to the left of zero,
as their definitions do, so theirs is 4 ulp of the argument. Those that activations use do not
divide in f32, since a vector division costs as much as a whole expansion.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rivloom.expr import double, hyperbolic, trigonometry
from rivloom.expr.build import (
    binary,
    bitcast,
    cast,
    fma,
    maximum,
    minimum,
    select,
    transform,
    unary,
)
from rivloom.expr.dtypes import F32, F64, I32, Array
from rivloom.expr.node import Expr, const
from rivloom.expr.series import (
    FRACTION_BITS,
    clamped,
    magnitude_up_to,
    polynomial,
    power_of_two,
    rounder,
)

# From tools/fit_polynomials.py, lowest power first.
# fmt: off
_EXP = (0.9999999, 0.50000226, 0.16667198, 0.041620117, 0.00831904, 0.0016311518)
_EXP_NEAR_ZERO = (0.9999997, 0.4999915, 0.16667648, 0.041897867, 0.008289737)
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366258, 0.0013870646)
_TANH = (-0.33331275, 0.13110721)
_LOG1P = (
    -0.4999999, 0.33333945, -0.25001773, 0.19962235, -0.16570395,
    0.149165, -0.14307174, 0.08737681,
)
_ERF = (
    0.12837917, 0.5570428, 0.016713295, -0.052716415,
    -0.001489326, 0.0041011665, -0.0007105534, 3.835842e-05,
)
_GELU = (
    -0.19947103, -0.1392631, -0.0058929627, 0.026309798,
    0.0011276557, -0.004161851, 0.001029603, -8.067012e-05,
)
_GELU_END = 4.303122
_GELU_TANH = (
    -0.39893982, -0.23879945, 0.045632765, 0.07394425, -0.0055788807, -0.014218308,
    -0.015143123, 0.02495658, -0.013137411, 0.0031903882, -0.0003031212,
)
_GELU_TANH_END = 2.7117105
# fmt: on

GELU_SLOPE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
"""`gelu_tanh` is x * (1 + tanh(slope * (x + cubic * x**3))) / 2."""

_LOG2_E = 1 / math.log(2)
_LN2 = float(np.float32(math.log(2)))
_LN2_REST = math.log(2) - _LN2
_FRACTION_BITS = FRACTION_BITS[F32]
_ROUNDER = rounder(F32)


def _remainder(x: Expr, n: Expr) -> Expr:
    """x - n ln 2, to more digits of ln 2 than f32 has."""
    return fma(n, -_LN2_REST, fma(n, -_LN2, x))


def _exp(x: Expr) -> Expr:
    """2**n * exp(x - n ln 2)."""
    # With n held to 127, the polynomial covers the last binade and overflows by itself after it.
    rounded = minimum(fma(x, _LOG2_E, _ROUNDER), _ROUNDER + 127)
    rest, scale = _remainder(x, rounded - _ROUNDER), power_of_two(rounded)
    return select(rounded < _ROUNDER - 126, 0, fma(polynomial(rest, _EXP), rest * scale, scale))


def _rough_reciprocal(x: Expr) -> Expr:
    """1 / x to 13 bits, for 1 <= x <= 2**126.

    Negating the bits negates the logarithm, roughly. With this offset, x times the guess lies
    between `low` and `high`, where a straight line is close enough to its reciprocal.
    """
    low, high = math.sqrt(2), (1 + math.sqrt(2)) ** 2 / 4
    guess = bitcast(bitcast(const(low * 2.0**127, F32), I32) - bitcast(x, I32), F32)
    slope = -2 / (low * high + (low + high) ** 2 / 4)
    return guess * slope * fma(x, guess, -(low + high))


def _log(x: Expr) -> Expr:
    """n ln 2 + log(m), where x = 2**n * m and sqrt(1/2) <= m < sqrt(2)."""
    # A subnormal number gets a full fraction, under an exponent field that goes below zero.
    normalized = bitcast(x * 2.0**_FRACTION_BITS, I32) - (_FRACTION_BITS << _FRACTION_BITS)
    least = bitcast(const(math.sqrt(0.5), F32), I32)
    offset = select(x < 2.0**-126, normalized, bitcast(x, I32)) - least
    rest = bitcast((offset & (1 << _FRACTION_BITS) - 1) + least, F32) - 1
    log1p = fma(rest * rest, polynomial(rest, _LOG1P), rest)
    result = fma(cast(offset >> _FRACTION_BITS, F32), _LN2, log1p)
    # This line lies below the logarithm of every finite number, and is infinite when x is.
    result = maximum(result, fma(x, 2.0**-126, -128))
    is_zero = unary("abs", x) < 2.0**-149  # a small chip may have no other comparison
    return select(x > 0, result, select(is_zero, const(-math.inf, F32), math.nan))


def _tanh(x: Expr) -> Expr:
    """By the addition theorem, from tanh(n ln 2 / 2) = (2**n - 1) / (2**n + 1) and a small rest."""
    size = magnitude_up_to(x, 10)
    rounded = fma(size, 2 * _LOG2_E, _ROUNDER)
    rest, scale = fma(rounded - _ROUNDER, -_LN2 / 2, size), power_of_two(rounded)
    square = rest * rest
    small = fma(rest * square, polynomial(square, _TANH), rest)
    numerator, denominator = fma(scale + 1, small, scale - 1), fma(scale - 1, small, scale + 1)
    reciprocal = _rough_reciprocal(denominator)
    rough = numerator * reciprocal
    return binary("copysign", fma(fma(-denominator, rough, numerator), reciprocal, rough), x)


def _erf(x: Expr) -> Expr:
    """1 - (1 - u / 8)**8, since the eighth root of erfc suits a short polynomial. Each squaring is
    stated in u alone, so that nothing cancels near zero."""
    size = magnitude_up_to(x, 4)
    result = fma(size, polynomial(size, _ERF), size)
    for power in (8, 4, 2):
        result = fma(result * result, -0.5 / power, result)
    return binary("copysign", result, x)


def _sigmoid(x: Expr) -> Expr:
    """1 / (1 + 2**-n * exp(n ln 2 - x)), and a step where that power is out of range."""
    rounded = fma(x, -_LOG2_E, _ROUNDER)
    n = _ROUNDER - rounded
    mirrored = [c * (-1) ** power for power, c in enumerate((1, *_EXP_NEAR_ZERO))]
    denominator = fma(polynomial(_remainder(x, n), mirrored), power_of_two(rounded), 1)
    rough = _rough_reciprocal(denominator)
    result = fma(rough, fma(-denominator, rough, 1), rough)
    return select(unary("abs", n) > 126, minimum(maximum(n, 0), 1), result)


def _gelu(x: Expr, root: Sequence[float], end: float, squarings: int) -> Expr:
    """max(x, 0) less |x| times the tail of the distribution. The tail falls too steeply for a short
    polynomial, but its fourth or eighth root does not. That polynomial is zero at `end`."""
    half = x * 0.5
    size = unary("abs", half)
    bounded = minimum(size, end)
    tail = polynomial(bounded, (1, *root))
    for _ in range(squarings):
        tail = tail * tail
    # Unlike a maximum, the sum keeps a NaN, and makes one of -inf as the definition does.
    return fma(-bounded, tail, half + size)


def _exact_erf(x: Array) -> Array:
    # Unlike np.vectorize, this never holds a Python object for every element at once.
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


def _exact_gelu(x: Array) -> Array:
    return np.asarray(x * 0.5 * (1 + _exact_erf(x * math.sqrt(0.5))))


def _exact_gelu_tanh(x: Array) -> Array:
    return np.asarray(x / (1 + np.exp(-2 * GELU_SLOPE * (x + GELU_CUBIC * x**3))))


def _double_gelu(x: Expr) -> Expr:
    return x * fma(unary("erf", x * math.sqrt(0.5)), 0.5, 0.5)


def _double_gelu_tanh(x: Expr) -> Expr:
    return x * unary("sigmoid", x * fma(x * x, GELU_CUBIC, 1) * (2 * GELU_SLOPE))


def _expm1(x: Expr) -> Expr:
    """Half the result is built first, since 2**n itself may overflow."""
    bounded = clamped(x, -20, 89)
    rounded = fma(bounded, _LOG2_E, _ROUNDER)
    rest = _remainder(bounded, rounded - _ROUNDER)
    excess, half = fma(rest * rest, polynomial(rest, _EXPM1), rest), power_of_two(rounded - 1)
    return binary("copysign", fma(half, excess, half - 0.5) * 2, x)


def _log1p(x: Expr) -> Expr:
    """log(1 + x), corrected for what that sum rounded away."""
    total = x + 1
    logarithm = unary("log", total)
    corrected = logarithm + (x - (total - 1)) / total
    return binary("copysign", select(unary("abs", logarithm) < math.inf, corrected, logarithm), x)


@dataclass(frozen=True)
class Function:
    reference: Callable[[Array], Array]
    """The function over float64 arrays."""
    expand: Callable[[Expr], Expr]
    """Its approximation over an f32 expression, free of branches and loads. It may use others."""
    expand_double: Callable[[Expr], Expr]
    """The same for f64."""


def _for_both(reference: Callable[[Array], Array], expand: Callable[[Expr], Expr]) -> Function:
    return Function(reference, expand, expand)


FUNCTIONS: dict[str, Function] = {
    "exp": Function(np.exp, _exp, double.exp),
    "expm1": Function(np.expm1, _expm1, double.expm1),
    "log": Function(np.log, _log, double.log),
    "log1p": _for_both(np.log1p, _log1p),
    "tanh": Function(np.tanh, _tanh, double.tanh),
    "erf": Function(_exact_erf, _erf, double.erf),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), _sigmoid, double.sigmoid),
    "gelu": Function(
        _exact_gelu, partial(_gelu, root=_GELU, end=_GELU_END, squarings=3), _double_gelu
    ),
    "gelu_tanh": Function(
        _exact_gelu_tanh,
        partial(_gelu, root=_GELU_TANH, end=_GELU_TANH_END, squarings=2),
        _double_gelu_tanh,
    ),
    "sin": _for_both(np.sin, trigonometry.sin),
    "cos": _for_both(np.cos, trigonometry.cos),
    "tan": _for_both(np.tan, trigonometry.tan),
    "asin": _for_both(np.arcsin, trigonometry.asin),
    "acos": _for_both(np.arccos, trigonometry.acos),
    "atan": _for_both(np.arctan, trigonometry.atan),
    "sinh": _for_both(np.sinh, hyperbolic.sinh),
    "cosh": _for_both(np.cosh, hyperbolic.cosh),
    "asinh": _for_both(np.arcsinh, hyperbolic.asinh),
    "acosh": _for_both(np.arccosh, hyperbolic.acosh),
    "atanh": _for_both(np.arctanh, hyperbolic.atanh),
}


def expand_functions(root: Expr) -> Expr:
    """`root` with each of `FUNCTIONS` replaced by its expansion. Narrow floats go through f32."""

    def expand(found: Expr) -> Expr | None:
        if found.op not in FUNCTIONS:
            return None
        function, wide = FUNCTIONS[found.op], F64 if found.dtype is F64 else F32
        expansion = function.expand_double if wide is F64 else function.expand
        return cast(expand_functions(expansion(cast(found.args[0], wide))), found.dtype)

    return transform(root, expand)
