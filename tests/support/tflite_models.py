"""Small TFLite files for tests, written with LiteRT's own schema classes."""

from dataclasses import dataclass, replace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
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


def depthwise(x, stride, bias_axis=0):
    """From an image of one channel to six. Old converters gave the bias an axis of 3."""
    scales = np.linspace(0.001, 0.002, 6)
    kernel = weights((1, 2, 2, 6), np.int8, scales, axis=3)
    bias = weights((6,), np.int32, scales * x.scale, axis=bias_axis)
    y = int8((1, x.shape[1] // stride, x.shape[2] // stride, 6), 0.01)
    table = options("DepthwiseConv2D", strideH=stride, strideW=stride, depthMultiplier=6)
    return Graph([x], [("DEPTHWISE_CONV_2D", [x, kernel, bias], [y], table)], [y])


def fused_lstm(x, scale=None, cell_scale=None, **settings):
    """Of 20 units. With `scale` its weights are int8, and with `cell_scale` everything is."""

    def gates(shape, dtype, scale):
        """The converter never writes a weight of -128, and LiteRT's x86 code gets it wrong."""
        scales = [scale and scale * (1 + at / 3) for at in range(4)]
        made = [Tensor(shape, dtype, each, values=(-127, 127)) for each in scales]
        shrink = 0.3 if dtype is np.float32 else 1
        return [replace(each, data=seeded(each, at) * shrink) for at, each in enumerate(made)]

    dtype, batch = np.int8 if scale else np.float32, x.shape[settings.get("timeMajor", 0)]
    matrices = [*gates((20, 6), dtype, scale), *gates((20, 20), dtype, scale)]
    bias = gates((20,), np.int32, scale * x.scale) if cell_scale else gates((20,), np.float32, None)
    y = int8((), 0.0074, -5) if cell_scale else Tensor()
    cell = Tensor((), np.int16, cell_scale) if cell_scale else y
    state = [replace(each, shape=(batch, 20), is_variable=True) for each in (y, cell)]
    inputs = [x, *matrices, *[None] * 3, *bias, None, None, *state, *[None] * 4]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, **settings)
    inner = [*(Tensor((0,)) for _ in range(4)), replace(y, shape=(0,))] if cell_scale else []
    return Graph([x], [("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [y], table, inner)], [y])


def successive_outputs(path, frames):
    """What one LiteRT interpreter gives for each, in a model of one input and one output."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    for frame in frames:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], frame)
        interpreter.invoke()
        yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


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
