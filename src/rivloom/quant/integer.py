"""Convolutions, products and sums of quantized tensors, in the graph primitives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from rivloom.expr import Array, DType, cast, greatest
from rivloom.expr.dtypes import I16, I32
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.interpreter import compact
from rivloom.graph.ir import Value
from rivloom.quant.fixed_point import LARGEST
from rivloom.quant.ops import clamp


@dataclass(frozen=True)
class Sums:
    """An i32 tensor, and a bound on the magnitude of its elements."""

    value: Value
    bound: int = LARGEST


def smallest_form(x: Value) -> Value:
    """A constant without its repetitions: one number, if that is all it holds."""
    if x.data is None or not x.data.size:
        return x
    data = compact(x.data)
    return constant(np.asarray(data.flat[0]) if (data == data.flat[0]).all() else data)


def centred(builder: GraphBuilder, x: Value, zero_point: Value, dtype: DType = I32) -> Value:
    return builder.elementwise(lambda a, zero: cast(a, dtype) - cast(zero, dtype), x, zero_point)


def stored(
    builder: GraphBuilder, steps: Value, zero_point: Value, limits: tuple[int, int] | None = None
) -> Value:
    """An i32 number of steps from the zero point, as a value of the zero point's type."""
    dtype = zero_point.dtype
    low, high = limits or dtype.limits
    return builder.elementwise(
        lambda a, zero: cast(clamp(a + cast(zero, I32), low, high), dtype), steps, zero_point
    )


def add_bias(builder: GraphBuilder, sums: Sums, bias: Value) -> Sums:
    largest = LARGEST if bias.data is None else np.abs(compact(bias.data), dtype=np.int64).max()
    total = builder.elementwise(lambda a, b: a + b, sums.value, bias)
    return Sums(total, min(sums.bound + int(largest), LARGEST))


def contract(
    builder: GraphBuilder,
    op: ops.Conv | ops.MatMul,
    operands: Sequence[Value],
    zero_points: Sequence[Value],
    bias: Value | None = None,
    stand_in: Value | None = None,
) -> Sums:
    """`op` of two 8-bit tensors less their zero points, plus a bias. Both broadcast. `stand_in`
    gives constant weights of no zero point as the program unpacks them."""
    x, weights = operands
    x_zero, weights_zero = (smallest_form(zero) for zero in zero_points)
    weights = _factor(builder, weights, weights_zero)
    is_padded = isinstance(op, ops.Conv) and any(w.is_padded for w in op.windows)
    bound = 255 * weight_bound(op, weights, largest=255)
    if bias is not None:
        known = LARGEST if bias.data is None else np.abs(bias.data, dtype=np.int64).max(initial=0)
        bound += int(known)

    if weights.data is None or is_padded or x_zero.type.size != 1:
        total = builder.apply(op, _factor(builder, x, x_zero), stand_in or weights)
    else:
        # Every output meets every weight, so the zero point's share can leave the inner loop.
        total = builder.apply(op, x, stand_in or weights)
        bias = builder.elementwise(
            lambda b, zero, share: b - cast(zero, I32) * share,
            bias or builder.scalar(0, I32),
            x_zero,
            constant(weight_sums(op, weights, weights.data)),
        )
    if bias is not None:
        total = builder.elementwise(lambda a, b: a + b, total, smallest_form(bias))
    return Sums(total, min(bound, LARGEST))


def summed_axes(op: ops.Conv | ops.MatMul, weights: Value) -> tuple[int, ...]:
    return tuple(range(1, weights.rank)) if isinstance(op, ops.Conv) else (weights.rank - 2,)


def weight_sums(op: ops.Conv | ops.MatMul, weights: Value, data: Array) -> Array:
    """Of the weights that each output meets, shaped to broadcast to the result."""
    sums: Array = data.sum(summed_axes(op, weights), np.int32, keepdims=True)
    return sums.swapaxes(0, 1) if isinstance(op, ops.Conv) else sums


def weight_bound(op: ops.Conv | ops.MatMul, weights: Value, largest: int) -> int:
    """A bound on the sum of the magnitudes of the weights that one output meets. Those that
    are not constant are taken to be as large as `largest`."""
    axes = summed_axes(op, weights)
    if weights.data is None:
        return largest * prod(greatest(weights.shape[axis]) for axis in axes)
    magnitudes = np.abs(weights.data, dtype=f"i{2 * weights.data.itemsize}")
    return int(magnitudes.sum(axes, np.int64).max(initial=0))


def _factor(builder: GraphBuilder, x: Value, zero_point: Value) -> Value:
    """`x - zero_point`, in 8 bits where that is known to hold it, and otherwise in 16."""
    if zero_point.data is not None and not zero_point.data.any() and x.dtype.bits == 8:
        return x
    wide = centred(builder, x, zero_point, I16)
    if wide.data is not None and (wide.data == (narrow := wide.data.astype(np.int8))).all():
        return constant(narrow, x.name)
    return wide
