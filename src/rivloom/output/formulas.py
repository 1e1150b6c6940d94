"""Sizes that depend on a model's dimensions, as text: Python's notation for the report, which
this module also reads back, and C for the header."""

from __future__ import annotations

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from rivloom.errors import Error
from rivloom.expr import Dim, Expr, least

Formula = int | str
"""A number wherever it is known at compile time."""
Symbols = Mapping[Expr, str]

_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "and": "&", "or": "|", "xor": "^"}
_SHARED = {op: f"({{0}} {sign} {{1}})" for op, sign in _INFIX.items()} | {"cast": "{0}"}
_PYTHON = _SHARED | {
    "var": "{0}",
    "floordiv": "({0} // {1})",
    "mod": "({0} % {1})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "select": "({1} if {0} else {2})",
}
_C = _SHARED | {
    "var": "(long)({0})",
    "floordiv": "({0} / {1})",
    "mod": "({0} % {1})",
    "min": "({0} < {1} ? {0} : {1})",
    "max": "({0} > {1} ? {0} : {1})",
    "select": "({0} ? {1} : {2})",
}
# C's division truncates, which differs from ours only for a negative dividend.
_C_OF_NEGATIVE = {
    "floordiv": "(({0} - ({0} % {1} + {1}) % {1}) / {1})",
    "mod": "(({0} % {1} + {1}) % {1})",
}
_RESERVED = {"long", "min", "max", "defined", *keyword.kwlist}
_OPERATORS: dict[type, Callable[[Any, Any], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}


def symbols_for(dims: Sequence[Expr]) -> dict[Expr, str]:
    """An identifier for each dimension, as near to its own name as Python and C allow."""
    symbols: dict[Expr, str] = {}
    for dim in dims:
        symbol = re.sub(r"[^a-z0-9]+", "_", dim.value.lower()).strip("_")
        symbol = symbol if symbol[:1].isalpha() else f"dim{symbol}"
        while symbol in _RESERVED or symbol in symbols.values():
            symbol += "_"
        symbols[dim] = symbol
    return symbols


def formula(size: Dim, symbols: Symbols) -> Formula:
    if not isinstance(size, Expr):
        return size
    return _without_needless_parentheses(_spell(size, symbols, _PYTHON))


@lru_cache(maxsize=1024)
def _without_needless_parentheses(text: str) -> str:
    return ast.unparse(_parsed(text))


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def c_formula(size: Dim, symbols: Symbols) -> str:
    return _spell(size, symbols, _C) if isinstance(size, Expr) else str(size)


def _spell(size: Expr, symbols: Symbols, notation: Mapping[str, str]) -> str:
    if size.op == "const":
        return str(size.value)
    args = (
        [symbols[size]] if size.op == "var" else [_spell(a, symbols, notation) for a in size.args]
    )
    if size.op == "product":
        return f"({' * '.join(args)})"
    if size.op == "sum":
        coefficients, constant = size.value
        terms = [a if c == 1 else f"{c} * {a}" for c, a in zip(coefficients, args, strict=True)]
        terms += [str(constant)] if constant else []
        return f"({' + '.join(terms)})".replace("+ -", "- ")
    if notation is _C and size.op in _C_OF_NEGATIVE and least(size.args[0]) < 0:
        return _C_OF_NEGATIVE[size.op].format(*args)
    if size.op not in notation:
        raise Error(f"the size {size} cannot be stated in the header. Fix it with --dim NAME=N.")
    return notation[size.op].format(*args)


def evaluate(size: Formula, dims: Mapping[str, int]) -> int:
    """The value of a formula, given each symbol's. The text is read as data, never executed."""
    if isinstance(size, int):
        return size
    try:
        return int(_value(_parsed(size), dims))
    except (SyntaxError, ValueError, LookupError, ArithmeticError):
        raise Error(f"the report's {size!r} is no size. Compile the model again.") from None


def _value(tree: ast.expr, dims: Mapping[str, int]) -> int:
    match tree:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=symbol):
            return dims[symbol]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, dims)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_value(left, dims), _value(right, dims))
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right]):
            return (min if name == "min" else max)(_value(left, dims), _value(right, dims))
        case ast.IfExp(condition, then, otherwise):
            return _value(then if _value(condition, dims) else otherwise, dims)
    raise ValueError(tree)
