"""One form for matrix products, convolutions and pools, which the register-tiled kernels work on.

    result[group, positions, column] = combined over taps and k:
        left[group, positions + taps, k] * right[group, taps, k, column]

Columns go in the vector lanes. The last slide's positions are the rows of a register tile.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from rivloom.expr import (
    Dim,
    DType,
    Expr,
    as_dim,
    as_index,
    greatest,
    linear_in,
    loads_in,
    product,
    substitute,
    var,
    walk,
)
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import INDEX, integer
from rivloom.expr.index import dot
from rivloom.graph import ops
from rivloom.graph.fused import Formula
from rivloom.graph.ir import axes_of
from rivloom.graph.views import unflatten
from rivloom.kernels.axes import Axis, new_axis
from rivloom.kernels.constants import Axes, Weights, weights_of
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.sliding import Slide
from rivloom.loops.ir import Buffer

Point = Mapping[Expr, Dim]


@dataclass(frozen=True)
class Contraction:
    groups: tuple[Axis, ...]
    slides: tuple[Slide, ...]
    depth: Axis
    columns: Axis
    left: Expr
    right: Expr | None
    """None for a pool."""
    weights: Weights | None
    combine: str
    place: Expr
    epilogue: Expr
    accumulator: DType
    piece: int | None = None
    """If the right operand's columns are evenly spaced only within runs: the length of those."""
    dot: Dot | None = None
    partial_sums: DType | None = None
    bundle: int = 1
    """If above 1, the operands are words of so many elements, and the depth counts those."""

    @property
    def lines(self) -> tuple[Slide, ...]:
        """The slides outside the tiled one."""
        return self.slides[:-1]

    @property
    def line_count(self) -> int:
        """The most lines of outputs that one group has."""
        return prod(greatest(line.outputs) for line in self.lines)

    @property
    def width(self) -> Slide:
        return self.slides[-1]

    @property
    def taps(self) -> int:
        return greatest(product(slide.window.size for slide in self.slides))

    def can_bundle(self, count: int) -> bool:
        """Whether the weights can be stored so many elements of the depth at a time."""
        encoding = self.weights and self.weights.encoding
        return self.weights is not None and not (encoding and encoding.period % count)

    @property
    def is_channelwise(self) -> bool:
        """Whether each column reads only its own input, as in pools and depthwise convolution."""
        return self.columns.variable in self.left.variables or self.right is None


def contraction_of(builder: KernelBuilder) -> Contraction | None:
    op = builder.problem.op
    if 0 in [size for operand in op.operands for size in operand.shape]:
        return None
    match op.anchor:
        case ops.MatMul():
            found = _from_matmul(builder)
        case ops.Conv(is_pointwise=True, dot=None) if _has_channels_apart(builder):
            found = _from_positions(builder, op.anchor)
        case ops.Conv() | ops.Pool():
            found = _from_windows(builder, op.anchor)
        case _:
            return None
    return join_slides(found)


def _slide(number: int, outputs: Dim, inputs: Dim, window: ops.Window = ops.Window()) -> Slide:  # noqa: B008
    position = var(f"position{number}", INDEX, (0, max(greatest(outputs), greatest(inputs))))
    return Slide(position, new_axis(f"tap{number}", window.size).variable, outputs, inputs, window)


def unit_slide(number: int) -> Slide:
    """One more axis, of a single position."""
    return _slide(100 + number, 1, 1)


