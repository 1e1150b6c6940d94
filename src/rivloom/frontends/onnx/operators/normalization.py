"""Normalization layers and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import (
    cast,
    equal,
    fma,
    product,
    select,
    unary,
)
from rivloom.expr.dtypes import F32, F64
from rivloom.frontends.onnx.axes import (
    per_channel,
    resolve_axis,
)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.operators.reductions import euclidean_norm, mean, sum_of_magnitudes
from rivloom.frontends.onnx.operators.shapes import flatten
from rivloom.frontends.onnx.registry import operator
from rivloom.graph import ops
from rivloom.graph.ir import Value


@operator("BatchNormalization", since=7)
def batch_normalization(
    builder: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    average: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode or any(output.name for output in builder.node.outputs[1:]):
        raise Error("it is in training mode. Export the model for inference.")
    wide = F64 if x.dtype is F64 else F32
    factor = builder.elementwise(
        lambda s, v: cast(s, wide) / unary("sqrt", cast(v, wide) + epsilon), scale, variance
    )
    shift = builder.elementwise(
        lambda b, m, f: cast(b, wide) - cast(m, wide) * f, bias, average, factor
    )
    if spatial and x.rank > 1:
        factor, shift = per_channel(builder, factor, x), per_channel(builder, shift, x)
    return builder.elementwise(
        lambda a, f, s: fma(a, cast(f, a.dtype), cast(s, a.dtype)), x, factor, shift
    )


def _standardize(
    builder: Builder, x: Value, axes: Sequence[int], epsilon: float
) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1, its mean, and the reciprocal of its deviation."""
    dtype, x = x.dtype, widened(builder, x)
    average = mean(builder, x, axes)
    centred = builder.elementwise(lambda a, m: a - m, x, average)
    variance = mean(builder, builder.elementwise(lambda a: a * a, centred), axes)
    factor = builder.elementwise(lambda v: 1 / unary("sqrt", v + epsilon), variance)
    return builder.elementwise(lambda a, f: cast(a * f, dtype), centred, factor), average, factor


@operator("LayerNormalization")
def layer_normalization(
    builder: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> list[Value]:
    axes = range(resolve_axis(axis, x.rank), x.rank)
    standard, *statistics = _standardize(builder, x, axes, epsilon)
    if bias is None:
        result = builder.elementwise(lambda a, s: a * s, standard, scale)
    else:
        result = builder.elementwise(fma, standard, scale, bias)
    return [result, *(convert(builder, value, F32) for value in statistics)]


@operator("InstanceNormalization")
def instance_normalization(
    builder: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    scale, bias = per_channel(builder, scale, x), per_channel(builder, bias, x)
    standard, _, _ = _standardize(builder, x, range(2, x.rank), epsilon)
    return builder.elementwise(fma, standard, scale, bias)


@operator("GroupNormalization", since=21)
def group_normalization(
    builder: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Value:
    scale, bias = per_channel(builder, scale, x), per_channel(builder, bias, x)
    groups = builder.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    standard, _, _ = _standardize(builder, groups, range(2, groups.rank), epsilon)
    return builder.elementwise(fma, builder.reshape(standard, x.shape), scale, bias)


@operator("LpNormalization")
def lp_normalization(builder: Builder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    measure = sum_of_magnitudes if p == 1 else euclidean_norm
    wide = widened(builder, x)
    norm = measure(builder, wide, [resolve_axis(axis, x.rank)])
    result = builder.elementwise(lambda a, n: select(equal(n, 0), 0, a / n), wide, norm)
    return convert(builder, result, x.dtype)


@operator("LRN")
def lrn(
    builder: Builder,
    x: Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Value:
    """Sums over neighbouring channels by pooling, with the channels as a spatial axis."""
    dtype, x = x.dtype, widened(builder, x)
    squares = builder.elementwise(lambda a: a * a, x)
    across = ops.Window(size, before=(size - 1) // 2, after=size // 2)
    pool = ops.Pool("add", (across, *[ops.Window()] * (x.rank - 2)))
    sums = builder.apply(pool, builder.reshape(squares, (x.shape[0], 1, *x.shape[1:])))
    result = builder.elementwise(
        lambda a, total: a * unary("exp", unary("log", fma(total, alpha / size, bias)) * -beta),
        x,
        builder.reshape(sums, x.shape),
    )
    return convert(builder, result, dtype)


@operator("Softmax", since=13)
def softmax(builder: Builder, x: Value, *, axis: int = -1) -> Value:
    return builder.softmax(x, resolve_axis(axis, x.rank))


@operator("LogSoftmax", since=13)
def log_softmax(builder: Builder, x: Value, *, axis: int = -1) -> Value:
    axes = [resolve_axis(axis, x.rank)]
    shifted = builder.elementwise(lambda a, peak: a - peak, x, builder.reduce("max", x, axes))
    total = builder.reduce("add", builder.elementwise(lambda a: unary("exp", a), shifted), axes)
    logarithm = builder.elementwise(lambda a: unary("log", a), total)
    return builder.elementwise(lambda a, b: a - b, shifted, logarithm)


@operator("Softmax", "LogSoftmax")
def softmax_of_trailing_axes(builder: Builder, x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    function = softmax if builder.node.op_type == "Softmax" else log_softmax
    axis = resolve_axis(axis, x.rank)
    if product(x.shape[axis + 1 :]) == 1:
        return function(builder, x, axis=axis)
    return builder.reshape(function(builder, flatten(builder, x, axis=axis)), x.shape)
