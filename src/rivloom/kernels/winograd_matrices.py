"""Winograd's minimal filtering for three taps, as Lavin and Gray apply it to convolution ("Fast
Algorithms for Convolutional Neural Networks", 2016).

`outputs` results along an axis are `output @ ((weight @ taps) * (input @ data))`, which takes
`outputs + 2` products. The matrices come from interpolating at 0, at infinity and at pairs ±p.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from rivloom.expr import Array, Expr, fma

TAPS = 3

Name = Callable[[Expr], Expr]
"""Gives a variable for a value that is needed twice."""


@dataclass(frozen=True)
class Winograd:
    pairs: tuple[float, ...]
    """Each stands for the points p and -p. Their products must be exact in f32."""

    @property
    def outputs(self) -> int:
        return 2 * len(self.pairs)

    @property
    def size(self) -> int:
        """How many inputs a tile has along an axis, and how many products."""
        return self.outputs + TAPS - 1

    @cached_property
    def _points(self) -> list[float]:
        return [0, *(sign * point for point in self.pairs for sign in (1, -1))]

    @cached_property
    def _input(self) -> Array:
        """A row for each point: the polynomial that is zero at all the others."""
        others = ([q for q in self._points if q != p] for p in self._points)
        return np.array(
            [*([*polyfromroots(each), 0] for each in others), polyfromroots(self._points)]
        )

    def weights(self, taps: Array) -> Array:
        """From (3, 3, depth, columns) to (size * size, depth, columns)."""
        finite = zip(self._points, self._input, strict=False)
        rows = [p ** np.arange(TAPS) / polyval(p, polynomial) for p, polynomial in finite]
        matrix = np.array([*rows, [0, 0, 1]])
        products = np.kron(matrix, matrix) @ taps.reshape(TAPS * TAPS, -1)
        return np.asarray(products, taps.dtype).reshape(-1, *taps.shape[2:])

    def inputs(self, data: Sequence[Expr], name: Name) -> list[Expr]:
        """The rows of a pair differ only in the sign of every other term."""
        results = [_weighted(self._input[0], data)]
        for row in self._input[1:-1:2]:
            even, odd = (name(_weighted(row[at::2], data[at::2])) for at in (0, 1))
            results += [even + odd, even - odd]
        return [*results, _weighted(self._input[-1], data)]

    def results(self, products: Sequence[Expr], name: Name) -> list[Expr]:
        at_zero, *paired, at_infinity = products
        pairs = list(zip(paired[::2], paired[1::2], strict=True))
        parts = [name(a + b) for a, b in pairs], [name(a - b) for a, b in pairs]
        powers = (np.power(self.pairs, power) for power in range(self.outputs))
        first, *middle, last = (_weighted(p, parts[n % 2]) for n, p in enumerate(powers))
        return [first + at_zero, *middle, last + at_infinity]


FORMS = (Winograd((1,)), Winograd((0.625, 1.5)))
"""With ±1 and ±2, the usual points, the larger form would have over twice the error."""


def _weighted(factors: Array, values: Sequence[Expr]) -> Expr:
    """A product goes first, since a multiply-add overwrites what it adds to."""
    terms = [(float(f), value) for f, value in zip(factors, values, strict=True) if f]
    (factor, total), *others = sorted(terms, key=lambda term: (abs(term[0]) == 1, -term[0]))
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = fma(value, factor, total)
    return total
