"""Reads a TFLite flatbuffer into plain records, and says what is wrong with one that is damaged."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from rivloom.errors import Error
from rivloom.expr import Array, DType
from rivloom.expr.dtypes import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64
from rivloom.frontends import limits
from rivloom.frontends.damage import refusing_damage

_TYPES = {
    "FLOAT16": F16, "FLOAT32": F32, "FLOAT64": F64, "BOOL": BOOL, "INT8": I8, "INT16": I16,
    "INT32": I32, "INT64": I64, "UINT8": U8, "UINT16": U16, "UINT32": U32, "UINT64": U64,
    "INT4": I8,
}  # fmt: skip
_BODIES = {
    "IF": ("ThenSubgraphIndex", "ElseSubgraphIndex"),
    "STABLEHLO_COMPOSITE": ("DecompositionSubgraphIndex",),
    "WHILE": ("CondSubgraphIndex", "BodySubgraphIndex"),
}
"""The fields of an operator's options that name subgraphs."""
_UNQUANTIZED = np.empty(0), np.empty(0), 0
_AXIS_FIELD = 16
"""Where the vtable of QuantizationParameters has `quantized_dimension`."""
_DAMAGED = "it is truncated or damaged. Copy or convert it again."


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    signature: tuple[int, ...]
    """The shape, with -1 for each size that is open."""
    data: Array | None
    scales: Array
    """One, or one for each position along `axis`. A tensor that is not quantized has none."""
    zero_points: Array
    axis: int
    is_variable: bool
    refusal: str = ""
    """Why it is not supported. That counts only once it is used, so that a survey can go on."""

    def require_support(self) -> None:
        if self.refusal:
            raise Error(f"tensor {self.name!r}: {self.refusal}")

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales.size) and self.dtype.is_integer

    @property
    def scale(self) -> float:
        if self.scales.size != 1:
            raise Error(f"tensor {self.name!r} needs one scale, and has {self.scales.size}")
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0]) if self.is_quantized else 0


@dataclass(frozen=True, eq=False)
class Operation:
    kind: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Any
    """The schema's table for this kind of operator, if the file has one."""
    bodies: tuple[Subgraph, ...] = ()
    custom_options: bytes = b""
    """A flexbuffer, which a custom operator has in place of a table."""
    intermediates: tuple[Tensor, ...] = ()
    """They hold no data, and give the scales of steps within the operator."""

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else self.kind


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Tensor, ...]

    @property
    def declared_shapes(self) -> dict[str, list[int | None]]:
        """Of its inputs, with None for each size that is open."""
        return {x.name: [None if n < 0 else n for n in x.signature] for x in self.inputs}

    @cached_property
    def size(self) -> int:
        """How many operations it has, with those of a body counted wherever that is used."""
        return sum(1 + sum(body.size for body in each.bodies) for each in self.operations)

    @cached_property
    def depth(self) -> int:
        return max((1 + body.depth for each in self.operations for body in each.bodies), default=0)

    @cached_property
    def all_operations(self) -> tuple[Operation, ...]:
        """Its own and those of its bodies, each once."""
        inner = (x for each in self.operations for body in each.bodies for x in body.all_operations)
        return tuple(dict.fromkeys((*self.operations, *inner)))


@contextmanager
def refusing(where: str) -> Iterator[None]:
    """Says where in the model a refusal arose. Any sign of damage becomes one."""
    with refusing_damage(where, "TFLite"):
        try:
            yield
        except struct.error as error:
            raise Error(_DAMAGED) from error
        except AttributeError as error:
            if (table := type(error.obj).__name__).endswith("Options"):
                raise Error(f"it has another operator's options: {table}") from error
            raise


@cache
def name_in(enumeration: type, code: int) -> str:
    """What one of the schema's enumerations calls a number."""
    names = (name for name, value in vars(enumeration).items() if value == code)
    return next(names, f"{enumeration.__name__} {code}")


