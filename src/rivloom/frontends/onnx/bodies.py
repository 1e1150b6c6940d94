"""Loops that count their rounds."""

from __future__ import annotations

from collections.abc import Sequence

from rivloom.expr import Expr
from rivloom.expr.dtypes import BOOL
from rivloom.frontends.closures import captured_by, closed
from rivloom.frontends.onnx.builder import Builder
from rivloom.graph import ops
from rivloom.graph.ir import Value


class CountedLoop:
    """A loop of at most `count` rounds, and of none unless `wanted`. Write one round in `body`."""

    def __init__(self, outer: Builder, count: Value, wanted: Value | None = None) -> None:
        self.body = outer.nested()
        self._outer, self._count = outer, count
        self._initial: list[Value] = []
        zero = outer.scalar(0, count.dtype)
        self.carry(outer.elementwise(_goes_on, wanted or outer.scalar(1, BOOL), zero, count))
        self.round = self.carry(zero)

    def carry(self, initial: Value) -> Value:
        """A value that each round hands to the next, as the body sees it."""
        self._initial.append(initial)
        return self.body.input("", initial.type)

    def finish(self, updated: Sequence[Value], again: Value | None = None) -> tuple[Value, ...]:
        """Gives the number of rounds that ran, and then each carried value."""
        body = self.body
        body.source = self._outer.source
        done = body.elementwise(lambda n: n + 1, self.round)
        running = body.elementwise(_goes_on, again or body.scalar(1, BOOL), done, self._count)
        graph = body.finish([running, done, *updated])
        captured = captured_by(graph)
        return self._outer.add(ops.Loop(closed(graph, captured)), *self._initial, *captured)[1:]


def _goes_on(wanted: Expr, done: Expr, count: Expr) -> Expr:
    return wanted & (done < count)
