"""Loops and branches. A body is written with the values around it, which become its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from rivloom.expr import Expr
from rivloom.expr.dtypes import BOOL
from rivloom.frontends.symbolic import SymbolicBuilder
from rivloom.graph import ops
from rivloom.graph.ir import Graph, Value

_Builder = TypeVar("_Builder", bound=SymbolicBuilder)


def add_if(
    builder: SymbolicBuilder, condition: Value, then: Graph, otherwise: Graph
) -> tuple[Value, ...]:
    captured = _captured_by(then, otherwise)
    op = ops.If(_closed(then, captured), _closed(otherwise, captured))
    return builder.add(op, condition, *captured)


def add_loop(builder: SymbolicBuilder, body: Graph, initial: Sequence[Value]) -> tuple[Value, ...]:
    """The first value that it carries says whether to go on, and is not among the results."""
    captured = _captured_by(body)
    return builder.add(ops.Loop(_closed(body, captured)), *initial, *captured)[1:]


def _captured_by(*bodies: Graph) -> list[Value]:
    """The values that the bodies read and do not define."""
    found: dict[Value, None] = {}
    for body in bodies:
        own = {*body.inputs, *body.producers}
        read = (*(value for node in body.nodes for value in node.inputs), *body.outputs)
        found.update((value, None) for value in read if value.data is None and value not in own)
    return list(found)


def _closed(body: Graph, captured: Sequence[Value]) -> Graph:
    """`body` with a further input in place of each captured value."""
    inputs = {value: Value(value.name, value.type) for value in captured}

    def inside(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(inputs.get(value, value) for value in values)

    nodes = tuple(replace(node, inputs=inside(node.inputs)) for node in body.nodes)
    return Graph((*body.inputs, *inputs.values()), nodes, inside(body.outputs))


class CountedLoop(Generic[_Builder]):
    """A loop of at most `count` rounds, and of none unless `wanted`. Write one round in `body`."""

    def __init__(self, outer: _Builder, count: Value, wanted: Value | None = None) -> None:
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
        return add_loop(self._outer, body.finish([running, done, *updated]), self._initial)


def _goes_on(wanted: Expr, done: Expr, count: Expr) -> Expr:
    return wanted & (done < count)
