"""Number formats that a target may have no instructions for, as arithmetic on their bits.

A *code* is an element's bits, held in the low end of an unsigned integer.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import nan

from rivloom.expr import dtypes
from rivloom.expr.build import binary, bitcast, cast, equal, select, unary
from rivloom.expr.dtypes import F32, I32, DType, integer
from rivloom.expr.node import Expr, const

_FRACTION_BITS, _BIAS, _INFINITY = 23, 127, 0x7F800000


@dataclass(frozen=True)
class Format:
    """A sign, an exponent and a fraction. Codes are given without their sign."""

    fraction_bits: int
    bias: int
    largest: int
    overflow: int
    """What a number beyond the largest becomes: infinity, NaN, or the largest."""
    nan: int
    """If this is the sign bit alone, the format has no negative zero."""


FORMATS = {
    dtypes.F16: Format(10, 15, largest=0x7BFF, overflow=0x7C00, nan=0x7E00),
    dtypes.BF16: Format(7, 127, largest=0x7F7F, overflow=0x7F80, nan=0x7FC0),
    dtypes.F8E5M2: Format(2, 15, largest=0x7B, overflow=0x7C, nan=0x7E),
    dtypes.F8E4M3: Format(3, 7, largest=0x7E, overflow=0x7F, nan=0x7F),
    dtypes.F8E5M2FNUZ: Format(2, 16, largest=0x7F, overflow=0x80, nan=0x80),
    dtypes.F8E4M3FNUZ: Format(3, 8, largest=0x7F, overflow=0x80, nan=0x80),
    dtypes.F4E2M1: Format(1, 1, largest=0x7, overflow=0x7, nan=0x0),
}


def code_type(dtype: DType) -> DType:
    return integer(max(dtype.bits, 8), signed=False)


def working_type(dtype: DType) -> DType:
    """What it is computed in."""
    return F32 if dtype.is_float else I32


def decode(code: Expr, dtype: DType) -> Expr:
    """The number that a code stands for, exactly, in the working type."""
    bits = cast(code, I32)
    if dtype.is_integer:
        spare = 32 - dtype.bits
        return bits << spare >> spare if dtype.is_signed else bits
    if dtype is dtypes.BF16:
        return bitcast(bits << 16, F32)
    if dtype is dtypes.F8E8M0:
        power = select(equal(bits, 0), 2.0**-_BIAS, bitcast(bits << _FRACTION_BITS, F32))
        return select(equal(bits, 0xFF), nan, power)
    format, sign = FORMATS[dtype], 1 << dtype.bits - 1
    magnitude = bits & sign - 1
    aligned = magnitude << _FRACTION_BITS - format.fraction_bits
    # Multiplying corrects the exponent, and makes a subnormal number normal on the way.
    number = bitcast(aligned, F32) * 2.0 ** (_BIAS - format.bias)
    if format.largest < sign - 1:
        number = select(magnitude > format.largest, bitcast(aligned | _INFINITY, F32), number)
    number = binary("copysign", number, bitcast(bits << 32 - dtype.bits, F32))
    return select(equal(bits, sign), nan, number) if format.nan == sign else number


def encode(number: Expr, dtype: DType) -> Expr:
    """The code nearest to a number of the working type, ties to even. Integers wrap."""
    if dtype.is_integer:
        return cast(number & (1 << dtype.bits) - 1, code_type(dtype))
    if dtype is dtypes.F8E8M0:
        return power_of_two_code(number, "nearest", saturate=False)
    format, sign = FORMATS[dtype], 1 << dtype.bits - 1
    magnitude, dropped = unary("abs", number), _FRACTION_BITS - format.fraction_bits
    bits = bitcast(magnitude, I32)
    rounded = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
    code = rounded - (_BIAS - format.bias << format.fraction_bits)
    if format.bias < _BIAS:
        # Adding a number whose last place is the least subnormal's leaves the code in the fraction.
        rounder = const(2.0 ** (1 - format.bias + dropped), F32)
        subnormal = bitcast(magnitude + rounder, I32) - bitcast(rounder, I32)
        code = select(magnitude < 2.0 ** (1 - format.bias), subnormal, code)
    code = select(
        bits > _INFINITY, format.nan, select(code > format.largest, format.overflow, code)
    )
    signed = code | bitcast(number, I32) >> 32 - dtype.bits & sign
    return cast(
        select(equal(code, 0), 0, signed) if format.nan == sign else signed, code_type(dtype)
    )


def power_of_two_code(number: Expr, rounding: str, saturate: bool) -> Expr:
    """The E8M0 code of an f32's magnitude, rounded `up`, `down` or to the `nearest` power."""
    bits, half = bitcast(unary("abs", number), I32), 1 << _FRACTION_BITS - 1
    code = bits + {"up": 2 * half - 1, "nearest": half, "down": 0}[rounding] >> _FRACTION_BITS
    # The least power, 2**-127, is a subnormal f32, so the sum above misjudges what lies near it.
    last_of_least = {"up": half, "nearest": half * 3 // 2 - 1, "down": 2 * half - 1}[rounding]
    code = select(bits <= last_of_least, 0, select(code > 0xFE, 0xFE if saturate else 0xFF, code))
    return cast(select(bits >= _INFINITY, 0xFF, code), dtypes.U8)
