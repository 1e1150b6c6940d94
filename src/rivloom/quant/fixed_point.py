"""Scaling by real factors in 32-bit integers alone, rounding as TFLite's kernels do.

The scheme is that of Jacob et al., "Quantization and Training of Neural Networks for Efficient
Integer-Arithmetic-Only Inference": a factor is a fraction of 31 bits and a power of two.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rivloom.errors import Error
from rivloom.expr import Array, Expr, binary, cast, const, select
from rivloom.expr.dtypes import I32, U32
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Value

LARGEST = I32.limits[1]


@dataclass(frozen=True)
class Multiplier:
    """`fraction / 2**31 * 2**exponent`, for a tensor or for each of its channels."""

    fraction: Array
    exponent: Array
    residue: Array | int = 0
    """A further 31 bits of the fraction, for `scale_rounding_once`."""

    @property
    def short_fraction(self) -> Array:
        """The fraction, rounded to 15 bits."""
        return np.asarray(np.minimum(self.fraction + (1 << 15) >> 16, 0x7FFF))

    @staticmethod
    def nearest(factor: ArrayLike) -> Multiplier:
        factor = np.asarray(factor, np.float64)
        if not ((factor >= 0) & (factor < 2**29)).all():
            raise Error("its scales give a factor that is negative, not a number, or above 2**29")
        mantissa, exponent = np.frexp(factor)
        fraction = np.floor(mantissa * 2**31 + 0.5).astype(np.int64)
        carry = fraction >> 31
        vanishes = exponent + carry < -31
        return Multiplier(
            np.where(vanishes, 0, fraction >> carry), np.where(vanishes, 0, exponent + carry)
        )

    @staticmethod
    def agreeing(factor: Array) -> Multiplier:
        """One whose 8-bit results, rounded once, are those of the f64 factor itself.

        The nearest fraction may put one of the 255 thresholds between results an integer off. Each
        threshold bounds the fraction from both sides, and it is moved within those bounds. Where
        they leave no room, it is given a residue.
        """
        nearest, ties = Multiplier.nearest(factor), np.arange(255) + 0.5
        usable = (factor > 2**-22) & (factor < 1)  # the integers below then fit in 64 bits
        real = np.where(usable, factor, 0.5)[..., None]
        first = np.floor(ties / real).astype(np.int64) - 1
        for _ in range(3):
            first += first * real < ties
        point = 30 - np.where(usable, nearest.exponent, 0).astype(np.int64)[..., None]
        needed = (2 * ties).astype(np.int64) << point
        least = (-(-needed // first)).max(-1)
        most = np.where(first > 1, (needed - 1) // np.maximum(first - 1, 1), LARGEST).min(-1)
        most = np.minimum(most, LARGEST)
        fits = usable & (least <= most)
        residue, whole = np.modf(np.ldexp(factor, 31 - nearest.exponent.astype(np.int32)))
        fraction = np.where(fits, np.clip(nearest.fraction, least, most), whole)
        return Multiplier(fraction, nearest.exponent, np.where(fits, 0, residue * 2**31))


def multiply_fractions(a: Expr, b: Expr) -> Expr:
    """`a * b / 2**31`, with ties going up. They must not both be -2**31."""
    lost = cast(cast(a * b, U32) >> 30, I32)
    return (binary("mulh", a, b) << 1) + (lost + 1 >> 1)


def shift_to_nearest(value: Expr, amount: Expr | int) -> Expr:
    """`value / 2**amount` for an amount from 1 to 32, with ties going up."""
    return (value >> amount - 1) + 1 >> 1


def shift_away_from_zero(value: Expr, amount: int) -> Expr:
    """`value / 2**amount`, to the nearest integer with ties away from zero."""
    return shift_to_nearest(value + (value >> 31), amount) if amount else value


def scale_stepwise(value: Expr, fraction: Expr, up: Expr, down: Expr) -> Expr:
    """Shifts up, multiplies and shifts down. The product and the last shift each round."""
    product = multiply_fractions(value << up, fraction)
    return select(down < 1, product, shift_to_nearest(product + (product >> 31), down))


def shift_left_saturating(value: Expr, amount: int) -> Expr:
    limit = LARGEST >> amount
    return select(value > limit, LARGEST, select(value < -limit, -LARGEST - 1, value << amount))


def scale_rounding_twice(
    builder: GraphBuilder, x: Value, multiplier: Multiplier, bound: int, *, rectified: bool = False
) -> Value:
    """Rounds the product with the fraction, and then its shift with ties away from zero.

    No element of the i32 tensor `x` exceeds `bound` in magnitude. If negative results are about
    to be `rectified` to zero, their ties may go either way.
    """
    left, right = np.maximum(multiplier.exponent, 0), np.maximum(-multiplier.exponent, 0)
    fraction = multiplier.fraction

    def at_once(value: Expr, by: Expr, up: Expr, tie: Expr, halves: Expr, down: Expr) -> Expr:
        """With two bits to spare, the upper half is twice the product, and one sum rounds twice."""
        doubled = binary("mulh", value << up, by)
        if not rectified and right.any():
            doubled += doubled >> 31 & tie
        return doubled + halves >> down

    if bound << int(left.max()) >= 1 << 29 or right.max() > 29:
        return builder.elementwise(scale_stepwise, x, *map(table, (fraction, left, right)))
    ties, halves = np.where(right > 0, -2, 0) * (not rectified), (1 << right) | 1
    return builder.elementwise(
        at_once, x, *map(table, (fraction, left + 2, ties, halves, right + 1))
    )


def scale_rounding_once(
    builder: GraphBuilder, x: Value, multiplier: Multiplier, bound: int
) -> Value:
    """The integer nearest to the exact product, with ties away from zero."""
    # Raising `x` first puts the bit that decides rounding in the upper half of the product.
    left = np.maximum(multiplier.exponent + 2, 0)
    room = LARGEST >> left

    def element(value: Expr, by: Expr, residue: Expr, up: Expr, down: Expr, limit: Expr) -> Expr:
        sign = value >> 31
        magnitude = (value ^ sign) - sign
        if bound > room.min():  # a result this large saturates every quantized type anyway
            magnitude = binary("min", magnitude, limit)
        raised = magnitude << up
        upper = binary("mulh", raised, by)
        if np.any(multiplier.residue):
            lower = (cast(raised * by, U32) >> 1) + cast(binary("mulh", raised, residue), U32)
            upper += cast(lower >> 31, I32)
        nearest = (upper >> down) + 1 >> 1
        return (nearest ^ sign) - sign

    tables = multiplier.fraction, multiplier.residue, left, left - multiplier.exponent - 2, room
    return builder.elementwise(element, x, *map(table, tables))


def table(values: ArrayLike) -> Value:
    """An i32 constant. If all its elements are equal it is one number, which costs no load."""
    array = np.asarray(values).astype(np.int32)
    return constant(np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array)


def fraction_of(value: float, integer_bits: int = 0) -> Expr:
    return const(round(value * 2 ** (31 - integer_bits)), I32)
