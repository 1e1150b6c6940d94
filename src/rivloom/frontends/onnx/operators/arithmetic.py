"""Arithmetic, comparison, logic and conversion, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import numpy as np

from rivloom.expr import DType, Expr, binary, bitcast, cast, const, equal, minimum, select, unary
from rivloom.expr.dtypes import F8E8M0, F16, F32, F64, I32, I64
from rivloom.expr.formats import FORMATS, power_of_two_code
from rivloom.frontends.formulas import ceiling, floor, magnitude, power, round_to_even, sign
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.reader import element_type
from rivloom.frontends.onnx.registry import operator
from rivloom.graph.ir import Value
from rivloom.quant.ops import dequantize

PARTIAL_SUMS = "rivloom.partial_sums"
"""A key of a node's metadata."""

_FORMULAS: dict[str, Callable[..., Expr]] = {
    "Abs": magnitude,
    "Neg": lambda x: -x,
    "Sign": sign,
    "Reciprocal": lambda x: 1 / x,
    **{name: partial(unary, name.lower()) for name in ("Sqrt", "Exp", "Expm1", "Log1p", "Erf")},
    **{name: partial(unary, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh")},
    **{name: partial(unary, name.lower()) for name in ("Asin", "Acos", "Atan")},
    **{name: partial(unary, name.lower()) for name in ("Asinh", "Acosh", "Atanh")},
    "Round": round_to_even,
    "Floor": floor,
    "Ceil": ceiling,
    "IsNaN": lambda x: ~equal(x, x),
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "Equal": equal,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Not": lambda x: ~x,
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: a ^ b,
    "BitwiseNot": lambda x: ~x,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "Where": select,
}


@operator(*_FORMULAS)
def formula(builder: Builder, *inputs: Value) -> Value:
    return builder.elementwise(_FORMULAS[builder.node.op_type], *inputs)


@operator("Sum", "Mean")
def total(builder: Builder, *inputs: Value) -> Value:
    """Two at a time. Fusion puts as many into one kernel as it can take."""
    result = reduce(partial(builder.elementwise, _FORMULAS["Add"]), inputs)
    if builder.node.op_type == "Sum":
        return result
    return builder.elementwise(lambda a: a * (1 / len(inputs)), result)


@operator("Max", "Min")
def extremum(builder: Builder, *inputs: Value) -> Value:
    """A NaN spreads, except in a clamp against one number, which stays a single instruction."""

    def choose(a: Expr, b: Expr) -> Expr:
        result = binary(builder.node.op_type.lower(), a, b)
        is_clamp = any(x.op == "const" and not math.isnan(x.value) for x in (a, b))
        if is_clamp or not a.dtype.is_float:
            return result
        return select(magnitude(a) + magnitude(b) > -1, result, math.nan)

    return reduce(partial(builder.elementwise, choose), inputs)


@operator("IsInf")
def is_inf(
    builder: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1
) -> Value:
    def test(a: Expr) -> Expr:
        wide = a if a.dtype is F64 else cast(a, F32)
        low, high = equal(wide, -math.inf), equal(wide, math.inf)
        return (low & detect_negative) | (high & detect_positive)

    return builder.elementwise(test, x)


@operator("Pow")
def pow_(builder: Builder, base: Value, exponent: Value) -> Value:
    if not base.dtype.is_float:
        return builder.elementwise(_power_of_integer, base, exponent)
    # Constants such as rotary frequencies are later multiplied up, and any error with them.
    folds = base.data is not None and exponent.data is not None
    wide = F64 if folds or base.dtype is F64 else F32
    return builder.elementwise(
        lambda x, y: cast(power(cast(x, wide), cast(y, wide)), base.dtype), base, exponent
    )


def _power_of_integer(x: Expr, y: Expr) -> Expr:
    """Exact, by repeated squaring, for every exponent that is a whole number."""
    count = cast(y, I64)
    # Past 63 only the powers of 0, 1 and -1 fit, and those depend on the parity alone.
    bits = minimum(magnitude(count), (count & 1) + 62)
    result, square = const(1, x.dtype), x
    for bit in range(6):
        result = select(equal(bits & 1 << bit, 0), result, result * square)
        square = square * square
    result = select((count < 0) & (magnitude(x) > 1), 0, result)
    if not y.dtype.is_float:
        return result
    inexact = cast(power(cast(x, F32), cast(y, F32)), x.dtype)
    return select(equal(round_to_even(y), y), result, inexact)


Rounding = Literal["up", "down", "nearest"]


@operator("Cast")
def cast_(
    builder: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: Rounding = "up"
) -> Value:
    return _cast(builder, x, element_type(to), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(
    builder: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: Rounding = "up"
) -> Value:
    return _cast(builder, x, like.dtype, bool(saturate), round_mode)


def _cast(builder: Builder, x: Value, dtype: DType, saturate: bool, rounding: Rounding) -> Value:
    def narrowed(a: Expr) -> Expr:
        if dtype is F8E8M0:
            return bitcast(power_of_two_code(cast(a, F32), rounding, saturate), dtype)
        if not dtype.is_float:
            return cast(cast(a, I32), dtype)  # it wraps, as the reference's does
        a, largest = cast(a, F32), float(np.uint8(FORMATS[dtype].largest).view(dtype.numpy))
        return cast(select(a > largest, largest, select(a < -largest, -largest, a)), dtype)

    if x.data is not None and x.rank > 1 and x.dtype in FORMATS and dtype is F32:
        return dequantize(builder, x, builder.scalar(1, F32), builder.scalar(0, x.dtype))  # weights
    special = dtype.bits < 8 or dtype is F8E8M0 or (dtype.is_float and dtype.bits == 8 and saturate)
    if special and dtype is not x.dtype:
        return builder.elementwise(narrowed, x)
    return convert(builder, x, dtype)


def partial_sum_type(builder: Builder) -> DType | None:
    """What the current node's metadata allows its products to be summed in, a few at a time."""
    return F16 if builder.node.metadata_props.get(PARTIAL_SUMS) == F16.name else None


def sum_type(dtype: DType) -> DType:
    """A type fit for sums, which in a narrow float would soon overflow or stop growing."""
    return F32 if dtype.is_float and dtype.bits < 32 else dtype


def widened(builder: Builder, x: Value) -> Value:
    return convert(builder, x, sum_type(x.dtype))


def convert(builder: Builder, x: Value, dtype: DType) -> Value:
    if dtype is x.dtype:
        return x
    return builder.elementwise(lambda a: cast(a, dtype), x)
