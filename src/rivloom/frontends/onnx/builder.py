"""Walks an ONNX graph, and hands each node to its operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

import onnx_ir as ir

from rivloom.errors import Error
from rivloom.expr import as_index, greatest
from rivloom.frontends.onnx.reader import read_tensor, refusing
from rivloom.frontends.onnx.registry import call_operator, node_name
from rivloom.frontends.symbolic import SymbolicBuilder
from rivloom.graph.ir import Graph, ShapeError, TensorType, Value
from rivloom.graph.passes.dead_code import remove_dead_code

_MOST_ELEMENTS = 1 << 40
"""Far more than any memory holds, and few enough that index arithmetic cannot overflow."""


class Builder(SymbolicBuilder):
    """The builder that operators receive. It knows which tensor each ONNX value has become."""

    node: ir.Node
    """The node that is being translated."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        super().__init__()
        self.opsets = opsets
        self.scope: dict[ir.Value, Value] = {}

    def translate(self, graph: ir.Graph, *, name_outputs: bool = True) -> list[Value]:
        """Append the nodes of `graph`, whose inputs are in scope, and give its outputs.

        A branch that is inlined leaves the naming of its outputs to the `If` around it.
        """
        unnamed = set() if name_outputs else set(graph.outputs)
        for node in graph:
            self.node, self.source = node, node_name(node)
            with refusing(f"node {self.source!r} ({node.op_type})"):
                results = self._translate_node(node)
            for output, result in zip(node.outputs, results, strict=False):
                if output.name and output not in unnamed:
                    result = self.name(result, output.name)
                self.scope[output] = result
        return [self._read(value) for value in graph.outputs]

    def finish(self, outputs: Sequence[Value]) -> Graph:
        return remove_dead_code(super().finish(outputs))

    def captures(self, *bodies: ir.Graph) -> list[ir.Value]:
        """The values of this scope that nested graphs use."""
        graphs = [graph for body in bodies for graph in (body, *body.subgraphs())]
        used = [value for graph in graphs for node in graph for value in node.inputs if value]
        used += [value for graph in graphs for value in graph.outputs]
        return [value for value in dict.fromkeys(used) if value in self.scope]

    def capture(self, outer: Builder, captures: Sequence[ir.Value]) -> list[Value]:
        """Bring values of `outer` into scope. Gives those that had to become inputs."""
        passed = []
        for captured in captures:
            value = outer.scope[captured]
            if value.data is not None:
                self.scope[captured] = value
            elif (elements := outer.elements(value)) is not None:
                self.scope[captured] = self.tensor_of(elements, value.dtype)
            else:
                self.scope[captured] = self.input(value.name, value.type)
                passed.append(value)
        return passed

    def _translate_node(self, node: ir.Node) -> Sequence[Value]:
        inputs = [None if value is None else self._read(value) for value in node.inputs]
        try:
            results = call_operator(self, node, inputs, self.opsets)
        except ShapeError as error:
            raise Error(f"{error}{_range_advice(inputs)}") from error
        for result in results:
            _check_size(result.type)
        for output in node.outputs[len(results) :]:
            if output.uses() or output.is_graph_output():
                raise Error(f"its output {output.name!r} is not supported")
        return results

    def _read(self, value: ir.Value) -> Value:
        if value not in self.scope:
            if value.const_value is None:
                raise Error(f"nothing in the model defines {value.name!r}")
            self.scope[value] = read_tensor(value.const_value)
        return self.scope[value]


def _range_advice(inputs: Sequence[Value | None]) -> str:
    sizes = (as_index(size) for value in inputs if value for size in value.shape)
    names = sorted({repr(dim.value) for size in sizes for dim in size.variables})
    advice = f". It must hold for every value of {', '.join(names)}: narrow or fix that with --dim"
    return advice if names else ""


def _check_size(type: TensorType) -> None:
    extents = [greatest(extent) for extent in type.shape]
    if min(extents, default=0) < 0:
        raise Error(f"its result {type} has a negative size")
    if prod(extents) > _MOST_ELEMENTS:
        raise Error(f"its result {type} has more than the limit of 2**40 elements")
