"""Writes a plan into a prepared model as standard ONNX, in the forms that the compiler packs."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from rivloom.frontends.onnx.operators.arithmetic import PARTIAL_SUMS
from rivloom.quantizer.editing import Editor, remove_unused, set_input
from rivloom.quantizer.formats import FORMATS
from rivloom.quantizer.layers import Layer, find_layers, name_of
from rivloom.quantizer.plan import Activation, Plan, QuantizedLayer, Weights
from rivloom.quantizer.preparation import GROUP_OPSET

_LARGEST_BIAS = 1 << 30
"""In steps of the sum. It leaves the products half of the accumulator."""


def write_model(prepared: ir.Model, plan: Plan) -> onnx.ModelProto:
    """The prepared model is left as it is."""
    model = prepared.clone()
    _raise_opset(model, plan)
    writer = _Writer(model.graph)
    layers = [layer for layer in find_layers(model) if layer.name in plan.layers]
    for value in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs)):
        if value.name in plan.tensors:
            writer.round_for_all(value, plan.tensors[name_of(value)])
    for layer in layers:
        writer.write_layer(layer, plan.layers[layer.name])
    remove_unused(model.graph)
    model.graph.sort()
    return ir.serde.serialize_model(model)


def _raise_opset(model: ir.Model, plan: Plan) -> None:
    weights = [layer.weights for layer in plan.layers.values() if layer.weights]
    inputs = [layer.input for layer in plan.layers.values() if layer.input]
    needs = [each.format.opset for each in weights]
    needs += [each.format.opset for each in (*inputs, *plan.tensors.values())]
    needs += [GROUP_OPSET for each in weights if each.multipliers is not None]
    own, needed = model.opset_imports[""], max(needs, default=0)
    if own < min(needed, GROUP_OPSET):
        raise ValueError(f"the plan needs opset {needed}, but the model was prepared for {own}")
    model.opset_imports[""] = max(own, needed)
    imports = [onnx.helper.make_opsetid("", model.opset_imports[""])]
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(imports))


class _Writer(Editor):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self._rounded: dict[tuple[ir.Value, Activation], ir.Value] = {}
        self._stored: dict[Weights, ir.Value] = {}

    def round_for_all(self, value: ir.Value, activation: Activation) -> None:
        uses = [use for use in value.uses() if use.node.graph is self.graph]
        for node, slot in uses:
            node.replace_input_with(slot, self._round(node, value, activation))

    def write_layer(self, layer: Layer, planned: QuantizedLayer) -> None:
        node, weights, input = layer.node, planned.weights, planned.input
        if input is not None:
            set_input(node, layer.input_slot, self._round(node, layer.input, input, layer))
        self._write_bias(layer, planned)
        if weights is None:
            return
        if weights not in self._stored:
            self._stored[weights] = self._store(layer, weights)
        value = self._stored[weights]
        in_halves = input is not None and input.format is FORMATS["fp16"]
        if input is not None and in_halves and weights.format is not input.format:
            value = self._round(node, value, input)  # the kernel multiplies in f16
        set_input(node, layer.weight_slot, value)
        if planned.half_sums and in_halves:
            node.metadata_props[PARTIAL_SUMS] = "f16"

    def _round(
        self, at: ir.Node, value: ir.Value, activation: Activation, layer: Layer | None = None
    ) -> ir.Value:
        """Readers that round a tensor alike share the nodes."""
        if (value, activation) not in self._rounded:
            if activation.format.kind == "sign":
                rounded = self._signs(at, value, activation, layer)
            else:
                rounded = self._pair(at, value, activation)
            self._rounded[value, activation] = self._rounded[rounded, activation] = rounded
        return self._rounded[value, activation]

    def _pair(self, at: ir.Node, value: ir.Value, activation: Activation) -> ir.Value:
        name, type = name_of(value), activation.format.activation_type
        assert type is not None
        if activation.format.kind == "cast":
            narrow = self.node(at, "Cast", [value], f"{name}_narrow", to=int(type))
            return self.node(at, "Cast", [narrow], f"{name}_rounded", to=int(DataType.FLOAT))
        scale = self.constant(f"{name}_scale", activation.scale)
        # Given a zero point, onnxruntime's optimizer drops a Relu before fp8, and fails on a Clip
        # before 4 bits.
        operands, attributes = [scale], {"output_dtype": int(type)}
        if activation.zero_point or type == DataType.UINT8:
            type, shift = (DataType.INT8, 128) if activation.is_signed else (type, 0)
            zero = self.constant(f"{name}_zero_point", activation.zero_point - shift, type)
            operands, attributes = [scale, zero], {}
        codes = self.node(
            at, "QuantizeLinear", [value, *operands], f"{name}_quantized", **attributes
        )
        return self.node(at, "DequantizeLinear", [codes, *operands], f"{name}_rounded")

    def _signs(
        self, at: ir.Node, value: ir.Value, activation: Activation, layer: Layer | None
    ) -> ir.Value:
        name, levels = name_of(value), np.asarray(activation.threshold)
        if levels.ndim:
            assert layer is not None
            levels = layer.along_input(levels)
        threshold = self.constant(f"{name}_threshold", levels)
        above = self.node(at, "GreaterOrEqual", [value, threshold], f"{name}_above")
        # onnxruntime has no Where for int8.
        sides = [self.constant(f"{name}_sign", sign, DataType.INT32) for sign in (1, -1)]
        signs = self.node(at, "Where", [above, *sides], f"{name}_signs")
        codes = self.node(at, "Cast", [signs], f"{name}_quantized", to=int(DataType.INT8))
        scale = self.constant(f"{name}_scale", activation.scale)
        return self.node(at, "DequantizeLinear", [codes, scale], f"{name}_rounded")

    def _store(self, layer: Layer, weights: Weights) -> ir.Value:
        at, name, type = layer.node, name_of(layer.weight_value), weights.format.weight_type
        codes = self.constant(f"{name}_quantized", weights.codes, type)
        if weights.scale is None:
            return self.node(at, "Cast", [codes], f"{name}_rounded", to=int(DataType.FLOAT))
        operands = [codes, self.constant(f"{name}_scale", weights.scale)]
        attributes = {"axis": layer.channel_axis} if np.ndim(weights.scale) else {}
        if weights.multipliers is not None:
            counts = self.constant(f"{name}_multipliers", weights.multipliers, DataType.UINT8)
            operands[1] = self.node(
                at, "DequantizeLinear", [counts, operands[1]], f"{name}_scales", **attributes
            )
            attributes = {"axis": layer.depth_axis, "block_size": weights.group_size}
        elif weights.zero_point is not None:
            operands.append(self.constant(f"{name}_zero_point", weights.zero_point, type))
        elif type == DataType.INT8:  # onnxruntime's `x64quantprecision` cannot do without one
            operands.append(self.constant(f"{name}_zero_point", np.zeros_like(weights.scale), type))
        return self.node(at, "DequantizeLinear", operands, f"{name}_rounded", **attributes)

    def _write_bias(self, layer: Layer, planned: QuantizedLayer) -> None:
        bias = layer.bias if planned.bias is None else planned.bias
        if bias is None:
            return
        assert layer.bias_at is not None
        step = sum_step(planned)
        if step is None or not (np.abs(bias) < step * _LARGEST_BIAS).all():
            if planned.bias is not None:
                self.set_constant(*layer.bias_at, bias)
            return
        (node, slot), name = layer.bias_at, f"{layer.name}_bias"
        counts = np.rint(bias.astype(np.float64) / step)
        codes = self.constant(f"{name}_quantized", counts, DataType.INT32)
        operands = [codes, self.constant(f"{name}_scale", step)]
        set_input(node, slot, self.node(node, "DequantizeLinear", operands, name, axis=0))


def sum_step(planned: QuantizedLayer) -> np.ndarray | None:
    """What one count of the layer's sum stands for, if it sums products of bytes as integers."""
    weights, input = planned.weights, planned.input
    if weights is None or weights.scale is None or input is None:
        return None
    is_whole = weights.format.kind == "integer" or weights.multipliers is not None
    if input.format is not FORMATS["int8"] or not is_whole:
        return None
    return np.asarray(np.float32(input.scale) * np.asarray(weights.scale, np.float32))
