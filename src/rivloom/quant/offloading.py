"""Prepares integer products for an accelerator, which reads its operands as rows of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rivloom.expr import const, greatest
from rivloom.expr.dtypes import I16
from rivloom.graph import ops
from rivloom.graph.ir import Graph, Node, Value
from rivloom.graph.rewrite import Rebuilder
from rivloom.quant.dots import is_integer_product, stored_behind
from rivloom.quant.integer import centred
from rivloom.quant.machine import Machine

_FEW_CHANNELS = 4


def prepare_for_array(graph: Graph, machine: Machine) -> Graph:
    if not machine.array or not any(map(is_integer_product, graph.nodes)):
        return graph
    return _Rewriter(graph, machine.array).rebuilt()


class _Rewriter(Rebuilder):
    def __init__(self, graph: Graph, width: int) -> None:
        super().__init__(graph)
        self._width = width

    def rewrite(self, node: Node) -> Sequence[Value]:
        op = node.op
        if not isinstance(op, ops.Conv | ops.MatMul) or not is_integer_product(node):
            return super().rewrite(node)
        (stored, zero), (x, weights) = stored_behind(node.inputs[0], self.graph), node.inputs
        if stored.dtype.bits != 8:
            return super().rewrite(node)
        op, x = replace(op, in_rows=True), self[x]
        is_shallow = greatest(x.shape[1]) <= min(_FEW_CHANNELS, self._width // 2)
        if isinstance(op, ops.Conv) and op.groups == 1 and is_shallow:
            op, x = self._padded_in_memory(op, x, self[stored], zero)
        return self.builder.add(op, x, self[weights])

    def _padded_in_memory(
        self, op: ops.Conv, x: Value, stored: Value, zero: int
    ) -> tuple[ops.Conv, Value]:
        """With few channels, the array takes all the taps along a row at once, padding and all."""
        *others, last = op.windows
        if last.dilation > 1 or not last.is_padded:
            return op, x
        builder, unpadded = self.builder, (0,) * (x.rank - 1)
        pad = ops.Pad((*unpadded, last.before), (*unpadded, last.after), const(zero, stored.dtype))
        x = builder.apply(pad, stored)
        x = centred(builder, x, builder.scalar(zero, stored.dtype), I16) if zero else x
        return replace(op, windows=(*others, replace(last, before=0, after=0))), x
