"""The TFLite front end."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from rivloom.errors import Error
from rivloom.frontends.inputs import bind_inputs
from rivloom.frontends.limits import require_size
from rivloom.frontends.tflite import operators  # noqa: F401  (fills the table of operators)
from rivloom.frontends.tflite.builder import Builder, require_operators
from rivloom.frontends.tflite.reader import read_model, refusing
from rivloom.frontends.tflite.variables import carrying
from rivloom.graph.builder import constant
from rivloom.graph.ir import Model, TensorType
from rivloom.options import Bindings

__all__ = ["import_model", "port_names"]


def port_names(path: Path) -> tuple[list[str], list[str]]:
    with refusing(str(path)):
        graph = read_model(path)
    return [tensor.name for tensor in graph.inputs], [tensor.name for tensor in graph.outputs]


def import_model(path: Path, bindings: Bindings) -> Model:
    """The model in the graph primitives. Raises `Error` if it is malformed or unsupported."""
    with refusing(str(path)), np.errstate(all="ignore"):
        graph = read_model(path)
        require_operators(graph)
        for role, ports in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            if len({tensor.name for tensor in ports}) < len(ports):
                raise Error(f"two of its {role} have the same name")
        if not graph.outputs:
            raise Error("it has no outputs")
        bound, builder, consts = bind_inputs(graph.declared_shapes, bindings), Builder(), {}
        for tensor in graph.inputs:
            tensor.require_support()
            if (name := tensor.name) in bound.values:
                consts[name] = bound.constant(name, tensor.dtype)
                builder.scope[tensor] = constant(consts[name], name)
            else:
                type = TensorType(tensor.dtype, bound.shapes[name])
                require_size(type, f"input {name!r}")
                builder.scope[tensor] = builder.input(name, type)
        ports = graph.inputs + graph.outputs
        outputs = builder.translate(graph)
        model = Model(
            builder.finish([*outputs, *builder.next_state()]),
            tuple(tensor.name for tensor in graph.outputs),
            bound.dims,
            (*bound.notices, *dict.fromkeys(builder.notices)),
            consts,
            scales={x.name: (x.scale, x.zero_point) for x in ports if x.is_quantized},
        )
        return carrying(model, builder.variables.values())
