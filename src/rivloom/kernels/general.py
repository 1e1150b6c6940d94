"""Every primitive as a `Nest`. These kernels are always correct, and fast for simple primitives."""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.backend.selector import Selector
from rivloom.expr import (
    Dim,
    Expr,
    as_dim,
    cast,
    const,
    greatest,
    least,
    maximum,
    minimum,
)
from rivloom.graph import ops
from rivloom.graph.fused import Formula
from rivloom.graph.ir import Shape, axes_of
from rivloom.kernels.axes import Axis, Nest, axes_over, new_axis
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.nest import emit_box, emit_nest
from rivloom.kernels.sliding import valid_taps


def general_kernel(problem: Problem, selector: Selector) -> Solution:
    builder, anchor = KernelBuilder(problem, selector), problem.op.anchor
    if isinstance(anchor, ops.Concat):
        return _concat(problem, selector, anchor)
    schedule = emit_primitive(builder)
    return Solution(problem.kind, schedule, (builder.kernel(),))


def emit_primitive(builder: KernelBuilder) -> str:
    """Gives a description of the schedule."""
    op = builder.problem.op
    operands = [builder.in_memory(operand) for operand in op.operands]
    value = builder.in_memory(op.epilogue)
    match op.anchor:
        case ops.Pad():
            return _pad(builder, op.anchor, operands[0])
        case ops.Measure(dim):
            count = minimum(maximum(operands[0].element, least(dim)), greatest(dim))
            return emit_box(builder, Formula((), count))
        case None:
            return emit_box(builder, value, tunable=True)
    axes = axes_of(value.shape)
    reduction = _reduction(op.anchor, operands, axes)
    place = builder.output.element
    nest = Nest(axes_over(axes, value.shape), place, value.element, *reduction)
    return emit_nest(builder, nest, tunable=True)


def _concat(problem: Problem, selector: Selector, op: ops.Concat) -> Solution:
    """A kernel for each input, since there is no limit on their number."""
    kernels, schedules = [], dict[str, None]()
    origin: list[Dim] = [0] * problem.output.type.rank
    for operand in problem.op.operands:
        if operand.element.op != "load" or operand.element.value not in problem.in_place:
            builder = KernelBuilder(problem, selector)
            schedules[emit_box(builder, builder.in_memory(operand), origin)] = None
            kernels.append(builder.kernel())
        origin[op.axis] += operand.shape[op.axis]
    return Solution(
        "concat", ", ".join(schedules) or "in place", tuple(k for k in kernels if k.body)
    )


def _pad(builder: KernelBuilder, op: ops.Pad, x: Formula) -> str:
    """Fills two slabs along each axis, each inside those of the axes before, then copies."""
    padded = builder.output.shape
    for axis, (before, after) in enumerate(zip(op.before, op.after, strict=True)):
        for start, size in ((0, before), (before + x.shape[axis], after)):
            slab = Formula((*x.shape[:axis], size, *padded[axis + 1 :]), op.fill)
            emit_box(builder, slab, (*op.before[:axis], start, *[0] * (len(padded) - axis - 1)))
    return emit_box(builder, x, op.before)


def _reduction(
    anchor: object, operands: Sequence[Formula], axes: Sequence[Expr]
) -> tuple[tuple[Axis, ...], str, Expr]:
    """The reduced axes, the operator that combines terms, and the term."""
    x = operands[0]
    match anchor:
        case ops.Reduce():
            inner = _reduced_axes([x.shape[axis] for axis in anchor.axes])
            index = dict(enumerate(axes)) | {
                a: r.variable for a, r in zip(anchor.axes, inner, strict=True)
            }
            return inner, anchor.combine, x.at(list(index.values()))
        case ops.MatMul():
            inner = _reduced_axes(x.shape[-1:])
            k = inner[0].variable
            factors = x.at((*axes[:-1], k)), operands[1].at((*axes[:-2], k, axes[-1]))
        case ops.Pool():
            inner, positions = _window_axes(anchor.windows, x.shape, axes)
            return inner, anchor.combine, x.at((*axes[:2], *positions))
        case ops.Conv():
            taps, positions = _window_axes(anchor.windows, x.shape, axes)
            filters, depth = operands[1].shape[:2]
            inner = (*taps, *_reduced_axes([depth]))
            k = inner[-1].variable
            channel = axes[1] // as_dim(filters // anchor.groups) * depth + k
            weight = operands[1].at((axes[1], k, *(tap.variable for tap in taps)))
            factors = x.at((axes[0], channel, *positions)), weight
        case _:
            raise NotImplementedError(anchor)
    if anchor.dot:
        return inner, "add", anchor.dot.add_product(const(0, anchor.accumulator), *factors)
    left, right = (cast(factor, anchor.accumulator) for factor in factors)
    return inner, "add", left * right


def _reduced_axes(sizes: Sequence[Dim], stem: str = "k") -> tuple[Axis, ...]:
    return tuple(new_axis(f"{stem}{number}", size) for number, size in enumerate(sizes))


def _window_axes(
    windows: Sequence[ops.Window], shape: Shape, axes: Sequence[Expr]
) -> tuple[tuple[Axis, ...], list[Dim]]:
    """An axis over the taps of each window that fall inside the input, and where they fall."""
    taps, positions = [], []
    for at, tap in enumerate(_reduced_axes([window.size for window in windows], "tap")):
        start, stop = valid_taps(windows[at], shape[2 + at], axes[2 + at])
        taps.append(Axis(tap.variable, stop, start))
        positions.append(windows[at].position(axes[2 + at], tap.variable))
    return tuple(taps), positions
