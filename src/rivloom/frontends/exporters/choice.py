"""Tells what kind of model the user gave, and chooses its exporter."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import onnx

from rivloom.errors import Error
from rivloom.frontends.exporters import hub, llama, pytorch, script, tensorflow
from rivloom.frontends.exporters.export import Export
from rivloom.frontends.formats import SourceModel
from rivloom.options import Bindings
from rivloom.progress import task

_BY_SUFFIX = {
    ".pt2": pytorch.export_archive,
    ".keras": tensorflow.export_model,
    ".h5": tensorflow.export_model,
    ".hdf5": tensorflow.export_model,
}


def exported(given: object, example_inputs: object, bindings: Bindings) -> SourceModel | Export:
    """The model's export, or the model itself if it needs none."""
    # Whoever has a module has imported torch, and nobody else should wait for that.
    if (torch := sys.modules.get("torch")) and isinstance(given, torch.nn.Module):
        return pytorch.export_module(given, example_inputs, bindings)
    if example_inputs is not None:
        raise Error("example_inputs is only for a torch.nn.Module. Leave it out.")
    if isinstance(given, onnx.ModelProto):
        return given
    if (scripts := sys.modules.get("onnxscript")) and isinstance(given, scripts.OnnxFunction):
        return script.export_function(given)
    if not isinstance(given, str | os.PathLike):
        kinds = "a path, an onnx.ModelProto, an onnxscript function or a torch.nn.Module"
        raise Error(f"a model is {kinds}, not {type(given).__name__}")
    path = Path(given)
    if path.as_posix().startswith(hub.PREFIX):
        return hub.export_repository(path.as_posix(), bindings)
    is_saved_model = os.path.isfile(path / "saved_model.pb")  # noqa: PTH113  (it never raises)
    if not is_saved_model and os.path.isfile(path / llama.CONFIG):  # noqa: PTH113
        return llama.export_decoder(path, str(path.resolve()), bindings)
    export = tensorflow.export_model if is_saved_model else _BY_SUFFIX.get(path.suffix.lower())
    if export is None:
        return path
    if not os.path.exists(path):  # noqa: PTH110
        raise Error(f"{path}: No such file or directory")
    with task("Exporting to ONNX"):
        return export(path)
