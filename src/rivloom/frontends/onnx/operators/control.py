"""Control flow. A nested graph gets what it uses from outside as inputs of its own."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from rivloom.errors import Error
from rivloom.expr import (
    Expr,
)
from rivloom.expr.dtypes import BOOL, I64
from rivloom.frontends.onnx.axes import (
    one_each,
)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.registry import operator
from rivloom.graph import ops
from rivloom.graph.ir import Value


@operator("If")
def if_(
    builder: Builder, condition: Value, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> Sequence[Value]:
    condition = builder.reshape(condition, ())
    if condition.data is not None:
        # The other branch need not even make sense for these shapes.
        return builder.translate(then_branch if condition.data else else_branch, name_outputs=False)
    captures = builder.captures(then_branch, else_branch)
    bodies = []
    for branch in (then_branch, else_branch):
        inner = Builder(builder.opsets)
        passed = inner.capture(builder, captures)
        bodies.append(inner.finish(inner.translate(branch)))
    return builder.add(ops.If(*bodies), condition, *passed)


@operator("Loop")
def loop(
    builder: Builder,
    trip_count: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: ir.Graph,
) -> Sequence[Value]:
    """Carries whether to go on and the round's number, ahead of the model's own values."""
    if trip_count is None and condition is None:
        raise Error("it has neither a trip count nor a condition, so it would never end")
    if len(body.outputs) > 1 + len(initial):
        raise Error("scan outputs are not supported")
    one_each("body inputs", body.inputs, 2 + len(initial))
    limit = builder.reshape(trip_count or builder.scalar(I64.limits[1], I64), ())
    wanted = builder.reshape(condition or builder.scalar(1, BOOL), ())
    zero = builder.scalar(0, I64)
    carried = [builder.elementwise(_goes_on, wanted, zero, limit), zero, *initial]

    inner = Builder(builder.opsets)
    running, number, *state = (inner.input("", value.type) for value in carried)
    inner.scope.update(zip(body.inputs, (number, running, *state), strict=True))
    inner_limit = inner.input("", limit.type)
    passed = inner.capture(builder, builder.captures(body))
    again, *state = one_each("body outputs", inner.translate(body), 1 + len(initial))
    inner.source = builder.source
    # Without a condition input the loop only counts, whatever the body says.
    again = running if condition is None else inner.reshape(again, ())
    number = inner.elementwise(lambda n: n + 1, number)
    graph = inner.finish([inner.elementwise(_goes_on, again, number, inner_limit), number, *state])
    return builder.add(ops.Loop(graph), *carried, limit, *passed)[2:]


def _goes_on(wanted: Expr, number: Expr, limit: Expr) -> Expr:
    return wanted & (number < limit)
