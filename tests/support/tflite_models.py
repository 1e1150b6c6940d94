"""Small TFLite files for tests, written with LiteRT's own schema classes."""

from dataclasses import dataclass, replace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers


@dataclass(frozen=True, eq=False)
class Tensor:
    """With `data` it is a constant."""

    shape: tuple = ()
    dtype: type = np.float32
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    data: object = None
    values: tuple = ()
    """The least and greatest integer that `seeded` gives it."""
    signature: tuple = ()
    is_variable: bool = False


@dataclass(frozen=True)
class Graph:
    """An operation is (kind, inputs, outputs) and perhaps its options and intermediates."""

    inputs: list
    operations: list
    outputs: list


def int8(shape, scale, zero_point=0):
    return Tensor(shape, np.int8, scale, zero_point)


def int16(shape, scale):
    return Tensor(shape, np.int16, scale)


def seeded(tensor, seed=0):
    rng, shape = np.random.default_rng([seed, *tensor.shape]), tensor.shape
    if tensor.dtype is np.float32:
        return rng.standard_normal(shape, np.float32)
    if tensor.dtype is np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    limits = np.iinfo(tensor.dtype)
    low, high = tensor.values or ((limits.min, limits.max) if limits.bits <= 16 else (-999, 999))
    return rng.integers(low, high, shape, tensor.dtype, True)


def weights(shape, dtype=np.float32, scale=None, zero_point=0, axis=0):
    return Tensor(shape, dtype, scale, zero_point, axis, seeded(Tensor(shape, dtype), seed=9))


def ints(values):
    data = np.array(values, np.int32)
    return Tensor(data.shape, np.int32, data=data)


def options(name, /, **fields):
    table = getattr(schema, f"{name}OptionsT")()
    for field, value in fields.items():
        assert hasattr(table, field)
        setattr(table, field, value)
    return table


def single(kind, inputs, outputs, settings=None):
    """The bytes of a model of one operator, whose tensors are t0, t1, ..."""
    inputs, outputs = (
        [replace(x) for x in each]
        for each in (inputs, outputs if isinstance(outputs, list) else [outputs])
    )
    given = [x for x in inputs if x.data is None]
    return model_of(Graph(given, [(kind, inputs, outputs, settings)], outputs))


def model_of(*graphs):
    """The bytes of a model. Each graph's tensors are t0, t1, ... in the order they are met."""
    model = schema.ModelT()
    model.version, model.operatorCodes, model.buffers = 3, [], [schema.BufferT()]
    model.subgraphs = [_subgraph(graph, model) for graph in graphs]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _subgraph(graph, model):
    used = [x for each in graph.operations for xs in (*each[1:3], *each[4:]) for x in xs if x]
    places = {x: at for at, x in enumerate(dict.fromkeys((*used, *graph.inputs, *graph.outputs)))}
    table = schema.SubGraphT()
    table.tensors = [_tensor(tensor, at, model) for tensor, at in places.items()]
    table.operators = [_operator(model, places, *operation) for operation in graph.operations]
    table.inputs, table.outputs = ([places[x] for x in xs] for xs in (graph.inputs, graph.outputs))
    return table


def _tensor(tensor, position, model):
    table, buffer = schema.TensorT(), schema.BufferT()
    table.name, table.shape, table.buffer = f"t{position}", list(tensor.shape), len(model.buffers)
    name = tensor.dtype if isinstance(tensor.dtype, str) else np.dtype(tensor.dtype).name
    table.type = getattr(schema.TensorType, name.upper())
    table.shapeSignature, table.isVariable = list(tensor.signature) or None, tensor.is_variable
    if tensor.scale is not None:
        table.quantization = parameters = schema.QuantizationParametersT()
        parameters.scale = np.atleast_1d(tensor.scale).tolist()
        parameters.zeroPoint = [tensor.zero_point] * len(parameters.scale)
        parameters.quantizedDimension = tensor.axis
    buffer.data = None if tensor.data is None else tensor.data.reshape(-1).view(np.uint8)
    model.buffers.append(buffer)
    return table


def _operator(model, places, kind, inputs, outputs, settings=None, intermediates=()):
    operator, code = schema.OperatorT(), schema.OperatorCodeT()
    if isinstance(settings, dict):
        code.customCode, kind = kind, "CUSTOM"
        operator.customOptions, settings = list(flexbuffers.Dumps(settings)), None
    code.builtinCode = getattr(schema.BuiltinOperator, kind)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = 2 if kind == "BROADCAST_TO" else 1
    operator.opcodeIndex = len(model.operatorCodes)
    model.operatorCodes.append(code)
    operator.inputs, operator.outputs, operator.intermediates = (
        [places[x] if x else -1 for x in xs] for xs in (inputs, outputs, intermediates)
    )
    name = type(settings).__name__[:-1]
    if hasattr(schema.BuiltinOptions, name):
        operator.builtinOptions = settings
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
    elif settings is not None:
        operator.builtinOptions2 = settings
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, name)
    return operator
