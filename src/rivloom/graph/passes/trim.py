"""Computes only that box of an elementwise result which its readers reach, as before a crop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from rivloom.expr import Expr, greatest, least, load, loads_in, replace_loads
from rivloom.graph.fused import Formula, Fused
from rivloom.graph.ir import Graph, Node, Value, axes_of
from rivloom.graph.passes.layout import Layouts

Box = tuple[range, ...]
Trimmed = Mapping[Value, tuple[Value, Box]]

_WORTHWHILE = 7 / 8


def trim_results(graph: Graph, layouts: Layouts) -> Graph:
    """For a fused graph. A tensor of the model's stays whole, so that it can be verified."""
    reached: dict[Value, Box | None] = dict.fromkeys(graph.outputs)
    trimmed, nodes = dict[Value, tuple[Value, Box]](), list[Node]()
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Fused):
            reached |= dict.fromkeys(node.inputs)
        elif node.op.anchor is None and (box := _to_keep(node.output, reached.get(node.output))):
            whole, node = node.output, _restricted(node, node.op, box)
            trimmed[whole], layouts[node.output] = (node.output, box), layouts[whole]
        for found in _loads(node):
            value, box = node.inputs[found.value], tuple(map(_span, found.args))
            known = reached.get(value, box)
            reached[value] = known and tuple(map(_hull, known, box))
        nodes.append(node)
    return graph.with_nodes([_reading(node, trimmed) for node in reversed(nodes)])


def _loads(node: Node) -> list[Expr]:
    formulas = (*node.op.operands, node.op.epilogue) if isinstance(node.op, Fused) else ()
    return loads_in(*(formula.element for formula in formulas))


def _span(subscript: Expr) -> range:
    return range(max(least(subscript), 0), greatest(subscript) + 1)


def _hull(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _to_keep(value: Value, box: Box | None) -> Box | None:
    sizes = [size for size in value.shape if isinstance(size, int)]
    if not box or value.name or len(sizes) < value.rank:
        return None
    box = tuple(range(at.start, min(at.stop, size)) for at, size in zip(box, sizes, strict=True))
    return box if 0 < prod(map(len, box)) <= _WORTHWHILE * prod(sizes) else None


def _restricted(node: Node, op: Fused, box: Box) -> Node:
    shape = tuple(map(len, box))
    index = [axis + span.start for axis, span in zip(axes_of(shape), box, strict=True)]
    formula = Formula(shape, op.epilogue.at(index))
    return replace(node, op=replace(op, epilogue=formula), outputs=(Value("", formula.type),))


def _reading(node: Node, trimmed: Trimmed) -> Node:
    if not isinstance(op := node.op, Fused) or trimmed.keys().isdisjoint(node.inputs):
        return node

    def shifted(found: Expr) -> Expr:
        if (value := node.inputs[found.value]) not in trimmed:
            return found
        pairs = zip(found.args, trimmed[value][1], strict=True)
        return load(found.value, found.dtype, *(at - span.start for at, span in pairs))

    formulas = (*op.operands, op.epilogue)
    *operands, epilogue = (replace(x, element=replace_loads(x.element, shifted)) for x in formulas)
    inputs = tuple(trimmed[value][0] if value in trimmed else value for value in node.inputs)
    return replace(node, op=Fused(op.anchor, tuple(operands), epilogue), inputs=inputs)
