"""A nest of loops as data, and the rewrites that put its axes in the best form and order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from rivloom.expr import (
    Dim,
    Expr,
    as_dim,
    as_index,
    binary,
    fma,
    greatest,
    least,
    linear_in,
    loads_in,
    substitute,
    var,
    walk,
)


@dataclass(frozen=True)
class Axis:
    variable: Expr
    stop: Dim
    start: Dim = 0
    """Only a reduced axis starts elsewhere than at 0, or has bounds that use other axes."""

    @property
    def size(self) -> int:
        return max(greatest(self.stop - self.start), 0)


@dataclass(frozen=True)
class Nest:
    """`place = value` at each point of `axes`.

    With a `term`, `anchor_result` in the value is those terms combined over `reduced`.
    """

    axes: tuple[Axis, ...]
    place: Expr
    value: Expr
    reduced: tuple[Axis, ...] = ()
    combine: str = "add"
    term: Expr | None = None

    @property
    def expressions(self) -> list[Expr]:
        """The most often evaluated comes first."""
        return [*(() if self.term is None else (self.term,)), self.place, self.value]

    def substituted(self, values: Mapping[Expr, Expr | int]) -> Nest:
        def at(index: Dim) -> Dim:
            return as_dim(substitute(as_index(index), values))

        return replace(
            self,
            place=substitute(self.place, values),
            value=substitute(self.value, values),
            reduced=tuple(Axis(a.variable, at(a.stop), at(a.start)) for a in self.reduced),
            term=None if self.term is None else substitute(self.term, values),
        )

    def step(self, total: Expr) -> Expr:
        """The running total after one more term."""
        assert self.term is not None
        if self.combine == "add" and self.term.op == "mul":
            return fma(self.term.args[0], self.term.args[1], total)
        return binary(self.combine, total, self.term)


def axes_over(variables: Sequence[Expr], shape: Sequence[Dim]) -> tuple[Axis, ...]:
    return tuple(Axis(v, size) for v, size in zip(variables, shape, strict=True) if v.op == "var")


def new_axis(name: str, size: Dim) -> Axis:
    """Variables of one name and range are the same, so a prime keeps it apart from the loops'."""
    return Axis(var(f"{name}'", interval=(0, max(greatest(size) - 1, 0))), as_dim(size))


def normalized(nest: Nest) -> Nest:
    return _join_axes(_order_axes(_split_axes(nest)))


def _split_axes(nest: Nest) -> Nest:
    """Where a subscript divides an axis by a factor of its size, make that two axes."""
    for part in walk(*nest.expressions):
        if part.op not in ("floordiv", "mod"):
            continue
        for at, axis in enumerate(nest.axes):
            linear = linear_in(part.args[0], axis.variable)
            if linear is None or linear[0].op != "const" or linear[0].value <= 0:
                continue
            factor = as_dim(part.args[1] // linear[0])
            if least(factor) < 1 or factor in (1, axis.stop) or as_dim(axis.stop % factor) != 0:
                continue
            outer = new_axis(f"{axis.variable}h", axis.stop // factor)
            inner = new_axis(f"{axis.variable}l", factor)
            split = nest.substituted({axis.variable: outer.variable * factor + inner.variable})
            return _split_axes(
                replace(split, axes=(*nest.axes[:at], outer, inner, *nest.axes[at + 1 :]))
            )
    return nest


def _stride(access: Expr, axis: Axis) -> float:
    linear = linear_in(access.args[0], axis.variable)
    return inf if linear is None else abs(greatest(linear[0]))


def _order_axes(nest: Nest) -> Nest:
    def ordered(axes: tuple[Axis, ...], guide: Expr | None) -> tuple[Axis, ...]:
        accesses = [] if guide is None else loads_in(guide)
        return tuple(sorted(axes, key=lambda a: -_stride(accesses[-1], a))) if accesses else axes

    return replace(
        nest, axes=ordered(nest.axes, nest.place), reduced=ordered(nest.reduced, nest.term)
    )


def _divisions(nest: Nest) -> int:
    bounds = [as_index(end) for axis in nest.reduced for end in (axis.start, axis.stop)]
    return sum(part.op in ("floordiv", "mod") for part in walk(*nest.expressions, *bounds))


def _join_axes(nest: Nest) -> Nest:
    """Make one axis of two neighbours wherever every subscript stays as simple."""
    for field in ("axes", "reduced"):
        for at in reversed(range(1, len(getattr(nest, field)))):
            axes: tuple[Axis, ...] = getattr(nest, field)
            outer, inner = axes[at - 1 : at + 1]
            if outer.start != 0 or inner.start != 0 or least(inner.stop) < 1:
                continue
            both = new_axis(f"{outer.variable}{inner.variable}", outer.stop * inner.stop)
            high, low = both.variable // inner.stop, both.variable % inner.stop
            joined = nest.substituted({outer.variable: high, inner.variable: low})
            if _divisions(joined) <= _divisions(nest):
                nest = replace(joined, **{field: (*axes[: at - 1], both, *axes[at + 1 :])})  # type: ignore[arg-type]
    return nest
