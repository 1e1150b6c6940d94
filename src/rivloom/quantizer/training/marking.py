"""Imports a prepared model as a function of its data and its parameters, with hooks to round at."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from rivloom.expr.dtypes import F32
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import require_operators
from rivloom.frontends.onnx.containers import Operand, as_tensor
from rivloom.frontends.onnx.reader import element_type
from rivloom.graph.ir import Graph, TensorType
from rivloom.quantizer.editing import Editor, set_input
from rivloom.quantizer.layers import constant_of
from rivloom.quantizer.training.interpreter import Hook

_MARK = "rivloom.hook"

_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), (0, 1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    "Gather": (0,),
    "PRelu": (1,),
}
"""By operator: the inputs that are parameters if they are constant."""


def is_parameter(value: ir.Value) -> bool:
    """Whether training may change an initializer. Masks, tables of positions, limits and the
    like are part of what the model means, and only weights, biases and gains are not."""
    data = constant_of(value)
    if data is None or data.dtype != np.float32 or data.size < 2 or not np.isfinite(data).all():
        return False

    def learns(operator: str, slot: int) -> bool:
        if operator in ("Add", "Sub", "Mul"):
            return data.size in data.shape
        return slot in ((1, 2) if "Normalization" in operator else _WEIGHTS.get(operator, ()))

    return bool(value.uses()) and all(learns(node.op_type, slot) for node, slot in value.uses())


class MarkedModel:
    """A copy of a model, in which places are marked for parameters and hooks."""

    def __init__(self, prepared: ir.Model) -> None:
        self.model = prepared.clone()
        require_operators(self.model.graph, self.model.opset_imports)
        self._editor = Editor(self.model.graph)
        self._parameters: dict[ir.Value, tuple[int, ...]] = {}

    def feed(self, uses: Sequence[tuple[ir.Node, int]], shape: Sequence[int]) -> None:
        """These inputs of nodes become the next parameter."""
        value = ir.Value(name=self._editor.fresh("parameter"))
        self._parameters[value] = tuple(shape)
        for node, slot in uses:
            set_input(node, slot, value)

    def hook(self, value: ir.Value, uses: Sequence[tuple[ir.Node, int]], position: int) -> None:
        """These readers get the value through the hook at that position."""
        if not uses:
            return
        order = {node: at for at, node in enumerate(self.model.graph)}
        first = min((node for node, _ in uses), key=order.__getitem__)
        hooked = self._editor.node(first, _MARK, [value], "hook", position=position)
        for node, slot in uses:
            node.replace_input_with(slot, hooked)

    def imported(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        """Its inputs are the model's, in these shapes, and then the parameters."""
        builder, graph = _Builder(self.model.opset_imports), self.model.graph
        for value in graph.inputs:
            type = TensorType(element_type(value.dtype), tuple(shapes[value.name or ""]))
            builder.scope[value] = builder.input(value.name or "", type)
        for value, shape in self._parameters.items():
            builder.scope[value] = builder.input(value.name or "", TensorType(F32, shape))
        return builder.finish(builder.translate(graph))


class _Builder(Builder):
    def _translate_node(self, node: ir.Node) -> Sequence[Operand]:
        if node.op_type != _MARK:
            return super()._translate_node(node)
        assert node.inputs[0] is not None
        x = as_tensor(self._read(node.inputs[0]), "what is rounded")
        return self.add(Hook(node.attributes["position"].as_int()), x)
