"""Joins models into one, in which outputs of the earlier are inputs of the later."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rivloom.errors import Error, suggestion
from rivloom.expr import Array
from rivloom.expr.dtypes import DTYPES
from rivloom.graph.ir import Carry, Graph, Model, Node, Value


class End(NamedTuple):
    """An input or an output of one of a pipeline's models."""

    model: str
    port: str

    def __str__(self) -> str:
        return f"{self.model}.{self.port}"


Wires = Mapping[End, End]
"""For each input that is wired, the output that it takes."""


@dataclass(frozen=True)
class Seam:
    """What an input takes. Between a float and a quantized port, values keep their meaning."""

    output: str
    type: str
    """Of the input."""
    scale: float | None = None
    zero_point: int = 0

    def crossed(self, array: Array) -> Array:
        if self.scale is None:
            return array
        dtype, scale = DTYPES[self.type], np.float32(self.scale)
        if dtype.is_float:
            return (array.astype(np.float32) - self.zero_point) * scale
        return (np.rint(array / scale) + self.zero_point).clip(*dtype.limits).astype(dtype.numpy)


def output_at(end: End, model: Model) -> Value:
    outputs = dict(model.outputs)
    if end.port not in outputs:
        hint = suggestion(end.port, outputs)
        raise Error(f"--wire: {end.model} has no output {end.port!r}. {hint}")
    return outputs[end.port]


def joined(models: Mapping[str, Model], wires: Wires) -> Model:
    """Its inputs and outputs are those without a wire, named as in `encoder.image`."""
    inputs: list[Value] = []
    outputs: dict[str, Value] = {}
    nodes: list[Node] = []
    carries: list[Carry] = []
    given: dict[End, Value] = {}
    _require_wires_to_fit(models, wires)
    for name, model in models.items():
        arriving = {}
        for value in model.graph.inputs:
            if source := wires.get(end := End(name, value.name)):
                arriving[value] = given[source]
            else:
                inputs.append(arriving.setdefault(value, Value(str(end), value.type)))
        for node in model.graph.nodes:
            nodes.append(replace(node, inputs=tuple(arriving.get(x, x) for x in node.inputs)))
        for port, value in zip(model.output_names, model.graph.outputs, strict=True):
            given[End(name, port)] = arriving.get(value, value)
            if End(name, port) not in wires.values():
                outputs[str(End(name, port))] = given[End(name, port)]
        for carry in model.carries:
            input = inputs.index(arriving[model.graph.inputs[carry.input]])
            output = [*outputs].index(str(End(name, model.output_names[carry.output])))
            carries.append(replace(carry, input=input, output=output))
    dims = tuple(dict.fromkeys(dim for model in models.values() for dim in model.dims))
    graph = Graph(tuple(inputs), tuple(nodes), tuple(outputs.values()))
    whole = Model(graph, tuple(outputs), dims, carries=tuple(carries))
    names = [dim.value for dim in whole.dims + whole.computed_dims]
    if twice := [name for name in names if names.count(name) > 1]:
        raise Error(f"--wire: two of the models mean different things by {twice[0]!r}")
    return whole


def _require_wires_to_fit(models: Mapping[str, Model], wires: Wires) -> None:
    for end, source in wires.items():
        inputs = {value.name: value for value in models[end.model].inputs}
        if end.port not in inputs:
            hint = suggestion(end.port, inputs)
            raise Error(f"--wire: {end.model} has no input {end.port!r}. {hint}")
        given, taken = output_at(source, models[source.model]).type, inputs[end.port].type
        if given != taken:
            raise Error(f"--wire: {source} is {given}, but {end} is {taken}")
