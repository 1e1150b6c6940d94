"""Activations, and the other functions of one element that have a quantized form."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array, Expr, const, select, unary
from rivloom.expr.dtypes import I16, I32
from rivloom.frontends import formulas
from rivloom.frontends.tflite.builder import ACTIVATIONS, Builder, operator, reach, require_floats
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.quant import tables
from rivloom.quant.fixed_point import LARGEST, Multiplier, multiply_fractions, scale_rounding_twice
from rivloom.quant.hard_swish import hard_swish as quantized_hard_swish
from rivloom.quant.ops import clamp
from rivloom.quant.roots import inverse_root

_FAR = 1 << 20
"""A number of steps that is past the limits of every quantized tensor, and far from overflow."""


def _of_floats(builder: Builder, element: Callable[..., Expr], *inputs: Tensor) -> Value:
    require_floats(*inputs)
    return builder.each(element, *inputs)


def _in_steps(
    builder: Builder, function: Callable[..., Value], *inputs: Tensor, limits: str = "NONE"
) -> Value:
    """`function` takes and gives i32 distances from the zero points."""

    def stored(*values: Value) -> Value:
        return builder.stored(function(*map(builder.steps, values, inputs)), ACTIVATIONS[limits])

    return builder.pointwise(stored, *inputs)


def _by_table(builder: Builder, function: Callable[[Value], Value], x: Tensor) -> Value:
    """`_in_steps` for an 8-bit tensor, with all the arithmetic done at compile time."""

    def stored(value: Value) -> Value:
        return builder.stored(function(builder.steps(value, x)))

    return builder.pointwise(partial(tables.tabulated, builder, stored), x)


@operator("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def relu(builder: Builder, x: Tensor) -> Value:
    kind = builder.operation.kind
    if not builder.is_quantized(x):
        return builder.pointwise(lambda value: builder.clamped(value, ACTIVATIONS[kind]), x)
    factor = x.scale / builder.result.scale
    return _in_steps(builder, lambda v: builder.rescaled(v, factor, reach(x)), x, limits=kind)


@operator("ABS")
def absolute(builder: Builder, x: Tensor) -> Value:
    magnitude = partial(builder.elementwise, formulas.magnitude)
    if not builder.is_quantized(x):
        return builder.pointwise(magnitude, x)
    factor = x.scale / builder.result.scale
    return _in_steps(builder, lambda v: builder.rescaled(magnitude(v), factor, reach(x)), x)


@operator("LEAKY_RELU")
def leaky_relu(builder: Builder, x: Tensor) -> Value:
    alpha = builder.options.Alpha()
    if not builder.is_quantized(x):
        return _of_floats(builder, lambda a: formulas.leaky_relu(a, alpha), x)

    def leaking(steps: Value) -> Value:
        above = builder.rescaled(steps, x.scale / builder.result.scale, reach(x))
        below = builder.rescaled(steps, x.scale * abs(alpha) / builder.result.scale, reach(x))
        return builder.elementwise(
            lambda a, p, q: select(a < 0, -q if alpha < 0 else q, p), steps, above, below
        )

    return _in_steps(builder, leaking, x)


@operator("PRELU")
def prelu(builder: Builder, x: Tensor, alpha: Tensor) -> Value:
    if not builder.is_quantized(x, alpha, most_bits=8):
        return _of_floats(builder, lambda a, slope: select(a < 0, a * slope, a), x, alpha)

    def leaking(steps: Value, slope: Value) -> Value:
        above = builder.rescaled(steps, x.scale / builder.result.scale, 255)
        product = builder.elementwise(lambda a, b: a * b, steps, slope)
        below = builder.rescaled(product, x.scale * alpha.scale / builder.result.scale, 255 * 255)
        return builder.elementwise(lambda a, p, q: select(a < 0, q, p), steps, above, below)

    return _in_steps(builder, leaking, x, alpha)


@operator("HARD_SWISH")
def hard_swish(builder: Builder, x: Tensor) -> Value:
    if not builder.is_quantized(x, most_bits=8):
        return _of_floats(builder, lambda a: a * clamp(a + 3, 0, 6) * (1 / 6), x)
    element = partial(quantized_hard_swish, scale=x.scale, result_scale=builder.result.scale)
    return _in_steps(builder, partial(builder.elementwise, element), x)


def _single(function: Callable[[Array], Array], x: Array) -> Array:
    """What a correctly rounded library gives for an f32."""
    return np.asarray(function(x.astype(np.float64)), np.float32)


def _curved(
    builder: Builder, x: Tensor, element: Callable[[Expr], Expr], curve: tables.Curve
) -> Value:
    """`element` of floats. A quantized tensor looks up `curve`, TFLite's own formula in f32."""
    if not builder.is_quantized(x):
        return _of_floats(builder, element, x)
    if x.dtype is I16:
        ends = tables.chords(curve, np.float32(x.scale), 0, builder.result.scale)
        return builder.pointwise(lambda v: builder.stored(tables.interpolated(builder, ends, v)), x)
    inverse = 1 / np.float32(builder.result.scale)
    return _of_reals(builder, x, lambda real: tables.away_from_zero(curve(real) * inverse))


