"""Tensors that are made from shapes and numbers."""

from __future__ import annotations

import math

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Dim, as_index, cast, equal, select
from rivloom.frontends.axes import resolve_axis
from rivloom.frontends.lookup import counted, filled, positions, with_axis
from rivloom.frontends.tflite.builder import Builder, operator
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes


def _vector(builder: Builder, sizes: tuple[Dim, ...]) -> Value:
    return builder.tensor_of(np.array(list(map(as_index, sizes)), object), builder.result.dtype)


@operator("SHAPE")
def shape(builder: Builder, x: Tensor) -> Value:
    return _vector(builder, builder.read(x).shape)


@operator("BROADCAST_ARGS")
def common_shape(builder: Builder, a: Tensor, b: Tensor) -> Value:
    return _vector(builder, broadcast_shapes(tuple(builder.sizes(a)), tuple(builder.sizes(b))))


@operator("RANK")
def rank(builder: Builder, x: Tensor) -> Value:
    return builder.scalar(builder.read(x).rank, builder.result.dtype)


@operator("FILL")
def fill(builder: Builder, sizes: Tensor, element: Tensor) -> Value:
    return builder.broadcast(builder.reshape(builder.read(element), ()), builder.sizes(sizes))


@operator("ZEROS_LIKE")
def zeros_like(builder: Builder, x: Tensor) -> Value:
    return filled(builder, 0, x.dtype, builder.read(x).shape)


@operator("RANGE")
def sequence(builder: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Value:
    (step,), dtype = builder.known(delta), start.dtype
    if not step:
        raise Error("its step is zero")
    if dtype.is_float:
        (first,), (last,) = builder.known(start), builder.known(limit)
        count = max(math.ceil((np.float32(last) - np.float32(first)) / np.float32(step)), 0)
        return builder.generate(lambda at: cast(at, dtype) * step + first, [count])
    (origin,), (end,) = builder.sizes(start), builder.sizes(limit)
    return counted(builder, origin, end, step, dtype)


@operator("ONE_HOT")
def one_hot(builder: Builder, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Value:
    chosen = builder.read(indices)
    axis = resolve_axis(builder.options.Axis(), chosen.rank + 1)
    return builder.elementwise(
        lambda index, at, hot, cold: select(equal(index, cast(at, index.dtype)), hot, cold),
        with_axis(builder, chosen, axis),
        positions(builder, builder.sizes(depth)[0], axis, chosen.rank + 1),
        *(builder.reshape(builder.read(each), ()) for each in (on, off)),
    )
