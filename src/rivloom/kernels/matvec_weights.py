"""Where the weights of a one-row product lie, and how they are decoded in registers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from rivloom.expr import (
    LANE,
    Dim,
    Expr,
    cast,
    fma,
    var,
    walk,
)
from rivloom.expr.build import rebuild
from rivloom.expr.dtypes import F16, F32, I8, I32
from rivloom.expr.fields import field_of
from rivloom.kernels.blocks import Blocks
from rivloom.kernels.constants import Weights
from rivloom.kernels.contraction import Contraction
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.panels import stored_block
from rivloom.kernels.tiles import factor_type
from rivloom.kernels.unpacking import Unpacker

_WEIGHT_REGISTERS = 4
"""At each step of the decoding."""


class Product(NamedTuple):
    left: Expr
    word: Expr
    field: int
    """Which of the word's codes is the weight."""
    steady: Mapping[Expr, Expr]
    total: Expr


@dataclass(frozen=True)
class Weight:
    """`factor * scale`, both in terms of what is stored and of the encoding's parameters."""

    stored: Expr
    factor: Expr
    scale: Expr | None = None
    bits: int = 0
    """Of its code, if it has one."""

    def add_products(self, lanes: Lanes, products: Sequence[Product]) -> None:
        """As on an assembly line: while a few weights are multiplied, the next few are a step
        behind in their decoding. A core that issues in order then has work for each pipe."""
        builder, stored, factor = lanes.builder, self.stored, self.factor
        parts = [part for part in walk(factor) if stored in part.variables and part.args]
        known = [dict(each.steady) for each in products]
        loaded = cache(lambda access: builder.let("loaded", access))

        def load(at: int) -> None:
            known[at][stored] = self._field(loaded(products[at].word), products[at].field)

        def decode(part: Expr, at: int) -> None:
            value = rebuild(part, tuple(known[at].get(arg, arg) for arg in part.args))
            known[at][part] = builder.let("weight", value, vector=True)
            if part is factor:
                loaded(products[at].left)

        def multiply(at: int) -> None:
            left, weight, total = loaded(products[at].left), known[at][factor], products[at].total
            builder.assign(total, fma(cast(left, F32), cast(weight, F32), total))

        stations: list[Callable[[int], None]] = [load, *(partial(decode, x) for x in parts)]
        stations.append(multiply)
        size = max(_WEIGHT_REGISTERS // builder.selector.group_size(factor.dtype, lanes.count), 1)
        count = len(products)
        for step in range(-(-count // size) + len(stations) - 1):
            for number, station in reversed(list(enumerate(stations))):
                first = (step - number) * size
                for at in range(max(first, 0), min(first + size, count)):
                    station(at)

    def _field(self, word: Expr, number: int) -> Expr:
        return field_of(word, number, self.bits, self.stored.dtype) if self.bits else word


def weight_of(contraction: Contraction, weights: Weights, lanes: Lanes) -> Weight:
    """Scaling the sum and not each weight leaves out the rounding of a weight to 16 bits. That is
    within what a layer allows if its sums may be kept in 16 bits too."""
    if (encoding := weights.encoding) is None:
        stored = var("weight", weights.dtype)
        return Weight(stored, stored)
    element, top = encoding.element, encoding.top
    if element.op == "cast" and contraction.partial_sums is element.dtype:
        element = element.args[0]
    steady = [arg for arg in element.args if top not in arg.variables]
    if element.op != "mul" or element.dtype is not F32 or len(steady) != 1:
        return Weight(top, encoding.element, bits=encoding.bits)
    (factor,) = (arg for arg in element.args if arg is not steady[0])
    code = factor
    while code.op == "cast" and code.dtype in (F32, I32):
        code = code.args[0]
    if code.dtype is I8 and factor_type(contraction, lanes) is F16:  # it holds a byte exactly
        factor = cast(code, F16)
    return Weight(top, factor, steady[0], encoding.bits)


@dataclass(frozen=True)
class Panel:
    """Where one panel's weights and parameters lie."""

    builder: KernelBuilder
    contraction: Contraction
    blocks: Blocks
    number: Expr

    @property
    def _first_block(self) -> tuple[Dim, ...]:
        return *[0] * len(self.blocks.groups), self.number, 0

    @property
    def _unpacker(self) -> Unpacker | None:
        weights = self.contraction.weights
        if weights is None or weights.encoding is None:
            return None
        return Unpacker(self.builder, weights, weights.encoding, self.blocks)

    def word(self, number: Dim, column: int) -> Expr:
        offset = number * self.blocks.columns + column + LANE
        if unpacker := self._unpacker:
            return unpacker.packed(self._first_block)(offset)
        stored = stored_block(self.builder, self.contraction, self.blocks, self._first_block)
        return stored.buffer[stored.start + offset]

    def parameters(self, depth: Dim, column: int) -> dict[Expr, Expr]:
        if (unpacker := self._unpacker) is None:
            return {}
        place, parameters = (*self._first_block, depth), unpacker.encoding.parameters
        return {p.variable: unpacker.parameter(p, place)(column + LANE) for p in parameters}
