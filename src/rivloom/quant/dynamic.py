"""Quantization of floats to int8 as the model runs, as TFLite's dynamic-range kernels do it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rivloom.expr import Expr, cast, fma, maximum, select, unary
from rivloom.expr.dtypes import F32, I8, I32
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Value
from rivloom.quant.ops import clamp, nearest_integer, quantize_by


class Quantized(NamedTuple):
    stored: Value
    scale: Value
    zero_point: Value


def quantize_symmetric(builder: GraphBuilder, x: Value, axes: Sequence[int]) -> Quantized:
    """The elements along `axes` share a scale, at which the largest magnitude is 127."""
    peak = builder.reduce("max", builder.elementwise(lambda a: unary("abs", a), x), axes)
    scale = builder.elementwise(lambda a: select(a > 0, a / 127, 1), peak)
    inverse = builder.elementwise(lambda a: select(a > 0, 127 / a, 1), peak)
    zero = builder.scalar(0, I8)
    return Quantized(quantize_by(builder, _stored, x, inverse, zero), scale, zero)


def quantize_asymmetric(builder: GraphBuilder, x: Value, axes: Sequence[int]) -> Quantized:
    """The elements along `axes` share a scale, at which they and zero just fill the type."""
    sides = builder.elementwise(lambda a: -a, x), x
    below, above = (
        builder.elementwise(lambda a: maximum(a, 0), builder.reduce("max", side, axes))
        for side in sides
    )
    span = builder.elementwise(lambda a, b: select(a + b > 0, a + b, 255), below, above)
    scale = builder.elementwise(lambda a: a / 255, span)
    inverse = builder.elementwise(lambda a: 1 / a, scale)
    zero = builder.elementwise(_zero_point, below, span)
    return Quantized(quantize_by(builder, _stored, x, inverse, zero), scale, zero)


def _zero_point(below: Expr, span: Expr) -> Expr:
    """The integer nearest to `255 * below / span - 128`. TFLite has f64 for it, so the side of the
    tie is found from a remainder, which f32 holds more closely than the quotient."""
    whole = cast(below / span * 255, I32)
    excess = fma(cast(whole, F32) + 0.5, -span, below * 256) - below
    goes_up = (excess > 0) | (excess >= 0) & (whole >= 128)
    return cast(clamp(whole + cast(goes_up, I32) - 128, *I8.limits), I8)


def _stored(real: Expr, inverse: Expr, zero: Expr) -> Expr:
    steps = nearest_integer(real * inverse, (-256, 256))
    return cast(clamp(steps + cast(zero, I32), *I8.limits), I8)
