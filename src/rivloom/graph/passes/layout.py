"""Chooses the order in which each tensor's axes lie in memory.

Convolution and pooling put channels in the vector lanes, so they read and write channels-last.
Other nodes follow their inputs, which keeps a network in that order from its first layer to its
last. Whatever crosses a graph's boundary is row-major, and a few layers right between two such
tensors keep it so, where turning it round and back would cost more than they do.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from rivloom.expr import greatest, least, product
from rivloom.expr.index import dot, factors_of, terms_of
from rivloom.graph import ops
from rivloom.graph.fused import Decode
from rivloom.graph.ir import Graph, Node, Op, Shape, Value, axes_of
from rivloom.graph.rewrite import copy_of
from rivloom.graph.views import strides_of

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""
MOST_PLANAR_TAPS = 25
"""With positions in the lanes, each weight stays in a register."""
_FEWEST_POSITIONS, _FEW_CHANNELS = 24, 4


class Layouts(dict[Value, Order]):
    """A value that is not listed is row-major."""

    def __missing__(self, value: Value) -> Order:
        return tuple(range(value.rank))

    def strides(self, value: Value) -> Shape:
        return strides_of(value.shape, self[value])


def wants_channels_last(op: object) -> bool:
    return isinstance(op, ops.Conv | ops.Pool)


def _is_pointwise(op: object) -> bool:
    return isinstance(op, ops.Conv) and op.is_pointwise


def _is_planar(node: Node) -> bool:
    """Whether a window keeps to one channel, and its lines are long enough to fill the lanes."""
    op, x, result = node.op, node.inputs[0], node.output
    assert isinstance(op, ops.Conv | ops.Pool)
    is_channelwise = isinstance(op, ops.Pool) or op.groups == x.shape[1] == result.shape[1]
    is_small = (
        len(op.windows) <= 2 and prod(window.size for window in op.windows) <= MOST_PLANAR_TAPS
    )
    is_static = all(isinstance(size, int) for size in x.shape[2:])
    return (
        is_channelwise and is_small and is_static and least(result.shape[-1]) >= _FEWEST_POSITIONS
    )


def _has_plain_operands(node: Node, graph: Graph) -> bool:
    """Weights are unpacked, and dot products taken, with channels in the lanes."""
    decode = graph.producers.get(node.inputs[-1])
    return not (has_dot(node.op) or (decode and isinstance(decode.op, Decode)))


def has_dot(op: object) -> bool:
    return isinstance(op, ops.Product) and op.dot is not None


def _may_stay_channels_first(graph: Graph) -> set[Node]:
    """The convolutions and pools that can put positions in the lanes, and whose results no later
    window needs channels-last."""
    found, windowed, convolved = set[Node](), set[Value](), set[Value]()
    for node in reversed(graph.nodes):
        op, result = node.op, node.outputs[0]
        if wants_channels_last(op) and result.dtype.is_float and _has_plain_operands(node, graph):
            is_wide = least(product(result.shape[2:])) >= _FEWEST_POSITIONS
            if _is_pointwise(op) and is_wide and node.inputs[0].shape[1] != 1:
                found.update([] if result in windowed else [node])
            elif result not in convolved and _is_planar(node):
                found.add(node)
        if (wants_channels_last(op) and not _is_pointwise(op)) or result in windowed:
            windowed.update(node.inputs)
        if wants_channels_last(op) or result in convolved:
            convolved.update(node.inputs)
    return found


def reads_any_order(node: Node) -> bool:
    """Whether a window's input has one channel, or is read as scalars from so few planes that
    they can all stream through the cache."""
    channels, is_dense = (
        greatest(node.inputs[0].shape[1]),
        isinstance(node.op, ops.Conv) and node.op.groups == 1,
    )
    is_plain = isinstance(node.op, ops.Conv) and not (has_dot(node.op) or node.op.in_rows)
    return channels == 1 or (is_dense and channels <= _FEW_CHANNELS and is_plain)


def choose_layouts(graph: Graph, layouts: Layouts, turns_in_pads: bool = False) -> Graph:
    """Fills in `layouts`, and copies the inputs that arrive in the wrong order. Where a copy would
    cost as much as a padding before it, `turns_in_pads` leaves it to that."""
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}
    boundary, wanted = set(graph.outputs), _orders_of_transposed_products(graph)
    wanted |= _orders_of_padded_inputs(graph) if turns_in_pads else {}
    flexible = _may_stay_channels_first(graph)
    for node in graph.nodes:
        if node in flexible and layouts[node.inputs[0]] == tuple(range(node.output.rank)):
            nodes.append(node)
            continue
        if wants_channels_last(node.op):
            x = node.inputs[0]
            if layouts.strides(x)[1] != 1 and not reads_any_order(node) and x not in copies:
                nodes.append(copy_of(x))
                copies[x] = nodes[-1].output
                layouts[copies[x]] = _channels_last(x.rank)
            node = replace(node, inputs=(copies.get(x, x), *node.inputs[1:]))
        nodes.append(node)
        if not node.op.bodies and node.output not in boundary:
            layouts[node.output] = wanted.get(node.output) or _order_for(node, graph, layouts)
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


def _orders_of_padded_inputs(graph: Graph) -> dict[Value, Order]:
    inputs = (node.inputs[0] for node in graph.nodes if wants_channels_last(node.op))
    producers = (graph.producers.get(value) for value in inputs)
    pads = (node.output for node in producers if node and isinstance(node.op, ops.Pad))
    return {value: _channels_last(value.rank) for value in pads}


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _makes_colours(node: Node, graph: Graph) -> bool:
    """Whether it computes the few channels of an image from views that hold no runs of whole
    pixels. Its lanes then go along a line, and each channel is best stored as a plane."""
    shape = node.output.shape
    is_image = len(shape) >= 3 and shape[-1] in range(2, _FEW_CHANNELS + 1)
    if not (isinstance(node.op, ops.Elementwise) and is_image):
        return False

    def breaks_runs(op: Op) -> bool:
        if isinstance(op, ops.View):
            return all(axes_of(shape)[-1] not in index.variables for index in op.index)
        return op == ops.Gather(len(shape) - 2)

    sources = (graph.producers[x].op for x in node.inputs if x in graph.producers)
    return least(shape[-2]) >= _FEWEST_POSITIONS and any(map(breaks_runs, sources))


def _order_for(node: Node, graph: Graph, layouts: Layouts) -> Order:
    result, row_major = node.output, tuple(range(node.output.rank))
    if wants_channels_last(node.op):
        return _channels_last(result.rank)
    if isinstance(node.op, ops.View):
        return _order_through(node.op, layouts.strides(node.inputs[0])) or row_major
    if isinstance(node.op, ops.MatMul):
        return row_major
    if _makes_colours(node, graph):
        return (*row_major[:-3], row_major[-1], *row_major[-3:-1])
    orders = (layouts[value] for value in node.inputs if value.rank == result.rank)
    return next((order for order in orders if order != row_major), row_major)


def _order_through(view: ops.View, source_strides: Shape) -> Order | None:
    """The order in which the view's axes already lie in its source, if they have one."""
    axes, offset = axes_of(view.shape), dot(view.index, source_strides)
    strides: dict[int, int] = {}
    for term, coefficient in terms_of(offset)[0].items():
        moving = [position for position, axis in enumerate(axes) if axis in term.variables]
        if len(moving) > 1:
            return None
        # An axis that is divided up, as by a channel shuffle, goes by its nearest neighbours.
        scale = product(each for each in factors_of(term) if each.variables.isdisjoint(axes))
        for position in moving:
            stride = abs(coefficient) * greatest(scale)
            strides[position] = min(stride, strides.get(position, stride))
    if len(strides) < sum(axis.op == "var" for axis in axes):
        return None
    by_stride = iter(sorted(strides, key=lambda position: -strides[position]))
    return tuple(next(by_stride) if at in strides else at for at in range(len(axes)))


def _keep_control_flow_row_major(nodes: list[Node], layouts: Layouts) -> None:
    for node in nodes:
        for value in node.inputs if node.op.bodies else ():
            layouts.pop(value, None)
