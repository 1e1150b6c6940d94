"""Rewrites a kernel so that it uses only types that the target has registers for: 64-bit integers
become pairs on RV32, and f32 becomes integer arithmetic where there is no FPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from rivloom.backend.halves import halved_buffer, in_halves, is_long_division, is_wide
from rivloom.backend.soft_floats import integer_buffer, on_integers
from rivloom.expr import Expr, bitcast, cast, const, equal, select, transform, unary
from rivloom.expr.dtypes import F32, U64
from rivloom.expr.math import expand_functions
from rivloom.isa.instruction_set import InstructionSet
from rivloom.loops import ir
from rivloom.loops.builder import LoopBuilder

_Translation = Callable[[LoopBuilder, Expr], tuple[Expr, ...]]
"""Gives the values that stand for an expression, after emitting whatever they need."""


def legalized(function: ir.Function, isa: InstructionSet) -> ir.Function:
    if isa.xlen == 32:
        function = _translated(function, "wide_", _halves, halved_buffer)
    if not isa.flen:
        function = _translated(function, "soft_", _soft_float, integer_buffer)
    return function


def _translated(
    function: ir.Function,
    prefix: str,
    translate: _Translation,
    retype: Callable[[ir.Buffer], ir.Buffer],
) -> ir.Function:
    builder = LoopBuilder(prefix)
    _rewrite(builder, function.body, translate)
    return replace(function, buffers=tuple(map(retype, function.buffers)), body=builder.finish())


def _rewrite(builder: LoopBuilder, block: ir.Block, translate: _Translation) -> None:
    def inner(body: ir.Block) -> ir.Block:
        with builder.block() as statements:
            _rewrite(builder, body, translate)
        return tuple(statements)

    for statement in block:
        match statement:
            case ir.Let(place, value) | ir.Assign(place, value) | ir.Store(place, value):
                values = translate(builder, value)
                if is_wide(value.dtype) and not isinstance(statement, ir.Let):
                    # The high half may depend on what the low one overwrites.
                    values = tuple(builder.let("half", v, vector=place.varying) for v in values)
                for part, each in zip(translate(builder, place), values, strict=True):
                    builder.emit(type(statement)(part, each))
            case ir.If(condition, then, otherwise):
                builder.emit(ir.If(translate(builder, condition)[0], inner(then), inner(otherwise)))
            case ir.For() | ir.Vector() | ir.Strips() | ir.While():
                builder.emit(replace(statement, body=inner(statement.body)))
            case _:
                builder.emit(statement)


def _soft_float(builder: LoopBuilder, root: Expr) -> tuple[Expr, ...]:
    """Each operation is a hundred instructions or so, and gets a statement of its own."""

    def named(value: Expr) -> Expr | None:
        if value.dtype is not F32 or not value.args or value.op == "load":
            return None
        return bitcast(builder.let("float", on_integers(value)), F32)

    return (on_integers(transform(expand_functions(root), named)),)


def _halves(builder: LoopBuilder, value: Expr) -> tuple[Expr, ...]:
    return in_halves(transform(value, lambda part: _divided(builder, part)))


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
    _rewrite(builder, tuple(statements), _halves)
    result = cast(quotient if value.op == "div" else remainder, value.dtype)
    negative = dividend < 0 if value.op == "rem" else (dividend ^ divisor < 0) & ~equal(divisor, 0)
    return select(negative, -result, result) if value.dtype.is_signed else result
