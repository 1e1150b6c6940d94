"""Groups primitives into `Fused` nodes, each of which becomes one kernel.

A view disappears into its readers wherever their accesses stay affine; elsewhere it remains as a
copy. Then each node merges into its only reader, if that computes no element twice.

A gather by constant indices, a *lookup*, is a view whose subscripts are in a table. Only work on
single elements reads through one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rivloom.expr import (
    Expr,
    as_dim,
    cast,
    const,
    least,
    linear_in,
    load,
    loads_in,
    maximum,
    minimum,
    replace_loads,
    substitute,
    walk,
)
from rivloom.expr.dtypes import BOOL, I8, I32, INDEX, U8
from rivloom.expr.fields import has_fields
from rivloom.expr.index import dot, product
from rivloom.expr.math import FUNCTIONS
from rivloom.graph import ops
from rivloom.graph.filters import is_filter
from rivloom.graph.fused import Decode, Formula, Fused, anchor_result, whole_of
from rivloom.graph.ir import Graph, Node, Op, Shape, Value, axes_of
from rivloom.graph.parts import final_reshapes
from rivloom.graph.passes.dead_code import remove_dead_code
from rivloom.graph.passes.layout import Layouts, reads_any_order, wants_channels_last
from rivloom.graph.passes.place_widenings import TAKES_WIDENING, is_widening, needs_rows_of_bytes
from rivloom.graph.rewrite import sources_of
from rivloom.graph.views import is_affine, is_view

MAX_INPUTS = 8
"""A kernel takes each input in a register."""
MAX_OPERATIONS = 96
"""In one expression. It bounds a kernel's size, and the work of each merge."""

_LONGEST_EPILOGUE = 6
_FUNCTION_SIZE = 20
"""About how many operations `exp` or `tanh` becomes."""
_TAKES_EPILOGUE = (type(None), ops.Conv, ops.MatMul, ops.Pool, ops.Reduce, ops.Composite)
_TAKES_PROLOGUE = (ops.Reduce, ops.Concat, ops.Pad)


def fuse(graph: Graph, layouts: Layouts, keeps_bytes: bool = False) -> Graph:
    """With `keeps_bytes`, a kernel ends where it narrows its sums, as an accelerator's must."""
    unviewed = remove_dead_code(_absorb_views(graph, layouts))
    return _merge_into_readers(unviewed, layouts, keeps_bytes)


def _offsets(formula: Formula, inputs: Sequence[Value], layouts: Layouts) -> list[Expr]:
    """Where each load falls in memory. A constant's layout is still open, so all its subscripts
    count."""
    offsets: list[Expr] = []
    for found in loads_in(formula.element):
        value = inputs[found.value]
        offsets += [dot(found.args, layouts.strides(value))] if value.data is None else found.args
    return offsets


def _reads_affinely(
    formula: Formula, inputs: Sequence[Value], layouts: Layouts, *, but_for_lookups: bool = False
) -> bool:
    axes, offsets = axes_of(formula.shape), _offsets(formula, inputs, layouts)
    if but_for_lookups:
        offsets = [replace_loads(at, lambda found: const(0, found.dtype)) for at in offsets]
    return all(is_affine(offset, axes) for offset in offsets)


def _filters(op: Op | None, operands: Sequence[Value | Formula]) -> bool:
    return len(operands) == 2 and is_filter(op, operands[1].type)


def _is_small(formula: Formula) -> bool:
    parts = (part for part in walk(formula.element) if part.args)
    return sum(_FUNCTION_SIZE if part.op in FUNCTIONS else 1 for part in parts) <= MAX_OPERATIONS


def _absorb_views(graph: Graph, layouts: Layouts) -> Graph:
    views: dict[Value, Node] = {}
    nodes: list[Node] = []
    offloaded = (
        node for node in graph.nodes if isinstance(node.op, ops.MatMul) and node.op.in_rows
    )
    in_rows = {value for node in offloaded for value in node.inputs}
    for node in graph.nodes:
        if node.op.bodies:
            nodes.append(node)
            continue
        if isinstance(node.op, Decode):
            nodes.append(replace(node, op=Fused(None, (), node.op.formula)))
            continue
        inputs: dict[Value, int] = {}
        operands: list[Formula] = []
        absorbed = [node]
        for position, value in enumerate(node.inputs):
            read: Sequence[Value] = (value,)
            formula, view = whole_of(value), views.get(value)
            is_weight = isinstance(node.op, ops.Product) and position == 1
            decode = graph.producers.get(value)
            if view and _can_read_through(node, position, view, layouts, node.output in in_rows):
                formula, read = _epilogue(view), view.inputs
                absorbed.append(view)
            elif is_weight and decode and isinstance(decode.op, Decode):
                formula, read = decode.op.formula, decode.inputs
            numbers = [inputs.setdefault(each, len(inputs)) for each in read]
            operands.append(_renumbered(formula, numbers))
        nodes.append(
            Node(_as_fused(node, operands), tuple(inputs), node.outputs, sources_of(absorbed))
        )
        if is_view(node):
            views[node.output] = nodes[-1]
    return graph.with_nodes(nodes)


