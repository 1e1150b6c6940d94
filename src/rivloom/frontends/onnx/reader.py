"""Reads ONNX files, tensors and types, and says what is wrong with those that cannot be read."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from rivloom.errors import Error
from rivloom.expr import DType
from rivloom.expr.dtypes import DTYPES
from rivloom.frontends.damage import refusing_damage
from rivloom.frontends.inputs import Declared
from rivloom.frontends.onnx.inlining import inline_functions
from rivloom.frontends.onnx.registry import is_own
from rivloom.frontends.onnx.structure import require_structure
from rivloom.frontends.onnx.text import parse_text
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value

# Without a handler, onnx-ir's warnings about a damaged model would bury our own message.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_OTHER_KINDS = (
    (0, b"PK\x03\x04", "a zip archive. Save it as .pt2 with torch.export.save, or as .keras"),
    (0, b"\x89HDF", "an HDF5 file. If it is a Keras model, end its name in .h5"),
    (4, b"TFL3", "a TFLite model. Give it the suffix .tflite"),
    (0, b"version https://git-lfs", "a Git LFS pointer. Fetch the model with `git lfs pull`"),
)
_DAMAGED = "it is truncated, or is not an ONNX model. Copy or export it again."
_BY_NUMPY_NAME = {d.numpy_name: d for d in DTYPES.values() if d.name not in ("u1", "index")}

refusing = partial(refusing_damage, format="ONNX")


def refusing_model(source: Path | onnx.ModelProto) -> AbstractContextManager[None]:
    return refusing(str(source) if isinstance(source, Path) else "ONNX model")


def read_model(source: Path | onnx.ModelProto) -> ir.Model:
    """The model with its functions inlined and its nodes in an order in which they can run."""
    proto = _parse(source) if isinstance(source, Path) else source
    if not proto.HasField("graph") or not proto.opset_import:
        raise Error(_DAMAGED)
    require_structure(proto)
    model = ir.serde.deserialize_model(proto)
    if any(isinstance(node.name, bytes) for node in model.graph.all_nodes()):
        raise Error("a node's name is not valid UTF-8. Copy or export the model again.")
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if model.functions:
        inline_functions(model, is_own)
    model.graph.sort()
    if isinstance(source, Path):
        ir.external_data.set_base_dir(model.graph, source.absolute().parent)
    return model


def _parse(path: Path) -> onnx.ModelProto:
    content = path.read_bytes()
    if not content:
        raise Error("the file is empty. Copy or export it again.")
    for offset, signature, kind in _OTHER_KINDS:
        if content.startswith(signature, offset):
            raise Error(f"it is not an ONNX model but {kind}.")
    if path.suffix.lower() == ".onnxtxt":
        return parse_text(content)
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise Error(_DAMAGED) from error


def element_type(code: int | None) -> DType:
    """The type for a `TensorProto.DataType`."""
    if not code:
        raise Error("it has no element type")
    if code not in list(ir.DataType):
        raise Error(f"{code} is not one of ONNX's element types")
    declared = ir.DataType(code)
    dtype = _BY_NUMPY_NAME.get(declared.numpy().name)
    if dtype is None:
        raise Error(f"tensors of {declared.name.lower()} are not supported")
    return dtype


def declared_shape(value: ir.Value) -> Declared | None:
    if not isinstance(value.type, ir.TensorType):
        raise Error(f"input {value.name!r} is not a tensor. Only tensors are supported.")
    if value.shape is None:
        return None
    # Exporters also write an unnamed dimension as -1, "?" or an empty name.
    axes = [axis if isinstance(axis, int) else axis.value for axis in value.shape]
    return [None if a in ("", "?") or (isinstance(a, int) and a < 0) else a for a in axes]


def read_tensor(tensor: ir.TensorProtocol) -> Value:
    """A constant. External data is mapped into memory, not read."""
    with refusing(f"tensor {tensor.name!r}"):
        element_type(tensor.dtype)
        if isinstance(tensor, ir.ExternalTensor):
            _require_external_data(tensor)
        try:
            return constant(tensor.numpy(), tensor.name or "")
        except ValueError as error:
            shape = list(tensor.shape)
            raise Error(
                f"its data does not fit its shape {shape}. Copy or export the model again."
            ) from error


def _require_external_data(tensor: ir.ExternalTensor) -> None:
    where = f"its data file {str(tensor.location)!r}"
    if not tensor.base_dir:
        raise Error(f"{where} has no folder to be found in. Pass the model's path instead.")
    path = Path(tensor.path).resolve()
    if not path.is_relative_to(Path(tensor.base_dir).resolve()):
        raise Error(f"{where} lies outside the model's folder. Save the two together.")
    if not path.is_file():
        raise Error(f"{where} is missing. Put it in the model's folder.")
    needed, size = (tensor.offset or 0) + tensor.nbytes, path.stat().st_size
    if size < needed:
        raise Error(f"{where} has {size:,} bytes but needs {needed:,}. Copy or export it again.")
    if tensor.length not in (None, tensor.nbytes):
        raise Error(f"it takes {tensor.nbytes:,} bytes, but {where} gives it {tensor.length:,}")
