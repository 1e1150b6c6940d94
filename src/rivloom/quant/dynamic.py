"""Quantization of floats to int8 as the model runs, as TFLite's dynamic-range kernels do it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rivloom.expr import Expr, cast, maximum, select, unary
from rivloom.expr.dtypes import F32, I8
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Value
from rivloom.quant.ops import nearest_integer, quantize_by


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
    scale = builder.elementwise(_step, below, above)
    inverse = builder.elementwise(lambda a: 1 / a, scale)
    zero = builder.elementwise(lambda a, step: _as_byte(a / step - 128), below, scale)
    return Quantized(quantize_by(builder, _stored, x, inverse, zero), scale, zero)


def _step(below: Expr, above: Expr) -> Expr:
    """`(below + above) / 255`. TFLite has f64 for it, so what f32 rounds away is put back."""
    span = below + above
    share = span - below
    lost = (below - (span - share)) + (above - share)
    estimate = span / 255
    rest = span - estimate * 256 + estimate + lost
    return select(span > 0, estimate + rest / 255, 1)


def _stored(real: Expr, inverse: Expr, zero: Expr) -> Expr:
    return _as_byte(real * inverse + cast(zero, F32))


def _as_byte(steps: Expr) -> Expr:
    return cast(nearest_integer(steps, I8.limits), I8)
