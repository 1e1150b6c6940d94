"""Replaces a composite by its body where no kernel of its own would do better."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from rivloom.graph.ir import Graph, Node, Value
from rivloom.graph.ops import Composite


def expand_composites(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        if not isinstance(node.op, Composite) or keep(node):
            nodes.append(node)
            continue
        body = node.op.body
        values = dict(zip(body.inputs + body.outputs, node.inputs + node.outputs, strict=True))
        for inner in body.nodes:
            inputs = tuple(values.get(value, value) for value in inner.inputs)
            outputs = tuple(values.setdefault(v, Value("", v.type)) for v in inner.outputs)
            nodes.append(replace(inner, inputs=inputs, outputs=outputs, sources=node.sources))
    return graph.with_nodes(nodes)
