"""From a whole ONNX model to the graph primitives."""

from __future__ import annotations

import onnx_ir as ir

from rivloom.errors import Error
from rivloom.frontends.inputs import bind_inputs
from rivloom.frontends.limits import require_size
from rivloom.frontends.onnx import domains, operators  # noqa: F401  (fill the table of operators)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import require_operators
from rivloom.frontends.onnx.reader import declared_shape, element_type, refusing
from rivloom.frontends.onnx.text import line_of
from rivloom.graph.builder import constant
from rivloom.graph.ir import Model, TensorType, Value
from rivloom.options import Bindings


def translate_model(model: ir.Model, bindings: Bindings) -> tuple[Model, Builder]:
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
    names, outputs = tuple(value.name or "" for value in graph.outputs), builder.translate(graph)
    for declared, computed in zip(graph.outputs, outputs, strict=True):
        _require_as_declared(declared, computed)
    return Model(builder.finish(outputs), names, bound.dims, bound.notices, consts), builder


def _require_as_declared(declared: ir.Value, computed: Value) -> None:
    """Exporters leave stale types behind, so only what was written by hand is held to them."""
    if not (where := line_of(declared.producer())) or not isinstance(declared.type, ir.TensorType):
        return
    dtype, shape = element_type(declared.dtype), declared_shape(declared)
    sizes = zip(shape or (), computed.shape, strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if differs or dtype is not computed.dtype or (shape and len(shape) != computed.rank):
        stated = f"{dtype}[{', '.join('?' if n is None else str(n) for n in shape or ())}]"
        raise Error(f"{where}output {declared.name!r} is {computed.type}, but is declared {stated}")
