"""The logistic function and tanh in 16-bit fixed point, as TFLite's integer LSTM has them.

Both are gemmlowp's: an exponential, and a reciprocal by Newton's method. Numbers are held in i32,
and results count 32768ths.
"""

from __future__ import annotations

import math

from rivloom.expr import Expr, equal, minimum, select
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Value
from rivloom.quant.fixed_point import shift_away_from_zero
from rivloom.quant.wide import saturated

_ONE = 0x7FFF
_QUARTER_SCALE_ONE = 1 << 13
"""With two integer bits."""


def logistic(builder: GraphBuilder, x: Value, integer_bits: int) -> Value:
    def element(a: Expr, power: Expr) -> Expr:
        upper = saturated(_twice_reciprocal(power) << 1)
        return select(a > 0, upper, select(a < 0, _ONE - upper, 1 << 14))

    return builder.elementwise(element, x, _decay(builder, x, integer_bits))


def tanh(builder: GraphBuilder, x: Value, integer_bits: int) -> Value:
    def element(a: Expr, power: Expr) -> Expr:
        upper = saturated(_twice_reciprocal(power) - _QUARTER_SCALE_ONE << 2)
        return select(a > 0, upper, select(a < 0, -upper, 0))

    return builder.elementwise(element, x, _decay(builder, x, integer_bits + 1))


def _fixed(value: float, integer_bits: int = 0) -> int:
    return round(value * (1 << 15 - integer_bits))


def _times(a: Expr, b: Expr | int) -> Expr:
    return a * b + (1 << 14) >> 15


def _decay(builder: GraphBuilder, x: Value, integer_bits: int) -> Value:
    """`exp(-abs(x))` for `x` other than 0: a series for its last quarter, times a factor for each
    bit of the rest."""
    point = 15 - integer_bits
    quarter = 1 << point - 2

    def element(a: Expr) -> Expr:
        negative = minimum(a, -a)
        within = (negative & quarter - 1) - quarter
        result = _near_zero(within << integer_bits)
        for bit in range(-2, min(integer_bits, 5)):
            smaller = _times(result, _fixed(math.exp(-(2.0**bit))))
            result = select(equal(within - negative & 1 << point + bit, 0), result, smaller)
        return select(negative < -32 << point, 0, result) if integer_bits > 5 else result

    return builder.elementwise(element, x)


def _near_zero(x: Expr) -> Expr:
    """`exp(x)` for `-1/4 <= x < 0`, by Taylor's series about -1/8 up to the fourth power."""
    offset, centre = x + _fixed(1 / 8), _fixed(math.exp(-1 / 8))
    square = _times(offset, offset)
    higher = shift_away_from_zero(_times(square, square), 2) + _times(square, offset)
    series = offset + shift_away_from_zero(_times(higher, _fixed(1 / 3)) + square, 1)
    return minimum(_times(series, centre) + centre, _ONE)


def _twice_reciprocal(x: Expr) -> Expr:
    """`2 / (1 + x)` with two integer bits, for a fraction `x`."""
    half = x + _ONE + 1 >> 1
    estimate = _times(half, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        estimate += _times(estimate, _QUARTER_SCALE_ONE - _times(half, estimate)) << 2
    return estimate
