"""The trigonometric functions and their inverses, for f32 and f64."""

from __future__ import annotations

import math
from functools import cache

from rivloom.expr.build import binary, bitcast, cast, equal, fma, select, unary
from rivloom.expr.dtypes import F32, F64, integer
from rivloom.expr.node import Expr, const
from rivloom.expr.series import EXPONENT_BIAS, FRACTION_BITS, polynomial

# In the square, after the leading term. For f32 from tools/fit_polynomials.py, for f64 Taylor's.
_SIN = {
    F32: (-0.16666655, 0.008332192, -0.00019518791),
    F64: tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)),
}
_COS = {
    F32: (-0.5, 0.041666646, -0.001388731, 2.4432327e-05),
    F64: tuple((-1) ** k / math.factorial(2 * k) for k in range(1, 9)),
}
_TAN = (0.3333314, 0.13339181, 0.053382408, 0.024525002, 0.0029787726, 0.009463411)
_ATAN = {
    F32: (-0.33332956, 0.19977944, -0.13880008, 0.080607556),
    F64: tuple((-1) ** k / (2 * k + 1) for k in range(1, 20)),
}


@cache
def _two_over_pi(bits: int) -> int:
    """2 / pi with this many bits of fraction, by Machin's formula."""
    one = 1 << bits + 64

    def arccot(n: int) -> int:
        terms = (one // (k * n**k) * (1 if k % 4 == 1 else -1) for k in range(1, bits, 2))
        return int(sum(terms))

    return (one << bits + 1) // (16 * arccot(5) - 4 * arccot(239))


def _window(exponent: Expr, fraction_bits: int, bias: int) -> list[Expr]:
    """The three words of 2 / pi, lowest first, that decide the quadrant at a biased exponent.

    Higher bits would only add whole turns. Selections stand in for a table in memory.
    """
    word, width = exponent.dtype, exponent.dtype.bits
    digits = _two_over_pi(bias - fraction_bits + 3 * width)
    shift = 2 * (bias + 1) - exponent
    whole, part = shift >> width.bit_length() - 1, shift & width - 1
    words = []
    for position in range(4):
        chosen = const(digits >> position * width, word)
        for skipped in range(1, (bias + 3) // width + 1):
            chosen = select(equal(whole, skipped), digits >> (position + skipped) * width, chosen)
        words.append(chosen)
    return [words[at] >> part | words[at + 1] << 1 << (part ^ width - 1) for at in range(3)]


def _reduce(size: Expr) -> tuple[Expr, Expr]:
    """The nearest number of quarter turns, and the angle that remains.

    The product with 2 / pi is taken in fixed point (Payne and Hanek's method), so that no size
    loses accuracy.
    """
    dtype, width = size.dtype, size.dtype.bits
    fraction_bits, word = FRACTION_BITS[dtype], integer(width, signed=False)
    bits = bitcast(size, word)
    significand = bits & (1 << fraction_bits) - 1 | 1 << fraction_bits
    lowest, middle, highest = _window(bits >> fraction_bits, fraction_bits, EXPONENT_BIAS[dtype])
    partial = significand * middle
    low = partial + binary("mulh", significand, lowest)
    high = significand * highest + binary("mulh", significand, middle)
    high = select(low < partial, high + 1, high)
    quarters = high + (1 << width - 3) >> width - 2
    # In these pieces, whatever cancels does so exactly.
    signed, half = integer(width), width // 2
    rest = cast(cast(high - (quarters << width - 2), signed), dtype)
    rest = fma(cast(cast(low >> half, signed), dtype), 2.0**-half, rest)
    rest = fma(cast(cast(low & (1 << half) - 1, signed), dtype), 2.0**-width, rest)
    unit = const(math.pi * 2.0 ** (1 - width), dtype)
    lost = math.pi * 2.0 ** (1 - width) - unit.value
    angle = fma(size, 0, fma(rest, unit, rest * lost))  # NaN for an infinite size
    is_small = size < math.pi / 4
    return select(is_small, 0, quarters), select(is_small, size, angle)


def _sine_and_cosine(angle: Expr) -> tuple[Expr, Expr]:
    square = angle * angle
    sine = fma(angle * square, polynomial(square, _SIN[angle.dtype]), angle)
    return sine, fma(square, polynomial(square, _COS[angle.dtype]), 1)


def _sine_after(quarters: Expr, angle: Expr) -> Expr:
    sine, cosine = _sine_and_cosine(angle)
    result = select(equal(quarters & 1, 0), sine, cosine)
    return select(equal(quarters & 2, 0), result, -result)


def _odd(result: Expr, x: Expr) -> Expr:
    """An odd function at `x`, given its result at the magnitude."""
    return result * binary("copysign", const(1, x.dtype), x)


def sin(x: Expr) -> Expr:
    return _odd(_sine_after(*_reduce(unary("abs", x))), x)


def cos(x: Expr) -> Expr:
    quarters, angle = _reduce(unary("abs", x))
    return _sine_after(quarters + 1, angle)


def tan(x: Expr) -> Expr:
    quarters, angle = _reduce(unary("abs", x))
    even = equal(quarters & 1, 0)
    if x.dtype is F32:  # a quotient of two polynomials would err by more than 4 ulp
        square = angle * angle
        tangent = fma(angle * square, polynomial(square, _TAN), angle)
        return _odd(select(even, tangent, -1 / tangent), x)
    sine, cosine = _sine_and_cosine(angle)
    return _odd(select(even, sine, -cosine) / select(even, cosine, sine), x)


def _angle(rise: Expr, run: Expr) -> Expr:
    """atan(rise / run) in the first quadrant, measured from the nearest multiple of pi / 4."""
    slope = math.tan(math.pi / 8)
    flat, steep = rise < run * slope, run < rise * slope
    numerator = select(flat, rise, select(steep, -run, rise - run))
    ratio = numerator / select(flat, run, select(steep, rise, rise + run))
    square = ratio * ratio
    rest = fma(ratio * square, polynomial(square, _ATAN[ratio.dtype]), ratio)
    return select(flat, rest, rest + select(steep, const(math.pi / 2, rest.dtype), math.pi / 4))


def _other_side(x: Expr) -> Expr:
    return unary("sqrt", (1 - x) * (1 + x))


def atan(x: Expr) -> Expr:
    return binary("copysign", _angle(unary("abs", x), const(1, x.dtype)), x)


def asin(x: Expr) -> Expr:
    return binary("copysign", _angle(unary("abs", x), _other_side(x)), x)


def acos(x: Expr) -> Expr:
    angle = _angle(_other_side(x), unary("abs", x))
    return select(x < 0, math.pi - angle, angle)
