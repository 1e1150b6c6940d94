"""Matrix products."""

from __future__ import annotations

from rivloom.errors import Error
from rivloom.expr import (
    product,
)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.registry import operator
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes


@operator("MatMul")
def matmul(builder: Builder, a: Value, b: Value) -> Value:
    if not a.rank or not b.rank or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise Error(f"the matrices cannot be multiplied: {a.type} and {b.type}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, depth = a.shape[-2:-1], a.shape[-1]
    columns = b.shape[-1:] if b.rank > 1 else ()
    left = builder.reshape(a, (*a.shape[:-2], product(rows), depth))
    right = builder.reshape(b, (*b.shape[:-2], depth, product(columns)))
    if product(b.shape[:-2]) == 1 and product(batch) != 1:
        # One tall product reads the shared matrix once.
        left = builder.reshape(left, (product(left.shape[:-1]), depth))
        right = builder.reshape(right, right.shape[-2:])
    else:
        left, right = (builder.broadcast(x, batch + x.shape[-2:]) for x in (left, right))
    return builder.reshape(builder.apply(ops.MatMul(a.dtype), left, right), batch + rows + columns)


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
    result = _scaled(builder, matmul(builder, a, b), alpha)
    if c is None or beta == 0:
        return result
    if broadcast_shapes(c.shape, result.shape) != result.shape:
        raise Error(f"the addend {c.type} does not broadcast to {result.type}")
    return builder.elementwise(lambda y, addend: y + addend, result, _scaled(builder, c, beta))


def _scaled(builder: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else builder.elementwise(lambda a: a * factor, x)
