"""What follows from a layer and a schedule: the loops over its tiles, and their room."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from rivloom.expr import Dim, Expr, ceildiv, greatest
from rivloom.isa.npu_modes import TABLE_BYTES
from rivloom.kernels.offload.layer import Layer
from rivloom.kernels.offload.windows import taps_of
from rivloom.kernels.sliding import Slide
from rivloom.targets.accelerator import Accelerator

NEITHER, INPUT, WEIGHTS = range(3)
"""Which operand stays in the scratchpad while the other passes."""


class Tiles(NamedTuple):
    """A schedule."""

    lines: int
    rows: int
    columns: int
    depth: int
    stays: int = NEITHER
    buffers: int = 2
    """With 1, nothing overlaps, and nothing stays."""

    def __str__(self) -> str:
        staying = ("", ", input stays", ", weights stay")[self.stays]
        rows = f"{self.lines}x{self.rows}" if self.lines > 1 else self.rows
        buffering = ("single", "double", "triple")[self.buffers - 1]
        return f"{rows}x{self.columns} tile, depth {self.depth}{staying}, {buffering} buffers"


@dataclass(frozen=True)
class Loop:
    variable: Expr
    """The layer's own, which counts elements."""
    size: int
    """Of a tile."""
    total: Dim
    count: Dim
    """Of tiles, for one unit."""
    is_shared: bool = False
    """Whether the units divide it among them."""


class Flow(NamedTuple):
    """How one operand's tiles come and go."""

    loops: tuple[Loop, ...]
    """Each step of these brings a new tile."""
    reuses: tuple[Loop, ...]
    """The others."""
    slots: int

    @property
    def tiles(self) -> int:
        return prod(greatest(loop.count) for loop in self.loops)


def reach(slide: Slide, outputs: Dim) -> Dim:
    """The inputs that so many outputs read, padding included."""
    window = slide.window
    return (outputs - 1) * window.stride + (taps_of(slide) - 1) * window.dilation + 1


@dataclass(frozen=True)
class Plan:
    layer: Layer
    tiles: Tiles
    engine: Accelerator

    def whole(self, count: int) -> int:
        """Columns take whole blocks."""
        return count + -count % self.engine.array

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        """From the outermost. The last is over the depth."""
        layer, tiles = self.layer, self.tiles
        totals = layer.lines.outputs, layer.rows.outputs, layer.columns.stop, layer.depth.stop
        variables = (*layer.result_variables, layer.depth.variable)
        *own, depth = (
            Loop(variable, size, total, ceildiv(total, size))
            for variable, size, total in zip(variables, tiles, totals, strict=False)
        )
        if self.engine.units > 1:
            at = max(range(3), key=lambda at: greatest(own[at].count))
            own[at] = replace(
                own[at], count=ceildiv(own[at].count, self.engine.units), is_shared=True
            )
        outer = [*(Loop(axis.variable, 1, axis.stop, axis.stop) for axis in layer.groups), *own]
        if tiles.stays == WEIGHTS and layer.right:
            moving = layer.right.element.variables
            outer.sort(key=lambda loop: loop.variable not in moving)
        return (*outer, depth)

    def _flow(self, moving: Collection[Expr], stays: bool) -> Flow:
        """It can stay through the innermost loops whose variables are not among `moving`."""
        *outer, depth = self.loops
        reuses: list[Loop] = []
        while outer and (outer[-1].count == 1 or outer[-1].variable not in moving):
            reuses.insert(0, outer.pop())
        buffers = self.tiles.buffers
        if buffers == 1 or not (stays or depth.count == 1) or all(x.count == 1 for x in reuses):
            flow = Flow(self.loops, (), buffers)
        else:
            flow = Flow((*outer, depth), tuple(reuses), greatest(depth.count) + buffers - 1)
        return flow._replace(slots=min(flow.slots, flow.tiles))

    @cached_property
    def left(self) -> Flow:
        assert self.layer.left is not None
        # An axis of one element is not in the subscript, but the padding moves along it.
        padded = (x for x in (self.layer.lines, self.layer.rows) if x.window.is_padded)
        moving = self.layer.left.element.variables | {slide.variable for slide in padded}
        return self._flow(moving, self.tiles.stays == INPUT)

    @cached_property
    def right(self) -> Flow:
        assert self.layer.right is not None
        return self._flow(self.layer.right.element.variables, self.tiles.stays == WEIGHTS)

    @cached_property
    def results(self) -> Flow:
        flow = Flow(self.loops[:-1], (), min(self.tiles.buffers, 2))
        return flow._replace(slots=min(flow.slots, flow.tiles))

    @property
    def steps(self) -> int:
        return self.results.tiles * greatest(self.loops[-1].count)

    @property
    def result_shape(self) -> tuple[int, int, int]:
        return self.tiles.lines, self.tiles.rows, self.tiles.columns

    @property
    def left_shape(self) -> tuple[int, int, int]:
        """As it lies in the scratchpad."""
        layer, tiles = self.layer, self.tiles
        lines = greatest(reach(layer.lines, tiles.lines))
        rows = greatest(reach(layer.rows, tiles.rows))
        inner = tiles.depth if layer.combine == "multiply" else tiles.columns
        return (lines, inner, rows) if layer.is_transposed else (lines, rows, inner)

    @property
    def right_shape(self) -> tuple[int, int, int]:
        right, tiles = self.layer.right, self.tiles
        assert right is not None
        if right.pairing:
            return self.result_shape
        if right.is_transposed:
            return 1, tiles.columns, tiles.depth
        rows = -(-tiles.depth // right.steps_in_a_row) * right.diagonal
        return self.layer.taps, rows, tiles.columns

    @property
    def multipliers_shape(self) -> tuple[int, int, int]:
        right = self.layer.right
        rows = -(-self.tiles.depth // right.group) if right and right.group else 0
        return self.layer.taps, rows, self.tiles.columns

    @property
    def parameters_shape(self) -> tuple[int, int, int]:
        has_any = self.layer.parameters is not None
        return 1, has_any * len(self.layer.stage.parameters), self.tiles.columns

    def room(self, shape: tuple[int, int, int]) -> int:
        """In elements."""
        return shape[0] * shape[1] * self.whole(shape[2])

    @property
    def accumulator_bytes(self) -> int:
        """Of one unit."""
        return (not self.layer.is_direct) * 4 * self.results.slots * self.room(self.result_shape)

    @property
    def scratchpad_bytes(self) -> int:
        layer, stage = self.layer, self.layer.stage
        size = layer.left.element.dtype.bits // 8 if layer.left else 0
        total = size and size * self.left.slots * self.room(self.left_shape)
        if layer.right:
            total += self.right.slots * sum(
                map(self.room, (self.right_shape, self.multipliers_shape))
            )
        bits = stage.residual.element.dtype.bits if stage.residual else 0
        bits += stage.dtype.bits if layer.rest is not None and self.engine.address else 0
        each = self.room(self.result_shape) * bits // 8 + 4 * self.room(self.parameters_shape)
        return total + self.results.slots * each + TABLE_BYTES * (layer.table is not None)
