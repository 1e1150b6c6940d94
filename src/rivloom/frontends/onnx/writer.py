"""Writes a graph of the primitives as standard ONNX, so that what rewrites ONNX serves any format.

A transpose is put off until a node needs its own order of axes. A channels-last model thus comes
out as exporters write one: channels-first from its first convolution to its last.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rivloom.errors import Error
from rivloom.expr import Array, Expr
from rivloom.frontends.onnx import writer_views as views
from rivloom.frontends.onnx.text import IR_VERSION, OPSET
from rivloom.frontends.onnx.writer_formulas import write_formula
from rivloom.frontends.onnx.writer_views import Sizes, sizes_of
from rivloom.graph import ops
from rivloom.graph.interpreter import compact
from rivloom.graph.ir import Graph, Model, Node, Value
from rivloom.graph.passes.dead_code import remove_dead_code
from rivloom.graph.passes.fold_batch_norm import fold_batch_norm
from rivloom.graph.passes.fold_padding import fold_padding
from rivloom.graph.passes.recover_gelu import recover_gelu

_QUANTIZED = "the model is quantized already. Start from the float one."
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_REDUCTIONS |= {"and": "ReduceMin", "or": "ReduceMax"}


def write_onnx(model: Model) -> onnx.ModelProto:
    """The ports keep their names and layouts. Raises `Error` for a node that ONNX cannot state."""
    if dims := model.dims + model.computed_dims:
        raise Error(
            f"dimension {dims[0]} is open. Only fixed shapes convert to ONNX: give it a size."
        )
    if model.scales:
        raise Error(_QUANTIZED)
    if model.carries:
        raise Error(
            "it has variables, which ONNX cannot state. Quantize it with its own converter."
        )
    graph = recover_gelu(fold_batch_norm(fold_padding(remove_dead_code(model.graph))))
    writer = _Writer(graph, model.output_names)
    writer.write(graph)
    for name, value in zip(model.output_names, graph.outputs, strict=True):
        writer.publish(value, name)
    inputs = [_port(value.name, value) for value in graph.inputs]
    outputs = list(map(_port, model.output_names, graph.outputs))
    return helper.make_model(
        helper.make_graph(writer.nodes, "model", inputs, outputs, writer.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )


def _port(name: str, value: Value) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(value.dtype.numpy)
    return helper.make_tensor_value_info(name, element, sizes_of(value.shape))


def _integers(values: Sequence[int]) -> Array:
    return np.array(values, np.int64)


def _in_order(value: Value) -> Sizes:
    return tuple(range(value.rank))


@dataclass(frozen=True)
class _Tensor:
    """The ONNX tensor that holds a value."""

    name: str
    order: Sizes
    """Which of the value's axes each of the tensor's is."""
    shape: Sizes
    """In the value's order, with 1 along an axis that is yet to be broadcast."""


