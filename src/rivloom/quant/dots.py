"""Gives integer products to the target's dot-product or matrix instructions.

Those take whole rows of raw bytes, so the depth is filled up with zeros, and an input's zero point
moves from the inner loop into the padding and the bias.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rivloom.expr import Array, const, greatest
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import I32
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.fused import Decode
from rivloom.graph.interpreter import tabulate
from rivloom.graph.ir import Graph, Node, Value
from rivloom.graph.passes.place_widenings import is_widening
from rivloom.graph.rewrite import Rebuilder
from rivloom.quant.integer import weight_sums
from rivloom.quant.machine import Machine


def use_dot_products(graph: Graph, machine: Machine) -> Graph:
    if not any(map(is_integer_product, graph.nodes)) or not machine.dots:
        return graph
    return _Rewriter(graph, machine.dots).rebuilt()


def dot_product(
    builder: GraphBuilder, op: ops.Conv | ops.MatMul, dot: Dot, x: Value, weights: Value
) -> Value:
    axes = (1, 1) if isinstance(op, ops.Conv) else (x.rank - 1, x.rank - 2)
    if missing := -greatest(weights.shape[axes[1]]) % dot.depth:
        before = [0] * x.rank
        afters = [[missing * (at == axis) for at in range(x.rank)] for axis in axes]
        x = _padded(builder, x, before, afters[0], 0)
        weights = _padded(builder, weights, before, afters[1], 0)
    return builder.apply(replace(op, dot=dot, partial_sums=None, filler=missing), x, weights)


def _padded(
    builder: GraphBuilder, x: Value, before: Sequence[int], after: Sequence[int], fill: int
) -> Value:
    return builder.apply(ops.Pad(tuple(before), tuple(after), const(fill, x.dtype)), x)


def is_integer_product(node: Node) -> bool:
    op = node.op
    return isinstance(op, ops.Conv | ops.MatMul) and op.accumulator is I32 and op.dot is None


def stored_behind(value: Value, graph: Graph) -> tuple[Value, int]:
    """The bytes behind a widened tensor, and their zero point."""
    node = graph.producers.get(value)
    if node and isinstance(node.op, ops.Elementwise) and len(node.inputs) == 1:
        element = node.op.expr
        if is_widening(element) and (element.op == "cast" or element.args[1].op == "const"):
            zero = 0 if element.op == "cast" else element.args[1].value
            if node.inputs[0].dtype.wrap(zero) == zero:
                return node.inputs[0], zero
    return value, 0


class _Rewriter(Rebuilder):
    def __init__(self, graph: Graph, dots: Sequence[Dot]) -> None:
        super().__init__(graph)
        self._dots = {(dot.left, dot.right): dot for dot in reversed(dots)}

    def rewrite(self, node: Node) -> Sequence[Value]:
        op = node.op
        if not isinstance(op, ops.Conv | ops.MatMul) or not is_integer_product(node) or op.in_rows:
            return super().rewrite(node)
        (x, zero), weights = stored_behind(node.inputs[0], self.graph), node.inputs[1]
        dot = self._dots.get((x.dtype, weights.dtype))
        if dot is None or not self._suits(op, weights, dot):
            return super().rewrite(node)
        builder, x = self.builder, self[x]
        if zero and isinstance(op, ops.Conv):
            before, after = (
                [0, 0, *(getattr(w, end) for w in op.windows)] for end in ("before", "after")
            )
            x = _padded(builder, x, before, after, zero) if any(before + after) else x
            op = replace(op, windows=tuple(replace(w, before=0, after=0) for w in op.windows))
        total = dot_product(builder, op, dot, x, self[weights])
        if not zero:
            return [total]
        shares = weight_sums(op, weights, self._data(weights)) * zero
        return [builder.elementwise(lambda a, share: a - share, total, constant(shares))]

    def _suits(self, op: ops.Conv | ops.MatMul, weights: Value, dot: Dot) -> bool:
        """Neither groups nor packed weights can be filled up."""
        producer = self.graph.producers.get(weights)
        if weights.data is None and not (producer and isinstance(producer.op, Decode)):
            return False
        if not all(isinstance(size, int) and size for size in weights.shape):
            return False
        is_whole = greatest(weights.shape[1 if isinstance(op, ops.Conv) else -2]) % dot.depth == 0
        return is_whole or (weights.data is not None and getattr(op, "groups", 1) == 1)

    def _data(self, weights: Value) -> Array:
        if weights.data is not None:
            return weights.data
        node = self.graph.producers[weights]
        assert isinstance(node.op, Decode)
        return tabulate(node.op.formula, [x.data for x in node.inputs if x.data is not None])
