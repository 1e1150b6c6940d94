"""Graphs as text."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import count

from rivloom.graph import ops
from rivloom.graph.fused import Fused
from rivloom.graph.ir import Graph, Node, Op, Value

_SHOWN_IF_SET = ("dot", "partial_sums", "in_rows", "filler")


def format_graph(graph: Graph, layouts: Mapping[Value, Sequence[int]] | None = None) -> str:
    """One line for each node. `layouts` adds the order in which each tensor's axes are stored."""
    return "\n".join(_Printer(layouts or {}).graph(graph)) + "\n"


def format_node(node: Node) -> str:
    """By itself, with the types of its inputs."""
    printer = _Printer({})
    inputs = [printer.define(x) if x.data is None else printer.use(x) for x in node.inputs]
    return "\n".join(printer.node(node, inputs))


def _format_op(op: Op) -> str:
    attributes = ((f.name, getattr(op, f.name)) for f in fields(op) if f.repr)  # type: ignore[arg-type]
    hidden = {"shape", *(name for name in _SHOWN_IF_SET if not getattr(op, name, None))}
    shown = [f"{k}={v}" for k, v in attributes if not isinstance(v, Graph) and k not in hidden]
    return type(op).__name__.lower() + (f"[{', '.join(shown)}]" if shown else "")


class _Printer:
    def __init__(self, layouts: Mapping[Value, Sequence[int]]) -> None:
        self._layouts = layouts
        self._names: dict[Value, str] = {}
        self._numbers = count()

    def use(self, value: Value) -> str:
        if value.data is not None:
            return f"constant {value.type}"
        return self._names[value]

    def define(self, value: Value) -> str:
        name = value.name or str(next(self._numbers))
        self._names[value] = "%" + (name if name.isascii() and name.isalnum() else json.dumps(name))
        order = list(self._layouts.get(value, ()))
        layout = "" if order == sorted(order) else f" stored {order}"
        return f"{self._names[value]}: {value.type}{layout}"

    def graph(self, graph: Graph) -> Iterator[str]:
        yield f"graph({', '.join(map(self.define, graph.inputs))}):"
        for node in graph.nodes:
            yield from (f"    {line}" for line in self.node(node, [*map(self.use, node.inputs)]))
        yield f"    return {', '.join(map(self.use, graph.outputs))}"

    def node(self, node: Node, inputs: Sequence[str]) -> Iterator[str]:
        outputs = ", ".join(map(self.define, node.outputs))
        comment = f"  # {json.dumps(node.sources)[1:-1]}" if node.sources else ""
        head = "fused" if isinstance(node.op, Fused) else _format_op(node.op)
        yield f"{outputs} = {head}({', '.join(inputs)}){comment}"
        yield from (f"    {line}" for line in self.details(node.op))

    def details(self, op: Op) -> Iterator[str]:
        if isinstance(op, Fused):
            if op.anchor is not None:
                yield f"result = {_format_op(op.anchor)}({', '.join(map(repr, op.operands))})"
            if isinstance(op.anchor, ops.Composite):
                yield from (f"    {line}" for line in self.graph(op.anchor.body))
            yield f"out = {op.epilogue.element}"
        for body in op.bodies:
            yield from self.graph(body)
