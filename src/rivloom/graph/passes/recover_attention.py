"""Recovers attention from a fused graph: a matrix product, a softmax of its rows, and the product
of those with another matrix.

Scales, masks and the splitting of heads are part of those nodes' formulas by now, so their spelling
does not matter. The nodes become the composite's body, and its meaning never rests on the match.
"""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.expr import least, loads_in, product
from rivloom.expr.index import dot
from rivloom.graph import ops
from rivloom.graph.fused import Formula, Fused, anchor_result, whole_of
from rivloom.graph.ir import Graph, Node, Value, axes_of
from rivloom.graph.passes.fuse import MAX_INPUTS
from rivloom.graph.rewrite import as_body, sources_of
from rivloom.graph.views import strides_of

_MOST_NODES = 8


def recover_attention(graph: Graph) -> Graph:
    nodes, absorbed = list[Node](), set[Node]()
    for node in reversed(graph.nodes):
        if node not in absorbed:
            parts = _parts_behind(node, graph)
            absorbed.update(parts)
            nodes.append(_as_attention(parts) if parts else node)
    return graph.with_nodes(nodes[::-1])


def _anchor(node: Node) -> object:
    return node.op.anchor if isinstance(node.op, Fused) else node.op


def _is_softmax_of_rows(node: Node) -> bool:
    anchor, last = _anchor(node), node.outputs[0].rank - 1
    return isinstance(anchor, ops.Composite) and (anchor.name, anchor.axes) == ("softmax", (last,))


def _parts_behind(last: Node, graph: Graph) -> list[Node]:
    """The nodes of the attention that `last` ends, in order, or none."""
    if not isinstance(anchor := _anchor(last), ops.MatMul) or anchor.in_rows:
        return []
    pending = [[last]]
    while pending:
        parts = pending.pop()
        for value in parts[0].inputs:
            producer = graph.producers.get(value)
            if producer is None or graph.uses[value] > 1 or not _reads_own_rows(parts[0], value):
                continue
            longer = [producer, *parts]
            if _anchor(producer) is None or _is_softmax_of_rows(producer):
                if len(longer) < _MOST_NODES:
                    pending.append(longer)
            elif isinstance(_anchor(producer), ops.MatMul) and _is_attention(longer):
                return longer
    return []


def _is_attention(parts: Sequence[Node]) -> bool:
    has_room = len({value for node in parts for value in node.inputs}) - len(parts) < MAX_INPUTS
    is_never_empty = all(least(size) > 0 for node in parts for size in node.output.shape)
    return (
        has_room
        and _has_keys(parts[0])
        and is_never_empty
        and sum(map(_is_softmax_of_rows, parts)) == 1
    )


def _has_keys(scores: Node) -> bool:
    """With constants in their place, it is a layer of a classifier."""
    assert isinstance(scores.op, Fused)
    reads = loads_in(scores.op.operands[1].element)
    return any(scores.inputs[found.value].data is None for found in reads)


def _reads_own_rows(node: Node, value: Value) -> bool:
    """Whether each row of the node's result needs only the same row of `value`, in place.

    The axes before the rows may be grouped differently, as when heads are part of the batch.
    """
    assert isinstance(node.op, Fused)
    position, formulas = node.inputs.index(value), (*node.op.operands, node.op.epilogue)
    for formula in formulas:
        shape, axes = formula.shape, axes_of(formula.shape)
        for found in (each for each in loads_in(formula.element) if each.value == position):
            if formula is not formulas[0]:
                return False
            if value.rank < 2 or shape[-2:] != value.shape[-2:] or found.args[-2:] != axes[-2:]:
                return False
            matrix = dot(found.args[:-2], strides_of(value.shape[:-2]))
            same_count = product(shape[:-2]) == product(value.shape[:-2])
            if not same_count or matrix is not dot(axes[:-2], strides_of(shape[:-2])):
                return False
    return True


def _as_attention(parts: Sequence[Node]) -> Node:
    inputs, body = as_body(parts)
    result = parts[-1].output
    anchor = ops.Composite("attention", (result.rank - 2,), body)
    operands = tuple(whole_of(value, position) for position, value in enumerate(inputs))
    epilogue = Formula(result.shape, anchor_result(result.dtype))
    return Node(Fused(anchor, operands, epilogue), inputs, (result,), sources_of(parts))
