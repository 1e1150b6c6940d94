"""Branches, loops and calls."""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.errors import Error
from rivloom.expr.dtypes import BOOL
from rivloom.frontends.bodies import add_if, add_loop
from rivloom.frontends.tflite.builder import Builder, operator
from rivloom.frontends.tflite.reader import Subgraph, Tensor
from rivloom.graph.ir import Value


def _truth(builder: Builder, condition: Value) -> Value:
    if condition.dtype is not BOOL or condition.type.size != 1:
        raise Error(f"its condition is {condition.type}, and not one boolean")
    return builder.reshape(condition, ())


@operator("STABLEHLO_COMPOSITE")
def composite(builder: Builder, *inputs: Tensor) -> list[Value]:
    """A named function that carries its own definition."""
    return builder.inline(builder.operation.bodies[0], [builder.read(x) for x in inputs])


@operator("IF")
def branch(builder: Builder, condition: Tensor, *inputs: Tensor) -> Sequence[Value]:
    bodies, arguments = builder.operation.bodies, [builder.read(x) for x in inputs]
    holds = _truth(builder, builder.read(condition))
    if holds.data is not None:
        return builder.inline(bodies[0 if holds.data else 1], arguments)
    sides = ((builder.nested(), body) for body in bodies)
    then, otherwise = (inner.finish(inner.inline(body, arguments)) for inner, body in sides)
    return add_if(builder, holds, then, otherwise)


@operator("WHILE")
def loop(builder: Builder, *inputs: Tensor) -> Sequence[Value]:
    """It is unrolled only if it must be: where a shape changes, or depends on the round."""
    (test, body), initial = builder.operation.bodies, [builder.read(x) for x in inputs]
    source = builder.source
    runs = _goes_on(builder, test, initial)
    builder.source = source
    try:
        return _rolled(builder, test, body, runs, initial)
    except Error:
        if runs.data is None or (results := _unrolled(builder, test, body, initial)) is None:
            raise
        return results


def _goes_on(builder: Builder, test: Subgraph, values: Sequence[Value]) -> Value:
    (condition,) = builder.inline(test, values)
    return _truth(builder, condition)


def _rolled(
    builder: Builder, test: Subgraph, body: Subgraph, runs: Value, initial: Sequence[Value]
) -> list[Value]:
    """What the body only hands on is not carried, so weights stay constants."""
    pairs = zip(body.inputs, body.outputs, strict=True)
    carried = [at for at, (given, returned) in enumerate(pairs) if given is not returned]
    inner, values = builder.nested(), list(initial)
    inner.input("", runs.type)
    for at in carried:
        values[at] = inner.input("", initial[at].type)
    updated = inner.inline(body, values)
    for at in carried:
        if updated[at].type != initial[at].type:
            raise Error(
                f"a value changes from {initial[at].type} to {updated[at].type}, "
                "and the number of rounds is not known at compile time"
            )
    graph = inner.finish([_goes_on(inner, test, updated), *(updated[at] for at in carried)])
    results = add_loop(builder, graph, [runs, *(initial[at] for at in carried)])
    final = dict(zip(carried, results, strict=True))
    return [final.get(at, value) for at, value in enumerate(initial)]


def _unrolled(
    builder: Builder, test: Subgraph, body: Subgraph, values: Sequence[Value]
) -> Sequence[Value] | None:
    """None if the data decides how many rounds there are."""
    while (runs := _goes_on(builder, test, values).data) is not None:
        if not runs:
            return values
        builder.budget.count_unrolled_round()
        values = builder.inline(body, values)
    return None