class _Writer:
    def __init__(self, graph: Graph, output_names: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._held = {x: _Tensor(x.name, _in_order(x), sizes_of(x.shape)) for x in graph.inputs}
        self._ports = {*output_names, *(value.name for value in graph.inputs)}
        self._tensor_names, self._node_names = set(self._ports), set[str]()
        self._written: dict[str, str] = {}
        self._source = "node"

    def write(self, graph: Graph) -> None:
        readers = {x: node for node in graph.nodes for x in node.inputs if graph.uses[x] == 1}
        for node in graph.nodes:
            if node.outputs[0] in self._held:
                continue
            self._source = node.sources[0] if node.sources else self._source
            try:
                self._write_node(node, readers.get(node.outputs[0]))
            except Error as error:
                raise Error(f"node {self._source!r} cannot be converted to ONNX: {error}") from None

    def publish(self, value: Value, name: str) -> None:
        """Make `value` the tensor of this name."""
        held = self._read(value)
        if isinstance(held, str) and held == name:
            return
        computed = {node.output[0] for node in self.nodes} - self._ports
        if not isinstance(held, str) or held not in computed:
            self._written.clear()
            held = self._emit("Identity", held)
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [name if each == held else each for each in names]
        for known, tensor in self._held.items():
            if tensor.name == held:
                self._held[known] = _Tensor(name, tensor.order, tensor.shape)
        self._written.clear()

    def _emit(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        key = repr((operator, names, attributes))
        if key not in self._written:
            # A deferred move leaves the source's name to the node that needed it.
            suffix = "/layout" if operator in ("Transpose", "Expand") else ""
            name = fresh_name(self._source + suffix, self._node_names)
            self._written[key] = result = fresh_name(f"{name}/{operator}", self._tensor_names)
            self.nodes.append(helper.make_node(operator, names, [result], name, **attributes))
        return self._written[key]

    def _constant(self, data: Array) -> str:
        name = fresh_name(f"{self._source}/constant", self._tensor_names)
        self.constants.append(numpy_helper.from_array(np.array(data, order="C"), name))
        return name

    def _read(self, value: Value, order: Sizes | None = None, whole: bool = True) -> str | Array:
        """With its axes in `order`. Unless it is to be `whole`, its reader broadcasts it."""
        order = _in_order(value) if order is None else order
        if value.data is not None:
            return (value.data if whole else compact(value.data)).transpose(order)
        held = self._held[value]
        name, sizes = held.name, sizes_of(value.shape)
        if held.order != order:
            name = self._emit("Transpose", name, perm=[held.order.index(axis) for axis in order])
        if whole and held.shape != sizes:
            name = self._emit("Expand", name, _integers([sizes[axis] for axis in order]))
        return name

    def _order_of(self, node: Node) -> Sizes:
        """The order of axes in which the node's largest input is at hand."""
        held = [self._held[x] for x in node.inputs if x.data is None]
        return max(held, key=lambda x: prod(x.shape)).order if held else _in_order(node.output)

    def _hold(self, value: Value, name: str, order: Sizes | None = None) -> None:
        self._held[value] = _Tensor(name, order or _in_order(value), sizes_of(value.shape))

    def _write_node(self, node: Node, only_reader: Node | None) -> None:
        match op := node.op:
            case ops.View():
                self._write_view(op, node)
            case ops.Elementwise():
                self._write_elementwise(op, node)
            case ops.Conv() | ops.MatMul() if any(not x.dtype.is_float for x in node.inputs):
                raise Error(_QUANTIZED)
            case ops.Conv():
                self._write_conv(op, node, only_reader)
            case ops.Pool(combine="max" | "add") | ops.Reduce():
                self._write_reduction(op, node, only_reader)
            case ops.Pad() | ops.Concat() | ops.Composite(name="softmax"):
                order = self._order_of(node)
                self._hold(node.output, self._along_axes(node, order), order)
            case _:
                self._hold(node.outputs[0], self._in_own_order(node))

    def _write_view(self, op: ops.View, node: Node) -> None:
        (x,) = node.inputs
        match moves := views.moves_of(op, x.shape):
            case [views.Transpose(permutation)] if x.data is None:
                held = self._held[x]
                order = tuple(permutation.index(axis) for axis in held.order)
                shape = tuple(held.shape[axis] for axis in permutation)
                self._held[node.output] = _Tensor(held.name, order, shape)
                return
        name = self._read(x)
        for move in moves:
            match move:
                case views.Slice(axis, kept):
                    stop = kept.stop if kept.stop >= 0 else np.iinfo(np.int64).min
                    bounds = (_integers([n]) for n in (kept.start, stop, axis, kept.step))
                    name = self._emit("Slice", name, *bounds)
                case views.Take(axis, positions):
                    name = self._emit("Gather", name, positions, axis=axis)
                case views.Transpose(permutation):
                    name = self._emit("Transpose", name, perm=permutation)
                case views.Reshape(shape):
                    name = self._emit("Reshape", name, _integers(shape), allowzero=int(0 in shape))
        self._held[node.output] = _Tensor(
            self._named(name), _in_order(node.output), views.moved_shape(op)
        )

    def _named(self, tensor: str | Array) -> str:
        return tensor if isinstance(tensor, str) else self._constant(tensor)

    def _write_elementwise(self, op: ops.Elementwise, node: Node) -> None:
        order, tensors = self._order_of(node), dict[Expr, str]()
        mesh = views.positions_in(op.shape)
        constants = {axis: grid.transpose(order) for axis, grid in mesh.items()}
        shapes = [grid.shape for axis, grid in mesh.items() if axis in op.expr.variables]
        for position, x in enumerate(node.inputs):
            if (argument := ops.argument(position, x.dtype)) not in op.expr.variables:
                continue
            if isinstance(read := self._read(x, order, whole=False), str):
                tensors[argument] = read
                shapes.append(self._held[x].shape)
            else:
                constants[argument] = read
                shapes.append(read.transpose(np.argsort(order)).shape)
        result = write_formula(self._emit, op.expr, tensors, constants)
        shape = np.broadcast_shapes((1,) * len(order), *shapes)
        self._held[node.output] = _Tensor(self._named(result), order, shape)

    def _write_conv(self, op: ops.Conv, node: Node, only_reader: Node | None) -> None:
        inputs, result = [self._read(x) for x in node.inputs], node.output
        if only_reader and (bias := _bias_in(only_reader)) is not None:
            inputs, result = [*inputs, bias], only_reader.output
        self._hold(result, self._emit("Conv", *inputs, group=op.groups, **_sliding(op.windows)))

    def _write_reduction(
        self, op: ops.Pool | ops.Reduce, node: Node, only_reader: Node | None
    ) -> None:
        (x,) = node.inputs
        if isinstance(op, ops.Pool):
            terms = prod(window.size for window in op.windows)
        else:
            terms = prod(sizes_of(x.shape)[axis] for axis in op.axes)
        mean = only_reader if op.combine == "add" and _divides(only_reader, terms) else None
        order = self._order_of(node) if isinstance(op, ops.Reduce) else _in_order(x)
        if isinstance(op, ops.Reduce):
            axes = _integers(sorted(order.index(axis) for axis in op.axes))
            operator = "ReduceMean" if mean else _REDUCTIONS[op.combine]
            name = self._emit(operator, self._read(x, order), axes, noop_with_empty_axes=1)
        elif op.combine == "max":
            name = self._emit("MaxPool", self._read(x), **_sliding(op.windows))
        elif x.dtype.is_float:
            sliding = _sliding(op.windows)
            name = self._emit("AveragePool", self._read(x), count_include_pad=1, **sliding)
            name = name if mean else self._emit("Mul", name, np.array(terms, x.dtype.numpy))
        else:
            raise Error(_QUANTIZED)
        self._hold((mean or node).output, name, order)

    def _along_axes(self, node: Node, order: Sizes) -> str:
        inputs = [self._read(x, order) for x in node.inputs]
        match op := node.op:
            case ops.Pad():
                widths = [side[axis] for side in (op.before, op.after) for axis in order]
                fill = np.array(op.fill.value, op.fill.dtype.numpy)
                return self._emit("Pad", *inputs, _integers(widths), fill)
            case ops.Concat():
                return self._emit("Concat", *inputs, axis=order.index(op.axis))
        assert isinstance(op, ops.Composite)
        return self._emit("Softmax", *inputs, axis=order.index(op.axes[0]))

    def _in_own_order(self, node: Node) -> str:
        match op := node.op:
            case ops.MatMul():
                left, right = node.inputs
                matrices = self._read(right)
                if right.data is not None and prod(compact(right.data).shape[:-2]) == 1:
                    matrices = right.data[(0,) * (right.rank - 2)]
                return self._emit("MatMul", self._read(left), matrices)
            case ops.Gather():
                data, indices = map(self._read, node.inputs)
                if node.inputs[1].dtype.bits < 32:
                    indices = self._emit("Cast", indices, to=onnx.TensorProto.INT32)
                return self._emit("Gather", data, indices, axis=op.axis)
            case ops.Scan(combine="add"):
                return self._emit("CumSum", self._read(node.inputs[0]), np.array(op.axis, np.int64))
        what = op.name if isinstance(op, ops.Composite) else type(op).__name__.lower()
        raise Error(f"the conversion has no form for its {what}. Export the model as ONNX instead.")


def fresh_name(stem: str, taken: set[str]) -> str:
    """It is added to those that are taken."""
    name = next(x for n in count() if (x := f"{stem}_{n}" if n else stem) not in taken)
    taken.add(name)
    return name


def _sliding(windows: Sequence[ops.Window]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [window.size for window in windows],
        "strides": [window.stride for window in windows],
        "dilations": [window.dilation for window in windows],
        "pads": [window.before for window in windows] + [window.after for window in windows],
    }


def _bias_in(node: Node) -> Array | None:
    """What the node adds to each channel of its first input, if that is all it does."""
    if not isinstance(node.op, ops.Elementwise) or len(node.inputs) != 2:
        return None
    addend, dtype = node.inputs[1].data, node.output.dtype
    if addend is None or node.op.expr is not ops.argument(0, dtype) + ops.argument(1, dtype):
        return None
    stored = compact(addend)
    return stored.ravel() if stored.size == stored.shape[1] == addend.shape[1] else None


def _divides(node: Node | None, divisor: int) -> bool:
    if node is None or not isinstance(node.op, ops.Elementwise) or not node.output.dtype.is_float:
        return False
    x = ops.argument(0, node.output.dtype)
    return len(node.inputs) == 1 and node.op.expr in (x / divisor, x * (1 / divisor))
