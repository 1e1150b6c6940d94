"""Softmax, a row at a time, so that each row stays in the cache through all its passes."""

from __future__ import annotations

from rivloom.backend.selector import Selector
from rivloom.expr import greatest, unary
from rivloom.graph import ops
from rivloom.graph.ir import Node
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.nest import Nest, emit_nest, new_axis

_SHORTEST_ROW = 8
"""Below this, the composite's own body is better: its kernels put different rows in the lanes."""


def has_softmax_kernel(node: Node) -> bool:
    op, shape = node.op, node.output.shape
    if not isinstance(op, ops.Composite) or op.name != "softmax" or node.output.dtype.bits < 32:
        return False
    return (
        greatest(shape[op.axes[0]]) >= _SHORTEST_ROW or node.output.type.size == shape[op.axes[0]]
    )


def softmax_kernel(problem: Problem, selector: Selector) -> Solution | None:
    anchor = problem.op.anchor
    if not isinstance(anchor, ops.Composite) or anchor.name != "softmax":
        return None
    builder = KernelBuilder(problem, selector)
    source, (axis,) = builder.in_memory(problem.op.operands[0]), anchor.axes
    column, dtype = new_axis("column", source.shape[axis]), source.element.dtype
    result = ops.anchor_result(dtype)
    with builder.loops("row", source.shape[:axis] + source.shape[axis + 1 :]) as row:
        index = (*row[:axis], column.variable, *row[axis:])
        x, out = source.at(index), builder.output.at(index)
        peak, total = builder.mutable("peak", dtype), builder.mutable("total", dtype)
        emit_nest(builder, Nest((), peak, result, (column,), "max", x))
        schedule = emit_nest(builder, Nest((column,), out, unary("exp", x - peak)))
        emit_nest(builder, Nest((), total, result, (column,), "add", out))
        # Named, the total is known to stay the same, and its reciprocal leaves the loop.
        emit_nest(builder, Nest((column,), out, out * (1 / builder.let("sum", total))))
    return Solution("softmax", schedule, (builder.kernel(),))
