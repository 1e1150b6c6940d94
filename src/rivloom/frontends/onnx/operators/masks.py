"""Operators whose elements depend on where they lie: triangles, diagonals and one-hot rows."""

from __future__ import annotations

from rivloom.errors import Error
from rivloom.expr import Expr, cast, equal, greatest, maximum, minimum, product, select
from rivloom.expr.dtypes import I32, I64
from rivloom.frontends.axes import one_each, resolve_axis
from rivloom.frontends.lookup import component, first_true, number, positions, with_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.reader import element_type
from rivloom.frontends.onnx.registry import Dims, operator
from rivloom.graph.ir import Value, axes_of


@operator("Trilu")
def trilu(builder: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise Error(f"{x.type} is not a matrix")
    row, column = axes_of(x.shape)[-2:]
    rows, columns = map(greatest, x.shape[-2:])
    diagonal = builder.elementwise(
        lambda a: cast(minimum(maximum(a, -rows), columns), I32),
        builder.reshape(k or builder.scalar(0, I64), ()),
    )

    def kept(element: Expr, edge: Expr) -> Expr:
        offset = number(column - row)
        return select(offset >= edge if upper else offset <= edge, element, 0)

    return builder.elementwise(kept, x, diagonal)


@operator("EyeLike")
def eye_like(builder: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise Error(f"{x.type} is not a matrix")
    element = x.dtype if dtype is None else element_type(dtype)
    return builder.generate(lambda row, column: cast(equal(column - row, k), element), x.shape)


@operator("OneHot")
def one_hot(
    builder: Builder, indices: Value, depth: Dims, values: Value, *, axis: int = -1
) -> Value:
    (size,) = one_each("depth", depth, 1)
    size, axis = size if isinstance(size, Expr) else int(size), resolve_axis(axis, indices.rank + 1)
    if values.shape != (2,):
        raise Error(f"its values are {values.type}, not one for off and one for on")

    def hot_position(index: Expr) -> Expr:
        index = cast(index, I64)
        if builder.opsets[""] >= 11:
            index = select(index < 0, index + number(size, I64), index)
        return cast(minimum(maximum(index, -1), number(size, I64)), I32)

    return builder.elementwise(
        lambda hot, at, off, on: select(equal(hot, at), on, off),
        with_axis(builder, builder.elementwise(hot_position, indices), axis),
        positions(builder, size, axis, indices.rank + 1),
        *(component(builder, values, 0, at) for at in range(2)),
    )


@operator("Hardmax", since=13)
def hardmax(builder: Builder, x: Value, *, axis: int = -1) -> Value:
    axis = resolve_axis(axis, x.rank)
    first = first_true(
        builder, builder.elementwise(equal, x, builder.reduce("max", x, [axis])), axis
    )
    at = positions(builder, x.shape[axis], axis, x.rank)
    return builder.elementwise(lambda a, b: cast(equal(a, b), x.dtype), first, at)


@operator("Hardmax")
def hardmax_of_rows(builder: Builder, x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    axis = resolve_axis(axis, x.rank)
    rows = builder.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return builder.reshape(hardmax(builder, rows), x.shape)
