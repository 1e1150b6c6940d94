"""Conversions between element types."""

from __future__ import annotations

from rivloom.errors import Error
from rivloom.expr import Expr, cast
from rivloom.expr.dtypes import F32
from rivloom.frontends.axes import along
from rivloom.frontends.tflite.builder import (
    Builder,
    operator,
    reach,
    require_floats,
    require_storage,
)
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.quant.ops import nearest_integer, quantize_by, real_value


@operator("CAST")
def convert(builder: Builder, x: Tensor) -> Value:
    return builder.each(lambda a: cast(a, builder.result.dtype), x)


@operator("QUANTIZE")
def quantize(builder: Builder, x: Tensor) -> Value:
    result = builder.result
    if not result.is_quantized:
        raise Error("its result has no scale")
    require_storage(result)
    require_storage(x)
    (low, high), zero = result.dtype.limits, result.zero_point

    def requantized(value: Value) -> Value:
        steps = builder.steps(value, x)
        return builder.stored(builder.rescaled(steps, x.scale / result.scale, reach(x)))

    def element(real: Expr, scale: Expr, _: Expr) -> Expr:
        return cast(nearest_integer(real / scale, (low - zero, high - zero)) + zero, result.dtype)

    def rounded(value: Value) -> Value:
        parameters = builder.scalar(result.scale, F32), builder.zero_point(result)
        if builder.is_input(value):
            return builder.elementwise(element, value, *parameters)
        # Computed floats may differ in their last bits, and `verify` allows a `Quantize` one step.
        return quantize_by(builder, element, value, *parameters)

    if not x.is_quantized:
        require_floats(x)
    return builder.pointwise(requantized if x.is_quantized else rounded, x)


@operator("DEQUANTIZE")
def dequantize(builder: Builder, x: Tensor) -> Value:
    if not x.is_quantized:
        require_floats(x)
        return convert(builder, x)
    if x.scales.size == 1:
        parameters = builder.scalar(x.scale, F32), builder.zero_point(x)
        return builder.pointwise(lambda v: builder.elementwise(real_value, v, *parameters), x)
    value = builder.read(x)
    scale, zero_point = (
        along(builder, constant(each), x.axis, value.rank)
        for each in (x.scales, x.zero_points.astype(x.dtype.numpy))
    )
    return builder.elementwise(real_value, value, scale, zero_point)
