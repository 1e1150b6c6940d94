"""Puts each widening of narrow integers right before the one node that sums them.

Fusion then makes it part of that node's operand, so the wide tensor never exists in memory.
"""

from __future__ import annotations

from dataclasses import replace

from rivloom.expr import Expr
from rivloom.graph import ops
from rivloom.graph.ir import Graph, Node, Value, axes_of
from rivloom.graph.passes.dead_code import remove_dead_code
from rivloom.graph.passes.layout import Layouts
from rivloom.graph.rewrite import copy_of

TAKES_WIDENING = (ops.Conv, ops.MatMul, ops.Pool)


def is_widening(element: Expr) -> bool:
    """Whether it is an integer made wider, perhaps less a zero point: cheap enough to repeat."""
    if element.op == "sub":
        value, zero = element.args
        return (
            value.op == "cast" and is_widening(value) and (zero.op == "const" or is_widening(zero))
        )
    if element.op != "cast" or (source := element.args[0]).op not in ("load", "var"):
        return False
    integers = source.dtype.is_integer and element.dtype.is_integer
    return integers and 8 <= source.dtype.bits < element.dtype.bits <= 32


def place_widenings(graph: Graph, layouts: Layouts) -> Graph:
    nodes: list[Node] = []

    def operand(value: Value) -> Value:
        producer = graph.producers.get(value)
        is_copy = producer is not None and _is_copy(producer)
        widening = graph.producers.get(producer.inputs[0]) if producer and is_copy else producer
        if widening is None or not isinstance(widening.op, ops.Elementwise):
            return value
        if not widening.inputs or not is_widening(widening.op.expr):
            return value
        narrow, *others = widening.inputs
        if is_copy:  # the change of layout is cheaper before the widening
            nodes.append(copy_of(narrow))
            narrow = nodes[-1].output
            layouts[narrow] = layouts[value]
        wide = Value("", value.type)
        layouts[wide] = layouts[value]
        nodes.append(replace(widening, inputs=(narrow, *others), outputs=(wide,)))
        return wide

    for node in graph.nodes:
        takes = isinstance(node.op, TAKES_WIDENING)
        nodes.append(replace(node, inputs=tuple(map(operand, node.inputs))) if takes else node)
    return remove_dead_code(graph.with_nodes(nodes))


def _is_copy(node: Node) -> bool:
    shape = node.outputs[0].shape
    return node.op == ops.View(shape, axes_of(shape)) and node.inputs[0].shape == shape
