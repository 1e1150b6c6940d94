"""Turns a kernel's zero points and clamps into parameters.

The repeated blocks of a quantized network differ in nothing else, and can then share their code.
"""

from __future__ import annotations

from dataclasses import replace

from rivloom.expr import Expr, binary, cast, transform, var
from rivloom.expr.dtypes import I8, I16, I32, U8
from rivloom.loops import ir

_OPERATORS = ("add", "sub", "min", "max")
_VALUES = range(I8.limits[0], U8.limits[1] + 1)


def lift_constants(body: ir.Block) -> tuple[ir.Block, dict[Expr, int]]:
    """The body in terms of new index variables, and the value of each."""
    variables: dict[int, Expr] = {}

    def lifted(part: Expr) -> Expr | None:
        if part.op not in _OPERATORS or (part.dtype is not I16 and part.dtype is not I32):
            return None
        operand, number = part.args
        if number.op != "const" or number.value not in _VALUES:
            return None
        fresh = var(f"constant{len(variables)}", interval=(_VALUES[0], _VALUES[-1]))
        return binary(part.op, operand, cast(variables.setdefault(number.value, fresh), part.dtype))

    def rewritten(block: ir.Block) -> ir.Block:
        return tuple(map(statement_with_parameters, block))

    def statement_with_parameters(statement: ir.Statement) -> ir.Statement:
        match statement:
            case ir.Let(place, value) | ir.Assign(place, value) | ir.Store(place, value):
                if not value.loads and not isinstance(statement, ir.Store):
                    return statement  # a step of a sum, and there are many
                return type(statement)(place, transform(value, lifted))
            case ir.For() | ir.Vector() | ir.Strips() | ir.While():
                return replace(statement, body=rewritten(statement.body))
            case ir.If(condition, then, otherwise):
                return ir.If(condition, rewritten(then), rewritten(otherwise))
        return statement

    result = rewritten(body)
    return result, {variable: value for value, variable in variables.items()}
