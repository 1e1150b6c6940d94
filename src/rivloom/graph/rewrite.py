"""What passes share: a walk that replaces values and keeps their readers in step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from rivloom.graph.ir import Graph, Node, Value


def replace_nodes(graph: Graph, rule: Callable[[Node], Sequence[Value] | None]) -> Graph:
    """Drop each node for which `rule` gives values to stand in for its outputs.

    `rule` sees the nodes in order, with the earlier replacements already among their inputs.
    """
    replacements: dict[Value, Value] = {}

    def updated(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(replacements.get(value, value) for value in values)

    kept = []
    for original in graph.nodes:
        node = replace(original, inputs=updated(original.inputs))
        results = rule(node)
        if results is None:
            kept.append(node)
        else:
            replacements.update(zip(node.outputs, results, strict=True))
    return Graph(graph.inputs, tuple(kept), updated(graph.outputs))


def sources_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The sources of a node that does the work of all these."""
    return tuple(dict.fromkeys(source for node in nodes for source in node.sources))
