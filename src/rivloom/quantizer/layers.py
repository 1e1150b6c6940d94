"""The layers of a prepared model: the nodes that multiply by, or look up in, f32 weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from rivloom.expr import Array

Kind = Literal["conv", "depthwise", "transposed", "dense", "table"]

_SMALLEST_TABLE = 1024
"""In elements. A smaller constant that is gathered from is seldom an embedding."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A view of one node. Its weights and bias are read from the model each time."""

    node: ir.Node
    kind: Kind
    weight_slot: int
    """Which of the node's inputs the weights are."""
    channel_axis: int
    """Of the weights: the output channels, or a table's rows."""
    depth_axis: int
    """Of the weights: the input channels, along which groups run."""
    input_axis: int
    """Of the input: its channels."""
    bias_at: tuple[ir.Node, int] | None
    """The node and input where a bias is or may be put: its own, or the Add after a MatMul."""

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def input_slot(self) -> int:
        return 1 - self.weight_slot

    @property
    def input(self) -> ir.Value:
        """For a table, the indices."""
        return operand(self.node, self.input_slot)

    @property
    def output(self) -> ir.Value:
        """With the bias added."""
        return (self.bias_at[0] if self.bias_at else self.node).outputs[0]

    @property
    def output_axis(self) -> int:
        return -1 if self.node.op_type in ("Gemm", "Gather") else self.input_axis

    @property
    def weight_value(self) -> ir.Value:
        return operand(self.node, self.weight_slot)

    @property
    def weights(self) -> Array:
        weights = constant_of(self.weight_value)
        assert weights is not None
        return weights

    @property
    def channels(self) -> int:
        return int(self.weights.shape[self.channel_axis])

    @property
    def groups(self) -> int:
        """Of a convolution's channels."""
        return self.node.attributes.get_int("group", 1)

    @property
    def bias(self) -> Array | None:
        """A vector, if the layer has one."""
        bias = constant_of(optional_operand(*self.bias_at)) if self.bias_at else None
        return None if bias is None else bias.reshape(-1)

    @property
    def shares_weights(self) -> bool:
        return len(self.weight_value.uses()) > 1

    @property
    def is_convolution(self) -> bool:
        return self.kind in ("conv", "depthwise", "transposed")

    def along_input(self, vector: Array) -> Array:
        """One value for each channel of the input, shaped to broadcast against it."""
        after = self.weights.ndim - 2 if self.is_convolution else -1 - self.input_axis
        return vector.reshape(-1, *[1] * after)


def find_layers(model: ir.Model) -> list[Layer]:
    """In the order in which they run. Those in the bodies of If and Loop are left out."""
    return [layer for node in model.graph if not node.domain and (layer := _layer(node))]


def _layer(node: ir.Node) -> Layer | None:
    constants = [constant_of(value) for value in node.inputs[:2]]
    if len(constants) < 2 or (constants[0] is None) == (constants[1] is None):
        return None
    slot = int(constants[0] is None)
    weights = constants[slot]
    if weights is None or weights.dtype != np.float32 or weights.ndim < 2 or not weights.size:
        return None
    attribute = node.attributes.get_int
    match node.op_type, slot, weights.ndim:
        case "Conv", 1, _:
            is_depthwise = weights.shape[1] == 1 and attribute("group", 1) > 1
            return Layer(node, "depthwise" if is_depthwise else "conv", 1, 0, 1, 1, _own_bias(node))
        case "ConvTranspose", 1, _:
            # With groups, a channel of the weights stands for several of the output.
            bias_at = _own_bias(node) if attribute("group", 1) == 1 else None
            return Layer(node, "transposed", 1, 1, 0, 1, bias_at)
        case "Gemm", 1, 2:
            depth, axis = attribute("transB", 0), -1 - attribute("transA", 0)
            bias_at = _own_bias(node, weights.shape[1 - depth])
            return Layer(node, "dense", 1, 1 - depth, depth, axis, bias_at)
        case "MatMul", 1, 2:
            return Layer(node, "dense", 1, 1, 0, -1, _added_bias(node, weights.shape[1]))
        case "MatMul", 0, 2 if (rank_of(operand(node, 1)) or 0) >= 2:
            return Layer(node, "dense", 0, 0, 1, -2, None)
        case "Gather", 0, 2 if attribute("axis", 0) == 0 and weights.size >= _SMALLEST_TABLE:
            return Layer(node, "table", 0, 0, 1, -1, None)
    return None


def _own_bias(node: ir.Node, channels: int | None = None) -> tuple[ir.Node, int] | None:
    value = optional_operand(node, 2)
    bias = constant_of(value)
    fits = bias is not None and (channels is None or bias.shape in ((channels,), (1, channels)))
    return (node, 2) if value is None or fits else None


def _added_bias(node: ir.Node, channels: int) -> tuple[ir.Node, int] | None:
    reader = only_reader(node.outputs[0])
    if reader is None or reader.op_type != "Add":
        return None
    slot = int(reader.inputs[0] is node.outputs[0])
    bias = constant_of(reader.inputs[slot])
    return (reader, slot) if bias is not None and bias.shape == (channels,) else None


def operand(node: ir.Node, slot: int) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None
    return value


def optional_operand(node: ir.Node, slot: int) -> ir.Value | None:
    return node.inputs[slot] if slot < len(node.inputs) else None


def constant_of(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def name_of(value: ir.Value) -> str:
    return value.name or ""


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def only_reader(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def along(vector: Array, axis: int, rank: int) -> Array:
    """The vector, shaped to broadcast along one axis."""
    return vector.reshape([-1 if at == axis % rank else 1 for at in range(rank)])
