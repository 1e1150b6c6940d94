"""What passes share: a walk that replaces values and keeps their readers in step."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Graph, Node, Value, axes_of
from rivloom.graph.ops import View
from rivloom.graph.passes.dead_code import remove_dead_code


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


class Rebuilder:
    """Builds a graph anew, node by node, for a pass that turns one node into several."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.builder = graph, GraphBuilder()
        self._values = {x: self.builder.input(x.name, x.type) for x in graph.inputs}
        self._named: dict[Value, Value] = {}

    def rebuilt(self) -> Graph:
        for node in self.graph.nodes:
            if not self.is_deferred(node):
                self._add(node)
        return remove_dead_code(self.builder.finish([self[x] for x in self.graph.outputs]))

    def rewrite(self, node: Node) -> Sequence[Value]:
        """Adds what takes the node's place, and gives its outputs."""
        return self.builder.add(node.op, *(self[value] for value in node.inputs))

    def is_deferred(self, node: Node) -> bool:
        """Whether to leave it out unless something asks for its result."""
        return False

    def __getitem__(self, value: Value) -> Value:
        """What a value of the old graph has become."""
        if value not in self._values and (node := self.graph.producers.get(value)):
            source = self.builder.source
            self._add(node)
            self.builder.source = source
        return self._values.get(value, value)

    def current(self, new: Value) -> Value:
        """Naming a value replaces it, and what a pass has noted may still hold the old one."""
        return self._named.get(new, new)

    def _add(self, node: Node) -> None:
        self.builder.source = node.sources[0] if node.sources else ""
        for old, new in zip(node.outputs, self.rewrite(node), strict=True):
            self._values[old] = self.builder.name(new, old.name) if old.name else new
            self._named.setdefault(new, self._values[old])


def sources_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The sources of a node that does the work of all these."""
    return tuple(dict.fromkeys(source for node in nodes for source in node.sources))


def nodes_serving(last: Node, graph: Graph, accepts: Callable[[Node], bool]) -> Iterator[Node]:
    """`last`, and backwards from it each accepted node whose readers have all been given."""
    reads, pending = Counter[Value](), deque([last])
    while pending:
        yield (node := pending.popleft())
        for value in dict.fromkeys(node.inputs):
            reads[value] += 1
            producer = graph.producers.get(value)
            if producer and reads[value] == graph.uses[value] and accepts(producer):
                pending.append(producer)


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
