"""Small TFLite files for tests, written with LiteRT's own schema classes."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


@dataclass(frozen=True, eq=False)
class Tensor:
    """With `data` it is a constant."""

    shape: tuple = ()
    dtype: type = np.float32
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    data: object = None


def int8(shape, scale, zero_point=0):
    return Tensor(shape, np.int8, scale, zero_point)


def seeded(tensor, seed=0):
    rng, shape = np.random.default_rng([seed, *tensor.shape]), tensor.shape
    if tensor.dtype is np.float32:
        return rng.standard_normal(shape, np.float32)
    limits = np.iinfo(tensor.dtype)
    return rng.integers(max(limits.min, -999), min(limits.max, 999), shape, tensor.dtype, True)


def weights(shape, dtype=np.float32, scale=None, zero_point=0, axis=0):
    return Tensor(shape, dtype, scale, zero_point, axis, seeded(Tensor(shape, dtype), seed=9))


def ints(values):
    data = np.array(values, np.int32)
    return Tensor(data.shape, np.int32, data=data)


def options(name, **fields):
    table = getattr(schema, f"{name}OptionsT")()
    for field, value in fields.items():
        assert hasattr(table, field)
        setattr(table, field, value)
    return table


def _table(tensor, position):
    table = schema.TensorT()
    table.name, table.shape, table.buffer = f"t{position}", list(tensor.shape), position + 1
    table.type = getattr(schema.TensorType, np.dtype(tensor.dtype).name.upper())
    if tensor.scale is not None:
        table.quantization = parameters = schema.QuantizationParametersT()
        parameters.scale = np.atleast_1d(tensor.scale).tolist()
        parameters.zeroPoint = [tensor.zero_point] * len(parameters.scale)
        parameters.quantizedDimension = tensor.axis
    return table


def single(kind, inputs, outputs, settings=None):
    """The bytes of a model of one operator, whose tensors are t0, t1, ..."""
    tensors = [*inputs, *(outputs if isinstance(outputs, list) else [outputs])]
    operator, code = schema.OperatorT(), schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, kind)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    operator.inputs = list(range(len(inputs)))
    operator.outputs = list(range(len(inputs), len(tensors)))
    if settings is not None:
        operator.builtinOptions = settings
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(settings).__name__[:-1])
    graph, model = schema.SubGraphT(), schema.ModelT()
    graph.tensors = [_table(tensor, at) for at, tensor in enumerate(tensors)]
    graph.inputs = [at for at, tensor in enumerate(inputs) if tensor.data is None]
    graph.operators, graph.outputs = [operator], operator.outputs
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers = [schema.BufferT() for _ in range(len(tensors) + 1)]
    for buffer, tensor in zip(model.buffers[1:], tensors, strict=True):
        buffer.data = None if tensor.data is None else tensor.data.reshape(-1).view(np.uint8)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
