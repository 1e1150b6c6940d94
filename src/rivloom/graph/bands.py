"""Computes a run of fused nodes one band of its result at a time.

The tensors inside the run then exist only a band at a time, which saves memory. Where windows
overlap, the rows at a band's edges are computed again for the next, which costs cycles.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rivloom.expr import Expr, load, loads_in, replace_loads
from rivloom.expr.index import terms_of
from rivloom.graph import ops
from rivloom.graph.fused import Formula, Fused, anchor_result, whole_of
from rivloom.graph.ir import Node, Op, Shape, TensorType, Value, axes_of
from rivloom.graph.passes.layout import Layouts


@dataclass(frozen=True)
class Band:
    """The elements of a tensor from `start` up to `stop` along one axis."""

    axis: int
    start: int
    stop: int

    def shape_in(self, whole: Shape) -> Shape:
        return (*whole[: self.axis], self.stop - self.start, *whole[self.axis + 1 :])


def cut(value: Value, axis: int, count: int) -> list[Band]:
    """`count` bands of nearly equal size; none if the axis is too short or symbolic."""
    size = value.shape[axis]
    if not isinstance(size, int) or size < count:
        return []
    return [Band(axis, size * at // count, size * (at + 1) // count) for at in range(count)]


def bands_behind(nodes: Sequence[Node], last: Band) -> Iterator[tuple[Node, Band]]:
    """Each node with the band of its result that is needed for `last` of the final node's, from
    the final node backwards for as long as bands are enough."""
    needed: dict[Value, Band | None] = {nodes[-1].outputs[0]: last}
    for node in reversed(nodes):
        band = needed.get(node.outputs[0])
        narrowed = None if band is None else _narrowed(node, band)
        if band is None or narrowed is None:
            return
        for formula, part in narrowed[1]:
            for found in loads_in(formula.element):
                value, read = node.inputs[found.value], part and _band_read(formula, found, part)
                needed[value] = _hull(needed.get(value, read), read)
        yield node, band


def in_bands(nodes: Sequence[Node], bands: Sequence[Band], layouts: Layouts) -> list[Node]:
    """Nodes that give the last of `nodes`' result band by band. No other result is left whole."""
    result, rewritten, pieces = nodes[-1].output, list[Node](), list[Value]()
    for last in bands:
        stand_ins: dict[Value, tuple[Value, Band]] = {}
        for node, band in reversed(list(bands_behind(nodes, last))):
            rewritten.append(_band_node(node, band, stand_ins))
            stand_ins[node.output] = rewritten[-1].output, band
            layouts[rewritten[-1].output] = layouts[node.output]
        pieces.append(rewritten[-1].output)
    operands = tuple(whole_of(piece, position) for position, piece in enumerate(pieces))
    joined = Formula(result.shape, anchor_result(result.dtype))
    concat = Fused(ops.Concat(bands[0].axis), operands, joined)
    return [*rewritten, Node(concat, tuple(pieces), (result,), nodes[-1].sources)]


def _hull(first: Band | None, second: Band | None) -> Band | None:
    if first is None or second is None or first.axis != second.axis:
        return None
    return Band(first.axis, min(first.start, second.start), max(first.stop, second.stop))


def _narrowed(node: Node, band: Band) -> tuple[Op | None, list[tuple[Formula, Band | None]]] | None:
    """The anchor that gives `band`, and the band that it needs of each operand and the epilogue.
    None in place of a band stands for the whole."""
    if not isinstance(node.op, Fused):
        return None
    anchor, operands, axis = node.op.anchor, node.op.operands, band.axis
    needs: list[Band | None] = [band] * len(operands)
    match anchor:
        case ops.Conv() | ops.Pool() if axis != 1:
            needs[1:] = [None] * len(needs[1:])
            if axis > 1:
                slid = _slid_back(anchor.windows[axis - 2], operands[0].shape[axis], band)
                if slid is None:
                    return None
                windows = (*anchor.windows[: axis - 2], slid[0], *anchor.windows[axis - 1 :])
                anchor, needs[0] = replace(anchor, windows=windows), slid[1]
        case ops.MatMul():
            from_end = node.output.rank - axis
            needs = [None if from_end == 1 else band, None if from_end == 2 else band]
        case ops.Reduce(axes=axes) if axis not in axes:
            pass
        case ops.Concat() if axis != anchor.axis:
            pass
        case _ if anchor is not None:
            return None
    return anchor, [*zip(operands, needs, strict=True), (node.op.epilogue, band)]


def _slid_back(window: ops.Window, size: object, band: Band) -> tuple[ops.Window, Band] | None:
    """The input's rows behind a band of outputs, and the window with the padding that is left."""
    start = band.start * window.stride - window.before
    stop = (band.stop - 1) * window.stride - window.before + window.span
    if not isinstance(size, int) or stop <= 0 or start >= size:
        return None
    inside = Band(band.axis, max(start, 0), min(stop, size))
    return replace(window, before=inside.start - start, after=stop - inside.stop), inside


def _band_read(formula: Formula, found: Expr, band: Band) -> Band | None:
    """What a load reads for a band of its formula, if that is a band too."""
    variable = axes_of(formula.shape)[band.axis]
    moving = [at for at, subscript in enumerate(found.args) if variable in subscript.variables]
    if len(moving) != 1:
        return None
    terms, constant = terms_of(found.args[moving[0]])
    if list(terms) != [variable] or (step := terms[variable]) < 0:
        return None
    return Band(moving[0], band.start * step + constant, (band.stop - 1) * step + constant + 1)


def _band_node(node: Node, band: Band, stand_ins: dict[Value, tuple[Value, Band]]) -> Node:
    narrowed = _narrowed(node, band)
    assert narrowed is not None

    def read(found: Expr) -> Expr:
        if (stand_in := stand_ins.get(node.inputs[found.value])) is None:
            return found
        subscripts, held = list(found.args), stand_in[1]
        subscripts[held.axis] -= held.start
        return load(found.value, found.dtype, *subscripts)

    def restricted(formula: Formula, part: Band | None) -> Formula:
        if part is None:
            return formula
        shape = part.shape_in(formula.shape)
        index = list(axes_of(shape))
        index[part.axis] += part.start
        return Formula(shape, replace_loads(formula.at(index), read))

    *operands, epilogue = (restricted(*each) for each in narrowed[1])
    inputs = tuple(stand_ins[value][0] if value in stand_ins else value for value in node.inputs)
    output = Value("", TensorType(node.output.dtype, epilogue.shape))
    return Node(Fused(narrowed[0], tuple(operands), epilogue), inputs, (output,), node.sources)
