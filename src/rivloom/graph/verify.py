"""The invariants of the graph IR, checked after every pass."""

from __future__ import annotations

from rivloom.errors import MalformedError
from rivloom.graph.ir import Graph, ShapeError, Value


def verify_graph(graph: Graph) -> None:
    """Each value is defined once and before its uses, with the type that its node infers."""
    defined = set(graph.inputs)

    def check_defined(values: tuple[Value, ...], where: str) -> None:
        for value in values:
            if value.data is None and value not in defined:
                raise MalformedError(f"{where} reads {value.name!r} before it is defined")
            if value.data is not None and value.data.shape != value.shape:
                raise MalformedError(f"{where} reads a constant that is not {value.type}")

    for node in graph.nodes:
        where = f"{type(node.op).__name__} from {list(node.sources)}"
        check_defined(node.inputs, where)
        try:
            types = node.op.infer(*(value.type for value in node.inputs))
        except ShapeError as error:
            raise MalformedError(f"{where}: {error}") from error
        if types != tuple(value.type for value in node.outputs):
            raise MalformedError(f"{where} should give {', '.join(map(str, types))}")
        if not defined.isdisjoint(node.outputs):
            raise MalformedError(f"{where} defines a value again")
        defined.update(node.outputs)
        for body in node.op.bodies:
            verify_graph(body)
    check_defined(graph.outputs, "the return")