def _renumbered(formula: Formula, numbers: Sequence[int]) -> Formula:
    element = replace_loads(formula.element, lambda x: load(numbers[x.value], x.dtype, *x.args))
    return replace(formula, element=element)


def _epilogue(node: Node) -> Formula:
    assert isinstance(node.op, Fused)
    return node.op.epilogue


def _can_read_through(
    reader: Node, position: int, view: Node, layouts: Layouts, has_no_lanes: bool
) -> bool:
    formula = _epilogue(view)
    if (
        is_view(reader)
        and _spreads(reader)
        and not _reads_affinely(formula, view.inputs, layouts, but_for_lookups=True)
    ):
        return False  # a small copy, and not a large one
    if is_view(reader) or (position == 0 and _filters(reader.op, reader.inputs)):
        return _is_small(formula)
    is_elementwise = isinstance(reader.op, ops.Elementwise)
    if not _reads_affinely(formula, view.inputs, layouts, but_for_lookups=is_elementwise):
        return False
    axis = _axis_in_lanes(reader, position, layouts)
    if axis is None or has_no_lanes or formula.shape[axis] == 1:
        return True
    offset = dot(formula.element.args, layouts.strides(view.inputs[0]))
    along_lanes = linear_in(offset, axes_of(formula.shape)[axis])
    return along_lanes is not None and as_dim(along_lanes[0]) == 1


def _spreads(view: Node) -> bool:
    """Whether it repeats elements in a way that its own readers can read through."""
    index = view.op.index if isinstance(view.op, ops.View) else ()
    is_larger = least(view.output.type.size - view.inputs[0].type.size) > 0
    return is_larger and all(is_affine(each, axes_of(view.output.shape)) for each in index)


def _axis_in_lanes(node: Node, position: int, layouts: Layouts) -> int | None:
    """The axis along which an input's elements must be neighbours in memory, if there is one."""
    if isinstance(node.op, ops.Elementwise) and is_widening(node.op.expr) and not position:
        return layouts[node.output][-1] if node.output.rank > 1 else None
    if needs_rows_of_bytes(node, position):
        return -1
    if position or not wants_channels_last(node.op) or reads_any_order(node):
        return None
    return 1 if layouts.strides(node.inputs[0])[1] == 1 else -1


def _as_fused(node: Node, operands: Sequence[Formula]) -> Fused:
    op, shape = node.op, node.output.shape
    if isinstance(op, ops.View):
        return Fused(None, (), Formula(shape, operands[0].at(op.index)))
    if isinstance(op, ops.Gather) and is_view(node):
        (data, table), axes = operands, axes_of(shape)
        end = op.axis + len(table.shape)
        # The table holds no other index, but only the clamp proves that.
        position = maximum(cast(table.at(axes[op.axis : end]), INDEX), 0)
        position = minimum(position, data.shape[op.axis] - 1)
        return Fused(None, (), Formula(shape, data.at((*axes[: op.axis], position, *axes[end:]))))
    if isinstance(op, ops.Elementwise):
        elements = {ops.argument(n, x.element.dtype): x.element for n, x in enumerate(operands)}
        return Fused(None, (), Formula(shape, substitute(op.expr, elements)))
    return Fused(op, tuple(operands), Formula(shape, anchor_result(node.output.dtype)))


def _merge_into_readers(graph: Graph, layouts: Layouts, keeps_bytes: bool) -> Graph:
    """Works backwards, so that a value with several readers merges once they have become one."""
    nodes: dict[int, Node] = dict(enumerate(graph.nodes))
    readers: dict[Value, set[int]] = defaultdict(set)
    for position, node in nodes.items():
        for value in node.inputs:
            readers[value].add(position)
    outputs, reshapes = set(graph.outputs), set(final_reshapes(graph, layouts))
    for position, node in reversed(list(enumerate(graph.nodes))):
        if node.op.bodies or node.output in outputs or len(readers[node.output]) != 1:
            continue
        (reader,) = readers[node.output]
        is_free = _is_concat(nodes[reader]) or nodes[reader] in reshapes
        if is_free and _can_be_an_epilogue(node, graph):
            continue  # with its producer, it can write straight into the reader's result
        if _waits_in_memory(node, nodes[reader], graph):
            continue
        if keeps_bytes and _gives_bytes_of_sums(node, graph):
            continue
        if (merged := _merged(node, nodes[reader], layouts)) is not None:
            nodes[reader] = merged
            del nodes[position]
            for value in node.inputs:
                readers[value].discard(position)
                readers[value].add(reader)
    return graph.with_nodes(list(nodes.values()))


