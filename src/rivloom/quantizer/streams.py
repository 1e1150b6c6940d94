"""Finds the sets of tensors whose channels can be rescaled without changing the model's result.

`relu(x / s)` is `relu(x) / s` for a positive `s`, and so it is with pools and sums. So a factor for
each channel can be taken from the constants that make a stream, and given to its readers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from rivloom.expr import Array
from rivloom.quantizer.editing import Editor
from rivloom.quantizer.layers import Layer, along, constant_of, operand, optional_operand, rank_of
from rivloom.quantizer.matrices import as_matrices, from_matrices, has_rows

_POINTWISE = {"Identity", "LeakyRelu", "PRelu", "Relu"}
_POOLS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}
_NORMS = {"BatchNormalization": 1, "InstanceNormalization": 1, "LayerNormalization": -1}
_NORMS |= {"RMSNormalization": -1}

_Place = tuple[ir.Value, int]
"""A tensor and its axis of channels, counted from the end."""


@dataclass
class Stream:
    sources: list[Layer] = field(default_factory=list)
    constants: list[tuple[ir.Node, int, int]] = field(default_factory=list)
    """Biases and gains: the node, which of its inputs, and that input's axis of channels."""
    readers: list[Layer] = field(default_factory=list)

    def rescale(self, editor: Editor, factors: Array) -> None:
        """Divides each channel by its factor."""
        for layer in self.sources:
            divisors = along(factors, layer.channel_axis, layer.weights.ndim)
            editor.set_constant(layer.node, layer.weight_slot, layer.weights / divisors)
        for node, slot, axis in self.constants:
            if (constant := constant_of(optional_operand(node, slot))) is not None:
                editor.set_constant(node, slot, constant / along(factors, axis, -axis))
        for layer in self.readers:
            matrices = as_matrices(layer, layer.weights)
            scaled = matrices * factors.reshape(len(matrices), 1, 1, -1)
            editor.set_constant(layer.node, layer.weight_slot, from_matrices(layer, scaled))


def find_streams(layers: Sequence[Layer]) -> list[Stream]:
    by_node = {layer.node: layer for layer in layers}
    streams: list[Stream] = []
    seen: set[Layer] = set()
    for layer in filter(has_rows, layers):
        if layer not in seen and (stream := _Search(by_node, layer).run()):
            streams.append(stream)
            seen.update(stream.readers)
    return streams


def _input_axis(layer: Layer) -> int:
    return 1 - layer.weights.ndim if layer.is_convolution else layer.input_axis


class _Search:
    """Spreads from one layer's input, and gives up at a node that a factor cannot pass."""

    def __init__(self, layers: Mapping[ir.Node, Layer], start: Layer) -> None:
        self._layers, self._stream = layers, Stream()
        self._channels = start.weights.shape[start.depth_axis] * start.groups
        self._axes: dict[ir.Value, int] = {}
        self._waiting: list[_Place] = [(start.input, _input_axis(start))]

    def run(self) -> Stream | None:
        while self._waiting:
            value, axis = self._waiting.pop()
            if value in self._axes:
                if self._axes[value] != axis:
                    return None
                continue
            self._axes[value] = axis
            if value.is_graph_output() or not self._follow_producer(value, axis):
                return None
            if not all(self._follow_reader(node, slot, axis) for node, slot in value.uses()):
                return None
        return self._stream

    def _follow_producer(self, value: ir.Value, axis: int) -> bool:
        node = value.producer()
        if node is None or node.domain or value is not node.outputs[0]:
            return False
        if layer := self._layers.get(node):
            return self._take_source(layer, axis)
        constants = [at for at, each in enumerate(node.inputs) if constant_of(each) is not None]
        if node.op_type in _NORMS:
            own = _NORMS[node.op_type]
            gains = list(range(1, min(len(node.inputs), 3)))
            self._stream.constants += [(node, at, -1) for at in gains]
            return own in (axis, axis + (rank_of(value) or 0)) and set(gains) <= set(constants)
        if node.op_type == "Mul" and constants:
            # A scalar may be part of a formula that the compiler knows, such as GELU's half.
            self._stream.constants.append((node, constants[0], axis))
            gain = constant_of(node.inputs[constants[0]])
            return gain is not None and gain.size == self._channels
        if node.op_type in ("Add", "Sub"):
            self._stream.constants += [(node, at, axis) for at in constants]
            self._waiting += [(operand(node, at), axis) for at in (0, 1) if at not in constants]
            return True
        if not node.inputs or (rank := rank_of(operand(node, 0))) is None:
            return False
        before = [at for at in range(-rank, 0) if self._axis_after(node, at) == axis]
        self._waiting += [(operand(node, 0), at) for at in before]
        return len(before) == 1

    def _take_source(self, layer: Layer, axis: int) -> bool:
        node = layer.node
        own = _input_axis(layer) if layer.is_convolution else layer.output_axis
        if not has_rows(layer) or layer.shares_weights:
            return False
        self._stream.sources.append(layer)
        if node.op_type != "MatMul":
            self._stream.constants.append((node, 2, -1))
        has_plain_bias = node.op_type == "MatMul" or layer.bias_at is not None
        return (own, layer.channels) == (axis, self._channels) and has_plain_bias

    def _follow_reader(self, node: ir.Node, slot: int, axis: int) -> bool:
        if node.domain or node.graph is not next(iter(self._layers)).graph:
            return False
        if layer := self._layers.get(node):
            self._stream.readers.append(layer)
            is_input = slot == layer.input_slot and _input_axis(layer) == axis
            depth = layer.weights.shape[layer.depth_axis] * layer.groups
            fits = has_rows(layer) and depth == self._channels
            return is_input and fits and not layer.shares_weights
        if node.op_type == "Shape":
            return True
        after = axis if node.op_type in ("Add", "Sub") else None
        if slot == 0 and after is None:
            after = self._axis_after(node, axis)
        if after is not None:
            self._waiting.append((node.outputs[0], after))
        return after is not None

    def _axis_after(self, node: ir.Node, axis: int) -> int | None:
        """Where a node of one operand puts the channels, if it lets their factors through."""
        before, after = operand(node, 0).shape, node.outputs[0].shape
        if node.op_type in _POINTWISE:
            return axis
        if before is None or after is None:
            return None
        at = axis + len(before)
        if node.op_type in _POOLS:
            return axis if at == 1 else None
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm", range(len(before))[::-1])
            return list(order).index(at) - len(before)
        if node.op_type in ("Flatten", "Reshape", "Squeeze"):  # after a global pool
            is_vector = all(size == 1 for i, size in enumerate(before) if i not in (0, at))
            return -1 if at and is_vector and list(after)[1:] == [self._channels] else None
        if node.op_type == "ReduceMean":
            given = node.attributes.get_ints("axes", constant_of(optional_operand(node, 1)))
            reduced = np.arange(len(before)) if given is None else np.mod(given, len(before))
            dropped = int((reduced > at).sum()) if len(after) < len(before) else 0
            return axis + dropped if len(reduced) and at not in reduced else None
        return None
