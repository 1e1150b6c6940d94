"""The ONNX front end."""

from __future__ import annotations

from pathlib import Path

import onnx

from rivloom.errors import Error
from rivloom.frontends.inputs import bind_inputs
from rivloom.frontends.limits import require_size
from rivloom.frontends.onnx import operators  # noqa: F401  (fills the table of operators)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.reader import declared_shape, element_type, read_model, refusing
from rivloom.frontends.onnx.registry import require_operators
from rivloom.graph.builder import constant
from rivloom.graph.ir import Model, TensorType
from rivloom.options import Bindings

__all__ = ["import_model"]


def import_model(source: Path | onnx.ModelProto, bindings: Bindings) -> Model:
    """The model in the graph primitives. Raises `Error` if it is malformed or unsupported."""
    with refusing(str(source) if isinstance(source, Path) else "ONNX model"):
        model = read_model(source)
        graph = model.graph
        require_operators(graph, model.opset_imports)
        inputs = {value.name or "": value for value in graph.inputs if value.const_value is None}
        bound = bind_inputs({name: declared_shape(v) for name, v in inputs.items()}, bindings)
        builder, consts = Builder(model.opset_imports), {}
        for name, value in inputs.items():
            with refusing(f"input {name!r}"):
                type = TensorType(element_type(value.dtype), bound.shapes[name])
                require_size(type, "its type")
                if name in bound.values:
                    consts[name] = bound.constant(name, type.dtype)
                    builder.scope[value] = constant(consts[name], name)
                else:
                    builder.scope[value] = builder.input(name, type)
        if not graph.outputs:
            raise Error("it has no outputs")
        names = tuple(value.name or "" for value in graph.outputs)
        translated = builder.finish(builder.translate(graph))
        return Model(translated, names, bound.dims, bound.notices, consts)
