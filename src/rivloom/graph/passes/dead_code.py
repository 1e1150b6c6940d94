"""Removal of the nodes that no output depends on."""

from rivloom.graph.ir import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """Inputs stay, read or not: they are the graph's interface."""
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.op.defines is not None:
            needed.update(node.inputs)
            kept.append(node)
    return graph.with_nodes(kept[::-1])