def _of_reals(builder: Builder, x: Tensor, steps_of: tables.Curve) -> Value:
    def results(steps: Value) -> Value:
        assert steps.data is not None
        found = steps_of(steps.data.astype(np.float32) * np.float32(x.scale))
        return constant(np.clip(np.nan_to_num(found), -_FAR, _FAR).astype(np.int32))

    return _by_table(builder, results, x)


@operator("LOGISTIC", "TANH")
def sigmoid(builder: Builder, x: Tensor) -> Value:
    is_tanh = builder.operation.kind == "TANH"
    if builder.is_quantized(x) and x.dtype is I16:
        if abs(math.log2(builder.result.scale) + 15) >= 1e-3:
            raise Error("a 16-bit result must count 32768ths")
        return builder.pointwise(lambda v: tables.sigmoid(builder, v, x.scale, as_tanh=is_tanh), x)
    if is_tanh:
        return _curved(builder, x, partial(unary, "tanh"), partial(_single, np.tanh))
    return _curved(builder, x, partial(unary, "sigmoid"), lambda a: 1 / (1 + _single(np.exp, -a)))


@operator("EXP")
def exp(builder: Builder, x: Tensor) -> Value:
    return _curved(builder, x, partial(unary, "exp"), partial(_single, np.exp))


@operator("LOG")
def log(builder: Builder, x: Tensor) -> Value:
    def curve(a: Array) -> Array:
        result = builder.result
        lowest = np.float32(result.dtype.limits[0] - result.zero_point) * np.float32(result.scale)
        return np.where(a > 0, _single(np.log, a), lowest)

    return _curved(builder, x, partial(unary, "log"), curve)


@operator("ELU")
def elu(builder: Builder, x: Tensor) -> Value:
    return _curved(
        builder,
        x,
        lambda a: formulas.exponential_unit(a, 1, a),
        lambda a: np.where(a < 0, _single(np.expm1, a), a),
    )


@operator("GELU")
def gelu(builder: Builder, x: Tensor) -> Value:
    options = builder.operation.options
    by_tanh = bool(options and options.Approximate())

    def curve(a: Array) -> Array:
        if by_tanh:
            gate = 1 + _single(np.tanh, math.sqrt(2 / math.pi) * (a + 0.044715 * a * a * a))
        else:
            gate = _single(np.vectorize(math.erfc), a * -math.sqrt(0.5))
        return np.asarray(0.5 * a * gate)

    return _curved(builder, x, partial(formulas.gelu, by_tanh=by_tanh), curve)


@operator("SQRT")
def sqrt(builder: Builder, x: Tensor) -> Value:
    """A quantized root is truncated. That of a negative number, which LiteRT stops at, is zero."""
    if not builder.is_quantized(x, most_bits=8):
        return _of_floats(builder, partial(unary, "sqrt"), x)
    return _of_reals(builder, x, lambda real: np.sqrt(real) / np.float32(builder.result.scale))


@operator("RSQRT")
def reciprocal_sqrt(builder: Builder, x: Tensor) -> Value:
    """A quantized zero gives the largest value. So do negative numbers, which LiteRT stops at."""

    def curve(a: Array) -> Array:
        return np.where(a > 0, 1 / np.sqrt(a), 32767 * np.float32(builder.result.scale))

    if not builder.is_quantized(x) or x.dtype is I16:
        return _curved(builder, x, lambda a: 1 / unary("sqrt", a), curve)
    bits = 20
    whole = Multiplier.nearest(1 / (math.sqrt(x.scale) * builder.result.scale))

    def root(steps: Expr) -> Expr:
        fraction, shift = inverse_root(steps)
        return multiply_fractions(const(1, I32) << bits - shift, fraction)

    def results(steps: Value) -> Value:
        multiplier = Multiplier(whole.fraction, whole.exponent - bits)
        scaled = scale_rounding_twice(
            builder, builder.elementwise(root, steps), multiplier, LARGEST
        )
        return builder.elementwise(lambda a, y: select(a > 0, y, _FAR), steps, scaled)

    return _by_table(builder, results, x)
