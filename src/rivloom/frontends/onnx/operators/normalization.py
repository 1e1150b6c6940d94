"""Normalization layers and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Expr, cast, equal, fma, product, select, unary
from rivloom.expr.dtypes import F32, F64
from rivloom.frontends.axes import per_channel, resolve_axes, resolve_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, sum_type, widened
from rivloom.frontends.onnx.operators.reductions import (
    euclidean_norm,
    log_of_powers,
    mean,
    sum_of_magnitudes,
)
from rivloom.frontends.onnx.operators.shapes import flatten
from rivloom.frontends.onnx.reader import element_type
from rivloom.frontends.onnx.registry import Ints, operator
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
) -> list[Value]:
    if not training_mode:
        if any(output.name for output in builder.node.outputs[1:]):
            raise Error("it is in training mode, which needs opset 14. Export it for inference.")
        return [_normalize_batch(builder, x, scale, bias, average, variance, epsilon, spatial)]
    axes = [axis for axis in range(x.rank) if axis != 1]
    _, *moments = _moments(builder, widened(builder, x), axes)
    batch_mean, batch_variance = (builder.reshape(value, scale.shape) for value in moments)

    def blended(old: Expr, new: Expr) -> Expr:
        return cast(fma(cast(old, new.dtype), momentum, new * (1 - momentum)), old.dtype)

    return [
        _normalize_batch(builder, x, scale, bias, batch_mean, batch_variance, epsilon, spatial),
        builder.elementwise(blended, average, batch_mean),
        builder.elementwise(blended, variance, batch_variance),
    ]


def _normalize_batch(
    builder: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    average: Value,
    variance: Value,
    epsilon: float,
    spatial: int,
) -> Value:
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


def _moments(builder: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """`x` less its mean, that mean, and the variance."""
    average = mean(builder, x, axes)
    centred = builder.elementwise(lambda a, m: a - m, x, average)
    return centred, average, mean(builder, builder.elementwise(lambda a: a * a, centred), axes)


def _standardize(
    builder: Builder, x: Value, axes: Sequence[int], epsilon: float
) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1, its mean, and the reciprocal of its deviation."""
    dtype = x.dtype
    centred, average, variance = _moments(builder, widened(builder, x), axes)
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


@operator("RMSNormalization")
def rms_normalization(
    builder: Builder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    axes, wide = range(resolve_axis(axis, x.rank), x.rank), _stashed(builder, x, stash_type)
    square = mean(builder, builder.elementwise(lambda a: a * a, wide), axes)
    factor = builder.elementwise(lambda v: 1 / unary("sqrt", v + epsilon), square)
    return builder.elementwise(lambda a, f, s: cast(a * f, s.dtype) * s, wide, factor, scale)


def _stashed(builder: Builder, x: Value, stash_type: int) -> Value:
    """Statistics are never less precise than f32, or than the input."""
    return convert(builder, x, F64) if element_type(stash_type) is F64 else widened(builder, x)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    builder: Builder, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    centred, _, variance = _moments(
        builder, widened(builder, x), resolve_axes(axes or None, x.rank)
    )
    factor = builder.elementwise(lambda v: 1 / (unary("sqrt", v) + epsilon), variance)
    return builder.elementwise(lambda a, f: cast(a * f, x.dtype), centred, factor)


@operator("InstanceNormalization")
def instance_normalization(
    builder: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    scale, bias = per_channel(builder, scale, x), per_channel(builder, bias, x)
    standard, _, _ = _standardize(builder, x, range(2, x.rank), epsilon)
    return builder.elementwise(fma, standard, scale, bias)


@operator("GroupNormalization")
def group_normalization(
    builder: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """Before opset 21, the scale and the bias are for each group, not each channel."""
    shape = (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    groups = builder.reshape(_stashed(builder, x, stash_type), shape)
    standard, _, _ = _standardize(builder, groups, range(2, groups.rank), epsilon)
    standard = convert(builder, standard, x.dtype)
    if builder.opsets[""] >= 21:
        standard = builder.reshape(standard, x.shape)
    scale, bias = per_channel(builder, scale, standard), per_channel(builder, bias, standard)
    return builder.reshape(builder.elementwise(fma, standard, scale, bias), x.shape)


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
    axis = resolve_axis(axis, x.rank)
    if sum_type(x.dtype) is x.dtype:
        return builder.softmax(x, axis)
    # A narrow float rounds at each step of the specification's body, but not within the sum.
    peak = builder.reduce("max", x, [axis])
    powers = builder.elementwise(lambda a, b: unary("exp", a - b), x, peak)
    total = convert(builder, builder.reduce("add", widened(builder, powers), [axis]), x.dtype)
    return builder.elementwise(lambda a, b: a / b, powers, total)


@operator("LogSoftmax", since=13)
def log_softmax(builder: Builder, x: Value, *, axis: int = -1) -> Value:
    axes, wide = [resolve_axis(axis, x.rank)], widened(builder, x)
    shifted = builder.elementwise(lambda a, peak: a - peak, wide, builder.reduce("max", wide, axes))
    logarithm = log_of_powers(builder, shifted, axes)
    return builder.elementwise(lambda a, b: cast(a - b, x.dtype), shifted, logarithm)


@operator("Log")
def log(builder: Builder, x: Value) -> Value:
    """Where a model spells LogSoftmax out, its logarithm is taken as accurately as that one's."""
    shifted = _shifted_scores(builder)
    if shifted is None or shifted.rank != x.rank:
        return builder.elementwise(lambda a: unary("log", a), x)
    axes = [axis for axis in range(x.rank) if x.shape[axis] != shifted.shape[axis]]
    return convert(builder, log_of_powers(builder, widened(builder, shifted), axes), x.dtype)


def _shifted_scores(builder: Builder) -> Value | None:
    """If the node takes ReduceSum(Exp(x - ReduceMax(x))), both over one set of axes: that Sub."""
    chain = [builder.node]
    for name, position in (("ReduceSum", 0), ("Exp", 0), ("Sub", 0), ("ReduceMax", 1)):
        value = chain[-1].inputs[position]
        producer = None if value is None else value.producer()
        if producer is None or (producer.domain, producer.op_type) != ("", name):
            return None
        chain.append(producer)
    total, _, shifted, peak = (builder.scope.get(node.outputs[0]) for node in chain[1:])
    if not (isinstance(total, Value) and isinstance(shifted, Value) and isinstance(peak, Value)):
        return None
    is_same = total.shape == peak.shape and chain[3].inputs[0] is chain[4].inputs[0]
    return shifted if is_same else None


@operator("Softmax", "LogSoftmax")
def softmax_of_trailing_axes(builder: Builder, x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    function = softmax if builder.node.op_type == "Softmax" else log_softmax
    axis = resolve_axis(axis, x.rank)
    if product(x.shape[axis + 1 :]) == 1:
        return function(builder, x, axis=axis)
    return builder.reshape(function(builder, flatten(builder, x, axis=axis)), x.shape)
