"""Copies a block of a GEMM's rows to scratch memory, where their own spacing suits no cache.

Rows that lie a large power of two apart compete for the same sets. In the copy, each block of the
depth has its rows side by side, so a tile reads one run of memory and the next tile's follows it.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from rivloom.expr import (
    Expr,
    as_dim,
    ceildiv,
    greatest,
    linear_in,
    loads_in,
    minimum,
    replace_loads,
    substitute,
)
from rivloom.expr.index import dot, product
from rivloom.graph.views import strides_of
from rivloom.kernels.axes import Nest, new_axis
from rivloom.kernels.caches import most_in_one_set
from rivloom.kernels.choices import Menu
from rivloom.kernels.contraction import Contraction, Point, join_slides
from rivloom.kernels.estimate import Estimate
from rivloom.kernels.gemm_blocks import GemmSchedule, may_be_short
from rivloom.kernels.kernel import Allowance, KernelBuilder
from rivloom.kernels.nest import emit_nest

_ROWS_IN_USE = 12
"""About those of one tile, and of the next as it is prefetched."""
_FEWEST_COLUMNS, _MANY_COLUMNS = 128, 768
"""With fewer than the first, a row is not read often enough to repay its copy. From the second on,
it repays it even where the rows only just fit."""
_FEW_ROWS, _COLUMNS_FOR_FEW = range(8, 33), 256
"""Beside so few rows the weights stream through the first cache. If the rows cannot stay there,
they come back for every panel, and sooner as one run of memory."""


class _Copying(NamedTuple):
    rows: int


def with_copied_rows(builder: KernelBuilder, contraction: Contraction) -> Contraction | None:
    """The contraction with all its positions along one axis, if its rows are to be copied."""
    caches = builder.caches(Allowance.AMPLE)
    is_pointwise = all(
        slide.window.span == 1 and not slide.window.is_padded for slide in contraction.slides
    )
    found, *others = loads_in(contraction.left)
    if not (caches and is_pointwise) or others:
        return None
    pitch = linear_in(found.args[0], contraction.width.variable)
    if pitch is None or (columns := greatest(contraction.columns.stop)) < _FEWEST_COLUMNS:
        return None
    if (joined := join_slides(contraction, by_copying=True)).lines:
        return None
    step = greatest(pitch[0]) * contraction.width.window.stride * found.dtype.bits // 8
    rows, ways = min(greatest(contraction.width.outputs), _ROWS_IN_USE), caches[0].ways or 1
    in_one_set = most_in_one_set(caches[0], rows, step)
    pays = 2 * in_one_set + (columns >= _MANY_COLUMNS) > ways  # the weights need half the ways
    size = greatest(joined.width.outputs) * greatest(joined.depth.stop) * found.dtype.bits // 8
    are_few = greatest(joined.width.outputs) in _FEW_ROWS or may_be_short(joined)
    if are_few and columns >= _COLUMNS_FOR_FEW:
        pays |= 2 * size >= caches[0].size

    size *= builder.repeats * prod(greatest(group.stop) for group in joined.groups)

    def estimate(copying: _Copying) -> Estimate:
        """The product's own estimate has the misses."""
        return Estimate(copying.rows * size / caches[:2][-1].bandwidth)

    menu = Menu("copy", _Copying(int(pays)), lambda: map(_Copying, (0, 1)), estimate, branches=True)
    return joined if builder.decide(menu).rows else None


@dataclass(frozen=True)
class RowCopies:
    """Room for the rows of one row block. A tile's `slot` is its number within that."""

    builder: KernelBuilder
    contraction: Contraction
    schedule: GemmSchedule

    def fill(self, rows: int, point: Point, slot: Expr) -> None:
        """Copies the rows of the tile at `point`."""
        builder, size = self.builder, self.schedule.depth_block
        width, depth = self.contraction.width.variable, self.contraction.depth
        (found,) = loads_in(self.contraction.left)
        with builder.loops("copy", (rows, ceildiv(depth.stop, size))) as (row, block):
            k = new_axis("k", as_dim(minimum(depth.stop - block * size, size)))
            at = {**point, width: point[width] + row, depth.variable: block * size + k.variable}
            place = self._element(block, slot, row, k.variable)
            emit_nest(builder, Nest((k,), place, substitute(found, at)))

    def left(self, point: Point, slot: Expr, block: Expr) -> Expr:
        """The left operand, for the tile and the block that start at `point`."""
        variables = self.contraction.width.variable, self.contraction.depth.variable
        element = self._element(block, slot, *(each - point[each] for each in variables))
        return replace_loads(self.contraction.left, lambda _: element)

    def _element(self, block: Expr, slot: Expr, row: Expr, k: Expr) -> Expr:
        schedule, (found,) = self.schedule, loads_in(self.contraction.left)
        blocks = ceildiv(self.contraction.depth.stop, schedule.depth_block)
        shape = blocks, schedule.row_block, schedule.rows, schedule.depth_block
        copy = self.builder.scratch("rows", found.dtype, product(shape))
        return copy[dot((block, slot, row, k), strides_of(shape))]
