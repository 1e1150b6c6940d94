"""Recovers rotary position embeddings from their parts.

Exporters turn each pair of elements with slices, a negation and a concatenation, all of which
would be copies. This follows the first and the second element of a pair back through those, and
looks for `a * c - b * s` and `b * c' + a * s'`. With an axis of its own for the place in the pair,
both are one formula over affine views. It rounds as the parts did.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, permutations, product
from typing import NamedTuple

import numpy as np

from rivloom.expr import TRUE, Dim, Expr, as_index, fma, load, substitute
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.interpreter import compact
from rivloom.graph.ir import ZERO, Graph, Node, Shape, Value, axes_of
from rivloom.graph.passes.dead_code import remove_dead_code
from rivloom.graph.rewrite import sources_of
from rivloom.graph.views import is_affine

_MOST_STEPS = 12
"""Between one arithmetic operation and the next."""


class _Signed(NamedTuple):
    sign: int
    element: Expr
    """Its loads have values of the graph as their sources."""


_Factor = list[_Signed]
"""The same number as a load of one value after another, the nearest first."""
_Product = tuple[_Factor, _Factor]


@dataclass(frozen=True)
class _Pairing:
    shape: Shape
    """The result's, with one axis split into the pair's number and the place in it."""
    place: Expr
    index: tuple[Expr, ...]
    """The subscripts in the result, in terms of `axes_of(shape)`."""


@dataclass(frozen=True)
class _Read:
    """What both elements of a pair read in one role, as a view over the pairing's shape."""

    value: Value
    index: tuple[Expr, ...]
    signs: tuple[int, int]


@dataclass(frozen=True)
class _Rotation:
    axis: int
    pairing: _Pairing
    reads: Sequence[_Read]
    """The element, the cosine, the element's partner and the sine."""
    parts: Sequence[Node]


def recover_rotary(graph: Graph) -> Graph:
    nodes, rotations = list[Node](), dict[Value, _Rotation]()
    for node in graph.nodes:
        if rotation := _rotation_ending_at(node, graph):
            rotations[node.output] = rotation
            node = _composite(rotation, node)
        elif node.inputs and _completes_head(node, rotations.get(node.inputs[0]), graph):
            node = _composite(rotations[node.inputs[0]], node, unturned=node.inputs[1:])
        nodes.append(node)
    return remove_dead_code(graph.with_nodes(nodes)) if rotations else graph


def _rotation_ending_at(last: Node, graph: Graph) -> _Rotation | None:
    axis = _axis_of_pairs(last)
    if axis is None or not _has_products(last, graph):
        return None
    for pairing in _pairings(last.output.shape, axis):
        tracer = _Tracer(graph, last)
        element = load(last.output, last.output.dtype, *pairing.index)
        first, second = (tracer.products(substitute(element, {pairing.place: p})) for p in (0, 1))
        for one, other in product(_arrangements(first), _arrangements(second)):
            if reads := _rotation_reads(one, other, pairing):
                return _Rotation(axis, pairing, reads, tracer.parts)
    return None


def _completes_head(node: Node, rotation: _Rotation | None, graph: Graph) -> bool:
    """Whether it appends the part of a head that is not turned, and that splits as the pairs do."""
    if rotation is None or node.op != ops.Concat(rotation.axis) or len(node.inputs) != 2:
        return False
    extent, group = node.inputs[1].shape[rotation.axis], rotation.pairing.shape[rotation.axis + 1]
    return graph.uses[node.inputs[0]] == 1 and isinstance(extent, int) and extent % group == 0


def _axis_of_pairs(node: Node) -> int | None:
    if len(node.inputs) < 2 or not isinstance(node.op, ops.Concat | ops.Elementwise):
        return None
    shape = node.output.shape
    if not node.output.dtype.is_float or not shape or 0 in shape:
        return None
    axis = node.op.axis if isinstance(node.op, ops.Concat) else len(shape) - 1
    extent = shape[axis]
    return axis if isinstance(extent, int) and extent % 2 == 0 else None


