"""The expression node. Nodes are interned: equal expressions are one object, so `is` compares
them, a dictionary memoises over them, and common subexpressions come for free."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias
from weakref import WeakValueDictionary
from zlib import crc32

from rivloom import expr as language
from rivloom.expr.dtypes import BOOL, INDEX, DType

Operand: TypeAlias = "Expr | int | float"
Interval = tuple[int, int]


class Expr:
    """An immutable scalar expression. Build one with the functions of `rivloom.expr`."""

    __slots__ = (
        "__weakref__",
        "args",
        "dtype",
        "interval",
        "loads",
        "op",
        "order",
        "value",
        "variables",
        "varying",
    )

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any
    """What the operator holds besides its arguments: a number, a name, the source of a load."""
    interval: Interval
    """Inclusive bounds on the value, for integers and booleans."""
    variables: frozenset[Expr]
    loads: bool
    """Whether it reads memory anywhere."""
    varying: bool
    """Whether its value can differ between the lanes of a vector."""
    order: int
    """A hash of the structure that is the same in every process. It sorts the terms of a sum."""

    def __repr__(self) -> str:
        return language.format_expr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.dtype, self.args, self.value, self.interval)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value until the program runs")

    def __add__(self, other: Operand) -> Expr:
        return language.binary("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return language.binary("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return language.binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return language.binary("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return language.binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return language.binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return language.binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return language.binary("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return language.binary("floordiv", self, other)

    def __rfloordiv__(self, other: Operand) -> Expr:
        return language.binary("floordiv", other, self)

    def __mod__(self, other: Operand) -> Expr:
        return language.binary("mod", self, other)

    def __rmod__(self, other: Operand) -> Expr:
        return language.binary("mod", other, self)

    def __and__(self, other: Operand) -> Expr:
        return language.binary("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return language.binary("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return language.binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return language.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return language.binary("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return language.binary("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return language.binary("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return language.binary("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return language.binary("le", other, self)

    def __neg__(self) -> Expr:
        return language.unary("neg", self)

    def __invert__(self) -> Expr:
        return language.invert(self)


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_NO_VARIABLES: frozenset[Expr] = frozenset()


def node(
    op: str,
    dtype: DType,
    args: tuple[Expr, ...] = (),
    value: Any = None,
    interval: Interval | None = None,
) -> Expr:
    """The one node with these parts, exactly as given: nothing is simplified."""
    # As keys, 0.0 would equal -0.0 and NaN would not equal itself.
    key = (op, dtype, args, value.hex() if type(value) is float else value, interval)
    found = _interned.get(key)
    if found is not None:
        return found
    new = Expr()
    new.op, new.dtype, new.args, new.value = op, dtype, args, value
    new.interval = interval or dtype.limits
    new.loads = op == "load"
    new.varying = op == "vector"
    new.variables = frozenset((new,)) if op in ("var", "vector") else _NO_VARIABLES
    order = [crc32(f"{op} {dtype.name} {value} {interval}".encode())]
    for arg in args:
        order.append(arg.order)
        new.loads |= arg.loads
        new.varying |= arg.varying and op != "fold"
        if not arg.variables <= new.variables:
            new.variables = new.variables | arg.variables if new.variables else arg.variables
    new.order = hash(tuple(order))
    _interned[key] = new
    return new


def const(value: int | float, dtype: DType = INDEX) -> Expr:
    """A constant, rounded or wrapped to `dtype`."""
    if dtype.is_float:
        return node("const", dtype, value=float(dtype.numpy.type(value)))
    number = int(bool(value)) if dtype is BOOL else dtype.wrap(int(value))
    return node("const", dtype, value=number, interval=(number, number))


def var(name: str, dtype: DType = INDEX, interval: Interval | None = None) -> Expr:
    """A variable with one value for all lanes. Simplification relies on its `interval`."""
    return node("var", dtype, value=name, interval=interval)


def vector_var(name: str, dtype: DType, interval: Interval | None = None) -> Expr:
    """A variable with a value of its own in each lane."""
    return node("vector", dtype, value=name, interval=interval)


def load(source: Any, dtype: DType, *indices: Expr | int) -> Expr:
    """An element of `source`: a node's input in a graph, a buffer in a loop, or memory."""
    args = tuple(index if isinstance(index, Expr) else const(index) for index in indices)
    return node("load", dtype, args, source)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct node under `roots`, arguments before their users."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            yield current
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))


def loads_in(*roots: Expr) -> list[Expr]:
    return [found for found in walk(*roots) if found.op == "load"]


LANE = vector_var("lane", INDEX, (0, 65535))
"""The position of an element in its vector. RVV allows at most 65,536 of them."""
TRUE = const(1, BOOL)
FALSE = const(0, BOOL)