def _waits_in_memory(node: Node, reader: Node, graph: Graph) -> bool:
    """Whether it narrows one of two results that meet. Only one kernel can take on their reader,
    and the other's result must be stored, so that should be the narrow one."""

    def is_wide_result(value: Value) -> bool:
        producer = graph.producers.get(value)
        is_fresh = producer and graph.uses[value] == 1 and not producer.op.bodies
        return bool(
            is_fresh
            and producer
            and value.dtype.bits >= 32
            and _can_be_an_epilogue(producer, graph)
        )

    if node.output.dtype.bits >= 32 or node.output.dtype is BOOL:
        return False
    return any(map(is_wide_result, node.inputs)) and any(map(is_wide_result, reader.inputs))


def _gives_bytes_of_sums(node: Node, graph: Graph) -> bool:
    return node.output.dtype in (I8, U8) and _can_be_an_epilogue(node, graph)


def _is_concat(node: Node) -> bool:
    return isinstance(node.op, Fused) and isinstance(node.op.anchor, ops.Concat)


def _can_be_an_epilogue(node: Node, graph: Graph, depth: int = _LONGEST_EPILOGUE) -> bool:
    """Whether elementwise nodes that serve nothing else lead back from it to a kernel."""
    assert isinstance(node.op, Fused)
    if node.op.anchor is not None or not depth:
        return isinstance(node.op.anchor, (ops.Conv, ops.MatMul, ops.Pool))
    sole = (value for value in node.inputs if graph.uses[value] == 1)
    alike = (graph.producers.get(value) for value in sole if value.shape == node.output.shape)
    return any(_can_be_an_epilogue(n, graph, depth - 1) for n in alike if n and not n.op.bodies)


def _merged(producer: Node, reader: Node, layouts: Layouts) -> Node | None:
    first, second = producer.op, reader.op
    if not isinstance(first, Fused) or not isinstance(second, Fused):
        return None
    inputs = [v for v in dict.fromkeys(reader.inputs + producer.inputs) if v is not producer.output]
    if len(inputs) > MAX_INPUTS or not _may_merge(
        first, second, reader.inputs.index(producer.output)
    ):
        return None

    def renumbered(formula: Formula, old_inputs: Sequence[Value]) -> Formula:
        def read(found: Expr) -> Expr:
            if old_inputs[found.value] is producer.output:
                return renumbered(first.epilogue, producer.inputs).at(found.args)
            return load(inputs.index(old_inputs[found.value]), found.dtype, *found.args)

        return replace(formula, element=replace_loads(formula.element, read))

    main, other = (producer, reader) if first.anchor or not second.anchor else (reader, producer)
    anchored = first if main is producer else second
    operands = tuple(renumbered(operand, main.inputs) for operand in anchored.operands)
    op = Fused(anchored.anchor, operands, renumbered(second.epilogue, reader.inputs))
    formulas = [each for each in (*operands, op.epilogue) if not has_fields(each.element)]
    free = operands[:1] if _filters(op.anchor, operands) else ()
    affine = partial(_reads_affinely, inputs=inputs, layouts=layouts, but_for_lookups=not op.anchor)
    if not all(_is_small(each) and (each in free or affine(each)) for each in formulas):
        return None
    return Node(op, tuple(inputs), reader.outputs, sources_of((main, other)))


def _requantizes(op: Fused) -> bool:
    """Such work belongs with the sums that it narrows, or those would be stored in its place."""
    element = op.epilogue.element
    is_narrow = element.dtype.is_integer and element.dtype.bits <= 16
    loads = loads_in(element)
    has_lookups = any(subscript.loads for found in loads for subscript in found.args)
    return is_narrow and not has_lookups and any(found.dtype is I32 for found in loads)


def _may_merge(producer: Fused, reader: Fused, position: int) -> bool:
    """Whether the reader takes each of the producer's elements once, where it can compute."""
    reads: list[tuple[bool, Shape, Expr]] = [
        (formula is reader.epilogue, formula.shape, found)
        for formula in (*reader.operands, reader.epilogue)
        for found in loads_in(formula.element)
        if found.value == position
    ]
    if len(reads) != 1:
        return False
    ((in_epilogue, shape, found),) = reads
    if producer.anchor is not None or _requantizes(producer):
        in_place = shape == producer.epilogue.shape and found.args == axes_of(shape)
        return in_place and reader.anchor is None and isinstance(producer.anchor, _TAKES_EPILOGUE)
    if _filters(reader.anchor, reader.operands) and found in loads_in(reader.operands[0].element):
        return True
    if not in_epilogue and isinstance(reader.anchor, TAKES_WIDENING):
        return is_widening(producer.epilogue.element)
    if reader.anchor is None:  # as after a crop, it may need only some
        return least(producer.epilogue.type.size - product(shape)) >= 0
    if product(shape) != producer.epilogue.type.size:
        return False
    return isinstance(reader.anchor, _TAKES_EPILOGUE if in_epilogue else _TAKES_PROLOGUE)
