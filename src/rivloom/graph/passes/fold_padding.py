"""Moves a `Pad` into the windows of the convolution or pooling that reads it, where it takes no
memory. Windows leave their padding out, so the fill must be one that has no effect."""

from __future__ import annotations

from dataclasses import replace

from rivloom.graph import ops
from rivloom.graph.ir import Graph, Node
from rivloom.graph.passes.dead_code import remove_dead_code
from rivloom.graph.rewrite import sources_of


def fold_padding(graph: Graph) -> Graph:
    return remove_dead_code(graph.with_nodes([_absorb(node, graph) for node in graph.nodes]))


def _absorb(node: Node, graph: Graph) -> Node:
    op = node.op
    if not isinstance(op, ops.Conv | ops.Pool):
        return node
    producer = graph.producers.get(node.inputs[0])
    if producer is None or not isinstance(pad := producer.op, ops.Pad):
        return node
    identity = ops.identity_of(op.combine if isinstance(op, ops.Pool) else "add", pad.fill.dtype)
    if pad.fill is not identity or any(pad.before[:2] + pad.after[:2]):
        return node
    windows = tuple(
        replace(window, before=window.before + before, after=window.after + after)
        for window, before, after in zip(op.windows, pad.before[2:], pad.after[2:], strict=True)
    )
    inputs = (*producer.inputs, *node.inputs[1:])
    widened = Node(replace(op, windows=windows), inputs, node.outputs, sources_of([producer, node]))
    return _absorb(widened, graph)
