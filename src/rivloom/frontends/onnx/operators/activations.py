"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Expr, binary, cast, fma, maximum, minimum, select, unary
from rivloom.expr.dtypes import F32
from rivloom.frontends import formulas
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.registry import operator
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes


def _rounded_once(builder: Builder, function: Callable[[Expr], Expr], x: Value) -> Value:
    """A function of several steps, which a narrow float takes in f32."""
    return convert(builder, builder.elementwise(function, widened(builder, x)), x.dtype)


@operator("Relu")
def relu(builder: Builder, x: Value) -> Value:
    return builder.elementwise(lambda a: maximum(a, 0), x)


@operator("LeakyRelu")
def leaky_relu(builder: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return builder.elementwise(lambda a: formulas.leaky_relu(a, alpha), x)


@operator("PRelu")
def prelu(builder: Builder, x: Value, slope: Value) -> Value:
    if broadcast_shapes(x.shape, slope.shape) != x.shape:
        raise Error(f"the slope {slope.type} does not broadcast to {x.type}")
    return builder.elementwise(lambda a, factor: select(a < 0, a * factor, a), x, slope)


@operator("ThresholdedRelu")
def thresholded_relu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return builder.elementwise(lambda a: select(a > alpha, a, 0), x)


@operator("Clip", since=11)
def clip(builder: Builder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    limits = {op: limit for op, limit in (("max", low), ("min", high)) if limit is not None}

    def clamp(a: Expr, *bounds: Expr) -> Expr:
        for op, bound in zip(limits, bounds, strict=True):
            a = binary(op, a, bound)
        return a

    return builder.elementwise(clamp, x, *limits.values()) if limits else x


@operator("Clip")
def clip_by_attributes(
    builder: Builder, x: Value, *, min: float | None = None, max: float | None = None
) -> Value:
    low, high = (None if limit is None else builder.scalar(limit, x.dtype) for limit in (min, max))
    return clip(builder, x, low, high)


@operator("Sigmoid")
def sigmoid(builder: Builder, x: Value) -> Value:
    return builder.elementwise(lambda a: unary("sigmoid", a), x)


@operator("Tanh")
def tanh(builder: Builder, x: Value) -> Value:
    return builder.elementwise(lambda a: unary("tanh", a), x)


@operator("Swish")
def swish(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return _rounded_once(builder, lambda a: a * unary("sigmoid", a * alpha), x)


def _ramp(x: Expr, alpha: float, beta: float) -> Expr:
    return minimum(maximum(fma(x, alpha, beta), 0), 1)


@operator("HardSigmoid")
def hard_sigmoid(builder: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return builder.elementwise(lambda a: _ramp(a, alpha, beta), x)


@operator("HardSwish")
def hard_swish(builder: Builder, x: Value) -> Value:
    return builder.elementwise(lambda a: a * _ramp(a, 1 / 6, 0.5), x)


@operator("Elu")
def elu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return _rounded_once(builder, lambda a: formulas.exponential_unit(a, alpha, a), x)


@operator("Celu")
def celu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return _rounded_once(builder, lambda a: formulas.exponential_unit(a, alpha, a * (1 / alpha)), x)


@operator("Selu", since=6)
def selu(
    builder: Builder, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102
) -> Value:
    return _rounded_once(builder, lambda a: formulas.exponential_unit(a, alpha, a) * gamma, x)


@operator("Gelu")
def gelu(builder: Builder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return _rounded_once(builder, lambda a: formulas.gelu(a, by_tanh=approximate == "tanh"), x)


@operator("Gelu", "BiasGelu", "FastGelu", domain="com.microsoft")
def gelu_with_bias(builder: Builder, x: Value, bias: Value | None = None) -> Value:
    """What onnxruntime's optimizer writes. FastGelu is the form with tanh."""
    biased = x if bias is None else builder.elementwise(lambda a, b: a + b, x, bias)
    return gelu(
        builder, biased, approximate="tanh" if builder.node.op_type == "FastGelu" else "none"
    )


def _softplus(x: Expr) -> Expr:
    small = unary("exp", -unary("abs", x))
    total = small + 1
    # The second term puts back what that sum rounded away, which is everything far to the left.
    return maximum(x, 0) + (unary("log", total) + (small - (total - 1)))


@operator("Softplus")
def softplus(builder: Builder, x: Value) -> Value:
    return _rounded_once(builder, _softplus, x)


@operator("Mish")
def mish(builder: Builder, x: Value) -> Value:
    return _rounded_once(builder, lambda a: a * unary("tanh", _softplus(a)), x)


@operator("Softsign")
def softsign(builder: Builder, x: Value) -> Value:
    return builder.elementwise(lambda a: a / (unary("abs", a) + 1), x)


@operator("Shrink")
def shrink(builder: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    def shrunk(a: Expr) -> Expr:
        real = a if a.dtype.is_float else cast(a, F32)
        result = select(real < -lambd, real + bias, select(real > lambd, real - bias, 0))
        return cast(result, a.dtype)

    return builder.elementwise(shrunk, x)