def read_model(path: Path) -> Subgraph:
    """The main subgraph. Constants share the memory of the file's content."""
    with _flatbuffer(path) as content:
        return _main_subgraph(content)


def read_content(path: Path) -> bytes:
    """The file as `read_model` understands it."""
    with _flatbuffer(path) as content:
        return content


@contextmanager
def _flatbuffer(path: Path) -> Iterator[bytes]:
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise Error("it is not a TFLite model. Copy or convert it again.")
    try:
        yield _without_stray_axes(content)
    except (TypeError, ValueError) as error:  # how flatbuffers meets an offset outside the file
        raise Error(_DAMAGED) from error


def _without_stray_axes(content: bytes) -> bytes:
    """Old converters gave a bias the `quantized_dimension` of its weights, which TFLite Micro
    ignores and LiteRT refuses. One out of range becomes 0, if it can mean nothing else."""
    model, places = tflite.Model.GetRootAs(content, 0), []
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            table, rank = tensor.Quantization(), tensor.ShapeLength()
            is_stray = table and table.QuantizedDimension() not in range(max(rank, 1))
            if is_stray and (rank == 1 or table.ScaleLength() == 1):
                places.append(table._tab.Pos + table._tab.Offset(_AXIS_FIELD))
    if not places:
        return content
    repaired = bytearray(content)
    for place in places:
        struct.pack_into("<i", repaired, place, 0)
    return bytes(repaired)


def _main_subgraph(content: bytes) -> Subgraph:
    model = tflite.Model.GetRootAs(content, 0)
    if not model.SubgraphsLength():
        raise Error("it has no graph")
    known: dict[int, Subgraph] = {}

    def subgraph(at: int, depth: int) -> Subgraph:
        if not 0 <= at < model.SubgraphsLength():
            raise Error("a subgraph is missing. Copy or convert the model again.")
        limits.require_nesting(depth + (known[at].depth if at in known else 0))
        if at not in known:
            known[at] = _subgraph(at, model, content, lambda inner: subgraph(inner, depth + 1))
            limits.require_nodes(known[at].size)
        return known[at]

    return subgraph(0, 0)


def _subgraph(
    position: int, model: Any, content: bytes, body: Callable[[int], Subgraph]
) -> Subgraph:
    graph = model.Subgraphs(position)
    limits.require_nodes(graph.OperatorsLength())
    tensors = tuple(
        _tensor(graph.Tensors(at), at, model, content) for at in range(graph.TensorsLength())
    )
    operations = tuple(
        _operation(graph.Operators(at), model, tensors, body)
        for at in range(graph.OperatorsLength())
    )
    inputs, outputs = (
        tuple(_numbered(tensors, at) for at in integers(ports))
        for ports in (graph.InputsAsNumpy(), graph.OutputsAsNumpy())
    )
    return Subgraph(tensors, inputs, operations, outputs)


def _numbered(tensors: tuple[Tensor, ...], at: int) -> Tensor:
    if not 0 <= at < len(tensors):
        raise Error(f"it has no tensor number {at}. Copy or convert the model again.")
    return tensors[at]


def _vector(field: Array | int) -> Array:
    """The generated code gives 0 for a vector that is absent."""
    return np.empty(0, np.int32) if isinstance(field, int) else field


def integers(field: Array | int) -> tuple[int, ...]:
    return tuple(_vector(field).tolist())


