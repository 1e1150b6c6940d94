"""Schedules for the kernel of depthwise convolution and pooling."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from math import ceil, inf
from typing import NamedTuple

from rivloom.expr import Expr, binary, greatest, loads_in, vector_var
from rivloom.kernels.caches import balanced
from rivloom.kernels.choices import Menu, sizes_up_to
from rivloom.kernels.contraction import Contraction
from rivloom.kernels.estimate import Estimate, Tiling
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.locality import Operand, estimate_loops, line_of, step_of
from rivloom.kernels.prefetch import line_bytes
from rivloom.kernels.sliding import Run, tile_runs
from rivloom.kernels.tiles import MAX_RUNS, Epilogue, factor_type, multiply_add, panel_count

_MOST_ROWS = 8
_LOOP_CYCLES = 8
"""What one pass over a line of the window loses to latency and to stepping its pointers."""


class ChannelwiseSchedule(NamedTuple):
    lanes: int
    rows: int
    panel_block: int
    """How many panels of channels a tile goes through before it moves on."""
    by_lines: int
    """Whether tiles move along the lines, and not down strips that are one tile wide."""
    prefetch: int
    in_vectors: int


def choose_channelwise_schedule(
    contraction: Contraction, widths: Sequence[Lanes]
) -> tuple[ChannelwiseSchedule, Lanes] | None:
    """None if no tile fits the registers."""
    cycles = {
        (lanes, rows): each
        for lanes in widths
        for rows, each in _estimates(contraction, lanes).items()
        if each < inf
    }
    if not cycles:
        return None

    def prefetches(lanes: Lanes) -> range:
        return range(1 + bool(line_bytes(lanes.builder) and lanes.in_vectors and contraction.lines))

    def options() -> Iterator[ChannelwiseSchedule]:
        for lanes, rows in cycles:
            blocks = {_panels_in_block(contraction, lanes, rows)}
            has_caches = bool(lanes.builder.target.caches and contraction.lines)
            if has_caches:
                blocks |= {*sizes_up_to(greatest(panel_count(contraction, lanes.count)))}
            for rest in product(sorted(blocks), range(1 + has_caches), prefetches(lanes)):
                yield ChannelwiseSchedule(lanes.count, rows, *rest, int(lanes.in_vectors))

    def lanes_of(schedule: ChannelwiseSchedule) -> Lanes:
        wanted = schedule.lanes, schedule.in_vectors
        return next(lanes for lanes in widths if (lanes.count, lanes.in_vectors) == wanted)

    def estimate(schedule: ChannelwiseSchedule) -> Estimate:
        return _estimate(
            contraction, lanes := lanes_of(schedule), schedule, cycles[lanes, schedule.rows]
        )

    lanes, rows = min(cycles, key=cycles.__getitem__)
    rest = *_default_walk(contraction, lanes, rows), prefetches(lanes)[-1]
    default = ChannelwiseSchedule(lanes.count, rows, *rest, int(lanes.in_vectors))
    schedule = lanes.builder.decide(Menu("channelwise", default, options, estimate))
    return schedule, lanes_of(schedule)


def combined(contraction: Contraction, total: Expr, x: Expr, weight: Expr | None) -> Expr:
    return (
        binary(contraction.combine, total, x)
        if weight is None
        else multiply_add(contraction, x, weight, total)
    )


def uses_of(run: Run) -> dict[int, list[tuple[int, int]]]:
    """For each input that a tile reads, in order: the rows that use it, and at which taps."""
    uses = defaultdict(list)
    for row, distances in enumerate(run.reads):
        for tap, distance in enumerate(distances):
            if distance is not None:
                uses[distance].append((row, tap))
    return dict(sorted(uses.items()))


def sample_step(contraction: Contraction, lanes: Lanes) -> Expr:
    x, weight = (vector_var(name, factor_type(contraction, lanes)) for name in "xw")
    total = vector_var("sum", contraction.accumulator)
    return combined(contraction, total, x, None if contraction.right is None else weight)


def _estimates(contraction: Contraction, lanes: Lanes) -> dict[int, float]:
    """Cycles for one line of outputs, for each height of tile that the registers allow."""
    arithmetic = lanes.timing(sample_step(contraction, lanes))
    load = lanes.load_timing("data", loads_in(contraction.left)[0].dtype)
    epilogue, width = Epilogue(contraction, lanes).cycles, contraction.width
    weights = 0 if contraction.right is None else width.window.size

    def tile_cycles(run: Run) -> float:
        uses = uses_of(run)
        loads = (len(uses) + weights) * max(load.occupancy, load.latency)
        work = sum(map(len, uses.values())) * max(
            arithmetic.occupancy, arithmetic.latency / run.rows
        )
        line = max(loads, work) + min(loads, work) / 4 + _LOOP_CYCLES
        return contraction.taps // width.window.size * line + run.rows * (load.occupancy + epilogue)

    free = lanes.capacity - weights - 2
    panels = ceil(greatest(contraction.columns.stop) / lanes.count)
    return {
        rows: panels * sum(greatest(r.count) * tile_cycles(r) for r in runs)
        for rows in range(1, min(free, _MOST_ROWS, greatest(width.outputs)) + 1)
        if len(runs := tile_runs(width, rows)) <= MAX_RUNS
    }


def _panels_in_block(contraction: Contraction, lanes: Lanes, rows: int) -> int:
    """How many panels of a strip can stay in the first cache until the window has passed."""
    caches, width = lanes.builder.target.caches, contraction.width.window
    panels = greatest(panel_count(contraction, lanes.count))
    if not caches or not contraction.lines:
        return panels
    line = contraction.lines[-1].window
    vectors = (line.span + line.stride) * ((rows - 1) * width.stride + width.span) + rows
    size = vectors * lanes.count * loads_in(contraction.left)[0].dtype.bits // 8
    fitting = max(caches[0].size // 2 // size, 1)
    return balanced(panels, fitting)


def _default_walk(contraction: Contraction, lanes: Lanes, rows: int) -> tuple[int, int]:
    """`panel_block` and `by_lines`. With one cache line of channels at a time, whole lines of the
    window often stay in the first cache, and then no input is fetched for two strips."""
    caches, wide = lanes.builder.target.caches, _panels_in_block(contraction, lanes, rows)
    if not (caches and contraction.lines and lanes.in_vectors):
        return wide, 0
    line, window = line_of(lanes.builder.target), contraction.lines[-1].window
    size = loads_in(contraction.left)[0].dtype.bits // 8
    narrow = min(ceil(line / (lanes.count * size)), wide)
    held = (window.span + window.stride) * greatest(contraction.width.inputs)
    if held * narrow * lanes.count * size <= caches[0].size / (2 * window.stride):
        return narrow, 1
    return (wide if greatest(contraction.columns.stop) * size % line else narrow), 0


def _operands(contraction: Contraction, s: ChannelwiseSchedule) -> list[Operand]:
    """The input, the output and any weights."""
    width, place, columns = contraction.width, contraction.place, contraction.columns
    line, left = (contraction.lines or (width,))[-1], loads_in(contraction.left)[0]

    def steps(access: Expr, along: int, down: int) -> dict[str, float]:
        vector = step_of(access, columns.variable) * s.lanes
        return {
            "tile": step_of(access, width.variable) * along * s.rows,
            "line": step_of(access, line.variable) * down,
            "panel": vector,
            "block": vector * s.panel_block,
        }

    inputs = steps(left, width.window.stride, line.window.stride)
    inputs |= {"input": step_of(left, width.variable), "tap": step_of(left, line.variable)}
    results = steps(place, 1, 1) | {"output": step_of(place, width.variable)}
    lanes = min(s.lanes, greatest(columns.stop))
    size, out = (lanes * each.dtype.bits // 8 for each in (left, place))
    operands = [
        Operand(size, inputs, is_warm=True, is_prefetched=bool(s.prefetch)),
        Operand(out, results, reads=False, writes=True),
    ]
    if contraction.right is not None:
        panel = size * contraction.taps
        weights = {"tile": 0, "line": 0, "panel": panel, "block": panel * s.panel_block}
        operands.append(Operand(panel, weights))
    return operands


def _estimate(
    contraction: Contraction, lanes: Lanes, s: ChannelwiseSchedule, cycles_per_line: float
) -> Estimate:
    target, window = lanes.builder.target, contraction.width.window
    lines, columns = contraction.line_count, greatest(contraction.columns.stop)
    outputs, panels = greatest(contraction.width.outputs), ceil(columns / s.lanes)
    moves = {"tile": outputs / s.rows, "block": panels / s.panel_block, "line": lines}
    loops = {name: moves[name] for name in (("block", "line", "tile") if s.by_lines else moves)}
    reach = (s.rows - 1) * window.stride + window.span
    loops |= {"panel": s.panel_block, "tap": contraction.taps // window.size}
    loops |= {"input": reach, "output": s.rows}
    operands, weights = _operands(contraction, s), 0 if contraction.right is None else window.size
    vectors = loops["tap"] * (reach + weights) + s.rows + reach * s.prefetch
    accesses = lines * panels * loops["tile"] * vectors * ceil(operands[0].size / line_of(target))
    tiling = Tiling(
        (lines * outputs, columns, contraction.taps),
        (outputs if s.by_lines else s.rows, s.panel_block * s.lanes, contraction.taps),
        (s.rows, s.lanes, window.size),
        s.by_lines,
        s.prefetch,
    )
    return estimate_loops(target, loops, operands, lines * cycles_per_line, accesses, tiling)
