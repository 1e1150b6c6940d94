"""Recovers layer and RMS normalization from their parts.

Exporters spell them in many ways, so this looks for what they have in common: sums along the last
axis, a square root, and elementwise work, with nothing but the end result used elsewhere. The parts
become the composite's body, so its meaning never rests on the match.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from rivloom.expr import walk
from rivloom.graph import ops, views
from rivloom.graph.ir import Graph, Node, Value
from rivloom.graph.passes.fuse import MAX_INPUTS
from rivloom.graph.rewrite import as_body, nodes_serving, sources_of

_MOST_PARTS = 20
_NAMES = {1: "rms_norm", 2: "layer_norm"}
"""By the number of sums."""


def recover_norms(graph: Graph) -> Graph:
    positions = {node: at for at, node in enumerate(graph.nodes)}
    nodes, absorbed = list[Node](), set[Node]()
    after_sum = _shortly_after_a_sum(graph)
    for node in reversed(graph.nodes):
        if node in absorbed:
            continue
        # What narrows the result is left to be its epilogue.
        if (
            node in after_sum
            and isinstance(node.op, ops.Elementwise)
            and node.output.dtype.bits >= 32
        ):
            parts = _depending_on_sums(_row_work_behind(node, graph, positions))
            if (norm := _as_norm(parts, node)) is not None:
                absorbed.update(parts)
                node = norm
        nodes.append(node)
    return graph.with_nodes(nodes[::-1])


def _shortly_after_a_sum(graph: Graph) -> set[Node]:
    distances: dict[Value, int] = {}
    for node in graph.nodes:
        nearest = min((distances.get(x, _MOST_PARTS) for x in node.inputs), default=_MOST_PARTS)
        distance = 0 if isinstance(node.op, ops.Reduce) else nearest + 1
        distances.update(dict.fromkeys(node.outputs, distance))
    return {node for node in graph.nodes if distances[node.outputs[0]] < _MOST_PARTS}


def _row_work_behind(last: Node, graph: Graph, positions: dict[Node, int]) -> list[Node]:
    """The nodes, in order, that work within the rows of `last` and serve nothing else."""
    whole = last.output.shape
    per_row = (*whole[:-1], 1)

    def is_row_work(node: Node) -> bool:
        if isinstance(node.op, ops.Elementwise):
            return node.op.shape in (whole, per_row)
        if node.op == ops.Reduce("add", (len(whole) - 1,)):
            return node.inputs[0].shape == whole
        spreads = isinstance(node.op, ops.View) and node.inputs[0].shape == per_row
        return spreads and node.op == views.broadcast(per_row, whole)

    parts = islice(nodes_serving(last, graph, is_row_work), _MOST_PARTS) if whole else ()
    return sorted(parts, key=positions.__getitem__)


def _depending_on_sums(parts: Sequence[Node]) -> list[Node]:
    """Leaves out what comes before the sums, such as a residual: it fuses better with its own
    producer. A square of one value that only goes into a sum stays."""
    summed = {node.inputs[0] for node in parts if isinstance(node.op, ops.Reduce)}
    readers = Counter(value for node in parts for value in set(node.inputs))
    kept, results = list[Node](), set[Value]()
    for node in parts:
        is_square = node.output in summed and readers[node.output] == len(set(node.inputs)) == 1
        if isinstance(node.op, ops.Reduce) or is_square or not results.isdisjoint(node.inputs):
            kept.append(node)
            results.add(node.output)
    return kept


def _as_norm(parts: Sequence[Node], last: Node) -> Node | None:
    name = _NAMES.get(sum(isinstance(node.op, ops.Reduce) for node in parts))
    formulas = [node.op.expr for node in parts if isinstance(node.op, ops.Elementwise)]
    has_root = any(part.op == "sqrt" for part in walk(*formulas))
    if name is None or not has_root or last.output.shape[-1] == 1:
        return None
    inputs, body = as_body(parts)
    if len(inputs) > MAX_INPUTS:
        return None
    op = ops.Composite(name, (last.output.rank - 1,), body)
    return Node(op, inputs, last.outputs, sources_of(parts))
