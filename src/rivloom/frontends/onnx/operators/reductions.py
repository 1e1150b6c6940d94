"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from rivloom.errors import Error
from rivloom.expr import Dim, Expr, cast, const, product, select, unary
from rivloom.expr.dtypes import BOOL, F32, F64, I64
from rivloom.frontends.axes import one_each, resolve_axes, resolve_axis, running, without
from rivloom.frontends.formulas import magnitude, power
from rivloom.frontends.lookup import number, position_of
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.registry import Ints, operator
from rivloom.graph.ir import Value


def _divided(builder: Builder, total: Value, count: Dim) -> Value:
    """Floats are multiplied by the reciprocal, which is far cheaper than dividing each."""
    if not total.dtype.is_float:
        return builder.elementwise(lambda a: a / number(count, a.dtype), total)
    if isinstance(count, int):
        return builder.elementwise(lambda a: a * (1 / count if count else math.nan), total)
    return builder.elementwise(lambda a: a * cast(1 / cast(count, F32), a.dtype), total)


def mean(builder: Builder, x: Value, axes: Sequence[int]) -> Value:
    if x.dtype.is_integer and x.dtype.bits < 64:  # the mean fits even where the sum does not
        x = convert(builder, x, I64)
    return _divided(builder, _total(builder, x, axes), product(x.shape[axis] for axis in axes))


def _combined(builder: Builder, combine: str, x: Value, axes: Sequence[int]) -> Value:
    if x.dtype is BOOL:
        combine = {"max": "or", "min": "and"}[combine]
    return builder.reduce(combine, x, axes) if axes else x


def _total(builder: Builder, x: Value, axes: Sequence[int]) -> Value:
    return _combined(builder, "add", x, axes)


def _real(name: str, x: Expr) -> Expr:
    """A function of reals, which the specification also applies to integers."""
    real = x.dtype if x.dtype.is_float else F64 if x.dtype.bits == 64 else F32
    return cast(unary(name, cast(x, real)), x.dtype)


def sum_of_magnitudes(builder: Builder, x: Value, axes: Sequence[int]) -> Value:
    return _total(builder, builder.elementwise(magnitude, x), axes)


def _sum_of_squares(builder: Builder, x: Value, axes: Sequence[int]) -> Value:
    return _total(builder, builder.elementwise(lambda a: a * a, x), axes)


def euclidean_norm(builder: Builder, x: Value, axes: Sequence[int]) -> Value:
    return builder.elementwise(lambda a: _real("sqrt", a), _sum_of_squares(builder, x, axes))


def _log_sum(builder: Builder, x: Value, axes: Sequence[int]) -> Value:
    return builder.elementwise(lambda a: _real("log", a), _total(builder, x, axes))


def log_of_powers(builder: Builder, shifted: Value, axes: Sequence[int]) -> Value:
    """log(sum(exp(shifted))), where the greatest element has been brought to zero.

    Elements at zero are counted apart, since the others would be lost beside their 1.
    """

    def is_peak(a: Expr) -> Expr:
        return magnitude(a) < 2.0**-60

    others = builder.elementwise(lambda a: select(is_peak(a), 0, unary("exp", a)), shifted)
    peaks = builder.elementwise(lambda a: cast(is_peak(a), a.dtype), shifted)
    return builder.elementwise(
        lambda rest, count: unary("log1p", rest + (count - 1)),
        _total(builder, others, axes),
        _total(builder, peaks, axes),
    )


def _log_sum_exp(builder: Builder, x: Value, axes: Sequence[int]) -> Value:
    if not x.dtype.is_float:
        raise Error(f"tensors of {x.dtype} are not supported")
    # Taking the peak out keeps the powers finite. An infinite peak would make them NaN.
    peak = _combined(builder, "max", x, axes)
    peak = builder.elementwise(lambda a: select(magnitude(a) < math.inf, a, 0), peak)
    shifted = builder.elementwise(lambda a, b: a - b, x, peak)
    return builder.elementwise(lambda a, b: a + b, log_of_powers(builder, shifted, axes), peak)


_REDUCTIONS: dict[str, Callable[[Builder, Value, Sequence[int]], Value]] = {
    "ReduceSum": _total,
    "ReduceMean": mean,
    "ReduceProd": lambda builder, x, axes: _combined(builder, "mul", x, axes),
    "ReduceMax": lambda builder, x, axes: _combined(builder, "max", x, axes),
    "ReduceMin": lambda builder, x, axes: _combined(builder, "min", x, axes),
    "ReduceL1": sum_of_magnitudes,
    "ReduceL2": euclidean_norm,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCTIONS)
def reduction(
    builder: Builder,
    x: Value,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    reduced = resolve_axes(axes or (() if noop_with_empty_axes else None), x.rank)
    function = _REDUCTIONS[builder.node.op_type]
    result = convert(builder, function(builder, widened(builder, x), reduced), x.dtype)
    return result if keepdims else builder.reshape(result, without(x.shape, reduced))


@operator("GlobalAveragePool")
def global_average_pool(builder: Builder, x: Value) -> Value:
    return convert(builder, mean(builder, widened(builder, x), range(2, x.rank)), x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(builder: Builder, x: Value) -> Value:
    return _combined(builder, "max", x, range(2, x.rank))


@operator("GlobalLpPool", since=2)
def global_lp_pool(builder: Builder, x: Value, *, p: int = 2) -> Value:
    return lp_norm(builder, x, p, lambda powers: _total(builder, powers, range(2, x.rank)))


def lp_norm(builder: Builder, x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    if p < 1:
        raise Error(f"attribute 'p' is {p}, but must be positive")
    wide = widened(builder, x)
    powers = builder.elementwise(lambda a: power(magnitude(a), const(p, a.dtype)), wide)
    return builder.elementwise(
        lambda a: cast(power(a, const(1 / p, a.dtype)), x.dtype), total(powers)
    )


@operator("ArgMax", "ArgMin")
def arg_extremum(
    builder: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis, combine = resolve_axis(axis, x.rank), "max" if builder.node.op_type == "ArgMax" else "min"
    result = convert(builder, position_of(builder, combine, x, axis, bool(select_last_index)), I64)
    return result if keepdims else builder.reshape(result, without(x.shape, [axis]))


@operator("CumSum", "CumProd")
def cumulative(
    builder: Builder, x: Value, axis: Ints, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    combine = "add" if builder.node.op_type == "CumSum" else "mul"
    along, wide = resolve_axis(one_each("axis", axis, 1)[0], x.rank), widened(builder, x)
    y = running(builder, combine, wide, along, exclusive=bool(exclusive), reverse=bool(reverse))
    return convert(builder, y, x.dtype)
