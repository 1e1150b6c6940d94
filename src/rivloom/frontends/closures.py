"""A body is written with the values around it, which then become its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rivloom.graph.ir import Graph, Value


def captured_by(*bodies: Graph) -> list[Value]:
    """The values that the bodies read and do not define."""
    found: dict[Value, None] = {}
    for body in bodies:
        own = {*body.inputs, *body.producers}
        read = (*(value for node in body.nodes for value in node.inputs), *body.outputs)
        found.update((value, None) for value in read if value.data is None and value not in own)
    return list(found)


def closed(body: Graph, captured: Sequence[Value]) -> Graph:
    """`body` with a further input in place of each captured value."""
    inputs = {value: Value(value.name, value.type) for value in captured}

    def inside(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(inputs.get(value, value) for value in values)

    nodes = tuple(replace(node, inputs=inside(node.inputs)) for node in body.nodes)
    return Graph((*body.inputs, *inputs.values()), nodes, inside(body.outputs))
