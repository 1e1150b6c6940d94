"""Chooses the order in which each tensor's axes lie in memory.

Convolution and pooling put channels in the vector lanes, so they read and write channels-last.
Other nodes follow their inputs, which keeps a network in that order from its first layer to its
last. Whatever crosses a graph's boundary is row-major.
"""

from __future__ import annotations

from dataclasses import replace

from rivloom.expr import greatest, linear_in
from rivloom.expr.index import dot
from rivloom.graph import ops
from rivloom.graph.ir import Graph, Node, Shape, Value, axes_of
from rivloom.graph.rewrite import copy_of
from rivloom.graph.views import is_affine, strides_of

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""


class Layouts(dict[Value, Order]):
    """A value that is not listed is row-major."""

    def __missing__(self, value: Value) -> Order:
        return tuple(range(value.rank))

    def strides(self, value: Value) -> Shape:
        return strides_of(value.shape, self[value])


def wants_channels_last(op: object) -> bool:
    return isinstance(op, ops.Conv | ops.Pool)


def choose_layouts(graph: Graph, layouts: Layouts) -> Graph:
    """Fills in `layouts`, and copies the inputs that arrive in the wrong order."""
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}
    boundary, wanted = set(graph.outputs), _orders_of_transposed_products(graph)
    for node in graph.nodes:
        if wants_channels_last(node.op):
            x = node.inputs[0]
            if x.shape[1] != 1 and layouts.strides(x)[1] != 1 and x not in copies:
                nodes.append(copy_of(x))
                copies[x] = nodes[-1].output
                layouts[copies[x]] = _channels_last(x.rank)
            node = replace(node, inputs=(copies.get(x, x), *node.inputs[1:]))
        nodes.append(node)
        if not node.op.bodies and node.output not in boundary:
            layouts[node.output] = wanted.get(node.output) or _order_for(node, layouts)
    _keep_control_flow_row_major(nodes, layouts)
    return graph.with_nodes(nodes)


def _orders_of_transposed_products(graph: Graph) -> dict[Value, Order]:
    """A product writes whole rows, and may as well put them where a transpose would move them."""
    orders: dict[Value, Order] = {}
    for node in graph.nodes:
        if not isinstance(node.op, ops.View) or graph.uses[value := node.inputs[0]] > 1:
            continue
        producer, axes = graph.producers.get(value), axes_of(node.op.shape)
        if (
            not producer
            or not isinstance(producer.op, ops.MatMul)
            or node.output.rank != value.rank
        ):
            continue
        moved = {
            axes.index(index): at
            for at, index in enumerate(node.op.index)
            if index.op == "var" and index in axes
        }
        units = [at for at in range(value.rank) if at not in moved.values()]
        if (
            all(value.shape[at] == 1 for at in units)
            and moved.get(value.rank - 1) == value.rank - 1
        ):
            orders[value] = (*units, *(moved[position] for position in sorted(moved)))
    return orders


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _order_for(node: Node, layouts: Layouts) -> Order:
    result, row_major = node.output, tuple(range(node.output.rank))
    if wants_channels_last(node.op):
        return _channels_last(result.rank)
    if isinstance(node.op, ops.View):
        return _order_through(node.op, layouts.strides(node.inputs[0])) or row_major
    if isinstance(node.op, ops.MatMul):
        return row_major
    orders = (layouts[value] for value in node.inputs if value.rank == result.rank)
    return next((order for order in orders if order != row_major), row_major)


def _order_through(view: ops.View, source_strides: Shape) -> Order | None:
    """The order in which the view's axes already lie in its source, if they have one."""
    axes, offset = axes_of(view.shape), dot(view.index, source_strides)
    if not is_affine(offset, axes):
        return None
    strides = {
        position: abs(greatest(linear[0]))
        for position, axis in enumerate(axes)
        if axis.op == "var" and (linear := linear_in(offset, axis))
    }
    if 0 in strides.values():
        return None
    by_stride = iter(sorted(strides, key=lambda position: -strides[position]))
    return tuple(next(by_stride) if at in strides else at for at in range(len(axes)))


def _keep_control_flow_row_major(nodes: list[Node], layouts: Layouts) -> None:
    for node in nodes:
        for value in node.inputs if node.op.bodies else ():
            layouts.pop(value, None)
