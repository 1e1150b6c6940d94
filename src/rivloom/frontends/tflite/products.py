"""The arithmetic of convolutions and matrix products, for each pairing of element types."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import tflite

from rivloom.errors import Error
from rivloom.expr import Array, cast
from rivloom.expr.dtypes import F32, I8, I16, I32, I64
from rivloom.frontends.axes import along
from rivloom.frontends.tflite.builder import ACTIVATIONS, Builder
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.quant import dynamic, integer, wide
from rivloom.quant.fixed_point import Multiplier, scale_rounding_once, scale_rounding_twice

_Product = ops.Conv | ops.MatMul


@dataclass(frozen=True)
class Operands:
    """The values as the primitive takes them, and the file's records of the first two."""

    left: Value
    right: Value
    bias: Value | None
    x: Tensor
    weights: Tensor
    channel_axis: int
    """That of the weights in the file."""


def weighted(builder: Builder, op: _Product, operands: Operands) -> Value:
    """`op`, its bias and its activation."""
    x, weights, is_batched = operands.x, operands.weights, builder.operation.kind == "BATCH_MATMUL"
    limits = ACTIVATIONS["NONE"] if is_batched else builder.activation()
    bias = operands.bias and _per_channel(builder, op, operands.bias)
    if weights.is_quantized and weights.scales.size > 1:
        if weights.axis != operands.channel_axis or weights.zero_points.any():
            raise Error("weights with several scales need one for each output channel, about zero")
        if is_batched and x.is_quantized:
            raise Error("a quantized product with several scales is not supported")
    if x.dtype is F32 and weights.dtype is I8 and weights.is_quantized:
        total = _dynamic(builder, op, operands)
    elif x.dtype is I16 and weights.is_quantized and builder.is_quantized(x):
        return builder.stored(_wide(builder, op, operands, bias), limits)
    elif builder.is_quantized(x, weights):
        return builder.stored(_narrow(builder, op, operands, bias, limits[0] == 0), limits)
    else:
        total = builder.apply(op, operands.left, operands.right)
    total = builder.elementwise(lambda a, b: a + b, total, bias) if bias else total
    return builder.clamped(total, limits)


def _per_channel(builder: Builder, op: _Product, vector: Value) -> Value:
    return along(builder, vector, 0, len(op.windows) + 1 if isinstance(op, ops.Conv) else 1)


def _factor(builder: Builder, op: _Product, operands: Operands) -> Array:
    """From the steps of the sums to those of the result."""
    factor: Array = operands.weights.scales.astype(np.float64) * operands.x.scale
    factor /= builder.result.scale
    return factor.reshape(-1, 1, 1) if isinstance(op, ops.Conv) else factor


def _narrow(
    builder: Builder, op: _Product, operands: Operands, bias: Value | None, rectified: bool
) -> Value:
    zero_points = builder.zero_point(operands.x), builder.zero_point(operands.weights)
    values, factor = (operands.left, operands.right), _factor(builder, op, operands)
    sums = integer.contract(builder, replace(op, accumulator=I32), values, zero_points, bias)
    if builder.operation.kind == "FULLY_CONNECTED":  # whose reference kernel multiplies in f64
        return scale_rounding_once(builder, sums.value, Multiplier.agreeing(factor), sums.bound)
    multiplier = Multiplier.nearest(factor)
    return scale_rounding_twice(builder, sums.value, multiplier, sums.bound, rectified=rectified)


def _wide(builder: Builder, op: _Product, operands: Operands, bias: Value | None) -> Value:
    kind, factor = builder.operation.kind, _factor(builder, op, operands)
    if operands.weights.dtype is not (I16 if kind == "BATCH_MATMUL" else I8):
        raise Error(
            f"weights of {operands.weights.dtype} with activations of i16 are not supported"
        )
    if operands.weights.zero_point:
        raise Error("weights that meet 16-bit activations must have a zero point of 0")
    total = wide.contract_wide(builder, op, (operands.left, operands.right))
    if bias is not None:
        if bias.data is not None and np.abs(bias.data, dtype=np.float64).max() >= 2**43:
            raise Error("a bias of 2**43 or more is not supported")
        total = builder.elementwise(lambda a, b: a + cast(b, I64), total, bias)
    if kind == "FULLY_CONNECTED":
        return wide.scale_as_double(builder, total, factor)
    if (
        kind in ("CONV_2D", "TRANSPOSE_CONV")
        and builder.options.QuantizedBiasType() == tflite.TensorType.INT32
    ):
        return builder.rescaled(builder.elementwise(lambda a: cast(a, I32), total), factor, 1 << 31)
    return wide.scale_by_short_fraction(builder, total, Multiplier.nearest(factor))


def _dynamic(builder: Builder, op: _Product, operands: Operands) -> Value:
    """Float activations meet int8 weights: each image or row is quantized as the model runs."""
    left, scales = operands.left, operands.weights.scales
    if operands.weights.zero_point:
        raise Error("weights that meet float activations must have a zero point of 0")
    axes = range(1, left.rank) if isinstance(op, ops.Conv) else [left.rank - 1]
    is_asymmetric = _is_asymmetric(builder, scales)
    quantize = dynamic.quantize_asymmetric if is_asymmetric else dynamic.quantize_symmetric
    stored, scale, zero_point = quantize(builder, left, axes)
    values = builder.named_after_result(stored, ":quantized"), operands.right
    zero_points = zero_point, builder.scalar(0, I8)
    sums = integer.contract(builder, replace(op, accumulator=I32), values, zero_points).value
    steps = _per_channel(builder, op, constant(scales))
    return builder.elementwise(lambda a, b, c: cast(a, F32) * b * c, sums, steps, scale)


def _is_asymmetric(builder: Builder, scales: Array) -> bool:
    kind, options = builder.operation.kind, builder.operation.options
    if kind in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        return bool(options and options.AsymmetricQuantizeInputs())
    return kind != "CONV_2D" or bool((scales != scales[0]).any())
