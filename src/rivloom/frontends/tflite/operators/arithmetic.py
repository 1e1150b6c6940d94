"""Arithmetic, comparison and logic, element by element."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Expr, binary, cast, equal, maximum, minimum, select, unary
from rivloom.expr.dtypes import I16
from rivloom.frontends import formulas
from rivloom.frontends.axes import along
from rivloom.frontends.tflite.builder import (
    Builder,
    operator,
    reach,
    require_floats,
    require_inputs,
    require_storage,
)
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph.ir import Value


def _floor_quotient(x: Expr, y: Expr) -> Expr:
    if x.dtype.is_float:
        return formulas.floor(x / y)
    rest = binary("rem", x, y)
    return x / y - cast(~equal(rest, formulas.floored(rest, y)), x.dtype)


_OF_FLOATS: dict[str, Callable[..., Expr]] = {
    "CEIL": formulas.ceiling,
    "COS": partial(unary, "cos"),
    "FLOOR": formulas.floor,
    "POW": formulas.power,
    "ROUND": formulas.round_to_even,
    "SIN": partial(unary, "sin"),
}
_UNQUANTIZED: dict[str, Callable[..., Expr]] = {
    "BITWISE_XOR": lambda x, y: x ^ y,
    "FLOOR_DIV": _floor_quotient,
    "LOGICAL_AND": lambda x, y: x & y,
    "LOGICAL_NOT": lambda x: ~x,
    "LOGICAL_OR": lambda x, y: x | y,
    "NEG": lambda x: -x,
    "SIGN": formulas.sign,
    "SQUARE": lambda x: x * x,
}
_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "EQUAL": equal,
    "GREATER": lambda x, y: x > y,
    "GREATER_EQUAL": lambda x, y: x >= y,
    "LESS": lambda x, y: x < y,
    "LESS_EQUAL": lambda x, y: x <= y,
    "NOT_EQUAL": lambda x, y: ~equal(x, y),
}


def _by_formula(builder: Builder, formula: Callable[..., Expr], *inputs: Tensor) -> Value:
    require_inputs(formula, inputs)
    return builder.each(formula, *inputs)


def _require_unquantized(*inputs: Tensor) -> None:
    if quantized := [x for x in inputs if x.is_quantized]:
        raise Error(f"it is not supported for quantized {quantized[0].dtype}")


@operator(*_OF_FLOATS)
def of_floats(builder: Builder, *inputs: Tensor) -> Value:
    require_floats(*inputs)
    return _by_formula(builder, _OF_FLOATS[builder.operation.kind], *inputs)


@operator(*_UNQUANTIZED)
def unquantized(builder: Builder, *inputs: Tensor) -> Value:
    _require_unquantized(*inputs)
    return _by_formula(builder, _UNQUANTIZED[builder.operation.kind], *inputs)


@operator("FLOOR_MOD")
def floor_remainder(builder: Builder, a: Tensor, b: Tensor) -> Value:
    _require_unquantized(a, b)
    if a.dtype.is_float:
        raise Error("it is supported for integers, but not for floats")
    return builder.each(lambda x, y: formulas.floored(binary("rem", x, y), y), a, b)


@operator("ADD_N")
def add_all(builder: Builder, *inputs: Tensor) -> Value:
    _require_unquantized(*inputs)
    add = partial(builder.elementwise, lambda x, y: x + y)
    return builder.pointwise(lambda *values: reduce(add, values), *inputs)


@operator("ADD", "SUB", "MUL", "DIV")
def arithmetic(builder: Builder, a: Tensor, b: Tensor) -> Value:
    kind, limits = builder.operation.kind.lower(), builder.activation()
    combine = partial(builder.elementwise, partial(binary, kind))
    if kind == "div":
        _require_unquantized(a, b)
    if not builder.is_quantized(a, b):
        return builder.pointwise(lambda x, y: builder.clamped(combine(x, y), limits), a, b)

    def product(x: Value, y: Value) -> Value:
        factor = a.scale * b.scale / builder.result.scale
        steps = combine(builder.steps(x, a), builder.steps(y, b))
        return builder.stored(builder.rescaled(steps, factor, reach(a) ** 2), limits)

    def total(x: Value, y: Value) -> Value:
        bits, unit = 15 if a.dtype is I16 else 20, 2 * max(a.scale, b.scale)
        steps = combine(_term(builder, x, a, bits, unit), _term(builder, y, b, bits, unit))
        factor = unit / (2**bits * builder.result.scale)
        return builder.stored(builder.rescaled(steps, factor, reach(a) << bits), limits)

    if kind != "mul" and _adds_by_shifts(builder, a, b):
        raise Error(
            "16-bit sums with pot_scale_int16 and scales that are powers of two are not supported"
        )
    return builder.pointwise(product if kind == "mul" else total, a, b)


def _adds_by_shifts(builder: Builder, *inputs: Tensor) -> bool:
    options = builder.operation.options
    if builder.result.dtype is not I16 or not (options and options.PotScaleInt16()):
        return False
    exponents = np.log2([x.scale for x in (*inputs, builder.result)])
    return bool((np.abs(exponents - np.rint(exponents)) < 1e-3).all())


def _term(builder: Builder, value: Value, tensor: Tensor, bits: int, unit: float) -> Value:
    """A quantized tensor as a number of `unit`, with `bits` of fraction."""
    raised = builder.elementwise(lambda steps: steps << bits, builder.steps(value, tensor))
    return builder.rescaled(raised, tensor.scale / unit, reach(tensor) << bits)


@operator("SQUARED_DIFFERENCE")
def squared_difference(builder: Builder, a: Tensor, b: Tensor) -> Value:
    square = partial(builder.elementwise, lambda x, y: (x - y) * (x - y))

    def in_steps(x: Value, y: Value) -> Value:
        bits, unit = 7, 2 * max(a.scale, b.scale)
        steps = square(_term(builder, x, a, bits, unit), _term(builder, y, b, bits, unit))
        factor = unit * unit / (4**bits * builder.result.scale)
        return builder.stored(builder.rescaled(steps, factor, (255 << bits) ** 2))

    return builder.pointwise(in_steps if builder.is_quantized(a, b, most_bits=8) else square, a, b)


@operator("MAXIMUM", "MINIMUM")
def extremum(builder: Builder, a: Tensor, b: Tensor) -> Value:
    """Like the reference kernels, it compares quantized tensors as they are stored."""
    return builder.each(maximum if builder.operation.kind == "MAXIMUM" else minimum, a, b)


@operator(*_COMPARISONS)
def compare(builder: Builder, a: Tensor, b: Tensor) -> Value:
    """Quantized tensors are compared as real numbers that are rounded to 256ths."""
    test = _COMPARISONS[builder.operation.kind]
    if not (a.is_quantized or b.is_quantized):
        return builder.each(test, a, b)
    require_storage(a)
    require_storage(b)

    def in_steps(x: Value, y: Value) -> Value:
        return builder.elementwise(test, _term(builder, x, a, 8, 1), _term(builder, y, b, 8, 1))

    return builder.pointwise(in_steps, a, b)


@operator("SELECT", "SELECT_V2")
def choose(builder: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Value:
    """Quantized tensors are taken as they are stored. A vector chooses rows in the older form."""
    mask, x, y = map(builder.read, (condition, a, b))
    if builder.operation.kind == "SELECT" and mask.rank == 1:
        return builder.elementwise(select, along(builder, mask, 0, x.rank), x, y)
    return builder.each(select, condition, a, b)
