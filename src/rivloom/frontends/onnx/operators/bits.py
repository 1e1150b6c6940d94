"""Operators on the bits of an element."""

from __future__ import annotations

from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Expr, bitcast, cast, minimum, select
from rivloom.expr.dtypes import BOOL, U8, integer
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.reader import element_type
from rivloom.frontends.onnx.registry import operator
from rivloom.graph.ir import Value


@operator("BitShift")
def bit_shift(
    builder: Builder, x: Value, amount: Value, *, direction: Literal["LEFT", "RIGHT"]
) -> Value:
    """An amount that is negative, or the width or more, shifts every bit out."""
    width = x.dtype.bits

    def shifted(a: Expr, by: Expr) -> Expr:
        unsigned = cast(by, integer(width, signed=False))
        if direction == "RIGHT" and a.dtype.is_signed:
            return a >> cast(minimum(unsigned, width - 1), a.dtype)
        return select(unsigned < width, a << by if direction == "LEFT" else a >> by, 0)

    return builder.elementwise(shifted, x, amount)


@operator("BitCast")
def bit_cast(builder: Builder, x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if dtype.bits != x.dtype.bits:
        raise Error(f"{x.dtype} and {dtype} differ in width")
    code = integer(dtype.bits, signed=False)

    def reread(a: Expr) -> Expr:
        bits = cast(a, U8) if a.dtype is BOOL else bitcast(a, code)
        return bitcast(bits, dtype)

    return builder.elementwise(reread, x)
