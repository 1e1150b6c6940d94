"""The quantized operators of onnxruntime's `com.microsoft` domain, which its quantizer writes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from rivloom.errors import Error
from rivloom.expr import binary, cast, product, select, unary
from rivloom.expr.dtypes import F32, U8, integer
from rivloom.frontends.axes import remap_axis, resolve_axis, slice_axis
from rivloom.frontends.lookup import move_axis, with_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators import quantized
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.frontends.onnx.operators.matrices import gemm, matmul
from rivloom.frontends.onnx.operators.quantized import real, requantized
from rivloom.frontends.onnx.operators.reductions import global_average_pool
from rivloom.frontends.onnx.operators.windows import AutoPad, average_pool
from rivloom.frontends.onnx.registry import Ints, operator
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes
from rivloom.quant.ops import dequantize

microsoft = partial(operator, domain="com.microsoft")

microsoft("QuantizeLinear")(quantized.quantize_linear)
microsoft("DequantizeLinear")(quantized.dequantize_linear)


def _unary(builder: Builder, function: Callable[[Value], Value], *inputs: Value | None) -> Value:
    """The inputs are a tensor, its scale and zero point, and the result's."""
    if not 4 <= len(inputs) <= 5:
        raise Error(f"it cannot take {len(inputs)} input(s)")
    x, x_scale, x_zero_point, y_scale, y_zero_point = (*inputs, None)[:5]
    if x is None or x_scale is None or y_scale is None:
        raise Error("its tensor or one of its scales is missing")
    y = function(real(builder, x, x_scale, x_zero_point))
    return requantized(builder, y, y_scale, y_zero_point or builder.scalar(0, x.dtype))


@microsoft("QLinearAdd", "QLinearMul")
def qlinear_arithmetic(
    builder: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value | None,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None,
    *result: Value,
) -> Value:
    combine = partial(binary, builder.node.op_type.removeprefix("QLinear").lower())
    right = real(builder, b, b_scale, b_zero_point)
    left = a, a_scale, a_zero_point
    return _unary(builder, lambda x: builder.elementwise(combine, x, right), *left, *result)


@microsoft("QLinearSigmoid")
def qlinear_sigmoid(builder: Builder, *inputs: Value) -> Value:
    return _unary(
        builder, partial(builder.elementwise, lambda a: 1 / (1 + unary("exp", -a))), *inputs
    )


@microsoft("QLinearLeakyRelu")
def qlinear_leaky_relu(builder: Builder, *inputs: Value, alpha: float = 0.01) -> Value:
    return _unary(
        builder, partial(builder.elementwise, lambda a: select(a < 0, a * alpha, a)), *inputs
    )


@microsoft("QLinearSoftmax")
def qlinear_softmax(builder: Builder, *inputs: Value, opset: int, axis: int = -1) -> Value:
    def softmax(x: Value) -> Value:
        first = resolve_axis(axis, x.rank)
        rows = (
            x if opset >= 13 else builder.reshape(x, (*x.shape[:first], product(x.shape[first:])))
        )
        return builder.reshape(builder.softmax(rows, first), x.shape)

    return _unary(builder, softmax, *inputs)


def _on_planes(
    builder: Builder, pool: Callable[[Value], Value], channels_last: int, x: Value
) -> Value:
    if not channels_last:
        return pool(x)
    return move_axis(builder, pool(move_axis(builder, x, x.rank - 1, 1)), 1, x.rank - 1)


