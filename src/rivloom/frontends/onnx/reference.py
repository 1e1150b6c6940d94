"""What onnxruntime makes of an ONNX model."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from rivloom.errors import Error, excerpt
from rivloom.expr import Array
from rivloom.frontends.onnx.definitions import with_definitions
from rivloom.frontends.onnx.reader import read_model, refusing
from rivloom.frontends.onnx.registry import is_own
from rivloom.frontends.onnx.stand_ins import needs_stand_ins, put_stand_ins
from rivloom.frontends.onnx.text import nodes_in
from rivloom.options import Bindings

_EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ONLY_FATAL, _LARGEST_FIXED = 4, 256
_QDQ_REWRITES = ["ClipQuantRewrite", "ReluQuantRewrite"]
"""Those that `disable_quant_qdq` leaves on. The first fails on 4-bit activations."""
_NOT_IN_NUMPY = ("tensor(bfloat16", "tensor(float8", "tensor(int4", "tensor(uint4")


def run_onnxruntime(
    model: Path | onnx.ModelProto, inputs: Mapping[str, Array], tensors: Collection[str] = ()
) -> dict[str, Array]:
    """The model's outputs, and those of the named inner `tensors` that it has."""
    session = open_session(model, tensors, inputs)
    types = {output.name: output.type for output in session.get_outputs()}
    with runtime_errors(_name(model)):
        if any(type.startswith(_NOT_IN_NUMPY) for type in types.values()):
            values = _run_for_bytes(session, inputs)
        else:
            values = session.run(None, dict(inputs))
    return dict(zip(types, values, strict=True))


def _run_for_bytes(session: Any, inputs: Mapping[str, Array]) -> list[Array]:
    """onnxruntime makes arrays only of NumPy's own types, so ONNX decodes these tensors."""
    from onnxruntime import OrtValue  # type: ignore[import-untyped]

    feed = {name: OrtValue.ortvalue_from_numpy(array) for name, array in inputs.items()}
    arrays = []
    for value in session.run_with_ort_values(None, feed):
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
        arrays.append(onnx.numpy_helper.to_array(tensor))
    return arrays


def open_session(
    model: Path | onnx.ModelProto,
    tensors: Collection[str] = (),
    inputs: Mapping[str, Array] | None = None,
    *,
    quick: bool = False,
    threads: int = 0,
) -> Any:
    """With its own rewrites off, onnxruntime computes the model as written. `quick` allows those
    that only reorder float sums, for runs on many samples. Rivloom's own operators are stated
    for the shapes of `inputs`, if those are given."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL, threads
    if quick:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    else:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if isinstance(model, Path):
        options.add_session_config_entry(_EXTERNAL_DATA_FOLDER, str(model.absolute().parent))
    with refusing(_name(model)):
        content = _serialized(model, tensors, inputs)
    with runtime_errors(_name(model)):
        return onnxruntime.InferenceSession(
            content, options, ["CPUExecutionProvider"], disabled_optimizers=_QDQ_REWRITES
        )


@contextmanager
def runtime_errors(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no base class of their own
        raise Error(f"onnxruntime cannot run {where}: {excerpt(error)}") from None


def _bindings_for(inputs: Mapping[str, Array]) -> Bindings:
    """Small inputs are fixed, since they may decide a shape or be a filter's coefficients."""
    small = {name: x for name, x in inputs.items() if x.size <= _LARGEST_FIXED}
    return Bindings({name: x.shape for name, x in inputs.items()}, consts=small)


def _name(model: Path | onnx.ModelProto) -> str:
    return str(model) if isinstance(model, Path) else "the model"


def _serialized(
    model: Path | onnx.ModelProto, tensors: Collection[str], inputs: Mapping[str, Array] | None
) -> bytes:
    """The model untouched, unless it is text, needs stand-ins, or is to show inner tensors."""
    if not tensors and not (isinstance(model, Path) and model.suffix.lower() == ".onnxtxt"):
        proto = model
        if isinstance(proto, Path):
            proto = onnx.load_model_from_string(proto.read_bytes())
        has_own = any(is_own(node.domain, node.op_type) for node in nodes_in(proto))
        if not (needs_stand_ins(proto) or (has_own and inputs is not None)):
            return bytes(proto.SerializeToString())
    # Reading it as the front end does gives tensors inside functions the names that layers know.
    parsed = read_model(model)
    if inputs is not None:
        parsed = with_definitions(parsed, _bindings_for(inputs))
    put_stand_ins(parsed.graph)
    outputs = set(parsed.graph.outputs)
    parsed.graph.outputs.extend(
        [v for node in parsed.graph for v in node.outputs if v.name in tensors and v not in outputs]
    )
    return bytes(ir.serde.serialize_model(parsed).SerializeToString())
