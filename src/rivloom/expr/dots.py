"""Sums of products over packed elements: what dot-product and matrix instructions compute.

A `Dot` is such an instruction's tile contract. Its behaviour states the contract and nothing else,
so the simulator, the selector and the kernels that tile for it cannot disagree.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from rivloom.expr.build import cast, fma, transform, unary
from rivloom.expr.dtypes import U1, U8, DType, integer
from rivloom.expr.formats import code_type, decode
from rivloom.expr.node import Expr, node


@dataclass(frozen=True)
class Dot:
    """Adds to each sum the products of `depth` pairs of elements, in order.

    The product of two bits is whether they differ, and those come a word at a time.
    """

    left: DType
    right: DType
    sum: DType
    depth: int
    side: int = 0
    """0 if each lane has a sum and a word of elements to itself. Otherwise the sums are a square
    matrix of this side, and each operand has a row of `depth` elements for each row or column."""
    first_row: int = 0
    """How many rows of the left operand are passed over."""

    def __repr__(self) -> str:
        shape = f"{self.side}x{self.side}x{self.depth}" if self.side else self.depth
        skipped = f"_from_{self.first_row}" if self.first_row else ""
        return f"{self.left}_{self.right}_{shape}{skipped}"

    @property
    def word(self) -> DType:
        """Holds one row of an operand."""
        return integer(self.depth * self.left.bits, signed=False)

    @property
    def transposed(self) -> Dot:
        """What gives the same sums from the operands in the other order."""
        return replace(self, left=self.right, right=self.left)

    def add_product(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """For one element of each, given as its bits."""
        if self.left is U1:
            return total + cast(unary("count_ones", left ^ right), self.sum)
        return fma(self._number(left, self.left), self._number(right, self.right), total)

    def add_words(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """What the instruction computes. A matrix's operands and sums are whole vectors of bits."""
        if self.left is U1:
            return self.add_product(total, left, right)
        return node("matmul" if self.side else "dot", total.dtype, (total, left, right), self)

    def _number(self, bits: Expr, dtype: DType) -> Expr:
        number = (
            decode(cast(bits, code_type(dtype)), dtype) if dtype.is_float else cast(bits, dtype)
        )
        return cast(number, self.sum)


def part_of(vector: Expr, number: int) -> Expr:
    """One register of a vector variable, as bytes: a tile, for `add_words` of a matrix."""
    return vector if vector.dtype.bits == 8 else node("part", U8, (vector,), number)


def expand_dots(root: Expr) -> Expr:
    """`root` with each dot product within a lane written out."""

    def expand(found: Expr) -> Expr | None:
        if found.op != "dot":
            return None
        dot, (total, left, right) = found.value, found.args
        for shift in range(0, dot.word.bits, dot.left.bits):
            total = dot.add_product(total, left >> shift, right >> shift)
        return total

    return transform(root, expand)
