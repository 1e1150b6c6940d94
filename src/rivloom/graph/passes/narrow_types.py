"""Replaces the element types that a target cannot compute in by their codes.

Nodes that only move elements then move codes, and the others decode, compute in 32 bits and encode.
Inside the program a code takes at least a byte. Inputs and outputs are packed as ONNX packs them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from rivloom.expr import DType, Expr, bitcast, cast, ceildiv, const, maximum, minimum, select, walk
from rivloom.expr.build import rebuild
from rivloom.expr.dtypes import I32, U8
from rivloom.expr.formats import code_type, decode, encode, working_type
from rivloom.expr.node import node as expression
from rivloom.graph import ops, views
from rivloom.graph.builder import constant
from rivloom.graph.fused import Decode
from rivloom.graph.ir import Graph, Node, Op, TensorType, Value, axes_of

_MOVES = (ops.View, ops.Concat, ops.Gather, ops.Pad, ops.If, ops.Loop)


def replace_narrow_types(graph: Graph, narrow: Collection[DType]) -> Graph:
    """For a whole model, nested bodies included. Composites must have been expanded."""
    if not any(dtype in narrow for dtype in _types_in(graph)):
        return graph
    rewriter = _Rewriter(narrow)
    inputs = tuple(rewriter.unpack(value) for value in graph.inputs)
    for node in graph.nodes:
        rewriter.node(node)
    outputs = tuple(rewriter.pack(value) for value in graph.outputs)
    return Graph(inputs, tuple(rewriter.nodes), outputs)


def _types_in(graph: Graph) -> set[DType]:
    found = {value.dtype for value in graph.inputs + graph.outputs}
    for node in graph.walk():
        found.update(value.dtype for value in node.inputs + node.outputs)
        if isinstance(node.op, ops.Elementwise):
            found.update(part.dtype for part in walk(node.op.expr))
        elif isinstance(node.op, Decode):
            found.update(part.dtype for part in walk(node.op.formula.element))
    return found


class _Rewriter:
    def __init__(self, narrow: Collection[DType]) -> None:
        self.nodes: list[Node] = []
        self._narrow = narrow
        self._codes: dict[Value, Value] = {}
        self._sources: tuple[str, ...] = ()

    def _coded(self, value: Value) -> Value:
        if value.dtype not in self._narrow:
            return value
        if value not in self._codes:
            dtype = code_type(value.dtype)
            fresh = Value(value.name, TensorType(dtype, value.shape))
            self._codes[value] = (
                fresh if value.data is None else constant(value.data.view(dtype.numpy))
            )
        return self._codes[value]

    def _add(self, op: Op, *inputs: Value, output: Value | None = None) -> Value:
        output = output or Value("", op.infer(*(value.type for value in inputs))[0])
        self.nodes.append(Node(op, inputs, (output,), self._sources))
        return output

    def _map(
        self, function: Callable[[Expr], Expr], x: Value, output: Value | None = None
    ) -> Value:
        return self._add(
            ops.Elementwise(function(ops.argument(0, x.dtype)), x.shape), x, output=output
        )

    def unpack(self, value: Value) -> Value:
        """The input that takes the place of one of the model's."""
        bits, size = value.dtype.bits, value.type.size
        if bits >= 8:
            return self._coded(value)
        packed, per_byte = Value("", TensorType(U8, (value.type.bytes,))), 8 // bits
        rows = (value.type.bytes, per_byte)
        repeated = self._add(ops.View(rows, axes_of(rows)[:1]), packed)
        shift = cast(axes_of(rows)[1] * bits, U8)
        codes = self._map(lambda byte: byte >> shift & (1 << bits) - 1, repeated)
        (position,) = axes_of((size,))
        flat = self._add(ops.View((size,), (position // per_byte, position % per_byte)), codes)
        self._add(views.reshape((size,), value.shape), flat, output=self._coded(value))
        return packed

    def pack(self, value: Value) -> Value:
        bits, size = value.dtype.bits, value.type.size
        if bits >= 8:
            return self._coded(value)
        per_byte, self._sources = 8 // bits, ()
        flat = self._add(views.reshape(value.shape, (size,)), self._coded(value))
        padded = self._add(ops.Pad((0,), (per_byte - 1,), const(0, U8)), flat)
        rows = (ceildiv(size, per_byte), per_byte)
        byte, part = axes_of(rows)
        codes = self._add(ops.View(rows, (byte * per_byte + part,)), padded)
        shifted = self._map(lambda code: code << cast(part * bits, U8), codes)
        return self._add(ops.Reduce("or", (1,)), shifted)

    def _body(self, graph: Graph) -> Graph:
        inner = _Rewriter(self._narrow)
        for node in graph.nodes:
            inner.node(node)
        inputs, outputs = (tuple(map(inner._coded, side)) for side in (graph.inputs, graph.outputs))
        return Graph(inputs, tuple(inner.nodes), outputs)

    def node(self, node: Node) -> None:
        op, self._sources = node.op, node.sources
        inputs, outputs = (tuple(map(self._coded, side)) for side in (node.inputs, node.outputs))
        if isinstance(op, ops.Elementwise):
            op = replace(op, expr=self._expression(op.expr))
        elif isinstance(op, ops.Pad):
            op = replace(op, fill=self._expression(op.fill))
        elif isinstance(op, Decode):
            op = Decode(replace(op.formula, element=self._expression(op.formula.element)))
        elif isinstance(op, ops.Product) and op.dot:
            pass  # it multiplies codes
        elif op.bodies:
            op = op.with_bodies(*map(self._body, op.bodies))
        elif not isinstance(op, _MOVES) and (inputs, outputs) != (node.inputs, node.outputs):
            self._in_working_types(node)
            return
        self.nodes.append(Node(op, inputs, outputs, node.sources))

    def _in_working_types(self, node: Node) -> None:
        def decoded(value: Value) -> Value:
            if value.dtype not in self._narrow:
                return value
            return self._map(lambda code: decode(code, value.dtype), self._coded(value))

        op, dtype = node.op, node.output.dtype
        if isinstance(op, ops.Conv | ops.MatMul) and dtype in self._narrow:
            op = replace(op, accumulator=working_type(dtype))
        if dtype in self._narrow:
            result = self._add(op, *map(decoded, node.inputs))
            self._map(lambda number: encode(number, dtype), result, self._coded(node.output))
        else:
            self._add(op, *map(decoded, node.inputs), output=node.output)

    def _expression(self, root: Expr) -> Expr:
        """In the result, each part of a narrow type is its code."""
        parts: dict[Expr, Expr] = {}
        for part in walk(root):
            parts[part] = self._part(part, tuple(parts[arg] for arg in part.args))
        return parts[root]

    def _part(self, part: Expr, args: tuple[Expr, ...]) -> Expr:
        dtype, is_narrow = part.dtype, part.dtype in self._narrow
        if not is_narrow and all(arg.dtype not in self._narrow for arg in part.args):
            return rebuild(part, args)
        held = code_type(dtype) if is_narrow else dtype
        match part.op:
            case "const":
                return const(dtype.numpy.type(part.value).view(held.numpy).item(), held)
            case "var":
                return expression("var", held, value=part.value)
            case "select":
                return select(*args)
            case "bitcast":
                return bitcast(args[0], held)
        numbers = tuple(
            decode(new, old.dtype) if old.dtype in self._narrow else new
            for new, old in zip(args, part.args, strict=True)
        )
        result = rebuild(expression(part.op, working_type(dtype) if is_narrow else dtype), numbers)
        if is_narrow and result.dtype is I32 and numbers[0].dtype.is_float:
            result = minimum(maximum(result, dtype.limits[0]), dtype.limits[1])
        return encode(result, dtype) if is_narrow else result
