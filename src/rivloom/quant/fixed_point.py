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

    @staticmethod
    def nearest(factor: ArrayLike) -> Multiplier:
        factor = np.asarray(factor, np.float64)
        if not ((factor >= 0) & (factor < 2**30)).all():
            raise Error("its scales give a factor that is negative, not a number, or above 2**30")
        mantissa, exponent = np.frexp(factor)
        fraction = np.floor(mantissa * 2**31 + 0.5).astype(np.int64)
        carry = fraction >> 31
        vanishes = exponent + carry < -31
        return Multiplier(
            np.where(vanishes, 0, fraction >> carry), np.where(vanishes, 0, exponent + carry)
        )


def multiply_fractions(a: Expr, b: Expr) -> Expr:
    """`a * b / 2**31`, with ties going up. They must not both be -2**31."""
    lost = cast(cast(a * b, U32) >> 30, I32)
    return (binary("mulh", a, b) << 1) + (lost + 1 >> 1)


def shift_to_nearest(value: Expr, amount: Expr | int) -> Expr:
    """`value / 2**amount` for an amount from 1 to 32, with ties going up."""
    return (value >> amount - 1) + 1 >> 1


def shift_left_saturating(value: Expr, amount: int) -> Expr:
    limit = LARGEST >> amount
    return select(value > limit, LARGEST, select(value < -limit, -LARGEST - 1, value << amount))


def scale_rounding_twice(
    builder: GraphBuilder, x: Value, multiplier: Multiplier, bound: int
) -> Value:
    """Rounds the product with the fraction, and then its shift with ties away from zero.

    No element of the i32 tensor `x` exceeds `bound` in magnitude.
    """
    left, right = np.maximum(multiplier.exponent, 0), np.maximum(-multiplier.exponent, 0)
    has_headroom = bound << int(left.max()) < 1 << 29

    def element(value: Expr, fraction: Expr, up: Expr, down_but_one: Expr) -> Expr:
        if has_headroom:  # the upper half of the product then holds the bit that decides rounding
            product = binary("mulh", value << up + 2, fraction) + 1 >> 1
        else:
            product = multiply_fractions(value << up, fraction)
        if not right.any():
            return product
        shifted = (product + (product >> 31) >> down_but_one) + 1 >> 1
        return shifted if right.all() else select(down_but_one < 0, product, shifted)

    return builder.elementwise(element, x, *map(table, (multiplier.fraction, left, right - 1)))


def scale_rounding_once(
    builder: GraphBuilder, x: Value, multiplier: Multiplier, bound: int
) -> Value:
    """The integer nearest to the exact product, with ties away from zero."""
    # Raising `x` first puts the bit that decides rounding in the upper half of the product.
    left = np.maximum(multiplier.exponent + 2, 0)
    room = LARGEST >> left

    def element(value: Expr, fraction: Expr, up: Expr, down: Expr, limit: Expr) -> Expr:
        sign = value >> 31
        magnitude = (value ^ sign) - sign
        if bound > room.min():  # a result this large saturates every quantized type anyway
            magnitude = binary("min", magnitude, limit)
        nearest = (binary("mulh", magnitude << up, fraction) >> down) + 1 >> 1
        return (nearest ^ sign) - sign

    tables = multiplier.fraction, left, left - multiplier.exponent - 2, room
    return builder.elementwise(element, x, *map(table, tables))


def table(values: ArrayLike) -> Value:
    """An i32 constant. If all its elements are equal it is one number, which costs no load."""
    array = np.asarray(values).astype(np.int32)
    return constant(np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array)


def fraction_of(value: float, integer_bits: int = 0) -> Expr:
    return const(round(value * 2 ** (31 - integer_bits)), I32)
