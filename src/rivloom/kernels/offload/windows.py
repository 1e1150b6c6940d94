"""Any fused node that an accelerator might take, as windows that slide over lines of rows.

    result[groups, line, row, column] = epilogue(combined over taps and k:
        left[groups, line + tap, row + tap, k] * right[groups, taps, k, column])

In a channelwise layer there is no `k`, and each column reads its own.
"""

from __future__ import annotations

from dataclasses import replace

from rivloom.expr import (
    Dim,
    Expr,
    as_dim,
    greatest,
    least,
    linear_in,
    loads_in,
    substitute,
    transform,
)
from rivloom.expr.dtypes import I32
from rivloom.graph import ops
from rivloom.graph.ir import axes_of
from rivloom.kernels.axes import Axis, Nest, axes_over, new_axis, normalized
from rivloom.kernels.contraction import Contraction, contraction_of, unit_slide
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.sliding import Slide

_WIDEST_SPLIT = 256


class UnsuitedError(Exception):
    """The accelerator cannot take the layer. The message says why."""


def step_of(element: Expr, variable: Expr) -> Dim | None:
    """How far a load moves with the variable, if it moves evenly and never back."""
    linear = linear_in(element.args[0], variable)
    return as_dim(linear[0]) if linear and least(linear[0]) >= 0 else None


def taps_of(slide: Slide) -> Dim:
    """A window that covers the whole of an axis is as long as that turns out to be."""
    covers = slide.outputs == 1 and slide.window == ops.Window(greatest(slide.inputs))
    return slide.inputs if covers else slide.window.size


def windows_of(builder: KernelBuilder, width: int) -> Contraction:
    """It has exactly two slides. Without an anchor, `left` is only a placeholder."""
    anchor = builder.problem.op.anchor
    if isinstance(anchor, ops.Reduce | ops.Gather | None):
        found: Contraction | None = _from_nest(builder, anchor, width)
    else:
        found = contraction_of(builder)
    if found is None:
        raise UnsuitedError("the accelerator has no such operation")
    *outer, lines, rows = (unit_slide(0), *found.slides)
    if any(slide.window != ops.Window() for slide in outer):
        raise UnsuitedError("its window has more than two axes")
    groups = (*found.groups, *(Axis(slide.variable, slide.outputs) for slide in outer))
    first = {axis.variable: 0 for axis in groups if axis.stop == 1}
    parts = {name: getattr(found, name) for name in ("left", "right", "place", "epilogue")}
    parts = {
        name: part if part is None else substitute(part, first) for name, part in parts.items()
    }
    kept = tuple(axis for axis in groups if axis.stop != 1 or axis in found.groups)
    return _skipping(replace(found, groups=kept, slides=(lines, rows), **parts))


def _skipping(layer: Contraction) -> Contraction:
    """Where a window has one tap, only the positions that it meets need to be moved."""
    left, slides = layer.left, []
    for slide in layer.slides:
        if slide.window == ops.Window(stride=slide.window.stride):
            left = substitute(left, {slide.variable: slide.variable * slide.window.stride})
            slide = replace(slide, inputs=slide.outputs, window=ops.Window())
        slides.append(slide)
    return replace(layer, left=left, slides=tuple(slides))


def with_taps_in_depth(layer: Contraction, width: int) -> Contraction:
    """With few channels, the taps along a row lie side by side, and fill the array better as one
    longer depth."""
    (lines, rows), depth = layer.slides, greatest(layer.depth.stop)
    window, (element,) = rows.window, loads_in(layer.left)
    is_dense = window == ops.Window(window.size, window.stride)
    is_dense &= step_of(element, rows.variable) == depth
    is_dense &= depth == 1 or step_of(element, layer.depth.variable) == 1
    if not is_dense or -(-window.size * depth // width) >= window.size * -(-depth // width):
        return layer
    joined = new_axis("joined", window.size * depth)
    start = substitute(
        element, {rows.variable: rows.variable * window.stride, layer.depth.variable: 0}
    )
    moved = element.value[start.args[0] + joined.variable]
    left = transform(layer.left, {element: moved}.get)
    rows = replace(rows, inputs=rows.outputs, window=ops.Window())
    return replace(layer, slides=(lines, rows), depth=joined, left=left)


def _from_nest(
    builder: KernelBuilder, anchor: ops.Reduce | ops.Gather | None, width: int
) -> Contraction | None:
    """A gather comes out as its indices, for the output stage to look up in a table."""
    op = builder.problem.op
    axes, value = axes_of(op.epilogue.shape), builder.in_memory(op.epilogue).element
    nest = Nest(axes_over(axes, op.epilogue.shape), builder.output.element, value)
    if isinstance(anchor, ops.Gather):
        if op.operands[0].shape != (256,) or value.op != "var":
            return None
        nest = replace(nest, value=builder.in_memory(op.operands[1]).element)
    elif anchor is not None:
        x = builder.in_memory(op.operands[0])
        reduced = {at: new_axis(f"reduced{at}", x.shape[at]) for at in anchor.axes}
        index = [reduced[at].variable if at in reduced else axis for at, axis in enumerate(axes)]
        summed = tuple(axis for axis in reduced.values() if axis.stop != 1)
        first = {axis.variable: 0 for axis in reduced.values() if axis.stop == 1}
        term = substitute(x.at(index), first)
        nest = replace(nest, reduced=summed, combine=anchor.combine, term=term)
    nest = normalized(nest)
    if not nest.axes or len(nest.reduced) > 1:
        return None
    return _as_windows(nest if nest.reduced else _in_rows(nest, width))


def _in_rows(nest: Nest, width: int) -> Nest:
    """A single long axis becomes rows, as near a multiple of the array's width as divides it."""
    axis, *others = nest.axes
    lengths = [n for n in range(1, _WIDEST_SPLIT + 1) if as_dim(axis.stop % n) == 0]
    length = max(lengths, key=lambda n: (n / (n + -n % width), n))
    if others or length == axis.stop:
        return nest
    rows, columns = new_axis("row", axis.stop // length), new_axis("column", length)
    split = nest.substituted({axis.variable: rows.variable * length + columns.variable})
    return replace(split, axes=(rows, columns))


def _as_windows(nest: Nest) -> Contraction:
    """The rows are what is reduced, or else the axis along which an input lies, if not the last."""
    *outer, columns = nest.axes
    inputs = loads_in(nest.value)
    outer.sort(key=lambda axis: any(step_of(each, axis.variable) == 1 for each in inputs))
    tap = new_axis("tap", 1).variable
    slides = [Slide(a.variable, tap, a.stop, a.stop, ops.Window()) for a in outer]
    for axis in nest.reduced:
        if least(axis.stop) < 1:
            raise UnsuitedError("it reduces an axis that may be empty")
        slides.append(Slide(axis.variable, tap, 1, axis.stop, ops.Window(axis.size)))
    left = nest.value if nest.term is None else nest.term
    sums = I32 if nest.term is None else nest.term.dtype
    axes = (), (unit_slide(1), *slides), new_axis("k", 1), columns
    return Contraction(*axes, left, None, None, nest.combine, nest.place, nest.value, sums)