def _tensor(table: Any, position: int, model: Any, content: bytes) -> Tensor:
    name = (table.Name() or b"").decode(errors="replace") or f"tensor{position}"
    type, shape = name_in(tflite.TensorType, table.Type()), integers(table.ShapeAsNumpy())
    if min(shape, default=0) < 0 or table.Buffer() >= model.BuffersLength():
        raise Error(f"tensor {name!r} has a damaged shape or buffer. Convert the model again.")
    dtype, signature = _TYPES.get(type, U8), integers(table.ShapeSignatureAsNumpy()) or shape
    data = _data(model.Buffers(table.Buffer()), content)
    if refusal := _refusal(table, type, is_constant=bool(data.size)):
        return Tensor(name, dtype, shape, signature, None, *_UNQUANTIZED, False, refusal)
    if type == "INT4":
        data = _unpacked(data)[: math.prod(shape)]
    if data.size not in (0, math.prod(shape) * dtype.bits // 8):
        raise Error(
            f"the data of tensor {name!r} does not fit its shape {list(shape)}. "
            "Copy or convert the model again."
        )
    stored = data.view(dtype.numpy).reshape(shape) if data.size else None
    quantization = _quantization(table.Quantization(), dtype, name)
    return Tensor(name, dtype, shape, signature, stored, *quantization, table.IsVariable())


def _refusal(table: Any, type: str, is_constant: bool) -> str:
    if type not in _TYPES or table.Sparsity():
        return f"{'sparse ' if table.Sparsity() else ''}tensors of {type} are not supported"
    if type == "INT4" and not is_constant:
        return "tensors of INT4 are supported only as constants"
    if (quantization := table.Quantization()) and quantization.DetailsType():
        return "custom and blockwise quantization are not supported"
    return ""


def _data(buffer: Any, content: bytes) -> Array:
    if buffer.Offset() > 1:  # a large model keeps its weights after the flatbuffer
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return _vector(buffer.DataAsNumpy())


def _unpacked(pairs: Array) -> Array:
    """Signed 4-bit numbers as bytes. The first of a pair is in the lower half."""
    return np.stack([pairs << 4, pairs], -1).view(np.int8).ravel() >> 4


def _quantization(table: Any, dtype: DType, name: str) -> tuple[Array, Array, int]:
    if table is None or not dtype.is_integer:
        return _UNQUANTIZED
    scales, zeros = _vector(table.ScaleAsNumpy()), _vector(table.ZeroPointAsNumpy())
    low, high = dtype.limits
    fits = ((low <= zeros) & (zeros <= high)).all() and ((scales >= 0) & (scales < np.inf)).all()
    if scales.size and (zeros.size not in (1, scales.size) or not fits):
        raise Error(f"tensor {name!r} has damaged scales or zero points. Convert the model again.")
    return scales, zeros, table.QuantizedDimension()


def _operation(
    table: Any, model: Any, tensors: tuple[Tensor, ...], body: Callable[[int], Subgraph]
) -> Operation:
    if table.OpcodeIndex() >= model.OperatorCodesLength():
        raise Error("an operator's code is damaged. Copy or convert the model again.")
    code = model.OperatorCodes(table.OpcodeIndex())
    kind = name_in(tflite.BuiltinOperator, code.BuiltinCode())
    if kind == "CUSTOM":
        kind += f" {(code.CustomCode() or b'').decode(errors='replace')}"
    options = _options(table.BuiltinOptions(), tflite.BuiltinOptions, table.BuiltinOptionsType())
    if options is None:
        later = table.BuiltinOptions2()
        options = _options(later, tflite.BuiltinOptions2, table.BuiltinOptions2Type())
    bodies = tuple(body(getattr(options, field)()) for field in _BODIES.get(kind, ()))
    inputs = tuple(
        None if at < 0 else _numbered(tensors, at) for at in integers(table.InputsAsNumpy())
    )
    outputs = tuple(_numbered(tensors, at) for at in integers(table.OutputsAsNumpy()))
    custom = _vector(table.CustomOptionsAsNumpy()).tobytes()
    inner = tuple(_numbered(tensors, at) for at in integers(table.IntermediatesAsNumpy()))
    return Operation(kind, inputs, outputs, options, bodies, custom, inner)


def _options(stored: Any, union: type, code: int) -> Any:
    schema = stored and getattr(tflite, name_in(union, code), None)
    if schema is None:
        return None
    options = schema()
    options.Init(stored.Bytes, stored.Pos)
    return options
