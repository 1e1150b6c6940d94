"""Windows that slide over padded inputs, cut into register tiles.

Padding is never stored or read. Along the tiled axis, each tile at a border is code of its own
that leaves out the taps in the padding. Along the other axes, the loops over taps shrink.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from rivloom.expr import (
    TRUE,
    Dim,
    Expr,
    as_dim,
    as_index,
    ceildiv,
    greatest,
    least,
    maximum,
    minimum,
)
from rivloom.graph.ops import Window

_MOST_REPEATED = 1 / 48
"""The share of the outputs that may be computed twice, to save the code of a shorter tile."""


@dataclass(frozen=True)
class Slide:
    """One axis along which a window moves. A plain axis is one with a window of a single tap."""

    variable: Expr
    """Stands for the input's position in an operand, and for the output's in the result."""
    tap: Expr
    outputs: Dim
    inputs: Dim
    window: Window


@dataclass(frozen=True)
class Run:
    """Consecutive tiles that have the same code."""

    first_tile: Dim
    first_output: Dim
    count: Dim
    reads: tuple[tuple[int | None, ...], ...]
    """For each row of a tile and each tap: how far its input lies from the position of the first
    row's first tap, or None if that is in the padding."""
    is_checked: bool = False
    """Whether it is a single row that finds out at run time which taps are in the padding."""
    last_output: int | None = None
    """If the last tile overlaps the one before it, so as to end with the outputs: its start."""

    @property
    def rows(self) -> int:
        return len(self.reads)

    def output_of(self, tile: Dim) -> Dim:
        """Where a tile starts, given its number within the run."""
        start = self.first_output + tile * self.rows
        return start if self.last_output is None else minimum(start, self.last_output)

    def is_inside(self, slide: Slide, origin: Dim, tap: int) -> Expr:
        """Whether to read a tap that `reads` lists, if the first tap's position is `origin`."""
        position = as_index(origin + tap * slide.window.dilation)
        return (position >= 0) & (position < slide.inputs) if self.is_checked else TRUE


def valid_taps(window: Window, inputs: Dim, output: Dim) -> tuple[Dim, Dim]:
    """The first tap that falls inside the input, and the one after the last."""
    first = window.position(output, 0)
    start = maximum(ceildiv(-first, window.dilation), 0) if window.before else 0
    inside = ceildiv(inputs - first, window.dilation)
    return as_dim(start), as_dim(minimum(inside, window.size) if window.after else window.size)


@cache
def tile_runs(slide: Slide, rows: int) -> tuple[Run, ...]:
    """Covers the outputs with tiles of at most `rows`. The two outermost tiles share the
    shortfall, so that none is too small to keep the arithmetic unit busy."""
    window, outputs = slide.window, slide.outputs
    if not isinstance(outputs, int):
        return _open_ended_runs(slide, rows)
    repeated = -outputs % rows
    if not window.is_padded and 0 < repeated <= outputs * _MOST_REPEATED:
        tiles = -(-outputs // rows)
        return (Run(0, 0, tiles, _reads(slide, None, rows), last_output=outputs - rows),)
    middle = max(-(-outputs // rows) - 2, 0)
    rest = outputs - middle * rows
    larger = rest if rest <= rows else -(-rest // 2)
    sizes = [(larger, 1), (rows, middle)] if window.before else [(rows, middle), (larger, 1)]
    runs: list[Run] = []
    tile = output = 0
    for size, count in [*sizes, (rest - larger, rest > larger)]:
        while count:
            reads = _reads(slide, output, size)
            same = min(count, _interior_tiles(slide, output, size)) or 1
            if runs and runs[-1].reads == reads:
                runs[-1] = replace(runs[-1], count=runs[-1].count + same)
            else:
                runs.append(Run(tile, output, same, reads))
            tile, output, count = tile + same, output + same * size, count - same
    return tuple(runs)


def tile_count(slide: Slide, rows: int) -> int:
    """The most tiles that cover the outputs."""
    return sum(greatest(run.count) for run in tile_runs(slide, rows))


def _open_ended_runs(slide: Slide, rows: int) -> tuple[Run, ...]:
    """For a size that is symbolic: whole tiles clear of both borders, and single rows around."""
    window, single = slide.window, _reads(slide, None, 1)
    near, far = (-(-padding // window.stride) for padding in (window.before, window.after))
    whole = as_dim((replace(window, after=0).outputs(slide.inputs) - near) // rows)
    tiles = maximum(whole, 0)
    rest = minimum(slide.outputs - near - tiles * rows, rows - 1 + far)
    runs = (
        Run(0, 0, as_dim(minimum(near, slide.outputs)), single, is_checked=True),
        Run(near, near, whole, _reads(slide, None, rows)),
        Run(near + tiles, near + tiles * rows, as_dim(rest), single, is_checked=near + far > 0),
    )
    return tuple(run for run in runs if greatest(run.count) > 0)


def _reads(slide: Slide, first_output: int | None, rows: int) -> tuple[tuple[int | None, ...], ...]:
    window, inputs = slide.window, range(least(slide.inputs))

    def read(row: int, tap: int) -> int | None:
        inside = first_output is None or window.position(first_output + row, tap) in inputs
        return row * window.stride + tap * window.dilation if inside else None

    return tuple(tuple(read(row, tap) for tap in range(window.size)) for row in range(rows))


def _interior_tiles(slide: Slide, first_output: int, rows: int) -> int:
    """How many tiles in a row, from this one, meet no padding."""
    window = slide.window
    if first_output * window.stride < window.before:
        return 0
    interior = (least(slide.inputs) + window.before - window.span) // window.stride + 1
    return max(interior - first_output, 0) // rows
