"""Small edits to an ONNX graph, under names that clash with none of the user's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from rivloom.expr import Array
from rivloom.frontends.onnx.writer import fresh_name
from rivloom.quantizer.layers import name_of, optional_operand

_AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMax": 18}
"""The first opset in which they are."""


class Editor:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._taken: set[str] = set()
        for each in (graph, *graph.subgraphs()):
            self._taken.update(each.initializers, map(name_of, each.inputs))
            for node in each:
                self._taken.update([node.name or ""], map(name_of, node.outputs))

    def fresh(self, stem: str) -> str:
        return fresh_name(stem, self._taken)

    def constant(
        self, stem: str, array: Array | float, type: ir.DataType | None = None
    ) -> ir.Value:
        """An initializer of `type`, or else of f32."""
        type, name = type or ir.DataType.FLOAT, self.fresh(stem)
        tensor = ir.Tensor(np.asarray(array, order="C").astype(type.numpy(), copy=False), name=name)
        value = ir.val(name, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self,
        before: ir.Node,
        operator: str,
        inputs: Sequence[ir.Value],
        stem: str,
        **attributes: Any,
    ) -> ir.Value:
        """The result of a new node."""
        node = ir.node(operator, inputs, attributes, name=self.fresh(stem))
        node.outputs[0].name = node.name
        self.graph.insert_before(before, node)
        return node.outputs[0]

    def reduced(self, before: ir.Node, operator: str, value: ir.Value, stem: str) -> ir.Value:
        """Along the last axis, which remains."""
        if self.graph.opset_imports[""] < _AXES_AS_INPUT[operator]:
            return self.node(before, operator, [value], stem, axes=[-1])
        axes = self.constant(f"{stem}_axes", np.array([-1]), ir.DataType.INT64)
        return self.node(before, operator, [value, axes], stem)

    def set_constant(self, node: ir.Node, slot: int, array: Array) -> None:
        """Gives one node another f32 constant. Any other reader keeps the old one."""
        old = optional_operand(node, slot)
        if old is not None and len(old.uses()) == 1 and not old.is_graph_output():
            old.const_value = ir.Tensor(np.asarray(array, np.float32, order="C"), name=old.name)
            old.shape = old.const_value.shape
        else:
            stem = f"{node.name}_bias" if old is None else name_of(old)
            set_input(node, slot, self.constant(stem, array))


def set_input(node: ir.Node, slot: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), slot + 1))
    node.replace_input_with(slot, value)


def remove_unused(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]
