"""Evaluation of expressions over NumPy arrays: the meaning that compiled code is held to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np

from rivloom.expr.dtypes import Array, DType
from rivloom.expr.index import Dim
from rivloom.expr.math import FUNCTIONS
from rivloom.expr.node import Expr, walk


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, a, np.fmod(a, b))


def _divide(a: Array, b: Array) -> Array:
    """Integers divide towards zero, and by zero give all ones, as on RISC-V."""
    if a.dtype.kind not in "iu":
        return np.asarray(a / b)
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


_OPERATORS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mulh": lambda a, b: a.astype(object) * b.astype(object) >> a.itemsize * 8,
    "div": _divide,
    "rem": _remainder,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": lambda a, b: a << (b & a.itemsize * 8 - 1),
    "shr": lambda a, b: a >> (b & a.itemsize * 8 - 1),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "count_ones": np.bitwise_count,
    "copysign": np.copysign,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "select": np.where,
    "product": lambda *factors: reduce(np.multiply, factors),
}


def _saturate(values: Array, dtype: DType) -> Array:
    low, high = dtype.limits
    wide = values.astype(np.float64)
    too_large = ~(wide < high + 1)  # NaN included
    inside = np.where(too_large, 0, np.maximum(wide, low)).astype(dtype.numpy)
    return np.where(too_large, np.array(high, dtype.numpy), inside)


def _apply(current: Expr, args: Sequence[Array]) -> Array:
    op, dtype = current.op, current.dtype
    if op == "const":
        return np.array(current.value, dtype.numpy)
    if op == "sum":
        coefficients, constant = current.value
        return np.asarray(sum((c * a for c, a in zip(coefficients, args, strict=True)), constant))
    if op == "cast":
        to_integer = dtype.is_integer and current.args[0].dtype.is_float
        return _saturate(np.trunc(args[0]), dtype) if to_integer else args[0]
    if op == "rint":
        return _saturate(np.rint(args[0]), dtype)
    if op == "bitcast":
        return args[0].view(dtype.numpy)
    if op == "field":
        return np.asarray(args[0].astype(dtype.numpy) << dtype.bits - current.value)
    if op in FUNCTIONS:
        return FUNCTIONS[op].reference(args[0].astype(np.float64))
    return _OPERATORS[op](*args)


def evaluate(
    root: Expr, variables: Mapping[Expr, Array | int], sources: Sequence[Array] = ()
) -> Array:
    """The value of `root`, broadcast over its variables. A load reads `sources` by position."""
    order = walk(root)
    uses = Counter(arg for current in order for arg in current.args)
    results: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for current in order:
            args = [results[arg] for arg in current.args]
            if current in variables:
                value = variables[current]
            elif current.op == "load":
                value = sources[current.value][tuple(args)]
            else:
                value = _apply(current, args)
            results[current] = np.asarray(value).astype(current.dtype.numpy, copy=False)
            for arg in current.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del results[arg]
    return results[root]


def evaluate_dim(dim: Dim, variables: Mapping[Expr, int]) -> int:
    return int(evaluate(dim, variables)) if isinstance(dim, Expr) else dim
