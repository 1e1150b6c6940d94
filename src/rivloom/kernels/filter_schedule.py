"""The register tile of a filter, and the ring of lines that it reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, inf, lcm
from typing import NamedTuple

from rivloom.expr import LANE, Expr, fma, greatest, substitute, var, vector_var
from rivloom.expr.dtypes import F32
from rivloom.graph.fused import Formula, anchor_result
from rivloom.graph.ir import axes_of
from rivloom.graph.ops import Window
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.pressure import VECTOR_REGISTERS, registers_needed, widest_bits
from rivloom.loops.ir import Buffer

_MOST_ROWS, _TAPS_AT_ONCE, _LOADS_IN_FLIGHT = 8, 8, 3
_BYTES_WITHOUT_A_CACHE = 4096
_LOOP_CYCLES = 8
_CUT = 1.4
"""What it costs to read an image in stripes, with a stream that ends at every line."""


class Sweep(NamedTuple):
    """A rectangle of taps. Each step of its loops takes `height` of them, one above another."""

    top: int
    height: int
    groups: int
    columns: range


@dataclass(frozen=True)
class Tile:
    """`rows` vectors of sums, one above another, so that a loaded vector serves several of them.

    A lone line is *folded*: each of its vectors counts as lying below the one before, and so do
    the taps that are a vector apart.
    """

    down: Window
    along: Window
    is_folded: bool
    lanes: int
    """0 for scalar code."""
    rows: int

    @property
    def width(self) -> int:
        return self.lanes or 1

    @property
    def outputs(self) -> int:
        """Along a line."""
        return self.width * (self.rows if self.is_folded else 1)

    @property
    def lines(self) -> int:
        return 1 if self.is_folded else self.rows

    @property
    def slots(self) -> int:
        """The lines of the ring."""
        return 1 << (self.lines + self.down.span - 2).bit_length()

    def sweeps(self) -> Iterator[Sweep]:
        rectangles = [(self.down.size, range(self.along.size))]
        if self.is_folded and self.along.dilation == 1:
            whole, rest = divmod(self.along.size, self.width)
            rectangles = [(whole + 1, range(rest)), (whole, range(rest, self.width))]
        for height, columns in rectangles:
            groups, left = divmod(height, _TAPS_AT_ONCE)
            both = Sweep(0, _TAPS_AT_ONCE, groups, columns), Sweep(height - left, left, 1, columns)
            yield from (each for each in both if each.height and each.groups and columns)

    def reads(self, sweep: Sweep) -> dict[int, list[tuple[int, int]]]:
        """For each vector that a step loads, from the top: the rows and the taps that it serves."""
        pairs = [(row, tap) for row in range(self.rows) for tap in range(sweep.height)]
        lines = sorted({row + tap * self.down.dilation for row, tap in pairs})
        return {at: [(r, t) for r, t in pairs if r + t * self.down.dilation == at] for at in lines}


def choose_tile(builder: KernelBuilder, down: Window, along: Window, epilogue: Formula) -> Tile:
    *_, lines, width = map(greatest, epilogue.shape)
    selector, is_folded = builder.selector, lines == down.size == 1
    last, total = axes_of(epilogue.shape)[-1], vector_var("total", F32)
    spread = {last: last + LANE} if last.op == "var" else {}
    value = substitute(epilogue.element, {anchor_result(F32): total, **spread})
    tiles = [Tile(down, along, is_folded, 0, min(_MOST_ROWS, width if is_folded else lines))]
    for lanes in builder.vector_widths(widest_bits(total, *selector.in_machine_types(value))):
        group = selector.group_size(F32, lanes)
        needs = (registers_needed(x, lanes, selector) for x in selector.in_machine_types(value))
        most = (VECTOR_REGISTERS - max(_LOADS_IN_FLIGHT * group, *needs) - 1) // group
        if spread and selector.cost(value, lanes, _place_for(value)) < inf:
            rows = range(1, min(most, _MOST_ROWS, ceil(width / lanes) if is_folded else lines) + 1)
            tiles += [Tile(down, along, is_folded, lanes, count) for count in rows]
    return min(tiles, key=lambda tile: _cycles(builder, tile, lines, width))


def _place_for(like: Expr) -> Expr:
    return Buffer("memory", like.dtype, 1, writable=True)[LANE]


def _cycles(builder: KernelBuilder, tile: Tile, lines: int, width: int) -> float:
    """Loads and arithmetic overlap, but never quite."""
    named, cost = vector_var if tile.lanes else var, builder.selector.cost
    sample, total = named("sample", F32), named("total", F32)
    load = cost(Buffer("ring", F32, 1)[LANE if tile.lanes else 0], tile.lanes)
    product = cost(fma(sample, var("tap", F32), total), tile.lanes)
    cycles = 0.0
    for sweep in tile.sweeps():
        busy = len(tile.reads(sweep)) * load, tile.rows * sweep.height * product
        cycles += sweep.groups * len(sweep.columns) * (max(busy) + min(busy) / 4 + _LOOP_CYCLES)
    is_cut = lines > 1 and builder.caches() and _room(builder, tile) < width
    return cycles * ceil(lines / tile.lines) * ceil(width / tile.outputs) * (_CUT if is_cut else 1)


def _room(builder: KernelBuilder, tile: Tile) -> int:
    """How many outputs of a line the ring may serve. What is prefetched needs the cache too."""
    caches, share = builder.caches(), 1 / 4 if tile.is_folded else 5 / 8
    size = int(caches[0].size * share) if caches else _BYTES_WITHOUT_A_CACHE
    return size * 8 // (F32.bits * tile.slots) - (tile.along.span - 1)


def choose_block(builder: KernelBuilder, tile: Tile, width: int, pixel: int) -> int:
    """How many of a line's `width` outputs to take at a time: whole tiles and whole pixels."""
    unit = lcm(tile.outputs, pixel)
    blocks = ceil(width / unit / max(_room(builder, tile) // unit, 1))
    return ceil(width / blocks / unit) * unit
