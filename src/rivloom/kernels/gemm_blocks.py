"""What a schedule of the GEMM kernel is, and the blocks into which it cuts the rows."""

from __future__ import annotations

from typing import NamedTuple

from rivloom.expr import greatest, least
from rivloom.kernels.contraction import Contraction
from rivloom.kernels.sliding import tile_count

NO_PREFETCH, PREFETCH_ROWS, PREFETCH_ALL = range(3)
SHORT_ROWS = 32
"""A schedule for any number of rows is to suit so few, which need more care than many do."""


class GemmSchedule(NamedTuple):
    lanes: int
    """Columns in a register tile, and in a panel of packed weights."""
    rows: int
    """Rows in a register tile."""
    unroll: int
    """Elements of the depth for each iteration of the inner loop."""
    depth_block: int
    """The depth of the block of a panel that stays in the first cache."""
    row_block: int
    """How many lines, or tiles if there is only one line, stay in the second cache."""
    panel_block: int = 1
    """How many panels take their turn at a block of the depth before the next one begins."""
    panels_first: int = 0
    """Whether the loop over blocks of panels lies outside the one over blocks of rows."""
    prefetch: int = PREFETCH_ALL
    in_vectors: int = 1

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.lanes} tile, unroll {self.unroll}, depth block {self.depth_block}"
        )


def may_be_short(contraction: Contraction) -> bool:
    """Whether its weights meet a number of rows that is chosen at run time, and can be small."""
    rows = contraction.width.outputs
    is_open = least(rows) <= SHORT_ROWS < greatest(rows)
    return is_open and contraction.weights is not None and not contraction.lines


def blocked_extent(contraction: Contraction, rows: int) -> tuple[bool, int]:
    """Whether row blocks are made of lines and not of tiles, and at most how many there are."""
    if contraction.lines and greatest(contraction.lines[-1].outputs) > 1:
        return True, greatest(contraction.lines[-1].outputs)
    return False, tile_count(contraction.width, rows)


def tiles_in_block(contraction: Contraction, rows: int, row_block: int) -> int:
    if not blocked_extent(contraction, rows)[0]:
        return row_block
    return row_block * tile_count(contraction.width, rows)
