"""Operators that make a tensor from attributes or shapes, or pass one on unchanged."""

from __future__ import annotations

import math

import numpy as np

from rivloom.errors import Error
from rivloom.expr import cast, greatest
from rivloom.expr.dtypes import BOOL, F32, F64
from rivloom.frontends.lookup import counted, filled
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import known_elements
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.frontends.onnx.registry import Dims, Floats, Ints, operator
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value


@operator("Constant")
def constant_(
    builder: Builder,
    *,
    value: Value | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    if len(builder.node.attributes) != 1:
        raise Error("it needs exactly one attribute that holds its value")
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return constant(np.array(value_floats if value_float is None else value_float, np.float32))
    return constant(np.array(value_ints if value_int is None else value_int, np.int64))


@operator("ConstantOfShape")
def constant_of_shape(builder: Builder, shape: Dims, *, value: Value | None = None) -> Value:
    if any(greatest(extent) < 0 for extent in shape):
        raise Error(f"the shape {list(shape)} has a negative size")
    fill = builder.scalar(0, F32) if value is None else builder.reshape(value, ())
    return builder.broadcast(fill, shape)


@operator("Shape")
def shape_(builder: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return builder.dims(x.shape[start:end])


@operator("Size")
def size(builder: Builder, x: Value) -> Value:
    return builder.reshape(builder.dims([x.type.size]), ())


@operator("Range")
def range_(
    builder: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value:
    dtype = start.dtype
    if dtype.is_float and (start.data is None or limit.data is None):
        # PyTorch casts a dimension to a float for `arange(n, dtype=torch.float)`.
        wholes = [whole for x in (start, limit, delta) if (whole := builder.as_whole(x))]
        if len(wholes) == 3:
            return convert(builder, range_(builder, *wholes), dtype)
    (first,) = known_elements(builder, start, "start", symbolic=True)
    (last,) = known_elements(builder, limit, "limit", symbolic=True)
    (step,) = known_elements(builder, delta, "delta", symbolic=False)
    if step == 0:
        raise Error("its delta is zero")
    if dtype.is_float:
        count = max(math.ceil((last - first) / step), 0)
        return builder.generate(lambda at: cast(cast(at, F64) * step + first, dtype), [count])
    return counted(builder, first, last, step, dtype)


@operator("Identity")
def identity(builder: Builder, x: Value) -> Value:
    return x


@operator("Dropout")
def dropout(
    builder: Builder,
    x: Value,
    ratio: Value | None = None,
    training_mode: Ints = (),
    *,
    seed: int = 0,
) -> tuple[Value, Value]:
    if any(training_mode or ()) and (
        ratio is None or any(known_elements(builder, ratio, "ratio", symbolic=False))
    ):
        raise Error("it is in training mode. Export the model for inference.")
    return x, filled(builder, 1, BOOL if builder.opsets[""] >= 10 else x.dtype, x.shape)
