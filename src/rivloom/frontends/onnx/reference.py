"""What onnxruntime makes of an ONNX model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.frontends.onnx.reader import read_model, refusing

_EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ONLY_FATAL = 4


def run_onnxruntime(
    model: Path | onnx.ModelProto, inputs: Mapping[str, Array], tensors: Collection[str] = ()
) -> dict[str, Array]:
    """The model's outputs, and those of the named inner `tensors` that it has."""
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    # With its own rewrites off, it computes the model as written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ONLY_FATAL
    if isinstance(model, Path):
        options.add_session_config_entry(_EXTERNAL_DATA_FOLDER, str(model.absolute().parent))
    where = str(model) if isinstance(model, Path) else "the model"
    with refusing(where):
        content = _serialized(model, tensors)
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        values = session.run(None, dict(inputs))
    except Exception as error:  # its errors have no base class of their own
        raise Error(f"onnxruntime cannot run {where}: {str(error).strip()[:400]}") from None
    return dict(zip((output.name for output in session.get_outputs()), values, strict=True))


def _serialized(model: Path | onnx.ModelProto, tensors: Collection[str]) -> bytes:
    """The model untouched, unless it is text or inner tensors are to become outputs."""
    if not tensors and isinstance(model, onnx.ModelProto):
        return bytes(model.SerializeToString())
    if not tensors and isinstance(model, Path) and model.suffix.lower() != ".onnxtxt":
        return model.read_bytes()
    # Reading it as the front end does gives tensors inside functions the names that layers know.
    parsed = read_model(model)
    outputs = set(parsed.graph.outputs)
    parsed.graph.outputs.extend(
        [v for node in parsed.graph for v in node.outputs if v.name in tensors and v not in outputs]
    )
    return bytes(ir.serde.serialize_model(parsed).SerializeToString())
