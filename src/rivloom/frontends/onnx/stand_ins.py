"""Equivalents for what onnxruntime cannot compute, or computes differently from host to host."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from rivloom.frontends.onnx.text import nodes_in

_BYTE_PRODUCTS = {
    "ConvInteger": (2, 1, 3),
    "DynamicQuantizeMatMul": (0, 1, 3),
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "QGemm": (2, 3, 5),
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
}
"""Which inputs are the first operand's zero point, the second operand, and its zero point."""


def needs_stand_ins(model: onnx.ModelProto) -> bool:
    has_fp4 = any(each.data_type == DataType.FLOAT4E2M1 for each in model.graph.initializer)
    return has_fp4 or any(node.op_type in _BYTE_PRODUCTS for node in nodes_in(model))


def put_stand_ins(graph: ir.Graph) -> None:
    _widen_fp4(graph)
    for number, node in enumerate(list(graph.all_nodes())):
        if node.op_type in _BYTE_PRODUCTS:
            _avoid_saturation(node, f"rivloom.unsigned.{number}")


def _widen_fp4(graph: ir.Graph) -> None:
    """onnxruntime cannot dequantize fp4 on a CPU, but it can fp8, which holds every such value."""
    for value in graph.initializers.values():
        tensor, readers = value.const_value, {node.op_type for node in value.consumers()}
        if tensor is None or readers != {"DequantizeLinear"}:
            continue
        if tensor.dtype == DataType.FLOAT4E2M1:
            wide = tensor.numpy().astype("float32").astype(ml_dtypes.float8_e4m3fn)
            value.const_value = ir.Tensor(wide, name=value.name)
            value.dtype = DataType.FLOAT8E4M3FN


def _avoid_saturation(node: ir.Node, stem: str) -> None:
    """On x86 without VNNI, pairs of uint8 by int8 products saturate at 16 bits. Those of two uint8
    operands do not, so 128 is added to the second and to its zero point."""
    own_zero, other, other_zero = _BYTE_PRODUCTS[node.op_type]
    inputs = dict(enumerate(node.inputs))
    is_unsigned = node.op_type == "DynamicQuantizeMatMul" or any(
        _type_of(inputs.get(at)) == DataType.UINT8 for at in (0, own_zero)
    )
    if not is_unsigned or DataType.INT8 not in map(_type_of, map(inputs.get, (other, other_zero))):
        return
    added: list[ir.Node] = []

    def add(op: str, *operands: ir.Value, **attributes: ir.TensorProtocol | int) -> ir.Value:
        added.append(ir.node(op, operands, attributes))
        added[-1].outputs[0].name = f"{stem}.{len(added)}"
        return added[-1].outputs[0]

    offset = add("Constant", value=ir.Tensor(np.array(128, np.int32)))
    node.resize_inputs(max(len(node.inputs), other_zero + 1))
    for at in (other, other_zero):
        signed = inputs.get(at)
        wide = add("Add", add("Cast", signed, to=int(DataType.INT32)), offset) if signed else offset
        node.replace_input_with(at, add("Cast", wide, to=int(DataType.UINT8)))
    node.prepend(added)


def _type_of(value: ir.Value | None) -> DataType | None:
    """As far as it can be told without inference."""
    if value is None:
        return None
    if (producer := value.producer()) and producer.op_type == "DynamicQuantizeLinear":
        return DataType.UINT8
    tensor = ir.convenience.get_const_tensor(value)
    return value.dtype if tensor is None else tensor.dtype
