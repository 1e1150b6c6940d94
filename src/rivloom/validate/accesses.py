"""Proves from a function's loop IR that each of its accesses lies inside its buffer."""

from __future__ import annotations

from collections import defaultdict

from rivloom.expr import LANE, Expr, loads_in, minimum
from rivloom.expr.bounds import Knowledge
from rivloom.expr.index import terms_of
from rivloom.loops import ir
from rivloom.validate.rules import Rule, ValidationError


def validate_accesses(function: ir.Function, where: str) -> None:
    _check_block(function.body, Knowledge(), function, where)


def _check_block(block: ir.Block, known: Knowledge, function: ir.Function, where: str) -> None:
    # Of the accesses that differ only by a constant, the two outermost speak for all.
    constants: dict[tuple[ir.Buffer, Expr], list[int]] = defaultdict(list)
    for statement in block:
        if isinstance(statement, ir.Store) and not statement.element.value.writable:
            raise ValidationError(where, Rule.READ_ONLY, f"it stores to {statement.element}")
        if not isinstance(statement, ir.Prefetch):
            for access in loads_in(*ir.expressions_of(statement)):
                constant = terms_of(access.args[0])[1]
                constants[access.value, access.args[0] - constant].append(constant)
        if isinstance(statement, ir.Vector) and not known.proves(statement.length, statement.lanes):
            detail = f"a vector of {statement.length} may not fit its {statement.lanes} lanes"
            raise ValidationError(where, Rule.BOUNDS, detail)
        if isinstance(statement, ir.Vector) and not known.proves(0, statement.length):
            raise ValidationError(
                where, Rule.BOUNDS, f"a length of {statement.length} may be negative"
            )
        for inner, inside in zip(ir.blocks_of(statement), _inside(statement, known), strict=True):
            _check_block(inner, inside, function, where)
        if isinstance(statement, ir.For) and not _keeps_to_interval(statement, known):
            detail = f"the loop over {statement.variable} leaves the range that its code assumes"
            raise ValidationError(where, Rule.BOUNDS, detail)
    for (buffer, index), found in constants.items():
        lowest, highest = index + min(found), index + max(found)
        if buffer not in function.buffers:
            raise ValidationError(where, Rule.BOUNDS, f"{buffer} is not one of its buffers")
        for extreme, holds in (
            (lowest, known.proves(0, lowest)),
            (highest, known.proves(highest, buffer.size - 1)),
        ):
            if not holds:
                detail = f"{buffer[extreme]} may lie outside the buffer's {buffer.size} elements"
                raise ValidationError(where, Rule.BOUNDS, detail)


def _keeps_to_interval(loop: ir.For, known: Knowledge) -> bool:
    """Proofs and simplification both rely on the interval that a variable is declared with."""
    low, high = loop.variable.interval
    return known.proves(low, loop.start) and known.proves(loop.stop - 1, high)


def _inside(statement: ir.Statement, known: Knowledge) -> tuple[Knowledge, ...]:
    """What is known in each of the statement's blocks."""
    match statement:
        case ir.For(variable, start, stop):
            return (known.within(variable, start, stop - 1),)
        case ir.Vector(length):
            return (known.within(LANE, 0, length - 1),)
        case ir.Strips(variable, extent, lanes):
            length = minimum(extent - variable, lanes)
            return (known.within(variable, 0, extent - 1).within(LANE, 0, length - 1),)
        case ir.If(condition):
            return known.given(condition), known.given(~condition)
        case ir.While():
            return (known,)
    return ()
