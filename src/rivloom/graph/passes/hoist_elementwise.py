"""Moves work on single elements from after a reshape or a transpose to before it.

There it can join the epilogue of the node that made the elements, and the views can disappear into
whatever reads them.
"""

from __future__ import annotations

from dataclasses import replace

from rivloom.graph import ops
from rivloom.graph.ir import Graph, Node, Value

_MERGES = (ops.Elementwise, ops.MatMul, ops.Conv)
_MOST_VIEWS = 8


def hoist_elementwise(graph: Graph) -> Graph:
    nodes: dict[Value, Node] = {}
    """By first output, in order."""
    for node in graph.nodes:
        views = _views_before(node, nodes, graph) if _works_anywhere(node) else []
        if not views:
            nodes[node.outputs[0]] = node
            continue
        assert isinstance(node.op, ops.Elementwise)
        value = views[0].inputs[0]
        for view in views:
            del nodes[view.output]
        for moved in (replace(node, op=replace(node.op, shape=value.shape)), *views):
            (type,) = moved.op.infer(value.type)
            result = node.output if moved is views[-1] else Value("", type)
            nodes[result], value = replace(moved, inputs=(value,), outputs=(result,)), result
    return graph.with_nodes(list(nodes.values()))


def _works_anywhere(node: Node) -> bool:
    """Whether it is a function of one element, wherever that lies, and makes nothing wider."""
    if not isinstance(node.op, ops.Elementwise) or len(node.inputs) != 1:
        return False
    dtype = node.inputs[0].dtype
    return node.op.expr.variables == {ops.argument(0, dtype)} and node.output.dtype is dtype


def _views_before(node: Node, nodes: dict[Value, Node], graph: Graph) -> list[Node]:
    """Those, in order, that lie between the node and a producer that it could merge with."""
    views, value = list[Node](), node.inputs[0]
    while (producer := nodes.get(value)) and graph.uses[value] <= 1 and len(views) < _MOST_VIEWS:
        if not isinstance(producer.op, ops.View):
            return views[::-1] if isinstance(producer.op, _MERGES) else []
        if producer.inputs[0].type.size != value.type.size:
            break
        views.append(producer)
        value = producer.inputs[0]
    return []
