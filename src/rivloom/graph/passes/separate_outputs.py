"""Gives every output of a graph a node that writes it and nothing else."""

from __future__ import annotations

from rivloom.graph.ir import Graph, Value
from rivloom.graph.rewrite import copy_of


def separate_outputs(graph: Graph) -> Graph:
    """Copies each output that is an input, a constant, or a repeat of an earlier output."""
    nodes = list(graph.nodes)
    outputs: dict[Value, None] = {}
    for value in graph.outputs:
        if value in outputs or value not in graph.producers:
            nodes.append(copy_of(value))
            value = nodes[-1].output
        outputs[value] = None
    return Graph(graph.inputs, tuple(nodes), tuple(outputs))
