"""Sums of 16-bit activations, which need more than 32 bits, and TFLite's two ways to scale them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from rivloom.errors import Error
from rivloom.expr import Array, Expr, cast, minimum
from rivloom.expr.dtypes import I8, I32, I64, U8
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Value
from rivloom.quant.fixed_point import LARGEST, Multiplier, table
from rivloom.quant.integer import weight_bound
from rivloom.quant.ops import clamp

_LIMB_BITS = 18
_SATURATING = 1 << 17
"""A number of steps that is past the limits of every 16-bit tensor."""


def contract_wide(
    builder: GraphBuilder, op: ops.Conv | ops.MatMul, operands: Sequence[Value]
) -> Value:
    """`op` of an i16 tensor and an i8 or i16 one, as i64. It sums in 32 bits wherever it can."""
    x, weights = operands
    bound = weight_bound(op, weights, -weights.dtype.limits[0])
    narrow = replace(op, accumulator=I32)
    if bound << 15 <= LARGEST:
        return builder.elementwise(lambda a: cast(a, I64), builder.apply(narrow, x, weights))
    if bound << 8 > LARGEST:
        return builder.apply(replace(op, accumulator=I64), x, weights)
    upper = builder.apply(narrow, builder.elementwise(lambda a: cast(a >> 8, I8), x), weights)
    lower = builder.apply(narrow, builder.elementwise(lambda a: cast(a, U8), x), weights)
    return builder.elementwise(lambda a, b: (cast(a, I64) << 8) + cast(b, I64), upper, lower)


def scale_by_short_fraction(builder: GraphBuilder, x: Value, multiplier: Multiplier) -> Value:
    """Cuts the fraction to 15 bits and rounds once, with ties going up. The result is i32."""
    if multiplier.exponent.max() >= 8:
        raise Error("its scales give a factor of 128 or more, which TFLite's 16-bit kernels lack")

    def element(value: Expr, by: Expr, down: Expr) -> Expr:
        return cast((value * cast(by, I64) >> cast(down, I64)) + 1 >> 1, I32)

    tables = multiplier.short_fraction, 14 - multiplier.exponent
    return builder.elementwise(element, x, *map(table, tables))


def scale_as_double(builder: GraphBuilder, x: Value, factor: Array) -> Value:
    """The i32 nearest to the f64 product, with ties away from zero, for `|x| < 2**44`.

    The 53 bits of the factor are multiplied in three limbs. Half of the product's last place is
    added, since an f64 that falls so little short of a tie is rounded onto it.
    """
    if not ((factor >= 0) & (factor < 2**15)).all():
        raise Error("its scales give a factor that is negative, not a number, or above 2**15")
    mantissa, exponent = np.frexp(factor)
    digits, point = np.ldexp(mantissa, 53).astype(np.int64), 53 - exponent

    def element(value: Expr, *tables: Expr) -> Expr:
        low, middle, high, halves, up, down = (cast(each, I64) for each in tables)
        sign = value >> 63
        size = (value ^ sign) - sign

        def doubled(addend: Expr | int) -> Expr:
            carried = (size * low + addend >> _LIMB_BITS) + size * middle >> _LIMB_BITS
            return cast(minimum(carried + size * high >> halves, 2 * _SATURATING), I32)

        tie = doubled(0) | 1
        half_place = cast(_power_below(2 * tie - 1), I64) << up >> down
        nearest, flip = doubled(half_place) + 1 >> 1, cast(sign, I32)
        return (nearest ^ flip) - flip

    limbs = [digits >> at * _LIMB_BITS & (1 << _LIMB_BITS) - 1 for at in range(3)]
    shifts: list[ArrayLike] = [np.clip(n, 0, 62) for n in (point - 37, point - 55, 55 - point)]
    return builder.elementwise(element, x, *map(table, (*limbs, *shifts)))


def _power_below(x: Expr) -> Expr:
    """The highest bit that is set in a positive i32."""
    for distance in (1, 2, 4, 8, 16):
        x |= x >> distance
    return x - (x >> 1)


def saturated(x: Expr) -> Expr:
    """An i32, held to the range of an i16."""
    return clamp(x, -(1 << 15), (1 << 15) - 1)
