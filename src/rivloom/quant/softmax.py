"""Softmax of 8- and 16-bit integers, giving the very bits that TFLite's reference kernels do.

That fixes each step. For 8 bits the exponential and the reciprocal are gemmlowp's fixed-point
approximations, and the first has only 256 possible arguments, so it is tabulated at compile time.
For 16 bits both are interpolated in tables.
"""

from __future__ import annotations

import math

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array, Expr, cast, const, equal, minimum, select, var
from rivloom.expr.dtypes import I16, I32
from rivloom.expr.evaluate import evaluate
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Value
from rivloom.quant.fixed_point import (
    LARGEST,
    Multiplier,
    fraction_of,
    multiply_fractions,
    scale_rounding_twice,
    shift_left_saturating,
    shift_to_nearest,
)
from rivloom.quant.ops import clamp
from rivloom.quant.tables import chords, interpolated
from rivloom.quant.wide import saturated

_ARGUMENT_BITS, _SUM_BITS = 5, 12
"""The integer bits of the exponential's argument, and of the sum of a row."""


def softmax(builder: GraphBuilder, x: Value, scale: float) -> Value:
    """Along the last axis. The result counts 256ths from the least value of `x`'s type."""
    last, (low, high) = [x.rank - 1], x.dtype.limits
    peak = builder.reduce("max", builder.elementwise(lambda a: cast(a, I32), x), last)
    distances = builder.elementwise(lambda a, top: top - cast(a, I32), x, peak)
    powers = builder.apply(ops.Gather(0), constant(_powers(scale)), distances)
    terms = builder.elementwise(lambda power: shift_to_nearest(power, _SUM_BITS), powers)
    total = builder.reduce("add", terms, last)
    zeros = builder.elementwise(_leading_zeros, total)
    inverse = builder.elementwise(lambda a, n: _reciprocal(a << n & LARGEST), total, zeros)

    def share(power: Expr, factor: Expr, headroom: Expr) -> Expr:
        amount = minimum(_SUM_BITS + 31 - x.dtype.bits - headroom, 32)
        steps = shift_to_nearest(multiply_fractions(power, factor), amount)
        return cast(minimum(steps + low, high), x.dtype)

    return builder.elementwise(share, powers, inverse, zeros)


def wide_softmax(builder: GraphBuilder, x: Value, scale: float) -> Value:
    """Of an i16 tensor, along the last axis. The result counts 32768ths."""
    last, (low, high), span = [x.rank - 1], I16.limits, 65535
    exponential = chords(np.exp, np.float64(10 / span), high, 2 / span)
    reciprocal = chords(lambda a: 1 / (1 + a), np.float64(1 / span), low, 2 / span)
    wide = builder.elementwise(lambda a: cast(a, I32), x)
    peak = builder.reduce("max", wide, last)
    distances = builder.elementwise(lambda a, top: cast(a, I32) - top, x, peak)
    scaled = scale_rounding_twice(builder, distances, Multiplier.nearest(scale / (10 / span)), span)
    arguments = builder.elementwise(lambda a: saturated(a + high), scaled)
    powers = interpolated(builder, exponential, arguments)
    total = builder.reduce("add", powers, last)
    zeros = builder.elementwise(lambda a: _leading_zeros(a, least_bits=14), total)
    mantissas = builder.elementwise(
        lambda a, n: saturated(shift_to_nearest(a << n - 1, 14) - (3 << 15)), total, zeros
    )

    def share(power: Expr, factor: Expr, headroom: Expr) -> Expr:
        return cast(clamp(shift_to_nearest(power * factor, 31 - headroom), 0, high), I16)

    return builder.elementwise(share, powers, interpolated(builder, reciprocal, mantissas), zeros)


def _powers(scale: float) -> Array:
    """`exp(-distance * scale)` as a fraction, for each distance from a row's largest element."""
    unit = 1 << 31 - _ARGUMENT_BITS
    if not 1 < scale * unit < math.inf:
        raise Error(f"its input's scale times beta, {scale}, is too small or is not a number")
    quarter = Multiplier.nearest(min(scale * unit, LARGEST) / 4)
    exponent, distance = int(quarter.exponent) + 2, var("distance", I32)
    argument = multiply_fractions(-distance << exponent, const(int(quarter.fraction), I32))
    farthest = ((1 << _ARGUMENT_BITS) - 1) * unit >> exponent
    power = select(distance <= farthest, _exponential(argument), 0)
    return evaluate(power, {distance: np.arange(256)})


def _exponential(x: Expr) -> Expr:
    """Of `x <= 0`: a series for its last quarter, times a factor for each bit of the rest."""
    point = 31 - _ARGUMENT_BITS
    quarter = 1 << point - 2
    within = (x & quarter - 1) - quarter
    result = _exponential_near_zero(within << _ARGUMENT_BITS)
    for bit in range(-2, _ARGUMENT_BITS):
        smaller = multiply_fractions(result, fraction_of(math.exp(-(2.0**bit))))
        result = select(equal(within - x & 1 << point + bit, 0), result, smaller)
    return select(equal(x, 0), LARGEST, result)


def _exponential_near_zero(x: Expr) -> Expr:
    """For `-1/4 <= x < 0`, by Taylor's series about -1/8 up to the fourth power."""
    offset, centre = x + fraction_of(1 / 8), fraction_of(math.exp(-1 / 8))
    square = multiply_fractions(offset, offset)
    cube, fourth = multiply_fractions(square, offset), multiply_fractions(square, square)
    doubled = multiply_fractions(shift_to_nearest(fourth, 2) + cube, fraction_of(1 / 3)) + square
    return centre + multiply_fractions(centre, offset + shift_to_nearest(doubled, 1))


def _leading_zeros(total: Expr, least_bits: int = 32 - _SUM_BITS) -> Expr:
    """Of a sum of at least `least_bits` bits, as the row's largest element makes it."""
    count = const(1, I32)
    for bit in range(least_bits, 31):
        count -= total - (1 << bit) >> 31
    return count


def _reciprocal(x: Expr) -> Expr:
    """`1 / (1 + x)` for a fraction `x`, by three rounds of Newton's method."""
    half = (x >> 1) + fraction_of(1 / 2)
    estimate = fraction_of(48 / 17, 2) + multiply_fractions(half, fraction_of(-32 / 17, 2))
    for _ in range(3):
        shortfall = fraction_of(1, 2) - multiply_fractions(half, estimate)
        estimate += multiply_fractions(estimate, shortfall) << 2
    return shift_left_saturating(estimate, 1)
