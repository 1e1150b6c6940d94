"""Index arithmetic in a canonical form, for dimensions, subscripts and offsets alike.

An index is a polynomial: a `sum` of terms with integer coefficients, where a term is an atom or a
`product` of atoms. Atoms are variables and whatever is not polynomial: `floordiv`, `mod`, `min`,
`max`, a `select`, a loaded value. Equal polynomials are therefore the same node.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from math import gcd
from operator import attrgetter
from typing import TypeAlias

from rivloom.expr.dtypes import INDEX
from rivloom.expr.node import Expr, Interval, const, node

Dim: TypeAlias = "int | Expr"
"""A size or an index: a Python integer wherever it is known at compile time."""
Terms = dict[Expr, int]
_ORDER = attrgetter("order")


def as_index(value: Dim) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def as_dim(value: Dim) -> Dim:
    if isinstance(value, Expr):
        return value.value if value.op == "const" else value
    return int(value)


def greatest(value: Dim) -> int:
    return value.interval[1] if isinstance(value, Expr) else value


def least(value: Dim) -> int:
    return value.interval[0] if isinstance(value, Expr) else value


def terms_of(index: Dim) -> tuple[Terms, int]:
    """The coefficient of each term, and the constant."""
    if not isinstance(index, Expr):
        return {}, index
    if index.op == "const":
        return {}, index.value
    if index.op == "sum":
        return dict(zip(index.args, index.value[0], strict=True)), index.value[1]
    return {index: 1}, 0


def constant_of(index: Expr) -> int:
    """The part of an index that is no term."""
    return int(index.value[1] if index.op == "sum" else index.value if index.op == "const" else 0)


def factors_of(term: Expr) -> tuple[Expr, ...]:
    return term.args if term.op == "product" else (term,)


def polynomial(terms: Terms, constant: int = 0) -> Expr:
    ordered = [term for term, coefficient in terms.items() if coefficient]
    if not ordered:
        return const(constant)
    if len(ordered) == 1 and terms[ordered[0]] == 1 and not constant:
        return ordered[0]
    ordered.sort(key=_ORDER)
    low = high = constant
    may_cancel = False
    for term in ordered:
        (first, last), coefficient = term.interval, terms[term]
        low += coefficient * (first if coefficient > 0 else last)
        high += coefficient * (last if coefficient > 0 else first)
        may_cancel |= term.op in ("mod", "product")
    if may_cancel and len(ordered) > 1 and (joined := _rejoin(terms, constant)):
        return polynomial(*joined)
    coefficients = tuple(map(terms.__getitem__, ordered))
    return node("sum", INDEX, tuple(ordered), (coefficients, constant), (low, high))


def _rejoin(terms: Terms, constant: int) -> tuple[Terms, int] | None:
    """Cancel one `x // n * n + x % n` to `x`, as flattening a reshaped index requires."""
    for term, coefficient in terms.items():
        for at, factor in enumerate(factors_of(term) if coefficient else ()):
            if factor.op != "mod":
                continue
            dividend, divisor = factor.args
            others = factors_of(term)[:at] + factors_of(term)[at + 1 :]
            whole = as_index(product([floordiv(dividend, divisor), divisor, *others]))
            partners = terms_of(whole)[0].items()
            if partners and all(terms.get(part) == c * coefficient for part, c in partners):
                joined = product([dividend, *others])
                changes = [(term, -coefficient), (whole, -coefficient), (joined, coefficient)]
                return _collect([*terms.items(), (constant, 1), *changes])
    return None


def _collect(parts: Iterable[tuple[Dim, int]]) -> tuple[Terms, int]:
    total: Terms = {}
    constant = 0
    for part, scale in parts:
        if not isinstance(part, Expr):
            constant += part * scale
        elif part.op == "const":
            constant += part.value * scale
        elif part.op == "sum":
            constant += part.value[1] * scale
            for term, coefficient in zip(part.args, part.value[0], strict=True):
                total[term] = total.get(term, 0) + coefficient * scale
        else:
            total[part] = total.get(part, 0) + scale
    return total, constant


def combine(parts: Iterable[tuple[Dim, int]]) -> Expr:
    """The sum of the given indices, each times its integer."""
    return polynomial(*_collect(parts))


def scaled(index: Expr, factor: int, addend: int = 0) -> Expr:
    """`index * factor + addend`. The terms stay as they are, so nothing needs sorting."""
    if factor == 1 and not addend:
        return index
    if index.op == "const":
        return const(index.value * factor + addend)
    if index.op != "sum":
        return polynomial({index: factor}, addend)
    if factor < 1 or (len(index.args) == 1 and index.value[1]):
        return combine([(index, factor), (addend, 1)])
    coefficients, constant = index.value
    if factor != 1:
        coefficients = tuple([coefficient * factor for coefficient in coefficients])
    value = coefficients, constant * factor + addend
    low, high = index.interval
    return node("sum", INDEX, index.args, value, (low * factor + addend, high * factor + addend))


def _monomial(factors: Sequence[Expr]) -> Dim:
    if len(factors) < 2:
        return factors[0] if factors else 1
    interval: Interval = (1, 1)
    for factor in factors:
        corners = [a * b for a in interval for b in factor.interval]
        interval = (min(corners), max(corners))
    return node("product", INDEX, tuple(sorted(factors, key=_ORDER)), None, interval)


def multiply(left: Dim, right: Dim) -> Expr:
    (left_terms, left_constant), (right_terms, right_constant) = terms_of(left), terms_of(right)
    parts: list[tuple[Dim, int]] = [(right, left_constant)]
    for first, a in left_terms.items():
        parts.append((first, a * right_constant))
        parts += [
            (_monomial(factors_of(first) + factors_of(second)), a * b)
            for second, b in right_terms.items()
        ]
    return combine(parts)


def product(values: Iterable[Dim]) -> Dim:
    return as_dim(reduce(lambda total, value: total * value, values, as_dim(1)))


def dot(indices: Iterable[Dim], strides: Iterable[Dim]) -> Expr:
    pairs = zip(indices, strides, strict=True)
    return combine((i, s) if isinstance(s, int) else (multiply(i, s), 1) for i, s in pairs)


def divide_terms(dividend: Dim, divisor: Dim) -> tuple[Expr, Expr]:
    """`q` and `r` with `dividend = q * divisor + r`, where `q` takes each term that divides."""
    terms, constant = terms_of(dividend)
    divisor_terms, divisor_constant = terms_of(divisor)
    wanted: tuple[Expr, ...] = ()
    if not divisor_terms:
        scale = divisor_constant
        whole, constant = divmod(constant, scale)
    elif len(divisor_terms) == 1 and not divisor_constant:
        ((divisor_term, scale),) = divisor_terms.items()
        wanted, whole = factors_of(divisor_term), 0
    else:
        return (const(1), const(0)) if dividend is divisor else (const(0), as_index(dividend))
    quotient: list[tuple[Dim, int]] = [(whole, 1)]
    remainder: Terms = {}
    for term, coefficient in terms.items():
        factors = list(factors_of(term))
        if coefficient % scale or any(factors.count(f) < wanted.count(f) for f in wanted):
            remainder[term] = coefficient
            continue
        for factor in wanted:
            factors.remove(factor)
        quotient.append((_monomial(factors), coefficient // scale))
    return combine(quotient), polynomial(remainder, constant)


def _quotient_interval(dividend: Expr, divisor: Expr) -> Interval:
    corners = [a // max(b, 1) for a in dividend.interval for b in divisor.interval]
    return min(corners), max(corners)


def _shared_factor(dividend: Expr, divisor: Expr) -> tuple[int, Expr, Expr] | None:
    """A factor `g` of the divisor with `dividend = g * coarse + fine` and `0 <= fine < g`."""
    if divisor.op != "const":
        return None
    candidates = {gcd(c, divisor.value) for c in terms_of(dividend)[0].values()} - {1}
    for factor in sorted(candidates, reverse=True):
        coarse, fine = divide_terms(dividend, factor)
        if least(fine) >= 0 and greatest(fine) < factor:
            return factor, coarse, fine
    return None


def floordiv(dividend: Dim, divisor: Dim) -> Expr:
    """Division by a positive index, rounded down."""
    divisor = as_index(divisor)
    quotient, rest = divide_terms(dividend, divisor)
    low, high = _quotient_interval(rest, divisor)
    if low == high:
        return quotient + low
    if rest.op == "floordiv":
        return quotient + floordiv(rest.args[0], rest.args[1] * divisor)
    if shared := _shared_factor(rest, divisor):
        return quotient + floordiv(shared[1], divisor.value // shared[0])
    return quotient + node("floordiv", INDEX, (rest, divisor), None, (low, high))


def mod(dividend: Dim, divisor: Dim) -> Expr:
    """The remainder of `floordiv`, which is never negative."""
    divisor = as_index(divisor)
    rest = divide_terms(dividend, divisor)[1]
    low, high = _quotient_interval(rest, divisor)
    if low == high:
        return rest - divisor * low
    if shared := _shared_factor(rest, divisor):
        factor, coarse, fine = shared
        return mod(coarse, divisor.value // factor) * factor + fine
    return node("mod", INDEX, (rest, divisor), None, (0, greatest(divisor) - 1))


def ceildiv(dividend: Dim, divisor: int) -> Dim:
    return as_dim((dividend + divisor - 1) // divisor)


def extremum(op: str, left: Expr, right: Expr) -> Expr:
    """The `min` or `max` of two indices."""
    low, high = (left - right).interval
    if low >= 0 or high <= 0:
        return left if (low >= 0) == (op == "max") else right
    pick = max if op == "max" else min
    interval = pick(least(left), least(right)), pick(greatest(left), greatest(right))
    return node(op, INDEX, tuple(sorted((left, right), key=_ORDER)), None, interval)


def linear_in(index: Expr, variable: Expr) -> tuple[Expr, Expr] | None:
    """`stride` and `rest`, both free of `variable`, with `index = stride * variable + rest`."""
    if variable not in index.variables:
        return const(0), index
    terms, constant = terms_of(index)
    if sum(variable in term.variables for term in terms) == 1 and variable in terms:
        return const(terms.pop(variable)), polynomial(terms, constant)
    stride, rest = divide_terms(index, variable)
    return None if variable in stride.variables | rest.variables else (stride, rest)
