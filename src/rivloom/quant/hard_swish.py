"""Hard swish of 8-bit integers, in the 16-bit fixed point that TFLite defines it by."""

from __future__ import annotations

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Expr
from rivloom.quant.fixed_point import Multiplier, shift_away_from_zero
from rivloom.quant.wide import saturated

_FINE_BITS = 7
"""The fraction bits that the input is given."""


def hard_swish(steps: Expr, scale: float, result_scale: float) -> Expr:
    """From an i32 number of steps from the zero point, to the same for the result."""
    fine, fine_scale = steps << _FINE_BITS, np.float32(scale) / (1 << _FINE_BITS)
    to_result = Multiplier.nearest(fine_scale / np.float32(result_scale))
    if to_result.exponent > 0:
        raise Error("its input's scale must be less than 128 times its result's")
    gate = _ramp(fine, Multiplier.nearest(fine_scale / np.float32(3 / 32768))) + (1 << 15) >> 1
    product = gate * _times_fraction(fine, to_result)
    truncated = product + (product >> 31 & 0x7FFF) >> 15
    return shift_away_from_zero(truncated, -int(to_result.exponent))


def _ramp(fine: Expr, to_thirds: Multiplier) -> Expr:
    """`x / 3` as a fraction of 15 bits, which saturates at -1 and 1."""
    exponent = int(to_thirds.exponent)
    if exponent <= 0:
        return shift_away_from_zero(_times_fraction(fine, to_thirds), -exponent)
    return saturated(_times_fraction(saturated(fine << min(exponent - 1, 16)), to_thirds) << 1)


def _times_fraction(x: Expr, multiplier: Multiplier) -> Expr:
    return x * int(multiplier.short_fraction) + (1 << 14) >> 15
