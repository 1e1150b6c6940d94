"""Matrix products and determinants."""

from __future__ import annotations

import math

from rivloom.errors import Error
from rivloom.expr import Expr, cast, equal, fma, product, select, unary
from rivloom.expr.dtypes import I32
from rivloom.frontends.axes import as_matrices
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.lookup import filled, position_of, size_of, take
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, partial_sum_type, sum_type, widened
from rivloom.frontends.onnx.registry import operator
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes


@operator("MatMul")
def matmul(builder: Builder, a: Value, b: Value) -> Value:
    return convert(builder, _wide_product(builder, a, b), a.dtype)


def _wide_product(builder: Builder, a: Value, b: Value) -> Value:
    left, right, shape = as_matrices(builder, a, b)
    op = ops.MatMul(sum_type(a.dtype), partial_sums=partial_sum_type(builder))
    return builder.reshape(builder.apply(op, left, right), shape)


@operator("Gemm")
def gemm(
    builder: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    if b.rank != 2 or (a.rank != 2 and builder.opsets[""] < 29):
        raise Error(f"it multiplies matrices, not {a.type} and {b.type}")
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        raise Error("attributes 'alpha' and 'beta' must be whole numbers for integer matrices")
    if trans_a and a.rank > 1:
        a = builder.transpose(a, (*range(a.rank - 2), a.rank - 1, a.rank - 2))
    b = builder.transpose(b, (1, 0)) if trans_b else b
    result = _scaled(builder, _wide_product(builder, a, b), alpha)
    if c is None or beta == 0:
        return convert(builder, result, a.dtype)
    if broadcast_shapes(c.shape, result.shape) != result.shape:
        raise Error(f"the addend {c.type} does not broadcast to {result.type}")
    addend = _scaled(builder, widened(builder, c), beta)
    return builder.elementwise(lambda y, z: cast(y + z, a.dtype), result, addend)


def _scaled(builder: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else builder.elementwise(lambda a: a * factor, x)


@operator("Det")
def determinant(builder: Builder, x: Value) -> Value:
    """The product of the pivots of Gaussian elimination."""
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise Error(f"{x.type} does not hold square matrices")
    *batch, size, _ = x.shape
    matrices = builder.reshape(widened(builder, x), (product(batch), size, size))
    ones = filled(builder, 1, matrices.dtype, (product(batch), 1, 1))
    if size == 0:
        return convert(builder, builder.reshape(ones, batch), x.dtype)
    loop = CountedLoop(builder, size_of(builder, size))
    *_, result = loop.finish(_eliminate(loop.body, loop.round, *map(loop.carry, (matrices, ones))))
    return convert(builder, builder.reshape(result, batch), x.dtype)


def _eliminate(builder: Builder, number: Value, matrices: Value, so_far: Value) -> list[Value]:
    """Clears one column below its largest element. Earlier rows are never read again."""
    current = builder.reshape(number, (1,))
    rows = builder.generate(lambda at, _: cast(at, I32), (matrices.shape[1], 1))

    def column_of(x: Value) -> Value:
        return take(builder, x, current, 2)

    def merit(a: Expr, row: Expr, first: Expr) -> Expr:
        return select(row < first, -1, select(equal(a, a), unary("abs", a), math.inf))

    best = position_of(
        builder, "max", builder.elementwise(merit, column_of(matrices), rows, number), 1
    )
    is_best = builder.elementwise(equal, rows, best)
    alone = builder.elementwise(lambda chosen, a: select(chosen, a, 0), is_best, matrices)
    pivot_row = builder.reduce("add", alone, [1])
    displaced = take(builder, matrices, current, 1)
    swapped, pivot = builder.elementwise(select, is_best, displaced, matrices), column_of(pivot_row)
    factors = builder.elementwise(
        lambda a, p: select(equal(p, 0), 0, -a / p), column_of(swapped), pivot
    )
    signed = builder.elementwise(lambda p, b, n: select(equal(b, n), p, -p), pivot, best, number)
    return [
        builder.elementwise(fma, factors, pivot_row, swapped),
        builder.elementwise(lambda a, b: a * b, so_far, signed),
    ]
