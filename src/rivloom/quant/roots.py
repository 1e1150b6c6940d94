"""Reciprocal square roots in fixed point, giving the very bits that TFLite's kernels do."""

from __future__ import annotations

import math

from rivloom.expr import Expr, cast, const, maximum, select
from rivloom.expr.dtypes import I32
from rivloom.quant.fixed_point import (
    LARGEST,
    fraction_of,
    multiply_fractions,
    shift_left_saturating,
    shift_to_nearest,
)

_INTEGER_BITS = 3


def inverse_root(x: Expr) -> tuple[Expr, Expr]:
    """`1 / sqrt(x)` of an i32, as a fraction and a right shift. Below 2 it is just under 1."""
    is_large = x >= 1 << 29
    scaled, shift = select(is_large, x >> 2, x), 11 + cast(is_large, I32)
    for pairs in (8, 4, 2, 1):  # which brings it between 2**27 and 2**29
        has_room = scaled < 1 << 29 - 2 * pairs
        scaled = select(has_room, scaled << 2 * pairs, scaled)
        shift = select(has_room, shift - pairs, shift)
    fraction = multiply_fractions(_newton(scaled >> 1), fraction_of(math.sqrt(0.5)))
    raised = fraction << maximum(-shift, 0)
    return select(x > 1, raised, LARGEST), select(x > 1, maximum(shift, 0), 0)


def _newton(x: Expr) -> Expr:
    """Five rounds from an estimate of 1, for `1/4 <= x < 1`."""
    half, estimate = shift_to_nearest(x, 1), const(1 << 31 - _INTEGER_BITS, I32)
    for _ in range(5):
        cube = multiply_fractions(multiply_fractions(estimate, estimate), estimate)
        excess = multiply_fractions(half, shift_left_saturating(cube, 2 * _INTEGER_BITS))
        better = multiply_fractions(estimate, fraction_of(1.5, _INTEGER_BITS)) - excess
        estimate = shift_left_saturating(better, _INTEGER_BITS)
    return estimate