@microsoft("QLinearAveragePool")
def qlinear_average_pool(
    builder: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    pool = partial(
        average_pool,
        builder,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    inputs = x, x_scale, x_zero_point, y_scale, y_zero_point
    return _unary(builder, partial(_on_planes, builder, pool, channels_last), *inputs)


@microsoft("QLinearGlobalAveragePool")
def qlinear_global_average_pool(builder: Builder, *inputs: Value, channels_last: int = 0) -> Value:
    mean = partial(global_average_pool, builder)
    return _unary(builder, partial(_on_planes, builder, mean, channels_last), *inputs)


@microsoft("QLinearConcat")
def qlinear_concat(
    builder: Builder, scale: Value, zero_point: Value, *inputs: Value, axis: int
) -> Value:
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    parts = [requantized(builder, real(builder, *each), scale, zero_point) for each in triples]
    return builder.apply(ops.Concat(resolve_axis(axis, parts[0].rank)), *parts)


@microsoft("QLinearWhere")
def qlinear_where(builder: Builder, condition: Value, *inputs: Value) -> Value:
    other = real(builder, inputs[3], inputs[4], inputs[5])
    choose = partial(builder.elementwise, select, condition)
    return _unary(builder, lambda x: choose(x, other), *inputs[:3], *inputs[6:])


@microsoft("QGemm")
def qgemm(
    builder: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    left = real(builder, a, a_scale, a_zero_point)
    right = real(builder, b, b_scale, b_zero_point, axis=0 if trans_b else 1)
    if c is not None:  # it counts in the steps of the product
        scale = builder.elementwise(lambda p, q: p * q * alpha, a_scale, b_scale)
        wide = builder.broadcast(c, broadcast_shapes(c.shape, scale.shape))
        c = real(builder, wide, scale, None, axis=-1)
    y = gemm(builder, left, right, c, alpha=alpha, trans_a=trans_a, trans_b=trans_b)
    if y_scale is None:
        return y
    return requantized(builder, y, y_scale, y_zero_point or builder.scalar(0, a.dtype))


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    builder: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    left = real(builder, a, a_scale, a_zero_point, axis=-2)
    y = matmul(builder, left, real(builder, b, b_scale, b_zero_point, axis=-1))
    y = builder.elementwise(lambda p: cast(p, a_scale.dtype), y)
    return builder.elementwise(lambda p, q: p + q, y, bias) if bias else y


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    builder: Builder,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    stored, scale, zero_point = quantized.dynamic_quantize_linear(builder, a)
    return matmul_integer_to_float(
        builder, stored, b, scale, b_scale, zero_point, b_zero_point, bias
    )


@microsoft("MatMulNBits")
def matmul_n_bits(
    builder: Builder,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` only permits coarser arithmetic, and this is always in f32."""
    if g_idx is not None or weight_prepacked:
        raise Error("input 'g_idx' and attribute 'weight_prepacked' are not supported")
    if bits not in (2, 4, 8) or block_size < 16 or block_size.bit_count() != 1:
        raise Error(f"blocks of {block_size} weights of {bits} bits are not supported")
    blocks = -(-k // block_size)
    if (
        b.dtype is not U8
        or b.type.size != n * blocks * block_size * bits // 8
        or a.shape[-1:] != (k,)
    ):
        raise Error(f"{a.type} and {b.type} do not fit a matrix of {k} by {n}")
    codes = _by_column(builder, _fields(builder, b, bits), n)
    parameters = (_by_column(builder, scales, n), _block_zero_points(builder, zero_points, n, bits))
    steps, zeros = (
        remap_axis(builder, x, 0, k, lambda at: at // block_size) if x.rank else x
        for x in parameters
    )
    matrix = dequantize(builder, slice_axis(builder, codes, 0, k, 0), steps, zeros)
    y = matmul(builder, convert(builder, a, F32), matrix)
    y = builder.elementwise(lambda p, q: p + cast(q, F32), y, bias) if bias else y
    return convert(builder, y, a.dtype)


def _by_column(builder: Builder, x: Value, columns: int) -> Value:
    """A tensor that holds one run for each column, with the columns as its last axis."""
    return builder.transpose(builder.reshape(x, (columns, x.type.size // columns)), (1, 0))


def _block_zero_points(builder: Builder, given: Value | None, columns: int, bits: int) -> Value:
    """They are floats, or packed as the weights are."""
    if given is None:
        return builder.scalar(1 << bits - 1, U8)
    return _by_column(
        builder, _fields(builder, given, bits) if given.dtype is U8 else given, columns
    )


def _fields(builder: Builder, packed: Value, bits: int) -> Value:
    """The integers in each byte, lowest first, along a new last axis."""
    shifts, dtype = constant(np.arange(0, 8, bits, dtype=np.uint8)), integer(bits, signed=False)
    column = with_axis(builder, packed, packed.rank)
    return builder.elementwise(lambda x, by: cast(x >> by & dtype.limits[1], dtype), column, shifts)
