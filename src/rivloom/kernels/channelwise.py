"""Depthwise convolution and pooling, with channels in the lanes.

A tile is a few neighbouring outputs. For each line of the window it holds that line's weights in
registers, and loads each input once for all the outputs and taps that use it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    Array,
    Dim,
    Expr,
    binary,
    fma,
    greatest,
    product,
    substitute,
    vector_var,
)
from rivloom.expr.index import dot
from rivloom.graph.ops import identity_of
from rivloom.graph.views import strides_of
from rivloom.kernels.contraction import Contraction, Point, contraction_of
from rivloom.kernels.kernel import KernelBuilder, Packed, Problem, Solution
from rivloom.kernels.pressure import VECTOR_REGISTERS
from rivloom.kernels.sliding import Run, tile_runs
from rivloom.kernels.tiles import (
    MAX_RUNS,
    Epilogue,
    is_tileable,
    panel_count,
    panel_length,
    tap_loops,
)
from rivloom.loops.ir import Buffer

_MOST_ROWS = 8
_LOOP_CYCLES = 8
"""What one pass over a line of the window loses to latency and to stepping its pointers."""


@dataclass(frozen=True)
class ChannelwiseSchedule:
    lanes: int
    rows: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.lanes} tile"


def channelwise_kernel(problem: Problem, selector: Selector) -> Solution | None:
    builder = KernelBuilder(problem, selector)
    contraction = contraction_of(builder)
    if (
        contraction is None
        or not contraction.is_channelwise
        or not is_tileable(builder, contraction)
    ):
        return None
    estimates = {
        schedule: cycles
        for lanes in builder.vector_widths(contraction.left.dtype.bits)
        for schedule, cycles in _estimates(builder, contraction, lanes).items()
    }
    if not estimates:
        return None
    schedule = min(estimates, key=estimates.__getitem__)
    _emit(builder, contraction, schedule)
    kind = "pool" if contraction.right is None else "depthwise"
    return Solution(kind, str(schedule), (builder.kernel(),))


def _step(contraction: Contraction, total: Expr, x: Expr, weight: Expr | None) -> Expr:
    return binary(contraction.combine, total, x) if weight is None else fma(x, weight, total)


def _uses(run: Run) -> dict[int, list[tuple[int, int]]]:
    """For each input that a tile reads, in order: the rows that use it, and at which taps."""
    uses = defaultdict(list)
    for row, distances in enumerate(run.reads):
        for tap, distance in enumerate(distances):
            if distance is not None:
                uses[distance].append((row, tap))
    return dict(sorted(uses.items()))


def _estimates(
    builder: KernelBuilder, contraction: Contraction, lanes: int
) -> dict[ChannelwiseSchedule, float]:
    """Cycles for one line of outputs, for each height of tile that the registers allow."""
    selector, dtype, width = builder.selector, contraction.left.dtype, contraction.width
    a, b, c = (vector_var(name, dtype) for name in "abc")
    step = _step(contraction, a, b, None if contraction.right is None else c)
    if selector.cost(step, lanes) == inf:
        return {}
    arithmetic, load = (
        selector.timing(step, lanes),
        selector.timing(Buffer("x", dtype, lanes)[LANE], lanes),
    )
    epilogue = Epilogue(builder, contraction, lanes).cycles
    weights = 0 if contraction.right is None else width.window.size

    def tile_cycles(run: Run) -> float:
        uses = _uses(run)
        loads = (len(uses) + weights) * max(load.occupancy, load.latency)
        work = sum(map(len, uses.values())) * max(
            arithmetic.occupancy, arithmetic.latency / run.rows
        )
        line = max(loads, work) + min(loads, work) / 4 + _LOOP_CYCLES
        return contraction.taps // width.window.size * line + run.rows * (load.occupancy + epilogue)

    free = VECTOR_REGISTERS // selector.group_size(dtype, lanes) - weights - 2
    panels = ceil(greatest(contraction.columns.stop) / lanes)
    return {
        ChannelwiseSchedule(lanes, rows): panels
        * sum(greatest(r.count) * tile_cycles(r) for r in runs)
        for rows in range(1, min(free, _MOST_ROWS, greatest(width.outputs)) + 1)
        if len(runs := tile_runs(width, rows)) <= MAX_RUNS
    }


def _weight_template(
    builder: KernelBuilder, contraction: Contraction, lanes: int, panel: Dim
) -> Expr | None:
    """The vector of one panel's weights at the taps' variables."""
    weights, column = contraction.weights, contraction.columns.variable
    if contraction.right is None:
        return None
    if weights is None:
        return substitute(
            contraction.right, {column: panel * lanes + LANE, contraction.depth.variable: 0}
        )

    def pack(data: Array) -> Array:
        dense = weights.dense(data).reshape(contraction.taps, -1)
        padded = np.pad(dense, [(0, 0), (0, -dense.shape[1] % lanes)])
        return padded.reshape(contraction.taps, -1, lanes).transpose(1, 0, 2)

    shape = (panel_count(contraction, lanes), *(s.window.size for s in contraction.slides), lanes)
    packed = builder.packed(contraction.right.dtype, product(shape), Packed(weights.position, pack))
    return packed[
        dot([panel, *(slide.tap for slide in contraction.slides), LANE], strides_of(shape))
    ]


def _emit(builder: KernelBuilder, contraction: Contraction, schedule: ChannelwiseSchedule) -> None:
    """Channels vary fastest, so that input and output are walked in order of address."""
    lanes, dtype = schedule.lanes, contraction.left.dtype
    epilogue = Epilogue(builder, contraction, lanes)
    with builder.loops("line", [line.outputs for line in contraction.lines]) as lines:
        for run in tile_runs(contraction.width, schedule.rows):
            with (
                builder.loop("tile", run.count) as tile,
                builder.loop("panel", panel_count(contraction, lanes)) as panel,
                builder.vector(length := panel_length(contraction, panel, lanes), lanes),
            ):
                outputs = (*lines, run.first_output + tile * run.rows)
                point = {s.variable: at for s, at in zip(contraction.slides, outputs, strict=True)}
                point[contraction.columns.variable] = panel * lanes
                totals = [builder.mutable("sum", dtype, vector=True) for _ in range(run.rows)]
                for total in totals:
                    builder.assign(total, identity_of(contraction.combine, dtype))
                weight = _weight_template(builder, contraction, lanes, panel)
                with tap_loops(builder, contraction.lines, point) as inputs:
                    _emit_line(builder, contraction, run, totals, inputs, weight)
                spare = VECTOR_REGISTERS - run.rows * builder.selector.group_size(dtype, lanes)
                epilogue.emit(totals, point, length, spare)


def _emit_line(
    builder: KernelBuilder,
    contraction: Contraction,
    run: Run,
    totals: Sequence[Expr],
    point: Point,
    weight: Expr | None,
) -> None:
    width, column = contraction.width, contraction.columns.variable
    origin = width.window.position(point[width.variable], 0)
    weights: dict[int, Expr] = {}
    for distance, uses in _uses(run).items():
        where = {**point, width.variable: origin + distance, column: point[column] + LANE}
        x = builder.let("x", substitute(contraction.left, where), vector=True)
        for row, tap in uses:
            if weight is not None and tap not in weights:
                weights[tap] = builder.let(
                    "w", substitute(weight, {**point, width.tap: tap}), vector=True
                )
            builder.assign(totals[row], _step(contraction, totals[row], x, weights.get(tap)))
