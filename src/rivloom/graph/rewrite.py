"""What passes share: a walk that replaces values and keeps their readers in step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from rivloom.graph.ir import Graph, Node, Value, axes_of
from rivloom.graph.ops import View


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


def as_body(nodes: Sequence[Node]) -> tuple[tuple[Value, ...], Graph]:
    """What the nodes read from outside, and a graph from that to the last one's output."""
    made = [node.output for node in nodes]
    inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
    inner = {value: Value("", value.type) for value in (*inputs, *made)}
    copies = tuple(
        replace(node, inputs=tuple(inner[x] for x in node.inputs), outputs=(inner[node.output],))
        for node in nodes
    )
    return inputs, Graph(tuple(inner[x] for x in inputs), copies, (inner[made[-1]],))


def in_every_body(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """Run a pass on the bodies of the graph's control flow, and then on the graph."""

    def with_rewritten_bodies(node: Node) -> Node:
        bodies = [in_every_body(body, rewrite) for body in node.op.bodies]
        return replace(node, op=node.op.with_bodies(*bodies)) if bodies else node

    return rewrite(graph.with_nodes([with_rewritten_bodies(node) for node in graph.nodes]))


def copy_of(value: Value) -> Node:
    """A node that gives the same elements as a new value."""
    return Node(View(value.shape, axes_of(value.shape)), (value,), (Value("", value.type),))
