"""The kinds of model that have a reader of their own, and the runtime that each is held to.

A front end is imported when a model needs it: each takes tenths of a second to load.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rivloom.expr import Array
from rivloom.frontends.survey import Survey
from rivloom.graph.ir import Model
from rivloom.options import Bindings

if TYPE_CHECKING:
    from onnx import ModelProto

SourceModel: TypeAlias = "Path | ModelProto"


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
    ports: Callable[[Any], tuple[list[str], list[str]]]
    """The names of its inputs and of its outputs."""


def _onnx() -> Format:
    from rivloom.frontends.onnx import import_model, port_names
    from rivloom.frontends.onnx.reference import run_onnxruntime
    from rivloom.frontends.onnx.survey import survey_model

    return Format(import_model, "onnxruntime", run_onnxruntime, survey_model, port_names)


def _tflite() -> Format:
    from rivloom.frontends.tflite import import_model, port_names
    from rivloom.frontends.tflite.reference import run_litert
    from rivloom.frontends.tflite.survey import survey_tflite

    return Format(import_model, "LiteRT", run_litert, survey_tflite, port_names)


_BY_SUFFIX = {".onnx": _onnx, ".onnxtxt": _onnx, ".tflite": _tflite}


def format_of(model: SourceModel) -> Format:
    """A file of no known suffix goes to ONNX's reader, which says what it seems to be."""
    suffix = model.suffix.lower() if isinstance(model, Path) else ".onnx"
    return _BY_SUFFIX.get(suffix, _onnx)()


def has_reader(path: Path) -> bool:
    return path.suffix.lower() in _BY_SUFFIX
