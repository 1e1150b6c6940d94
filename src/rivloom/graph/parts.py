"""Finds the inputs of concatenations and scatters that can lie where the result will, which saves
copying them."""

from __future__ import annotations

from typing import NamedTuple

from rivloom.expr import Dim, as_dim, loads_in
from rivloom.expr.index import dot
from rivloom.graph import ops
from rivloom.graph.fused import Formula, Fused, whole_of
from rivloom.graph.ir import Graph, Node, Value, axes_of
from rivloom.graph.passes.layout import Layouts


class Part(NamedTuple):
    whole: Value
    offset: int
    """In elements of `whole`, whose strides it shares."""


def parts_of(graph: Graph, layouts: Layouts) -> dict[Value, Part]:
    """For a fused graph. A concatenation that is part of another passes its parts on to that."""
    parts: dict[Value, Part] = {}
    for node in reversed(graph.nodes):
        base = scattered_into(node, graph, layouts)
        if base is not None and base in graph.producers and not graph.producers[base].op.bodies:
            parts[base] = parts.get(node.output, Part(node.output, 0))
        if not (isinstance(node.op, Fused) and isinstance(node.op.anchor, ops.Concat)):
            continue
        outer, axis = parts.get(node.output, Part(node.output, 0)), node.op.anchor.axis
        reads = [found.value for operand in node.op.operands for found in loads_in(operand.element)]
        start: Dim = 0
        for operand in node.op.operands:
            offset = as_dim(outer.offset + start * layouts.strides(outer.whole)[axis])
            start += operand.shape[axis]
            value = _read_whole(operand, node)
            if value is None or reads.count(operand.element.value) > 1 or graph.uses[value] > 1:
                continue
            producer = graph.producers.get(value)
            # A graph's output is row-major whatever suits its parts; a copy would be no faster.
            same_order = layouts[value] == layouts[outer.whole] or outer.whole in graph.outputs
            if producer and not producer.op.bodies and same_order and isinstance(offset, int):
                parts[value] = Part(outer.whole, offset)
    return parts


def final_reshapes(graph: Graph, layouts: Layouts) -> list[Node]:
    """The copies that give an output of a fused graph, and leave every element in its place."""

    def moves_nothing(node: Node) -> bool:
        if not isinstance(node.op, Fused) or node.op.anchor or len(node.inputs) != 1:
            return False
        (source,), element, result = node.inputs, node.op.epilogue.element, node.output
        producer = graph.producers.get(source)
        is_own = producer and graph.uses[source] == 1 and not producer.op.bodies
        is_reshaped = source.shape != result.shape and source.type.size == result.type.size
        if not (is_own and is_reshaped and element.op == "load"):
            return False
        written = dot(axes_of(result.shape), layouts.strides(result))
        return dot(element.args, layouts.strides(source)) is written

    last = (graph.producers.get(value) for value in graph.outputs)
    return [node for node in last if node and moves_nothing(node)]


def scattered_into(node: Node, graph: Graph, layouts: Layouts) -> Value | None:
    """The input that a scatter may update in place, since nothing else reads it."""
    if not (isinstance(node.op, Fused) and isinstance(node.op.anchor, ops.Scatter)):
        return None
    data, *others = node.op.operands
    base = _read_whole(data, node)
    elsewhere = {node.inputs[found.value] for each in others for found in loads_in(each.element)}
    if base is None or base in elsewhere or graph.uses[base] > 1:
        return None
    return base if layouts[base] == layouts[node.output] else None


def appended_to(node: Node) -> Value | None:
    """The input that a concatenation starts with, as it is."""
    if not (isinstance(node.op, Fused) and isinstance(node.op.anchor, ops.Concat)):
        return None
    first, *others = node.op.operands
    base = _read_whole(first, node)
    elsewhere = {node.inputs[found.value] for each in others for found in loads_in(each.element)}
    return None if base in elsewhere else base


def _read_whole(operand: Formula, node: Node) -> Value | None:
    """The input that the operand is, element for element."""
    if operand.element.op != "load":
        return None
    value = node.inputs[operand.element.value]
    whole = whole_of(value, operand.element.value).element
    return value if operand.element is whole and operand.type == value.type else None
