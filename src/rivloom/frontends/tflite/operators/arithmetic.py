"""Elementwise arithmetic, activations and conversions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Expr, binary, cast, greatest, maximum, minimum, select, unary
from rivloom.expr.dtypes import F32, I32
from rivloom.frontends.axes import along
from rivloom.frontends.tflite.builder import ACTIVATIONS, Builder, operator
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.quant.fixed_point import Multiplier, scale_rounding_twice
from rivloom.quant.integer import centred
from rivloom.quant.ops import clamp, real_value
from rivloom.quant.softmax import softmax as quantized_softmax

_SUM_BITS = 20
"""The fraction bits that the terms of a quantized sum are given."""
_UNLIMITED = ACTIVATIONS["NONE"]


def logistic(x: Expr) -> Expr:
    return 1 / (1 + unary("exp", -x))


_OF_FLOATS: dict[str, Callable[..., Expr]] = {
    "ABS": lambda x: unary("abs", x),
    "EXP": lambda x: unary("exp", x),
    "HARD_SWISH": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "LOG": lambda x: unary("log", x),
    "LOGISTIC": logistic,
    "NEG": lambda x: -x,
    "RSQRT": lambda x: 1 / unary("sqrt", x),
    "SQRT": lambda x: unary("sqrt", x),
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda x, y: (x - y) * (x - y),
    "TANH": lambda x: unary("tanh", x),
}


def require_floats(*tensors: Tensor | None) -> None:
    if others := [x.dtype for x in tensors if x and not x.dtype.is_float]:
        raise Error(f"it is supported for floats, but not for {others[0]}")


def _rescaled(builder: Builder, steps: Value, factor: float, bound: int = 255) -> Value:
    return scale_rounding_twice(builder, steps, Multiplier.nearest(factor), bound)


@operator(*_OF_FLOATS)
def of_floats(builder: Builder, *inputs: Tensor) -> Value:
    element = _OF_FLOATS[builder.operation.kind]
    if builder.operation.kind in ("LOGISTIC", "TANH") and builder.is_quantized(*inputs):
        return builder.pointwise(lambda x: _looked_up(builder, element, inputs[0], x), *inputs)
    require_floats(*inputs)
    return builder.pointwise(lambda *values: builder.elementwise(element, *values), *inputs)


def _looked_up(builder: Builder, function: Callable[..., Expr], x: Tensor, value: Value) -> Value:
    """`function` is computed at compile time, for each of the 256 inputs."""
    low, high = x.dtype.limits
    steps = np.arange(low, high + 1, dtype=np.float32) - x.zero_point
    inverse = float(1 / np.float32(builder.result.scale))
    exact = builder.elementwise(
        lambda a: _nearest(function(a * x.scale) * inverse), constant(steps)
    )
    positions = builder.elementwise(lambda a: cast(a, I32) - low, value)
    return builder.apply(ops.Gather(0), builder.stored(exact, _UNLIMITED), positions)


def _nearest(x: Expr) -> Expr:
    """As an i32 far from overflow, with ties away from zero. The addend is the f32 below a half."""
    return cast(clamp(x + binary("copysign", 0.5 - 2**-25, x), -(2**20), 2**20), I32)


@operator("LEAKY_RELU")
def leaky_relu(builder: Builder, x: Tensor) -> Value:
    alpha = builder.options.Alpha()
    require_floats(x)
    return builder.pointwise(
        lambda v: builder.elementwise(lambda a: select(a > 0, a, a * alpha), v), x
    )


@operator("RELU", "RELU6", "RELU_N1_TO_1")
def relu(builder: Builder, x: Tensor) -> Value:
    limits = ACTIVATIONS[builder.operation.kind]
    if builder.is_quantized(x):
        return _requantized(builder, x, float(np.float32(x.scale / builder.result.scale)), limits)
    return builder.pointwise(lambda value: builder.clamped(value, limits), x)


def _requantized(builder: Builder, x: Tensor, factor: float, limits: tuple[float, float]) -> Value:
    def convert(value: Value) -> Value:
        steps = centred(builder, value, builder.zero_point(x))
        return builder.stored(_rescaled(builder, steps, factor), limits)

    return builder.pointwise(convert, x)


@operator("ADD", "SUB", "MUL", "DIV")
def arithmetic(builder: Builder, a: Tensor, b: Tensor) -> Value:
    kind, is_quantized = builder.operation.kind.lower(), builder.is_quantized(a, b)
    if kind == "div":
        require_floats(a, b)

    def combine(x: Value, y: Value) -> Value:
        return builder.elementwise(lambda p, q: binary(kind, p, q), x, y)

    def plain(x: Value, y: Value) -> Value:
        return builder.clamped(combine(x, y), builder.activation())

    def term(value: Value, tensor: Tensor, unit: float) -> Value:
        steps = centred(builder, value, builder.zero_point(tensor))
        raised = builder.elementwise(lambda p: p << _SUM_BITS, steps)
        return _rescaled(builder, raised, tensor.scale / unit, 255 << _SUM_BITS)

    def in_steps(x: Value, y: Value) -> Value:
        if kind == "mul":
            x, y = (centred(builder, v, builder.zero_point(t)) for v, t in ((x, a), (y, b)))
            factor = float(np.float32(a.scale) * b.scale / builder.result.scale)
        else:
            unit = 2 * max(a.scale, b.scale)
            x, y = term(x, a, unit), term(y, b, unit)
            factor = unit / (2**_SUM_BITS * builder.result.scale)
        bound = 255 * 255 if kind == "mul" else 255 << _SUM_BITS
        return builder.stored(
            _rescaled(builder, combine(x, y), factor, bound), builder.activation()
        )

    return builder.pointwise(in_steps if is_quantized else plain, a, b)


@operator("MAXIMUM", "MINIMUM")
def extremum(builder: Builder, a: Tensor, b: Tensor) -> Value:
    """Like the reference kernels, it compares quantized tensors as they are stored."""
    choose = maximum if builder.operation.kind == "MAXIMUM" else minimum
    return builder.pointwise(lambda x, y: builder.elementwise(choose, x, y), a, b)


@operator("SOFTMAX")
def softmax(builder: Builder, x: Tensor) -> Value:
    value, beta, result = builder.read(x), builder.options.Beta(), builder.result
    if not builder.is_quantized(x):
        require_floats(x)
        scaled = value if beta == 1 else builder.elementwise(lambda a: a * beta, value)
        return builder.softmax(scaled, value.rank - 1)
    if abs(result.scale * 256 - 1) > 1e-3 or result.zero_point != result.dtype.limits[0]:
        raise Error("a quantized result must count 256ths from the least value of its type")
    if greatest(value.shape[-1]) >= 4096:
        raise Error("a quantized row of 4,096 elements or more can overflow TFLite's sum")
    return quantized_softmax(builder, value, x.scale * beta)


@operator("QUANTIZE")
def quantize(builder: Builder, x: Tensor) -> Value:
    scale = builder.result.scale
    if x.is_quantized and x.dtype.bits == 8:
        return _requantized(builder, x, x.scale / scale, _UNLIMITED)
    require_floats(x)
    steps = builder.elementwise(lambda a: _nearest(a / scale), builder.read(x))
    return builder.stored(steps, _UNLIMITED)


@operator("DEQUANTIZE")
def dequantize(builder: Builder, x: Tensor) -> Value:
    value = builder.read(x)
    if not x.is_quantized:
        require_floats(x)
        return builder.elementwise(lambda a: cast(a, F32), value)
    scale, zero_point = (
        along(builder, constant(each), x.axis, value.rank)
        if each.size > 1
        else constant(each.reshape(()))
        for each in (x.scales, x.zero_points.astype(x.dtype.numpy))
    )
    return builder.elementwise(real_value, value, scale, zero_point)
