"""Quantized operators. One with scales is its float namesake between `Dequantize` and `Quantize`,
from which `rivloom.quant.integer_nodes` makes integer nodes, as it does for a QDQ model."""

from __future__ import annotations

from rivloom.errors import Error
from rivloom.expr import DType, as_dim, cast, ceildiv, const, maximum, select
from rivloom.expr.dtypes import F32, I32, U8
from rivloom.frontends.axes import along, remap_axis, replaced, resolve_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.matrices import matmul
from rivloom.frontends.onnx.operators.windows import AutoPad, conv, conv_windows
from rivloom.frontends.onnx.reader import element_type
from rivloom.frontends.onnx.registry import Ints, operator
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes
from rivloom.quant.integer import contract
from rivloom.quant.ops import dequantize, quantize, rounded


def _aligned(builder: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point of the tensor, of an axis or of blocks, shaped to broadcast to `x`."""
    if parameter.type.size == 1 and not (block_size and parameter.rank == x.rank):
        return builder.reshape(parameter, ())
    axis = resolve_axis(axis, x.rank)
    if block_size > 0:
        blocks = as_dim(ceildiv(x.shape[axis], block_size))
        if parameter.shape == replaced(x.shape, axis, blocks):
            return remap_axis(builder, parameter, axis, x.shape[axis], lambda at: at // block_size)
    elif parameter.shape == (x.shape[axis],):
        return along(builder, parameter, axis, x.rank)
    raise Error(f"a scale or zero point of {parameter.type} does not fit axis {axis} of {x.type}")


def _zero_or(builder: Builder, zero_point: Value | None, dtype: DType) -> Value:
    if zero_point is not None and zero_point.dtype is not dtype:
        raise Error(f"its zero point is {zero_point.dtype}, but its tensor is {dtype}")
    return zero_point or builder.scalar(0, dtype)


@operator("QuantizeLinear", since=10)
def quantize_linear(
    builder: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else zero_point.dtype if zero_point else U8
    usable = scale.dtype.is_float and scale.dtype.bits >= 16
    division = element_type(precision) if precision else scale.dtype if usable else F32
    scale = builder.elementwise(lambda a: cast(a, division), scale)
    parameters = scale, _zero_or(builder, zero_point, dtype)
    scale, zero_point = (_aligned(builder, each, x, axis, block_size) for each in parameters)
    return quantize(builder, x, scale, zero_point, saturate=bool(saturate))


@operator("DequantizeLinear", since=10)
def dequantize_linear(
    builder: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    parameters = scale, _zero_or(builder, zero_point, x.dtype)
    scale, zero_point = (_aligned(builder, each, x, axis, block_size) for each in parameters)
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    return dequantize(builder, x, scale, zero_point, dtype)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(builder: Builder, x: Value) -> tuple[Value, Value, Value]:
    # Both ends are maxima, the one reduction that even a small vector unit has.
    sides = builder.elementwise(lambda a: -a, x), x
    below, above = (builder.reshape(builder.reduce("max", a, range(x.rank)), ()) for a in sides)
    span = builder.elementwise(lambda a, b: maximum(a, 0) + maximum(b, 0), below, above)
    # For a tensor of zeros the specification divides by zero. This is onnxruntime's answer.
    scale = builder.elementwise(lambda a: select(a > 0, a / 255, 1), span)
    zero_point = builder.elementwise(
        lambda a, step: rounded(maximum(a, 0) / step, const(0, U8)), below, scale
    )
    return quantize(builder, x, scale, zero_point), scale, zero_point


def real(
    builder: Builder, x: Value, scale: Value, zero_point: Value | None, axis: int = 1
) -> Value:
    """An operand of an operator that takes its scale and zero point as further inputs."""
    parameters = scale, _zero_or(builder, zero_point, x.dtype)
    return dequantize(builder, x, *_of_matrix(builder, parameters, x, axis))


def _of_matrix(
    builder: Builder, parameters: tuple[Value, Value], x: Value, axis: int
) -> tuple[Value, Value]:
    """Those of a stack of matrices already have its rank."""
    first, second = (p if p.rank > 1 else _aligned(builder, p, x, axis) for p in parameters)
    return first, second


def requantized(builder: Builder, y: Value, scale: Value, zero_point: Value) -> Value:
    scale = builder.elementwise(lambda a: cast(a, F32), scale)
    return quantize(builder, y, *_of_matrix(builder, (scale, zero_point), y, 1))


@operator("QLinearConv", since=10)
def qlinear_conv(
    builder: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    if bias is not None:
        bias = real(
            builder, bias, builder.elementwise(lambda a, b: a * b, x_scale, w_scale), None, 0
        )
    y = conv(
        builder,
        real(builder, x, x_scale, x_zero_point),
        real(builder, w, w_scale, w_zero_point, axis=0),
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return requantized(builder, y, y_scale, y_zero_point)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    builder: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    left = real(builder, a, a_scale, a_zero_point, axis=-2)
    y = matmul(builder, left, real(builder, b, b_scale, b_zero_point, axis=-1))
    return requantized(builder, y, y_scale, y_zero_point)


@operator("ConvInteger", since=10)
def conv_integer(
    builder: Builder,
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows = conv_windows(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    zeros = (
        _aligned(builder, _zero_or(builder, x_zero_point, x.dtype), x, 1),
        _aligned(builder, _zero_or(builder, w_zero_point, w.dtype), w, 0),
    )
    return contract(builder, ops.Conv(windows, group, I32), (x, w), zeros).value


@operator("MatMulInteger", since=10)
def matmul_integer(
    builder: Builder,
    a: Value,
    b: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
) -> Value:
    if not a.rank or not b.rank:
        raise Error(f"the matrices cannot be multiplied: {a.type} and {b.type}")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    a = a if rows else builder.reshape(a, (1, *a.shape))
    b = b if columns else builder.reshape(b, (*b.shape, 1))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    operands = [builder.broadcast(x, batch + x.shape[-2:]) for x in (a, b)]
    zeros = [_zero_or(builder, a_zero_point, a.dtype), _zero_or(builder, b_zero_point, b.dtype)]
    zeros = [
        zero if zero.rank > 1 else _aligned(builder, zero, x, axis)
        for zero, x, axis in zip(zeros, (a, b), (-2, -1), strict=True)
    ]
    sums = contract(builder, ops.MatMul(I32), operands, zeros)
    return builder.reshape(sums.value, batch + rows + columns)
