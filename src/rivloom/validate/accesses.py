"""Proves from a function's loop IR that each of its accesses lies inside its buffer."""

from __future__ import annotations

from collections import defaultdict

from rivloom.expr import LANE, Dim, Expr, greatest, least, loads_in, minimum
from rivloom.expr.bounds import Knowledge
from rivloom.expr.dtypes import INDEX
from rivloom.expr.index import terms_of
from rivloom.loops import ir
from rivloom.loops.tasks import Task
from rivloom.validate.rules import Rule, ValidationError


def validate_accesses(function: ir.Function, where: str) -> None:
    _Checker(function, where).block(function.body, Knowledge())


class _Checker:
    def __init__(self, function: ir.Function, where: str) -> None:
        self._buffers, self._where = set(function.buffers), where
        statements = ir.walk_block(function.body)
        self._mutable = {each.variable for each in statements if isinstance(each, ir.Assign)}

    def _error(self, detail: str, rule: Rule = Rule.BOUNDS) -> ValidationError:
        return ValidationError(self._where, rule, detail)

    def block(self, block: ir.Block, known: Knowledge) -> None:
        accesses: list[Expr] = []
        for statement in block:
            if not isinstance(statement, ir.Prefetch | Task):  # tasks are replayed
                accesses += loads_in(*ir.expressions_of(statement))
            self._statement(statement, known)
            insides = self._inside(statement, known)
            for inner, inside in zip(ir.blocks_of(statement), insides, strict=True):
                self.block(inner, inside)
            match statement:
                case ir.If(then=[*_, ir.Fail()]):  # what follows runs only if it was not taken
                    self._accesses(accesses, known)
                    accesses, known = [], insides[1]
        self._accesses(accesses, known)

    def _accesses(self, accesses: list[Expr], known: Knowledge) -> None:
        """Of those that differ only by a constant, the two outermost speak for all."""
        similar: dict[tuple[ir.Buffer, object], dict[int, Expr]] = defaultdict(dict)
        for access in accesses:
            terms, constant = terms_of(access.args[0])
            similar[access.value, tuple(terms.items())][constant] = access.args[0]
        for (buffer, _), indices in similar.items():
            if buffer.whole not in self._buffers:
                raise self._error(f"{buffer} is not one of its buffers")
            lowest, highest = indices[min(indices)], indices[max(indices)]
            for extreme, holds in (
                (lowest, known.proves(0, lowest)),
                (highest, known.proves(highest, buffer.size - 1)),
            ):
                if not holds:
                    raise self._error(
                        f"{buffer[extreme]} may lie outside the buffer's {buffer.size} elements"
                    )

    def _statement(self, statement: ir.Statement, known: Knowledge) -> None:
        match statement:
            case ir.Store(element) if not element.value.writable:
                raise self._error(f"it stores to {element}", Rule.READ_ONLY)
            case ir.Vector(length, lanes, body):
                # Over no lanes at all, the hardware's fold writes no result.
                shortest = int(least(length) < 1 and _folds(body))
                if not (known.proves(shortest, length) and known.proves(length, lanes)):
                    raise self._error(
                        f"a vector of {length} may not have {shortest} to {lanes} lanes"
                    )
            case ir.For(variable, start, stop):
                self._keeps_to_interval(variable, start, stop - 1, known)
            case ir.Strips(variable, extent):
                self._keeps_to_interval(variable, 0, extent - 1, known)
            case ir.Let(variable, value) | ir.Assign(variable, value):
                if variable.interval != variable.dtype.limits:
                    self._keeps_to_interval(variable, value, value, known)

    def _keeps_to_interval(self, variable: Expr, first: Dim, last: Dim, known: Knowledge) -> None:
        """Proofs and simplification both rely on the interval that a variable is declared with."""
        low, high = variable.interval
        if variable.dtype is not INDEX:
            first, last = least(first), greatest(last)
        if not (known.proves(low, first) and known.proves(last, high)):
            raise self._error(f"{variable} may leave the range {low}..{high} that its code assumes")

    def _is_steady(self, value: Expr) -> bool:
        """Whether it still has the same value at a later statement."""
        return self._mutable.isdisjoint(value.variables) and not value.loads

    def _upper(self, bound: Expr) -> Dim:
        return bound if self._is_steady(bound) else greatest(bound)

    def _inside(self, statement: ir.Statement, known: Knowledge) -> tuple[Knowledge, ...]:
        """What is known in each of the statement's blocks."""
        match statement:
            case ir.For(variable, start, stop):
                first = start if self._is_steady(start) else least(start)
                return (known.within(variable, first, self._upper(stop) - 1),)
            case ir.Vector(length):
                return (known.within(LANE, 0, self._upper(length) - 1),)
            case ir.Strips(variable, extent, lanes):
                end = self._upper(extent)
                length = minimum(end - variable, lanes)
                return (known.within(variable, 0, end - 1).within(LANE, 0, length - 1),)
            case ir.If(condition) if self._mutable.isdisjoint(condition.variables):
                return known.given(condition), known.given(~condition)
        return (known,) * len(ir.blocks_of(statement))


def _folds(block: ir.Block) -> bool:
    values = (value for statement in ir.walk_block(block) for value in ir.expressions_of(statement))
    return any(value.folds for value in values)
