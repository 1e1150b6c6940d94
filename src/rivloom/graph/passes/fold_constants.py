"""Constant folding: a node that reads nothing but constants runs at compile time."""

from rivloom.graph.interpreter import fold_node
from rivloom.graph.ir import Graph
from rivloom.graph.rewrite import replace_nodes


def fold_constants(graph: Graph) -> Graph:
    return replace_nodes(graph, fold_node)
