"""Kernels whose accesses depend on their data, or on their own results: gather, scatter, scan and
sort. An index from the data is checked, and then clamped all the same, since that is what proves
its access to be in bounds."""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.backend.selector import Selector
from rivloom.expr import (
    Dim,
    Expr,
    as_index,
    binary,
    cast,
    const,
    equal,
    greatest,
    least,
    maximum,
    minimum,
    select,
)
from rivloom.expr.dtypes import I8, I32, INDEX, U8
from rivloom.graph import ops
from rivloom.graph.fused import Formula
from rivloom.graph.ir import axes_of
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.nest import emit_box
from rivloom.loops import ir


def indexed_kernel(problem: Problem, selector: Selector) -> Solution | None:
    builder, anchor = KernelBuilder(problem, selector), problem.op.anchor
    if not isinstance(anchor, ops.Gather | ops.Scatter | ops.Scan | ops.Sort):
        return None
    operands = [builder.in_memory(operand) for operand in problem.op.operands]
    match anchor:
        case ops.Gather():
            schedule = _gather(builder, anchor, *operands)
        case ops.Scatter():
            schedule = _scatter(builder, anchor, *operands)
        case ops.Scan():
            schedule = _scan(builder, anchor, *operands)
        case ops.Sort():
            schedule = _sort(builder, anchor, *operands)
    return Solution(problem.kind, schedule, (builder.kernel(),))


def _clamped(index: Expr, size: Dim) -> Expr:
    return minimum(maximum(index, 0), size - 1)


def _check(builder: KernelBuilder, indices: Formula, size: Dim) -> None:
    if -least(size) <= least(indices.element) and greatest(indices.element) < least(size):
        return
    with builder.loops("i", indices.shape) as point:
        index = builder.let("index", indices.at(point))
        index = cast(index, max(index.dtype, builder.selector.word, key=lambda dtype: dtype.bits))
        limit = cast(as_index(size), index.dtype)
        with builder.when((index < -limit) | (index >= limit)):
            builder.emit(ir.Fail(ir.Status.INDEX))


def _position(element: Expr, size: Dim) -> Expr:
    """Where an index that has passed its check points. A negative one counts from the end."""
    if element.dtype is I8 and size == 256:  # a table with an entry for each byte
        return cast(cast(element, U8), INDEX)
    index = cast(element, INDEX)
    return _clamped(select(index < 0, index + size, index), size)


def _slice(formula: Formula, axis: int, position: Dim) -> Formula:
    """The elements at one position of an axis, which remains with a size of 1."""
    shape = (*formula.shape[:axis], 1, *formula.shape[axis + 1 :])
    index: list[Dim] = list(axes_of(shape))
    index[axis] = position
    return Formula(shape, formula.at(index))


def _origin(rank: int, axis: int, position: Dim) -> Sequence[Dim]:
    return [position if each == axis else 0 for each in range(rank)]


def _gather(builder: KernelBuilder, op: ops.Gather, data: Formula, indices: Formula) -> str:
    size, shape = data.shape[op.axis], builder.output.shape
    _check(builder, indices, size)
    if greatest(size) == 0:  # no index passes the check, but a kernel must write its result
        return emit_box(builder, Formula(shape, const(0, data.element.dtype)))
    axes, end = axes_of(shape), op.axis + len(indices.shape)
    index = _position(indices.at(axes[op.axis : end]), size)
    with builder.when(as_index(size) > 0):
        return emit_box(builder, Formula(shape, data.at((*axes[: op.axis], index, *axes[end:]))))


def _scatter(
    builder: KernelBuilder, op: ops.Scatter, data: Formula, indices: Formula, updates: Formula
) -> str:
    size, source = data.shape[0], builder.problem.op.operands[0].element
    _check(builder, indices, size)
    if source.op != "load" or source.value not in builder.problem.in_place:
        emit_box(builder, data)
    with builder.when(as_index(size) > 0), builder.loop("update", indices.shape[0]) as update:
        row, new = _position(indices.at([update]), size), _slice(updates, 0, update)
        if op.combine is not None:
            old = _slice(builder.output, 0, row)
            new = Formula(new.shape, binary(op.combine, old.element, new.element))
        return emit_box(builder, new, _origin(len(data.shape), 0, row))


def _scan(builder: KernelBuilder, op: ops.Scan, x: Formula) -> str:
    """Each step along the axis is an elementwise operation over the other axes."""
    with builder.when(as_index(x.shape[op.axis]) > 0):
        emit_box(builder, _slice(x, op.axis, 0))
    with builder.loop("step", x.shape[op.axis], 1) as step:
        before, new = _slice(builder.output, op.axis, step - 1), _slice(x, op.axis, step)
        total = Formula(new.shape, binary(op.combine, before.element, new.element))
        return emit_box(builder, total, _origin(len(x.shape), op.axis, step))


def _sort(builder: KernelBuilder, op: ops.Sort, x: Formula) -> str:
    """A bottom-up merge sort of each row's positions, between two halves of a scratch buffer."""
    size, half = x.shape[op.axis], greatest(x.shape[op.axis])
    order, passes = builder.scratch("order", I32, 2 * half), (half - 1).bit_length()
    with builder.loops("row", x.shape[: op.axis] + x.shape[op.axis + 1 :]) as row:

        def along(formula: Formula, position: Expr) -> Expr:
            return formula.at((*row[: op.axis], position, *row[op.axis :]))

        with builder.loop("i", size) as at:
            builder.assign(order[at], cast(at, I32))
        width, left, middle, right, end = (
            builder.mutable(name, INDEX) for name in ("width", "left", "middle", "right", "end")
        )
        for variable in (left, middle, right):
            builder.assign(variable, const(0))
        builder.assign(width, const(1))
        with builder.loop("pass", passes) as number:
            source, destination = number % 2 * half, (number + 1) % 2 * half
            builder.assign(end, const(0))
            with builder.loop("i", size) as at:
                with builder.when(equal(at, end)):  # the next two runs begin
                    builder.assign(left, at)
                    builder.assign(middle, minimum(at + width, size))
                    builder.assign(right, middle)
                    builder.assign(end, minimum(middle + width, size))
                heads = [
                    builder.let("head", order[source + _clamped(c, half)]) for c in (left, right)
                ]
                a, b = (builder.let("key", along(x, _clamped(cast(h, INDEX), size))) for h in heads)
                overtakes = _is_less(a, b) if op.descending else _is_less(b, a)
                from_right = builder.let("from_right", (left >= middle) | (right < end) & overtakes)
                builder.assign(order[destination + at], select(from_right, heads[1], heads[0]))
                builder.assign(right, right + cast(from_right, INDEX))
                builder.assign(left, left + 1 - cast(from_right, INDEX))
            builder.assign(width, width * 2)
        with builder.loop("i", size) as at:
            builder.assign(along(builder.output, at), order[passes % 2 * half + at])
    return "merge sort"


def _is_less(a: Expr, b: Expr) -> Expr:
    """NaN counts as greater than any number."""
    return (a < b) | equal(a, a) & ~equal(b, b) if a.dtype.is_float else a < b
