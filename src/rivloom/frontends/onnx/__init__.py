"""The ONNX front end."""

from __future__ import annotations

from pathlib import Path

import onnx

from rivloom.frontends.onnx.reader import read_model, refusing_model
from rivloom.frontends.onnx.translation import translate_model
from rivloom.graph.ir import Model
from rivloom.options import Bindings

__all__ = ["import_model", "port_names"]


def import_model(source: Path | onnx.ModelProto, bindings: Bindings) -> Model:
    """The model in the graph primitives. Raises `Error` if it is malformed or unsupported."""
    with refusing_model(source):
        return translate_model(read_model(source), bindings)[0]


def port_names(source: Path | onnx.ModelProto) -> tuple[list[str], list[str]]:
    with refusing_model(source):
        graph = read_model(source).graph
    inputs = [value.name or "" for value in graph.inputs if value.const_value is None]
    return inputs, [value.name or "" for value in graph.outputs]