def in_words(contraction: Contraction, count: int) -> Contraction | None:
    """With its bytes read `count` at a time, if they lie along the depth and are aligned."""
    left, depth, word = contraction.left, contraction.depth, integer(8 * count, signed=False)
    along = linear_in(left.args[0], depth.variable) if left.op == "load" else None
    if along is None or as_dim(along[0]) != 1 or as_dim(along[1] % count) != 0:
        return None
    steps, right = new_axis("word", depth.stop // count), Buffer("right", word, 1)[0]
    left = left.value.viewed_as(word)[along[1] // count + steps.variable]
    return replace(contraction, depth=steps, left=left, right=right, bundle=count)


def _build(
    builder: KernelBuilder,
    axes: tuple[tuple[Axis, ...], tuple[Slide, ...], Axis, Axis],
    indices: Sequence[Sequence[Dim]],
    combine: str = "add",
    swapped: bool = False,
) -> Contraction:
    """`indices` has the subscripts of the result, and then those of the left and right operands."""
    op, (groups, slides, depth, columns) = builder.problem.op, axes
    formulas = op.operands[::-1] if swapped else op.operands
    left, *right = (builder.in_memory(f).at(i) for f, i in zip(formulas, indices[1:], strict=True))
    weights = None
    if right:
        taps = [Axis(slide.tap, slide.window.size) for slide in slides]
        weights = weights_of(
            builder, formulas[1].at(indices[2]), Axes(groups, taps, depth, columns)
        )
    place, epilogue = builder.output.at(indices[0]), builder.in_memory(op.epilogue).at(indices[0])
    assert op.anchor is not None
    (result,) = op.anchor.infer(*(operand.type for operand in op.operands))
    operands = left, right[0] if right else None, weights
    contraction = Contraction(*axes, *operands, combine, place, epilogue, result.dtype)
    if not isinstance(op.anchor, ops.Product):
        return contraction
    return replace(contraction, dot=op.anchor.dot, partial_sums=op.anchor.partial_sums)


def _moving(builder: KernelBuilder, found: Expr) -> frozenset[Expr]:
    """The variables that change what a load reads. A broadcast constant has strides of 0."""
    if isinstance(found.value, Buffer):
        return found.variables
    return dot(found.args, builder.problem.inputs[found.value].strides).variables


def _from_matmul(builder: KernelBuilder) -> Contraction:
    """Batch axes along which the right operand stays the same are just more rows."""
    left, right = builder.problem.op.operands
    depth, columns = new_axis("k", left.shape[-1]), new_axis("column", right.shape[-1])
    groups: list[Axis] = []
    slides: list[Slide] = []
    outer: list[Expr] = []
    followed = {axis for found in loads_in(right.element) for axis in _moving(builder, found)}
    for number, (size, axis) in enumerate(zip(left.shape[:-1], axes_of(left.shape), strict=False)):
        if number < len(left.shape) - 2 and axis in followed:
            groups.append(new_axis(f"group{number}", size))
            outer.append(groups[-1].variable)
        else:
            slides.append(_slide(number, size, size))
            outer.append(slides[-1].variable)
    k, column = depth.variable, columns.variable
    batch = (at if any(at is group.variable for group in groups) else 0 for at in outer[:-1])
    indices = (*outer, column), (*outer, k), (*batch, k, column)
    return _build(builder, (tuple(groups), tuple(slides), depth, columns), indices)


def _from_windows(builder: KernelBuilder, anchor: ops.Conv | ops.Pool) -> Contraction:
    x, result = builder.problem.op.operands[0].shape, builder.problem.output.type.shape
    batch = _slide(0, x[0], x[0])
    spatial = [_slide(n, result[n], x[n], window) for n, window in enumerate(anchor.windows, 2)]
    positions, taps = [s.variable for s in spatial], [s.tap for s in spatial]
    count = anchor.groups if isinstance(anchor, ops.Conv) else x[1]
    channelwise = isinstance(anchor, ops.Pool) or count == x[1] == result[1]
    groups = () if channelwise else (new_axis("group", count),)
    depth = new_axis("k", 1 if channelwise else x[1] // count)
    columns = new_axis("column", result[1] if channelwise else result[1] // count)
    source = output = columns.variable
    for group in groups:
        source = group.variable * depth.stop + depth.variable
        output = group.variable * columns.stop + columns.variable
    indices = [(batch.variable, output, *positions), (batch.variable, source, *positions)]
    axes = groups, (batch, *spatial), depth, columns
    if isinstance(anchor, ops.Pool):
        return _build(builder, axes, indices, anchor.combine)
    return _build(builder, axes, [*indices, (output, depth.variable, *taps)])


def _has_channels_apart(builder: KernelBuilder) -> bool:
    """Whether a convolution's input and result both have neighbouring positions side by side."""

    def step(formula: Formula) -> Dim | None:
        linear = linear_in(loads_in(formula.element)[0].args[0], axes_of(formula.shape)[-1])
        return linear and as_dim(linear[0])

    x = builder.in_memory(builder.problem.op.operands[0])
    has_both = min(greatest(x.shape[1]), greatest(builder.output.shape[-1])) > 1
    are_plain = all(operand.element.op == "load" for operand in builder.problem.op.operands)
    return has_both and are_plain and step(x) == step(builder.output) == 1


def _from_positions(builder: KernelBuilder, anchor: ops.Conv) -> Contraction:
    """The weights times the input: filters are the rows, and positions the columns."""
    x, (batch, filters, *spatial) = builder.problem.op.operands[0], builder.output.shape
    depth, rows = new_axis("k", x.shape[1]), _slide(0, filters, filters)

    def across(joined: int) -> Contraction:
        sizes = batch, *spatial[:-joined]
        groups = tuple(new_axis(f"group{number}", size) for number, size in enumerate(sizes))
        columns = new_axis("column", product(spatial[-joined:]))
        image, *lines = (group.variable for group in groups)
        at = *lines, *unflatten(columns.variable, tuple(spatial[-joined:]))
        weight = rows.variable, depth.variable, *[as_index(0)] * len(at)
        source = (
            position * window.stride for position, window in zip(at, anchor.windows, strict=True)
        )
        indices = (image, rows.variable, *at), weight, (image, depth.variable, *source)
        return _build(builder, (groups, (rows,), depth, columns), indices, swapped=True)

    def is_affine(form: Contraction, *more: Expr | None) -> bool:
        accesses = loads_in(form.place, form.epilogue, *(each for each in more if each is not None))
        return all(linear_in(each.args[0], form.columns.variable) for each in accesses)

    forms = [across(joined) for joined in range(len(spatial), 1, -1)]
    if whole := next((form for form in forms if is_affine(form, form.right)), None):
        return whole
    if forms and is_affine(forms[-1]) and isinstance(spatial[-1], int):
        return replace(forms[-1], piece=spatial[-1])
    return across(1)


def substituted(contraction: Contraction, values: Mapping[Expr, Expr | int]) -> Contraction:
    left, place, epilogue = (
        substitute(part, values)
        for part in (contraction.left, contraction.place, contraction.epilogue)
    )
    return replace(contraction, left=left, place=place, epilogue=epilogue)


def join_slides(contraction: Contraction, by_copying: bool = False) -> Contraction:
    """Where windows have one tap and lines follow each other in memory, tiles run across them.

    If the input is to be copied, neither its strides nor its order stand in the way.
    """

    def divisions(candidate: Contraction) -> int:
        parts = walk(candidate.place, candidate.epilogue, *(() if by_copying else [candidate.left]))
        return sum(part.op in ("floordiv", "mod") for part in parts)

    if by_copying:
        strided = {s.variable: s.variable * s.window.stride for s in contraction.slides}
        slides = (replace(s, inputs=s.outputs, window=ops.Window()) for s in contraction.slides)
        left = substitute(contraction.left, strided)
        contraction = replace(contraction, left=left, slides=tuple(slides))
    while len(contraction.slides) > 1:
        *others, outer, inner = contraction.slides
        if outer.window != ops.Window() or inner.window != ops.Window():
            break
        size = as_dim(outer.outputs * inner.outputs)
        both = replace(
            inner, variable=new_axis(f"row{len(others)}", size).variable, outputs=size, inputs=size
        )
        parts = both.variable // inner.outputs, both.variable % inner.outputs
        joined = substituted(
            contraction, dict(zip((outer.variable, inner.variable), parts, strict=True))
        )
        if divisions(joined) > divisions(contraction):
            break
        contraction = replace(joined, slides=(*others, both))
    return contraction
