"""Rewrites vector code as scalar code, a copy for each lane, for cores that lack the vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rivloom.expr import LANE, Expr, substitute, var
from rivloom.loops import ir


def at_lane(value: Expr, lane: int) -> Expr:
    """One lane of an expression. Each vector variable becomes a scalar one for each lane."""
    scalars: dict[Expr, Expr | int] = {
        each: lane if each is LANE else var(f"{each.value}.{lane}", each.dtype)
        for each in value.variables
        if each.varying
    }
    return substitute(value, scalars)


def unroll_lanes(block: ir.Block, lanes: int) -> ir.Block:
    """The body of a `Vector` statement whose length is `lanes`."""
    return tuple(copy for statement in block for copy in _unrolled(statement, lanes))


def _unrolled(statement: ir.Statement, lanes: int) -> Iterator[ir.Statement]:
    match statement:
        case ir.Let(place, value) | ir.Assign(place, value) | ir.Store(place, value):
            for lane in range(lanes if place.varying else 1):
                yield type(statement)(at_lane(place, lane), at_lane(value, lane))
        case ir.For() | ir.While():
            yield replace(statement, body=unroll_lanes(statement.body, lanes))
        case ir.If(condition, then, otherwise):
            yield ir.If(condition, unroll_lanes(then, lanes), unroll_lanes(otherwise, lanes))
        case _:
            yield statement
