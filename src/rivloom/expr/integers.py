"""Indices and conditions as Python functions, for those that are evaluated many times."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from rivloom.expr.index import Dim
from rivloom.expr.node import Expr

Values = dict[Expr, Any]
"""Each is an integer, or an array with one for each of several cases."""
Evaluator = Callable[[Values], Any]


def _elementwise(plain: Callable[..., Any], on_arrays: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: (on_arrays if np.ndarray in map(type, args) else plain)(*args)


_SELECT = _elementwise(lambda condition, a, b: a if condition else b, np.where)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "xor": operator.xor,
    "and": operator.and_,
    "or": operator.or_,
    "product": operator.mul,
    "min": _elementwise(min, np.minimum),
    "max": _elementwise(max, np.maximum),
}


@lru_cache(maxsize=4096)
def evaluator(value: Dim) -> Evaluator:
    if not isinstance(value, Expr) or value.op == "const":
        number = value.value if isinstance(value, Expr) else value
        return lambda _: number
    if value.op == "var":
        return operator.itemgetter(value)
    parts = [evaluator(arg) for arg in value.args]
    if value.op == "sum":
        terms, constant = list(zip(value.value[0], parts, strict=True)), value.value[1]
        return lambda values: sum([n * part(values) for n, part in terms], constant)
    if value.op == "select":
        return lambda values: _SELECT(*[part(values) for part in parts])
    combine = _OPERATORS[value.op]
    return lambda values: reduce(combine, [part(values) for part in parts])
