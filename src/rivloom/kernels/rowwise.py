"""Softmax and the norms, a row at a time, so that each row stays in the cache through its passes.

The kernel follows the composite's body. Each reduction is one pass over the row, and the
elementwise nodes are computed inside the passes that need them.
"""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.backend.selector import Selector
from rivloom.expr import Dim, DType, Expr, greatest, substitute, transform, walk
from rivloom.expr.math import FUNCTIONS
from rivloom.graph import ops
from rivloom.graph.fused import anchor_result
from rivloom.graph.ir import Node, axes_of
from rivloom.kernels.axes import Axis, Nest, new_axis
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.nest import emit_nest
from rivloom.targets.accelerator import SCRATCHPAD

_ROWWISE = ("softmax", "layer_norm", "rms_norm")
_SHORTEST_ROW = 8
"""Below this, the body's own kernels are better: they put different rows in the lanes."""


def has_rowwise_kernel(node: Node) -> bool:
    op = node.op
    if not isinstance(op, ops.Composite) or op.name not in _ROWWISE:
        return False
    values = (value for inner in op.body.nodes for value in inner.inputs + inner.outputs)
    length = node.output.shape[op.axes[0]]
    suits = greatest(length) >= _SHORTEST_ROW or node.output.type.size == length
    return suits and all(value.dtype.bits >= 32 for value in values)


def rowwise_kernel(problem: Problem, selector: Selector) -> Solution | None:
    builder, anchor = KernelBuilder(problem, selector), problem.op.anchor
    if isinstance(anchor, ops.Composite) and (schedule := emit_rowwise(builder)):
        return Solution(anchor.name, schedule, (builder.kernel(),))
    return None


def emit_rowwise(builder: KernelBuilder) -> str | None:
    """Gives a description of the schedule, or emits nothing if the problem does not suit it."""
    problem, anchor = builder.problem, builder.problem.op.anchor
    if not isinstance(anchor, ops.Composite) or anchor.name not in _ROWWISE:
        return None
    body, (axis,), shape = anchor.body, anchor.axes, problem.output.type.shape
    column = new_axis("column", shape[axis])
    with builder.loops("row", shape[:axis] + shape[axis + 1 :]) as row:
        index = (*row[:axis], column.variable, *row[axis:])
        operands = (builder.in_memory(operand).at(index) for operand in problem.op.operands)
        elements, out = dict(zip(body.inputs, operands, strict=True)), builder.output.at(index)
        is_free = True
        for node in body.nodes:
            element = _element(builder, node, [elements[x] for x in node.inputs], index, column)
            if is_free and body.uses[node.output] > 1 and _is_costly(element, column):
                place = _place_to_keep(builder, element.dtype, out, column)
                emit_nest(builder, Nest((column,), place, element), tunable=True)
                element, is_free = place, False
            elements[node.output] = element
        (result,), epilogue = body.outputs, builder.in_memory(problem.op.epilogue).at(index)
        value = substitute(epilogue, {anchor_result(result.dtype): elements[result]})
        return emit_nest(builder, Nest((column,), out, value), tunable=True)


def _is_costly(element: Expr, column: Axis) -> bool:
    costly = (part for part in walk(element) if part.op in FUNCTIONS)
    return any(column.variable in part.variables for part in costly)


def _place_to_keep(builder: KernelBuilder, dtype: DType, out: Expr, column: Axis) -> Expr:
    """The output's own row, unless that is too narrow, or may be far slower than a scratchpad."""
    if dtype is out.dtype and SCRATCHPAD not in builder.target.addressable:
        return out
    return builder.scratch("row", dtype, column.stop)[column.variable]


def _element(
    builder: KernelBuilder, node: Node, inputs: Sequence[Expr], index: Sequence[Dim], column: Axis
) -> Expr:
    """The node's element at `index`. A result with one element a row does not vary along it."""
    op = node.op
    if isinstance(op, ops.Reduce):
        total = builder.mutable("total", node.output.dtype)
        result = anchor_result(total.dtype)
        emit_nest(builder, Nest((), total, result, (column,), op.combine, inputs[0]), tunable=True)
        return builder.let("reduced", total)  # named, what follows from it can leave the loops
    if not isinstance(op, ops.Elementwise):
        return inputs[0]  # a broadcast along the row
    values: dict[Expr, Dim] = dict(zip(axes_of(op.shape), index, strict=True))
    values |= {ops.argument(at, x.dtype): x for at, x in enumerate(inputs)}

    def by_reciprocal(part: Expr) -> Expr | None:
        if part.op != "div" or not part.dtype.is_float or column.variable not in part.variables:
            return None
        dividend, divisor = part.args
        return None if column.variable in divisor.variables else dividend * (1 / divisor)

    return transform(substitute(op.expr, values), by_reciprocal)
