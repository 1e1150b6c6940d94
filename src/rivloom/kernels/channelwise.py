"""Depthwise convolution and pooling, with channels in the lanes.

A tile is a few neighbouring outputs. For each line of the window it holds that line's weights in
registers, and loads each input once for all the outputs and taps that use it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    Array,
    Dim,
    Expr,
    ceildiv,
    greatest,
    minimum,
    product,
    rint,
    substitute,
)
from rivloom.expr.dtypes import F32, I32
from rivloom.expr.index import dot
from rivloom.graph.fused import anchor_result
from rivloom.graph.ops import identity_of
from rivloom.graph.views import strides_of
from rivloom.kernels.channelwise_schedule import (
    ChannelwiseSchedule,
    choose_channelwise_schedule,
    combined,
    sample_step,
    uses_of,
)
from rivloom.kernels.contraction import Contraction, Point, contraction_of
from rivloom.kernels.kernel import KernelBuilder, Packed, Problem, Solution
from rivloom.kernels.lanes import Lanes, lanes_for
from rivloom.kernels.prefetch import prefetch_share
from rivloom.kernels.sliding import Run, tile_runs
from rivloom.kernels.tiles import (
    Epilogue,
    as_factor,
    factor_type,
    is_tileable,
    panel_count,
    panel_length,
    tap_loops,
)


def channelwise_kernel(problem: Problem, selector: Selector) -> Solution | None:
    builder = KernelBuilder(problem, selector)
    contraction = contraction_of(builder)
    if (
        contraction is None
        or not contraction.is_channelwise
        or not is_tileable(builder, contraction)
    ):
        return None
    contraction, widths = _vectorizable_form(builder, contraction)
    if (chosen := choose_channelwise_schedule(contraction, widths)) is None:
        return None
    schedule, lanes = chosen
    _emit(contraction, lanes, schedule)
    kind = "pool" if contraction.right is None else "depthwise"
    return Solution(kind, f"{schedule.rows}x{lanes.count} tile", (builder.kernel(),))


def _vectorizable_form(
    builder: KernelBuilder, contraction: Contraction
) -> tuple[Contraction, list[Lanes]]:
    """A vector unit that cannot multiply integers lane by lane may sum small ones in floats."""

    def widths(form: Contraction) -> list[Lanes]:
        return lanes_for(
            builder, lambda _: form.accumulator, partial(sample_step, form), form.columns.stop
        )

    own = widths(contraction)
    if any(lanes.in_vectors for lanes in own) or not _is_exact_in_floats(contraction):
        return contraction, own
    total = {anchor_result(I32): rint(anchor_result(F32), I32)}
    real = replace(contraction, accumulator=F32, epilogue=substitute(contraction.epilogue, total))
    others = [lanes for lanes in widths(real) if lanes.in_vectors]
    return (real, others) if others else (contraction, own)


def _is_exact_in_floats(contraction: Contraction) -> bool:
    left, right = contraction.left, contraction.right
    if right is None or contraction.accumulator is not I32:
        return False
    return contraction.taps * _magnitude(left) * _magnitude(right) <= 1 << 24


def _magnitude(element: Expr) -> int:
    if element.op == "sub":
        return sum(map(_magnitude, element.args))
    return max(map(abs, element.interval))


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


def _emit(contraction: Contraction, lanes: Lanes, schedule: ChannelwiseSchedule) -> None:
    builder, epilogue = lanes.builder, Epilogue(contraction, lanes)
    panels, size = panel_count(contraction, lanes.count), schedule.panel_block
    extents, blocks = [line.outputs for line in contraction.lines], ceildiv(greatest(panels), size)
    split = len(extents) - (not schedule.by_lines)
    with (
        builder.loop("block", blocks if schedule.by_lines else 1) as early,
        builder.loops("line", extents[:split]) as outer,
    ):
        for run in tile_runs(contraction.width, schedule.rows):
            with (
                builder.loop("tile", run.count) as tile,
                builder.loop("block", 1 if schedule.by_lines else blocks) as late,
                builder.loops("line", extents[split:]) as inner,
                builder.loop("panel", minimum(panels - (early + late) * size, size)) as member,
            ):
                outputs = (*outer, *inner, run.output_of(tile))
                panel = (early + late) * size + member
                point = {s.variable: at for s, at in zip(contraction.slides, outputs, strict=True)}
                _emit_tile(contraction, lanes, schedule, run, point, panel, epilogue)


def _emit_tile(
    contraction: Contraction,
    lanes: Lanes,
    schedule: ChannelwiseSchedule,
    run: Run,
    point: Point,
    panel: Expr,
    epilogue: Epilogue,
) -> None:
    builder, point = lanes.builder, {**point, contraction.columns.variable: panel * lanes.count}
    with lanes.region(length := panel_length(contraction, panel, lanes.count)):
        totals = [builder.mutable("sum", lanes.dtype, vector=True) for _ in range(run.rows)]
        for total in totals:
            builder.assign(total, identity_of(contraction.combine, lanes.dtype))
        weight = _weight_template(builder, contraction, lanes.count, panel)
        with tap_loops(builder, contraction.lines, point) as inputs:
            if schedule.prefetch and uses_of(run):
                _prefetch(contraction, lanes, schedule, run, point, inputs)
            _emit_line(lanes, contraction, run, totals, inputs, weight)
        epilogue.emit(totals, point, length)


def _prefetch(
    contraction: Contraction,
    lanes: Lanes,
    schedule: ChannelwiseSchedule,
    run: Run,
    output: Point,
    inputs: Point,
) -> None:
    """One tap's share of what the next tile, beside or below this one, is the first to read.
    Either way, only its lowest lines are new."""
    line, width, column = contraction.lines[-1], contraction.width, contraction.columns.variable
    window, distances = line.window, list(uses_of(run))
    if schedule.by_lines:
        down, first, count = 0, distances[-1] + 1, run.rows * width.window.stride
    else:
        down, first, count = 1, distances[0], distances[-1] - distances[0] + 1
    origin = width.window.position(output[width.variable], 0) + first
    left = substitute(contraction.left, {column: output[column] + LANE})

    def values_at(distance: Expr) -> Iterator[Expr]:
        for tap in range(window.size)[-window.stride :]:
            y = window.position(output[line.variable] + down, tap)
            yield substitute(left, {**inputs, line.variable: y, width.variable: origin + distance})

    prefetch_share(lanes.builder, values_at, count, lanes.count, (inputs[line.tap], window.size))


def _emit_line(
    lanes: Lanes,
    contraction: Contraction,
    run: Run,
    totals: Sequence[Expr],
    point: Point,
    weight: Expr | None,
) -> None:
    builder, width, column = lanes.builder, contraction.width, contraction.columns.variable
    factor = factor_type(contraction, lanes)
    left = as_factor(contraction.left, factor)
    origin = width.window.position(point[width.variable], 0)
    weights: dict[int, Expr] = {}
    for distance, uses in uses_of(run).items():
        where = {**point, width.variable: origin + distance, column: point[column] + LANE}
        with builder.when(run.is_inside(width, origin, uses[0][1])):
            x = builder.let("x", substitute(left, where), vector=True)
            for row, tap in uses:
                if weight is not None and tap not in weights:
                    element = substitute(as_factor(weight, factor), {**point, width.tap: tap})
                    weights[tap] = builder.let("w", element, vector=True)
                builder.assign(totals[row], combined(contraction, totals[row], x, weights.get(tap)))