def _has_products(last: Node, graph: Graph) -> bool:
    """A quick test that spares most nodes the index arithmetic."""

    def is_computed(value: Value) -> bool:
        producer = graph.producers.get(value)
        is_private = graph.uses[value] == 1
        return is_private and bool(producer and isinstance(producer.op, ops.Elementwise | ops.View))

    return all(map(is_computed, last.inputs))


def _pairings(shape: Shape, axis: int) -> Iterator[_Pairing]:
    """An element's partner is half the axis away, or is its neighbour."""
    half = shape[axis] // 2
    for split, place in (((2, half), axis), ((half, 2), axis + 1)):
        paired = (*shape[:axis], *split, *shape[axis + 1 :])
        axes = axes_of(paired)
        joined = axes[axis] * split[1] + axes[axis + 1]
        yield _Pairing(paired, axes[place], (*axes[:axis], joined, *axes[axis + 2 :]))


class _Tracer:
    """Follows single elements backwards through the graph."""

    def __init__(self, graph: Graph, last: Node) -> None:
        self._graph, self._last = graph, last
        self.parts = [last]
        """The nodes that did arithmetic on them."""

    def products(self, element: Expr) -> list[_Product]:
        """The two products whose sum the element is, or nothing."""
        sign, total = self._computed(_Signed(1, element))
        if total.op not in ("add", "sub"):
            return []
        signs = sign, sign if total.op == "add" else -sign
        terms = [self._computed(_Signed(*term)) for term in zip(signs, total.args, strict=True)]
        if any(term.element.op != "mul" for term in terms):
            return []
        return [
            (self._factor(_Signed(sign, term.args[0])), self._factor(_Signed(1, term.args[1])))
            for sign, term in terms
        ]

    def _computed(self, start: _Signed) -> _Signed:
        *passed, result = islice(self._equal_forms(start), _MOST_STEPS)
        self.parts += [self._graph.producers[e.value] for _, e in passed if e.op == "load"]
        return result

    def _factor(self, start: _Signed) -> _Factor:
        forms = islice(self._equal_forms(start), _MOST_STEPS)
        return [form for form in forms if form.element.op == "load"]

    def _equal_forms(self, start: _Signed) -> Iterator[_Signed]:
        """Ends at an operation other than a negation, or at a load that must stay one."""
        sign, element = start
        while True:
            yield _Signed(sign, element)
            if _is_negation(element):
                sign, element = -sign, element.args[0]
            elif element.op == "load" and (inner := self._inlined(element)) is not None:
                element = inner
            else:
                return

    def _inlined(self, element: Expr) -> Expr | None:
        value, index = element.value, element.args
        node = self._graph.producers.get(value)
        if node is None:
            return None
        position = dict(zip(axes_of(value.shape), index, strict=True))
        if isinstance(node.op, ops.View):
            return _load(node.inputs[0], [substitute(each, position) for each in node.op.index])
        if self._graph.uses[value] > 1 and node is not self._last:
            return None
        if isinstance(node.op, ops.Elementwise):
            loads = {ops.argument(n, x.dtype): _load(x, index) for n, x in enumerate(node.inputs)}
            return substitute(node.op.expr, position | loads)
        return _in_piece(node.inputs, node.op.axis, index) if type(node.op) is ops.Concat else None


def _load(value: Value, index: Sequence[Expr]) -> Expr:
    return load(value, value.dtype, *index)


def _is_negation(element: Expr) -> bool:
    if element.op == "mul":
        return element.args[1].op == "const" and element.args[1].value == -1
    return element.op == "neg"


def _in_piece(pieces: Sequence[Value], axis: int, index: Sequence[Expr]) -> Expr | None:
    """An element of a concatenation, if it lies in the same piece for all subscripts."""
    start: Dim = 0
    for piece in pieces[:_MOST_STEPS]:
        inside = index[axis] - start
        if (inside >= 0) is TRUE and (inside < piece.shape[axis]) is TRUE:
            return _load(piece, (*index[:axis], inside, *index[axis + 1 :]))
        start += piece.shape[axis]
    return None


def _arrangements(products: Sequence[_Product]) -> Iterator[tuple[_Factor, ...]]:
    """Each way to read them as `own * cosine + partner * sine`."""
    for straight, crossed in permutations(products, 2):
        for left, right in product(permutations(straight), permutations(crossed)):
            yield (*left, *right)


