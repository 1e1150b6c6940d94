"""Operators that normalize along the last axis."""

from __future__ import annotations

from rivloom.errors import Error
from rivloom.expr import Expr, const, greatest, maximum, product, unary
from rivloom.expr.dtypes import I16, I32
from rivloom.frontends import formulas
from rivloom.frontends.tflite.builder import Builder, operator, require_floats
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.quant import softmax as quantized
from rivloom.quant.fixed_point import scale_stepwise
from rivloom.quant.roots import inverse_root


def _require_counting(result: Tensor, parts: int, zero_point: int) -> None:
    if abs(result.scale * parts - 1) > 1e-3 or result.zero_point != zero_point:
        raise Error(f"a quantized result must count {parts}ths from {zero_point}")


@operator("SOFTMAX")
def softmax(builder: Builder, x: Tensor) -> Value:
    value, beta = builder.read(x), builder.options.Beta()
    if not builder.is_quantized(x):
        require_floats(x)
        scaled = value if beta == 1 else builder.elementwise(lambda a: a * beta, value)
        return builder.softmax(scaled, value.rank - 1)
    longest = 1 << 16 if x.dtype is I16 else 1 << 12
    if greatest(value.shape[-1]) >= longest:
        raise Error(f"a quantized row of {longest:,} elements or more can overflow TFLite's sum")
    if x.dtype is I16:
        _require_counting(builder.result, 32768, 0)
        return quantized.wide_softmax(builder, value, x.scale * beta)
    _require_counting(builder.result, 256, x.dtype.limits[0])
    return quantized.softmax(builder, value, x.scale * beta)


@operator("LOG_SOFTMAX")
def log_softmax(builder: Builder, x: Tensor) -> Value:
    require_floats(x)
    value = builder.read(x)
    last = [value.rank - 1]
    shifted = builder.elementwise(lambda a, b: a - b, value, builder.reduce("max", value, last))
    total = builder.reduce("add", builder.elementwise(lambda a: unary("exp", a), shifted), last)
    logarithm = builder.elementwise(lambda a: unary("log", a), total)
    return builder.elementwise(lambda a, b: a - b, shifted, logarithm)


@operator("L2_NORMALIZATION")
def l2_normalization(builder: Builder, x: Tensor) -> Value:
    builder.require_no_activation()
    is_quantized, value = builder.is_quantized(x, most_bits=8), builder.read(x)
    terms = builder.steps(value, x) if is_quantized else value
    total = builder.reduce("add", builder.elementwise(lambda a: a * a, terms), [value.rank - 1])
    if not is_quantized:
        require_floats(x)
        inverse = builder.elementwise(lambda a: 1 / maximum(unary("sqrt", a), 1e-6), total)
        return builder.elementwise(lambda a, b: a * b, value, inverse)
    _require_counting(builder.result, 128, x.dtype.limits[0] + 128)

    def share(steps: Expr, fraction: Expr, shift: Expr) -> Expr:
        if x.dtype.is_signed:
            return scale_stepwise(steps, fraction, maximum(7 - shift, 0), maximum(shift - 7, 0))
        return scale_stepwise(steps, fraction, const(7, I32), shift)

    fraction = builder.elementwise(lambda a: inverse_root(a)[0], total)
    shift = builder.elementwise(lambda a: inverse_root(a)[1], total)
    return builder.stored(builder.elementwise(share, builder.steps(value, x), fraction, shift))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response(builder: Builder, x: Tensor) -> Value:
    """Sums over neighbouring channels by pooling, with the channels as a spatial axis."""
    require_floats(x)
    value, options = builder.read(x), builder.options
    radius, squares = options.Radius(), builder.elementwise(lambda a: a * a, value)
    rows = builder.reshape(squares, (product(value.shape[:-1]), 1, value.shape[-1]))
    builder.notices.append(
        "LiteRT's reference kernel for LOCAL_RESPONSE_NORMALIZATION leaves out the last channel of "
        "each window. The program follows its default kernel, so verify will find a difference."
    )
    window = ops.Window(2 * radius + 1, before=radius, after=radius)
    sums = builder.reshape(builder.apply(ops.Pool("add", (window,)), rows), value.shape)

    def element(a: Expr, total: Expr) -> Expr:
        base = total * options.Alpha() + options.Bias()
        return a * formulas.power(base, const(-options.Beta(), a.dtype))

    return builder.elementwise(element, value, sums)
