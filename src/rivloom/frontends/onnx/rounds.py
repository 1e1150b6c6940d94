"""Loops for the operators whose own algorithm repeats, such as a recurrent layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rivloom.expr import Dim, as_index, cast
from rivloom.expr.dtypes import I32
from rivloom.frontends.onnx.builder import Builder
from rivloom.graph import ops
from rivloom.graph.ir import Value

Round = Callable[..., Sequence[Value]]
"""Takes a builder, the carried values and then the shared ones. Gives the next carried values."""


def repeat_while(
    builder: Builder, body: Round, carried: Sequence[Value], shared: Sequence[Value]
) -> Sequence[Value]:
    """Repeats for as long as the first carried value is true, and gives the last ones."""
    inner = Builder(builder.opsets)
    inner.source = builder.source
    state = [inner.input("", value.type) for value in carried]
    # A constant stays one, so that weights are still packed at compile time.
    seen = [inner.input("", value.type) if value.data is None else value for value in shared]
    graph = inner.finish(body(inner, *state, *seen))
    return builder.add(ops.Loop(graph), *carried, *(x for x in shared if x.data is None))


def repeat(
    builder: Builder, count: Dim, body: Round, carried: Sequence[Value], shared: Sequence[Value]
) -> Sequence[Value]:
    """Repeats `count` times. `body` gets the round's number ahead of the carried values."""
    first, limit = builder.scalar(0, I32), cast(as_index(count), I32)
    if count == 1:
        return body(builder, first, *carried, *shared)

    def counted(inner: Builder, _: Value, number: Value, *values: Value) -> list[Value]:
        results = body(inner, number, *values)
        following = inner.elementwise(lambda n: n + 1, number)
        return [inner.elementwise(lambda n: n < limit, following), following, *results]

    begins = builder.elementwise(lambda n: n < limit, first)
    return repeat_while(builder, counted, [begins, first, *carried], shared)[2:]
