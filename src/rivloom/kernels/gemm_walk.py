"""How the GEMM kernel's loops walk through memory, in the terms of the model of the caches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from math import ceil, prod

from rivloom.expr import Expr, greatest, loads_in
from rivloom.kernels.contraction import Contraction
from rivloom.kernels.estimate import Estimate, Tiling
from rivloom.kernels.gemm_blocks import (
    NO_PREFETCH,
    PREFETCH_ALL,
    GemmSchedule,
    blocked_extent,
    tiles_in_block,
)
from rivloom.kernels.locality import Loops, Operand, estimate_loops, line_of, packed_steps, step_of
from rivloom.targets import Target

_PREFETCH_CYCLES = 1.8
"""For the instruction and its address, where no arithmetic hides them."""


@dataclass(frozen=True)
class Walk:
    target: Target
    contraction: Contraction
    size: int
    """Of an operand's element, in bytes."""
    copies_rows: bool
    repeats: int
    """How often the whole product runs, if it is a stage of another kernel."""

    def estimate(self, s: GemmSchedule, work: float) -> Estimate:
        """`work` is that of one group, without its prefetches."""
        contraction, window, loops = self.contraction, self.contraction.width.window, self._loops(s)
        lines = contraction.line_count
        rows = lines * greatest(contraction.width.outputs)
        columns = greatest(contraction.columns.stop)
        depth = greatest(contraction.depth.stop) * contraction.taps
        products = self.repeats * loops["group"]
        tiles = products * ceil(columns / s.lanes) * lines * ceil(rows / lines / s.rows)
        vector = ceil(s.lanes * self.size / line_of(self.target))
        scalars = min((s.rows - 1) * window.stride / window.size + 1, s.rows)
        prefetches = tiles * depth / (s.unroll * window.size) * self._prefetches(s, loops, vector)
        accesses = tiles * (
            depth * (vector + scalars) + s.rows * vector * (2 * ceil(loops["block"]) - 1)
        )
        issue = (accesses + tiles * depth * s.rows + 2 * prefetches) / self.target.core.issue_width
        work = max(products * work + prefetches * _PREFETCH_CYCLES / vector**2, issue)
        block_rows = tiles_in_block(contraction, s.rows, s.row_block) * s.rows
        tiling = Tiling(
            (rows, columns, depth),
            (block_rows, s.panel_block * s.lanes, s.depth_block * contraction.taps),
            (s.rows, s.lanes, s.unroll * window.size),
            s.panels_first,
            s.prefetch,
        )
        operands = [self._inputs(s, loops), self._weights(s, loops), *self._results(s, loops)]
        return estimate_loops(self.target, loops, operands, work, accesses + prefetches, tiling)

    def _loops(self, s: GemmSchedule) -> Loops:
        contraction, width = self.contraction, self.contraction.width
        by_lines, extent = blocked_extent(contraction, s.rows)
        panels = ceil(greatest(contraction.columns.stop) / s.lanes)
        outer = {"rows": extent / s.row_block, "panels": panels / s.panel_block}
        lines = contraction.line_count
        return {
            "stage": self.repeats,
            "group": prod(greatest(group.stop) for group in contraction.groups),
            "image": lines / (extent if by_lines else 1),
            **dict(reversed(outer.items()) if s.panels_first else outer.items()),
            "block": greatest(contraction.depth.stop) / s.depth_block,
            "panel": s.panel_block,
            "line": s.row_block if by_lines else 1,
            "tile": greatest(width.outputs) / s.rows if by_lines else s.row_block,
            "line tap": contraction.taps // width.window.size,
            "k": s.depth_block,
            "tap": width.window.size,
            "row": s.rows,
        }

    def _prefetches(self, s: GemmSchedule, loops: Loops, vector: int) -> float:
        """In each iteration of the inner loop."""
        tiles, trips = loops["line"] * loops["tile"], max(s.depth_block // s.unroll, 1)
        is_one_piece = self.copies_rows or (self.contraction.taps == 1 and loops["block"] == 1)
        inputs = 1 if is_one_piece or trips <= 2 * s.rows else s.rows
        for_rows = (inputs + (loops["block"] > 1)) * (tiles > 1)
        weights = ceil(vector * s.unroll * loops["tap"] / tiles)
        return (0, for_rows, for_rows + weights)[s.prefetch]

    @cached_property
    def _left(self) -> Expr:
        return loads_in(self.contraction.left)[0]

    @cached_property
    def _steps(self) -> dict[Expr, tuple[float, ...]]:
        """Of the input and the output: along the width, the lines, the depth and the columns."""
        each = self.contraction
        axes = each.width, (each.lines or each.slides)[-1], each.depth, each.columns
        return {
            x: tuple(step_of(x, axis.variable) for axis in axes) for x in (self._left, each.place)
        }

    def _by_position(
        self, s: GemmSchedule, loops: Loops, along: float, down: float
    ) -> dict[str, float]:
        unit = down if blocked_extent(self.contraction, s.rows)[0] else along * s.rows
        image = unit * s.row_block * loops["rows"]
        steps = {"row": along, "tile": along * s.rows, "line": down, "rows": unit * s.row_block}
        return steps | {"image": image, "group": image * loops["image"], "stage": 0}

    def _inputs(self, s: GemmSchedule, loops: Loops) -> Operand:
        contraction, (along, down, deep, _) = self.contraction, self._steps[self._left]
        width, line = contraction.width.window, (contraction.lines or contraction.slides)[-1].window
        steps = self._by_position(s, loops, along * width.stride, down * line.stride)
        steps |= {"k": deep, "block": deep * s.depth_block, "panel": 0, "panels": 0}
        steps |= {"tap": along * width.dilation, "line tap": down * line.dilation}
        if self.copies_rows:
            steps |= packed_steps(self.size, loops, ("k", "row", "tile", "block", "rows"))
        is_foreseen = s.prefetch != NO_PREFETCH and loops["line"] * loops["tile"] > 1
        return Operand(self.size, steps, is_warm=True, is_prefetched=is_foreseen)

    def _weights(self, s: GemmSchedule, loops: Loops) -> Operand:
        size = s.lanes * self.size
        moving = ("tap", "k", "line tap", "block", "panel", "panels", "group")
        steps = packed_steps(size, loops, moving, ("tile", "line", "rows", "image", "stage"))
        is_warm = self.contraction.weights is None
        return Operand(size, steps, is_warm=is_warm, is_prefetched=s.prefetch == PREFETCH_ALL)

    def _results(self, s: GemmSchedule, loops: Loops) -> list[Operand]:
        """The output, what the epilogue reads beside it, and the sums between blocks."""
        contraction, ahead = self.contraction, s.prefetch != NO_PREFETCH
        along, down, _, across = self._steps[contraction.place]
        steps = self._by_position(s, loops, along, down)
        steps |= {"panel": across * s.lanes, "panels": across * s.lanes * s.panel_block}
        size = min(s.lanes, greatest(contraction.columns.stop)) * contraction.place.dtype.bits // 8
        operands = [Operand(size, steps, reads=False, writes=True)]
        for found in loads_in(contraction.epilogue):
            if contraction.width.variable in found.variables:
                operands.append(Operand(size, steps, is_prefetched=ahead))
        if loops["block"] > 1:
            size = s.lanes * contraction.accumulator.bits // 8
            resting = list(takewhile(lambda name: name != "panel", loops))
            steps = packed_steps(size, loops, ("row", "tile", "line", "panel"), resting)
            operands.append(Operand(size, steps, writes=True, is_warm=True, is_prefetched=ahead))
        return operands
