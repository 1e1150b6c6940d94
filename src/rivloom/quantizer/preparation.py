"""Brings a float model into the form in which its layers can be found and quantized.

The result computes what the source does, and keeps its names and open dimensions.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from rivloom.errors import Error
from rivloom.frontends.exporters.export import MOST_BYTES
from rivloom.frontends.onnx.definitions import in_opset, with_definitions
from rivloom.frontends.onnx.reader import read_model, read_tensor, refusing
from rivloom.options import Bindings
from rivloom.quantizer.editing import Editor, remove_unused
from rivloom.quantizer.layers import (
    Layer,
    along,
    constant_of,
    find_layers,
    name_of,
    only_reader,
    optional_operand,
)

GROUP_OPSET = 21
"""The first with a scale for each block. Later ones only admit more types to the operators that
it has, so a model goes beyond it by a change of the number alone."""

_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "QGemm", "Integer", "MatMulNBits", "MatMulBnb")
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "BatchNormalization")
_LARGEST_INLINE = 1024
"""In elements. ONNX's own tools need to see only small constants, such as shapes."""


def prepare(
    source: Path | onnx.ModelProto, opset: int = GROUP_OPSET, bindings: Bindings | None = None
) -> ir.Model:
    """A model of at least this opset whose weights are initializers, with batch normalization
    folded into them. Each node has a name of its own."""
    where = str(source) if isinstance(source, Path) else "the model"
    with refusing(where):
        model = read_model(source)
        _require_float(model)
        _load_initializers(model.graph)
        model = with_definitions(model, bindings or Bindings())
        model = _converted(model, min(opset, GROUP_OPSET))
        LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        editor = Editor(model.graph)
        _name_nodes(editor)
        _fold_weights(model)
        for layer in find_layers(model):
            _require_finite(layer)
            _fold_factors(editor, layer)
            _fold_batch_norm(editor, layer)
        remove_unused(model.graph)
    return model


def _require_float(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if any(part in node.op_type for part in _QUANTIZED):
            raise Error(
                f"it is already quantized: it has a {node.op_type} node. "
                "Compile it as it is, without --precision, or start from the float model."
            )


def _load_initializers(graph: ir.Graph) -> None:
    """They stop being inputs, and the result will not depend on files beside the source."""
    inputs = [value for value in graph.inputs if value.const_value is None]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    values = [v for each in (graph, *graph.subgraphs()) for v in each.initializers.values()]
    size = sum(value.const_value.nbytes for value in values if value.const_value is not None)
    if size > MOST_BYTES:
        raise Error(f"it has {size:,} bytes of weights, and the quantizer takes 2 GiB")
    for value in values:
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            read_tensor(tensor)  # refuses a file that is missing, short or elsewhere
            value.const_value = ir.Tensor(np.array(tensor.numpy()), name=value.name)


def _converted(model: ir.Model, opset: int) -> ir.Model:
    """With shapes inferred. ONNX's tools copy the model, so the weights are lent out meanwhile."""
    graph = model.graph
    lent = {}
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.size > _LARGEST_INLINE:
            lent[name] = tensor
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            graph.inputs.append(graph.initializers.pop(name))
    proto = ir.serde.serialize_model(in_opset(model, opset))
    converted = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto))
    for value in [value for value in converted.graph.inputs if value.name in lent]:
        converted.graph.inputs.remove(value)
        value.const_value = lent[name_of(value)]
        converted.graph.register_initializer(value)
    # Inference gives names to the outputs' open dimensions, which are the user's to choose.
    for before, after in zip(graph.outputs, converted.graph.outputs, strict=True):
        after.shape = after.shape if before.shape is None else before.shape
    return converted


def _name_nodes(editor: Editor) -> None:
    seen = set()
    for node in editor.graph:
        name = node.name or name_of(node.outputs[0])
        node.name = editor.fresh(name) if name in seen else name
        seen.add(node.name)


