"""Rewrites a kernel's statements so that none computes with 64-bit integers."""

from __future__ import annotations

from dataclasses import replace

from rivloom.backend.halves import in_halves, is_long_division, is_wide
from rivloom.expr import Expr, cast, const, equal, select, transform, unary
from rivloom.expr.dtypes import U64
from rivloom.loops import ir
from rivloom.loops.builder import LoopBuilder


def without_wide_integers(block: ir.Block) -> ir.Block:
    builder = LoopBuilder("wide_")
    _rewrite(builder, block)
    return builder.finish()


def _rewrite(builder: LoopBuilder, block: ir.Block) -> None:
    def inner(body: ir.Block) -> ir.Block:
        with builder.block() as statements:
            _rewrite(builder, body)
        return tuple(statements)

    def narrow(value: Expr) -> tuple[Expr, ...]:
        return in_halves(transform(value, lambda part: _divided(builder, part)))

    for statement in block:
        match statement:
            case ir.Let(place, value) | ir.Assign(place, value) | ir.Store(place, value):
                values = narrow(value)
                if is_wide(value.dtype) and not isinstance(statement, ir.Let):
                    # The high half may depend on what the low one overwrites.
                    values = tuple(
                        builder.let("half", each, vector=place.varying) for each in values
                    )
                for half, each in zip(narrow(place), values, strict=True):
                    builder.emit(type(statement)(half, each))
            case ir.If(condition, then, otherwise):
                builder.emit(ir.If(narrow(condition)[0], inner(then), inner(otherwise)))
            case ir.For() | ir.Vector() | ir.Strips() | ir.While():
                builder.emit(replace(statement, body=inner(statement.body)))
            case _:
                builder.emit(statement)


def _divided(builder: LoopBuilder, value: Expr) -> Expr | None:
    """A quotient or a remainder, after emitting the long division that gives it."""
    if not is_long_division(value):
        return None
    with builder.block() as statements:
        dividend, divisor = (builder.let("operand", arg) for arg in value.args)
        by = builder.let("divisor", cast(unary("abs", divisor), U64))
        quotient, remainder = builder.mutable("quotient", U64), builder.mutable("remainder", U64)
        builder.assign(quotient, cast(unary("abs", dividend), U64))
        builder.assign(remainder, const(0, U64))
        with builder.loop("bit", 64):
            overflows = builder.let("overflows", remainder >= 1 << 63)
            builder.assign(remainder, remainder << 1 | quotient >> 63)
            goes = builder.let("goes", overflows | (remainder >= by))
            builder.assign(quotient, quotient << 1 | cast(goes, U64))
            builder.assign(remainder, select(goes, remainder - by, remainder))
    _rewrite(builder, tuple(statements))
    result = cast(quotient if value.op == "div" else remainder, value.dtype)
    negative = dividend < 0 if value.op == "rem" else (dividend ^ divisor < 0) & ~equal(divisor, 0)
    return select(negative, -result, result) if value.dtype.is_signed else result
