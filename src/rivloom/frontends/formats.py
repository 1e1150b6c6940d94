"""The kinds of model that have a reader of their own, and the runtime that each is held to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto

from rivloom.expr import Array
from rivloom.frontends import onnx, tflite
from rivloom.frontends.onnx.reference import run_onnxruntime
from rivloom.frontends.onnx.survey import survey_model
from rivloom.frontends.survey import Survey
from rivloom.frontends.tflite.reference import run_litert
from rivloom.frontends.tflite.survey import survey_tflite
from rivloom.graph.ir import Model
from rivloom.options import Bindings

SourceModel = Path | ModelProto


@dataclass(frozen=True)
class Format:
    """Its functions take the path of a file. Only ONNX's are ever given a model in memory."""

    read: Callable[[Any, Bindings], Model]
    runtime: str
    """What users call the program that `run` uses."""
    run: Callable[[Any, Mapping[str, Array], Collection[str]], dict[str, Array]]
    """For these inputs: the model's outputs, and those of the named inner tensors that it has."""
    survey: Callable[[Any, Bindings], Survey]
    """All that is wrong with a model that `read` refuses."""


_ONNX = Format(onnx.import_model, "onnxruntime", run_onnxruntime, survey_model)
_TFLITE = Format(tflite.import_model, "LiteRT", run_litert, survey_tflite)
_BY_SUFFIX = {".onnx": _ONNX, ".onnxtxt": _ONNX, ".tflite": _TFLITE}


def format_of(model: SourceModel) -> Format:
    """A file of no known suffix goes to ONNX's reader, which says what it seems to be."""
    return _BY_SUFFIX.get(model.suffix.lower(), _ONNX) if isinstance(model, Path) else _ONNX