def _fold_weights(model: ir.Model) -> None:
    """Computes the operands that depend on constants alone, such as transposed weights."""
    foldable: set[ir.Node] = set()
    for node in model.graph:
        known = all(
            value is None or value.const_value is not None or value.producer() in foldable
            for value in node.inputs
        )
        if known and _is_pure(node):
            foldable.add(node)
    needed: set[ir.Node] = set()
    for node in reversed(model.graph):
        is_bias = node.op_type == "Add" and any(n.op_type == "MatMul" for n in node.predecessors())
        if node in needed or node.op_type in _WITH_WEIGHTS or is_bias:
            needed.update(foldable.intersection(node.predecessors()))
    for node in [node for node in model.graph if node in needed]:
        values, arrays = list(node.outputs), _evaluated(node, model.opset_imports)
        for value, array in zip(values, arrays, strict=False):
            tensor = ir.Tensor(np.asarray(array, order="C"), name=value.name)
            folded = ir.val(value.name, const_value=tensor)
            value.replace_all_uses_with(folded)
            model.graph.register_initializer(folded)
        model.graph.remove(node, safe=True)


def _is_pure(node: ir.Node) -> bool:
    """Whether it turns tensors into the same inner tensors on every run."""
    has_body = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
    varies = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
    is_container = "Sequence" in node.op_type or "Optional" in node.op_type
    is_output = any(value.is_graph_output() for value in node.outputs)
    return not (node.domain or has_body or varies or is_container or is_output)


def _evaluated(node: ir.Node, opsets: dict[str, int]) -> list[Any]:
    operands = {name_of(value): constant_of(value) for value in node.inputs if value is not None}
    if node.op_type == "Identity":  # the usual case, which need not wait for the import
        return list(operands.values())
    from onnx.reference import ReferenceEvaluator

    return list(ReferenceEvaluator(ir.serde.serialize_node(node), opsets).run(None, operands))


def _require_finite(layer: Layer) -> None:
    if not np.isfinite(layer.weights).all():
        raise Error(f"the weights of {layer.name!r} are not all finite, so they have no scale")
    if layer.bias is not None and np.isnan(layer.bias).any():
        raise Error(f"the bias of {layer.name!r} holds a NaN")


def _fold_factors(editor: Editor, layer: Layer) -> None:
    """Gemm's `alpha` and `beta`."""
    node = layer.node
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        editor.set_constant(node, 1, layer.weights * alpha)
        del node.attributes["alpha"]
    bias = constant_of(optional_operand(node, 2))
    if (beta := node.attributes.get_float("beta", 1.0)) != 1 and layer.bias_at:
        if bias is not None:
            editor.set_constant(node, 2, bias * beta)
        del node.attributes["beta"]


def _fold_batch_norm(editor: Editor, layer: Layer) -> None:
    norm = only_reader(layer.output)
    if norm is None or norm.op_type != "BatchNormalization" or len(norm.outputs) > 1:
        return
    parameters = [each for each in map(constant_of, norm.inputs[1:]) if each is not None]
    is_matrix = layer.node.op_type == "Gemm" or len(layer.output.shape or ()) == 2
    if layer.bias_at is None or not (layer.is_convolution or is_matrix):
        return
    if [each.shape for each in parameters] != [(layer.channels,)] * 4:
        return
    gain, offset, mean, variance = (each.astype(np.float64) for each in parameters)
    factors = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    bias = 0 if layer.bias is None else layer.bias
    scaled = layer.weights * along(factors, layer.channel_axis, layer.weights.ndim)
    editor.set_constant(layer.node, layer.weight_slot, scaled)
    editor.set_constant(*layer.bias_at, (bias - mean) * factors + offset)
    result, name = layer.output, norm.outputs[0].name
    norm.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
    result.type, result.shape = norm.outputs[0].type, norm.outputs[0].shape
    editor.graph.remove(norm, safe=True)
    result.name = name