def _rotation_reads(
    first: Sequence[_Factor], second: Sequence[_Factor], pairing: _Pairing
) -> list[_Read] | None:
    (a, cosine, b, sine), (b_again, other_cosine, a_again, other_sine) = first, second
    roles = [
        (_also_in(a, a_again), _also_in(b_again, b)),
        (cosine, other_cosine),
        (_also_in(b, b_again), _also_in(a_again, a)),
        (sine, other_sine),
    ]
    if not all(one and other for one, other in roles):
        return None
    found = [_joint_read(one, other, pairing) for one, other in roles]
    reads = [read for read in found if read]
    if len(reads) < len(found):
        return None
    is_rotation = _signs(*reads[:2]) == (1, 1) and sum(_signs(*reads[2:])) == 0
    return reads if is_rotation else None


def _also_in(factor: _Factor, other: _Factor) -> _Factor:
    loads = {form.element for form in other}
    return [form for form in factor if form.element in loads]


def _signs(left: _Read, right: _Read) -> tuple[int, int]:
    """Those of a product, for each element of the pair."""
    return left.signs[0] * right.signs[0], left.signs[1] * right.signs[1]


def _joint_read(first: _Factor, second: _Factor, pairing: _Pairing) -> _Read | None:
    axes = axes_of(pairing.shape)
    for (sign, one), (other_sign, other) in product(first, second):
        if _is_same(one.value, other.value):
            ends = zip(one.args, other.args, strict=True)
            index = tuple(as_index(a + (b - a) * pairing.place) for a, b in ends)
            if all(is_affine(each, axes) for each in index):
                return _Read(one.value, index, (sign, other_sign))
    return None


def _is_same(one: Value, other: Value) -> bool:
    """Each use of a constant table has been broadcast into a value of its own."""
    if one is other or one.data is None or other.data is None or one.type != other.type:
        return one is other
    a, b = compact(one.data), compact(other.data)
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def _deinterleaved(read: _Read, pairing: _Pairing) -> _Read:
    """A constant table with the even entries of a row before the odd: no load is strided."""
    *_, number, place = axes_of(pairing.shape)
    half, data = pairing.shape[-2], read.value.data
    is_whole_row = read.index[-1:] == (number * 2 + place,) and read.value.shape[-1] == half * 2
    if data is None or place is not pairing.place or not is_whole_row or not data.strides[-1]:
        return read
    rows = np.concatenate([compact(data)[..., 0::2], compact(data)[..., 1::2]], axis=-1)
    outer = zip(read.index[:-1], rows.shape[:-1], strict=True)
    index = (*(each if extent > 1 else ZERO for each, extent in outer), place * half + number)
    return replace(read, value=constant(rows), index=index)


def _composite(rotation: _Rotation, last: Node, unturned: Sequence[Value] = ()) -> Node:
    axis, pairing, shape = rotation.axis, rotation.pairing, rotation.pairing.shape
    reads = [_deinterleaved(read, pairing) for read in rotation.reads]
    inputs = tuple(dict.fromkeys([*(read.value for read in reads), *unturned]))
    body = GraphBuilder()
    inner = {value: body.input("", value.type) for value in inputs}
    operands = [body.view(inner[read.value], ops.View(shape, read.index)) for read in reads]
    table = constant(np.array(_signs(*reads[2:]), last.output.dtype.numpy))
    signs = body.view(table, ops.View(shape, (pairing.place,)))
    # The product with 1 or -1 is exact, and takes the place of the addition.
    result = body.elementwise(lambda a, c, b, s, sign: fma(b * s, sign, a * c), *operands, signs)
    for rest in unturned:  # joined before the reshape, the turned part is written in place
        split = (*shape[:axis], rest.shape[axis] // shape[axis + 1], *shape[axis + 1 :])
        result = body.apply(ops.Concat(axis), result, body.reshape(inner[rest], split))
    op = ops.Composite("rotary", (axis,), body.finish([body.reshape(result, last.output.shape)]))
    return Node(op, inputs, last.outputs, sources_of([last, *rotation.parts]))
