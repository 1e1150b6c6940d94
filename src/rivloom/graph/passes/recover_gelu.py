"""Recovers GELU from its parts.

Elementwise work on one value is multiplied out into a polynomial in that value and one `erf` or
`tanh`, so the order of the factors and the way that the constants are split do not matter.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from rivloom.expr import Expr, substitute, unary, walk
from rivloom.expr.dtypes import F32
from rivloom.expr.math import GELU_CUBIC, GELU_SLOPE
from rivloom.graph import ops
from rivloom.graph.ir import Graph, Node, Value
from rivloom.graph.rewrite import nodes_serving, sources_of

_Polynomial = dict[tuple[int, int], float]
"""The coefficient for each power of the value and of the S-shaped function."""

_X = ops.argument(0, F32)
_MOST_PARTS = 16
_TOLERANCE = 2.0**-21
"""A coefficient is the product of a few constants, each rounded to f32."""
_LARGEST = 2.0**10
"""Factors far from 1 could overflow or underflow before they cancel."""
_CURVES = ("erf", "tanh", "sigmoid")
_GELU: _Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ARGUMENTS: dict[str, tuple[str, _Polynomial]] = {
    "erf": ("gelu", {(1, 0): math.sqrt(0.5)}),
    "tanh": ("gelu_tanh", {(1, 0): GELU_SLOPE, (3, 0): GELU_SLOPE * GELU_CUBIC}),
    "sigmoid": ("gelu_tanh", {(1, 0): 2 * GELU_SLOPE, (3, 0): 2 * GELU_SLOPE * GELU_CUBIC}),
}
"""For each S-shaped function, the kind of GELU that uses it, and its argument there."""


def recover_gelu(graph: Graph) -> Graph:
    nodes, absorbed = list[Node](), set[Node]()
    candidates = _shortly_after_a_curve(graph)
    for node in reversed(graph.nodes):
        if node in absorbed:
            continue
        for x, formula, parts in _as_function_of_one(node, graph) if node in candidates else ():
            if name := _kind_of_gelu(formula):
                absorbed.update(parts)
                op = ops.Elementwise(unary(name, _X), x.shape)
                node = replace(node, op=op, inputs=(x,), sources=sources_of(reversed(parts)))
                break
        nodes.append(node)
    return graph.with_nodes(nodes[::-1])


def _shortly_after_a_curve(graph: Graph) -> set[Node]:
    """The elementwise nodes in f32 that lie few enough steps after one to end a GELU."""
    distances: dict[Value, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Elementwise) and node.output.dtype is F32:
            is_curve = any(part.op in _CURVES for part in walk(node.op.expr))
            nearest = min((distances.get(x, _MOST_PARTS) for x in node.inputs), default=_MOST_PARTS)
            distances[node.output] = 0 if is_curve else nearest + 1
    return {graph.producers[value] for value, far in distances.items() if far < _MOST_PARTS}


def _as_function_of_one(last: Node, graph: Graph) -> Iterator[tuple[Value, Expr, list[Node]]]:
    """Takes in, one by one, the elementwise nodes that serve only `last`. Whenever they read a
    single value, gives that, the formula over `_X`, and the nodes from the last to the first."""
    serving = nodes_serving(last, graph, lambda node: isinstance(node.op, ops.Elementwise))
    parts, reads = list[Node](), set[Value]()
    for node in islice(serving, _MOST_PARTS):
        parts.append(node)
        reads = reads - {node.output} | set(node.inputs)
        if len(reads) == 1 and (x := next(iter(reads))).dtype is F32:
            yield x, _formula(x, parts), parts


def _formula(x: Value, parts: list[Node]) -> Expr:
    elements = {x: _X}
    for node in reversed(parts):
        assert isinstance(node.op, ops.Elementwise)
        arguments = {ops.argument(at, v.dtype): elements[v] for at, v in enumerate(node.inputs)}
        elements[node.output] = substitute(node.op.expr, arguments)
    return elements[parts[0].output]


def _kind_of_gelu(formula: Expr) -> str | None:
    curves = [part for part in walk(formula) if part.op in _CURVES]
    if len(curves) != 1:
        return None
    (curve,) = curves
    # sigmoid(2 u) is (1 + tanh(u)) / 2.
    own = {(0, 0): 0.5, (0, 1): 0.5} if curve.op == "sigmoid" else {(0, 1): 1.0}
    known: dict[Expr, _Polynomial] = {_X: {(1, 0): 1.0}, curve: own}
    for part in walk(formula):
        if part not in known:
            terms = _multiplied_out(part, [known[arg] for arg in part.args])
            if terms is None or not all(1 / _LARGEST < abs(c) < _LARGEST for c in terms.values()):
                return None
            known[part] = terms
    name, argument = _ARGUMENTS[curve.op]
    is_gelu = _is_close(known[formula], _GELU) and _is_close(known[curve.args[0]], argument)
    return name if is_gelu else None


def _multiplied_out(part: Expr, args: list[_Polynomial]) -> _Polynomial | None:
    if part.dtype is not F32:
        return None
    match part.op, args:
        case "const", []:
            return {(0, 0): part.value}
        case "neg", [a]:
            return _scaled(a, -1)
        case "add" | "sub", [a, b]:
            return _sum([a, _scaled(b, 1 if part.op == "add" else -1)])
        case "mul" | "fma", [a, b, *addend]:
            rows = [{(i + k, j + n): c * d for (k, n), d in b.items()} for (i, j), c in a.items()]
            return _sum(rows + addend)
        case "div", [a, b] if b.keys() == {(0, 0)}:
            return _scaled(a, 1 / b[0, 0])
    return None


def _scaled(terms: _Polynomial, factor: float) -> _Polynomial:
    return {powers: coefficient * factor for powers, coefficient in terms.items()}


def _sum(addends: Iterable[_Polynomial]) -> _Polynomial | None:
    """None if like terms meet, since they may cancel in algebra but not in floats. None too for
    more terms than any part of a GELU has."""
    terms = [term for addend in addends for term in addend.items()]
    return dict(terms) if len(dict(terms)) == len(terms) <= 2 else None


def _is_close(found: _Polynomial, wanted: _Polynomial) -> bool:
    return found.keys() == wanted.keys() and all(
        math.isclose(found[powers], wanted[powers], rel_tol=_TOLERANCE) for powers in wanted
    )
