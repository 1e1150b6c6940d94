"""Numbers expressions by their shape, so that selection need not repeat a search.

Two expressions have one shape if they differ only in their variables, their buffers, and constants
that are of a kind.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable

from rivloom.backend.patterns import Goal, Pattern, bits_of
from rivloom.expr import LANE, Expr, walk
from rivloom.expr.dtypes import I8, I16, I32, U8, U16, U32
from rivloom.isa.instruction import Kind

_NAMED = ("var", "vector", "load", "store")
_SIMPLIFIED = (-1, 0, 1)
_WIDENED = [range(t.limits[0], t.limits[1] + 1) for t in (I8, U8, I16, U16, I32, U32)]
"""A pattern that widens an operand matches the constants that fit its type."""


class Shapes(dict[Expr, int]):
    """Each of `literals` is a kind by itself. Other constants go by which `ranges` hold them."""

    def __init__(self, literals: Collection[int], ranges: Collection[range] = ()) -> None:
        super().__init__()
        self._literals, self._ranges = literals, ranges
        self._numbers: dict[Hashable, int] = {}

    def __missing__(self, value: Expr) -> int:
        args, content = value.args, value.value
        if value.op == "const":
            content = self._kind_of(value)
        elif value.op in _NAMED and value is not LANE:
            content = None
        repeats = tuple(map(args.index, args))
        form = value.op, value.dtype, content, tuple(map(self.__getitem__, args)), repeats
        self[value] = number = self._numbers.setdefault(form, len(self._numbers))
        return number

    def _kind_of(self, constant: Expr) -> Hashable:
        if (bits := bits_of(constant)) in self._literals:
            return bits
        unsigned = bits % (1 << constant.dtype.bits)
        return tuple([(bits in each, unsigned in each) for each in self._ranges])


def literals_of(patterns: Iterable[Pattern]) -> frozenset[int]:
    """The constants that a pattern or a simplification looks for."""
    parts = walk(*(pattern.tree for pattern in patterns))
    return frozenset((*_SIMPLIFIED, *(bits_of(part) for part in parts if part.op == "const")))


def ranges_of(patterns: Iterable[Pattern]) -> frozenset[range]:
    """The sets of constants that some operand can hold. Offsets of branches and prefetches do not
    come from expressions."""
    computing = (p for p in patterns if p.goal is not Goal.BRANCH and p.tree.op != "call")
    operands = {operand for pattern in computing for operand in pattern.instruction.operands}
    fields = (
        each.field.values for each in operands if each.kind in (Kind.IMMEDIATE, Kind.UNSIGNED)
    )
    return frozenset((*_WIDENED, *fields))
