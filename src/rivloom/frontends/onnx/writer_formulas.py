"""States an expression over tensors' elements in ONNX's elementwise operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Protocol

import numpy as np
from onnx import helper

from rivloom.errors import Error
from rivloom.expr import Array, Expr
from rivloom.expr.dtypes import BOOL
from rivloom.expr.evaluate import evaluate

_NAMESAKES = (
    *("add", "sub", "mul", "div", "min", "max", "neg", "abs", "sqrt", "exp", "log", "erf"),
    *("sigmoid", "gelu", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_OPERATORS = {name: name.capitalize() for name in _NAMESAKES}
_OPERATORS |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "select": "Where"}


class _Emit(Protocol):
    def __call__(self, operator: str, *inputs: str | Array, **attributes: object) -> str:
        """Append a node, whose inputs are tensors' names or constants, and name its result."""


def write_formula(
    emit: _Emit, root: Expr, tensors: Mapping[Expr, str], constants: Mapping[Expr, Array]
) -> str | Array:
    """Each of the expression's variables is among `tensors` or `constants`."""

    @cache
    def written(current: Expr) -> str | Array:
        if current in tensors:
            return tensors[current]
        if current.variables <= constants.keys():
            return evaluate(current, constants)
        if current.dtype.is_float and (clamped := _as_clamp(current)):
            x, low, high = clamped
            if high is None:
                return emit("Relu", written(x))
            return emit("Clip", written(x), written(low), written(high))
        return _write_operation(emit, current, [written(arg) for arg in current.args])

    return written(root)


def _as_clamp(current: Expr) -> tuple[Expr, Expr, Expr | None] | None:
    """What is clamped, and its limits. Runtimes know these operators as activations."""
    if current.op not in ("min", "max") or current.args[1].op != "const":
        return None
    x, limit = current.args
    if current.op == "max":
        return (x, limit, None) if limit.value == 0 else None
    return (x.args[0], x.args[1], limit) if x.op == "max" and x.args[1].op == "const" else None


def _write_operation(emit: _Emit, current: Expr, args: Sequence[str | Array]) -> str:
    dtype = current.dtype
    zero, one = np.zeros((), dtype.numpy), np.ones((), dtype.numpy)
    match current.op:
        case "select" if dtype is BOOL:  # which onnxruntime's Where lacks
            otherwise = emit("And", emit("Not", args[0]), args[2])
            return emit("Or", emit("And", args[0], args[1]), otherwise)
        case op if op in _OPERATORS:
            return emit(_OPERATORS[op], *args)
        case "and" | "or" | "xor":
            return emit(("" if dtype is BOOL else "Bitwise") + current.op.capitalize(), *args)
        case "ne":
            return emit("Not", emit("Equal", *args))
        case "rem":
            return emit("Mod", *args, fmod=1)
        case "shr" if not isinstance(args[1], str):  # ONNX shifts only unsigned integers
            unit = np.left_shift(one, args[1])
            return emit("Div", emit("Sub", args[0], emit("Mod", args[0], unit)), unit)
        case "fma":
            return emit("Add", emit("Mul", *args[:2]), args[2])
        case "expm1":
            return emit("Sub", emit("Exp", *args), one)
        case "log1p":
            return emit("Log", emit("Add", *args, one))
        case "gelu_tanh":
            return emit("Gelu", *args, approximate="tanh")
        case "copysign":  # the reciprocal tells -0 from 0
            size, signed = emit("Abs", args[0]), emit("Add", args[1], emit("Reciprocal", args[1]))
            return emit("Where", emit("Less", signed, zero), emit("Neg", size), size)
        case "cast" | "rint":
            x = emit("Round", *args) if current.op == "rint" else args[0]
            return emit("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype.numpy))
    raise Error(f"its arithmetic ({current.op} of {dtype}) has no ONNX operator")
