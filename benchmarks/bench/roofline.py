"""The fewest cycles that a model could take, counted from its ONNX graph by no compiler."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx

from rivloom.targets import Target
from rivloom.targets.peak import peak_macs

_LONGEST_SHAPE = 64


@dataclass(frozen=True)
class Work:
    macs: int
    """Of the direct algorithm, in Conv, Gemm and MatMul."""
    compulsory_bytes: int
    """The inputs, the outputs and the weights, each once. Of a table, only the rows looked up."""

    def least_cycles(self, target: Target) -> float:
        bandwidth = target.memory_of("data").bandwidth
        return max(self.macs / peak_macs(target), self.compulsory_bytes / bandwidth)


def work_of(model: onnx.ModelProto) -> Work:
    """Leaves `model` without its large weights' values, which shape inference would only copy."""
    for weights in model.graph.initializer:
        if math.prod(weights.dims) > _LONGEST_SHAPE:
            weights.ClearField("raw_data")
    graph = onnx.shape_inference.infer_shapes(model).graph
    tensors = {
        at.name: (
            at.type.tensor_type.elem_type,
            [d.dim_value for d in at.type.tensor_type.shape.dim],
        )
        for at in (*graph.input, *graph.output, *graph.value_info)
    } | {at.name: (at.data_type, list(at.dims)) for at in graph.initializer}
    shapes = {name: shape for name, (_, shape) in tensors.items()}

    def size(name: str) -> int:
        return (
            math.prod(shapes[name])
            * onnx.helper.tensor_dtype_to_np_dtype(tensors[name][0]).itemsize
        )

    moved = {at.name: size(at.name) for at in (*graph.input, *graph.output, *graph.initializer)}
    for node in graph.node:
        if node.op_type == "Gather" and node.input[0] in {at.name for at in graph.initializer}:
            moved[node.input[0]] = min(size(node.input[0]), size(node.output[0]))
    return Work(sum(_macs(node, shapes) for node in graph.node), sum(moved.values()))


def _macs(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    match node.op_type:
        case "Conv":
            depth = math.prod(shapes[node.input[1]][1:])
        case "MatMul":
            depth = shapes[node.input[0]][-1]
        case "Gemm":
            depth = math.prod(shapes[node.input[0]]) // shapes[node.output[0]][0]
        case _:
            return 0
    return depth * math.prod(shapes[node.output[0]])
