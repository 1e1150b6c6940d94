"""Whether Winograd's method pays for a convolution, in which form, and in blocks of what size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from rivloom.expr import fma, greatest, var, vector_var
from rivloom.expr.dtypes import F32
from rivloom.kernels.caches import bandwidth_from
from rivloom.kernels.choices import Menu
from rivloom.kernels.contraction import Contraction
from rivloom.kernels.estimate import Estimate, Tiling
from rivloom.kernels.kernel import Allowance
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.locality import Operand, estimate_loops
from rivloom.kernels.winograd_matrices import FORMS, TAPS, Winograd
from rivloom.targets import Target

_WORTHWHILE = 0.85
"""The share of the direct method's cycles that it must beat, since it is also a little less exact,
and its weights are larger."""
_MOST_OF_THE_MEMORY = 1 / 64
"""For one layer's weights, and for its scratch memory."""
_TRANSFORM_STEPS = 12
"""What transforming a vector for one point takes, counted in multiply-adds."""
_ACCESSES = 5
"""The loads, stores and prefetches among them."""
_TILE_STEPS = 12
"""What starting and ending a register tile takes, likewise."""
_MOST_TILES = 64
"""In a block of several lines. It bounds the scratch memory."""


@dataclass(frozen=True)
class WinogradSchedule:
    form: Winograd
    lines: int
    tiles: int
    """The output is covered by so many lines of so many tiles."""
    line_block: int

    def __str__(self) -> str:
        size = self.form.outputs
        return f"Winograd {size}x{size}, {self.line_block * self.tiles} tiles at a time"


class _Algorithm(NamedTuple):
    outputs: int = 0
    """Along the side of a tile, or 0 for the direct method."""
    line_block: int = 0


def choose_winograd_schedule(contraction: Contraction, lanes: Lanes) -> WinogradSchedule | None:
    """None where the direct method is about as fast, or memory is short."""
    target = lanes.builder.target
    if not lanes.builder.caches(Allowance.AMPLE):
        return None
    depth, columns = greatest(contraction.depth.stop), greatest(contraction.columns.stop)
    fitting = (each for each in _schedules(contraction) if _fits(each, depth, columns, target))
    cycles = {schedule: _cycles(schedule, depth, columns, lanes) for schedule in fitting}
    taps = 1
    for slide in contraction.slides[1:]:
        taps *= greatest(slide.outputs) * TAPS - slide.window.before - slide.window.after
    weights = TAPS**2 * depth * columns * F32.bits // 8
    direct = taps * depth * _step(columns, lanes) + weights * _cycles_per_byte(weights, target)
    precedent = lanes.builder.problem.chooser.precedent
    form = precedent.get("winograd", {}).get("outputs", 0) if precedent else None
    candidates = (each for each in cycles if form in (None, each.form.outputs))
    # Among equals, larger blocks make taller products.
    best = min(candidates, key=lambda each: (round(cycles[each]), -each.line_block), default=None)
    offered = {_Algorithm(each.form.outputs, each.line_block): each for each in cycles}
    is_better = best is not None and (form or cycles[best] < _WORTHWHILE * direct)
    default = _Algorithm(best.form.outputs, best.line_block) if best and is_better else _Algorithm()

    def options() -> Iterator[_Algorithm]:
        yield _Algorithm()
        yield from (a for a, s in offered.items() if s.line_block in _even_blocks(s.lines))

    def estimate(algorithm: _Algorithm) -> Estimate:
        """The products have a menu of their own."""
        if (schedule := offered.get(algorithm)) is None:
            return Estimate()
        return _estimate(schedule, contraction, lanes)

    menu = Menu("winograd", default, options, estimate, branches=True)
    return offered.get(lanes.builder.decide(menu))


def _even_blocks(lines: int) -> set[int]:
    """The last block overlaps the one before, so other sizes would only repeat more."""
    return {ceil(lines / parts) for parts in range(1, lines + 1)}


def _schedules(contraction: Contraction) -> Iterator[WinogradSchedule]:
    for form in FORMS:
        lines, tiles = (ceil(greatest(s.outputs) / form.outputs) for s in contraction.slides[1:])
        for block in range(1, min(max(_MOST_TILES // tiles, 1), lines) + 1):
            yield WinogradSchedule(form, lines, tiles, block)


def _bytes(schedule: WinogradSchedule, depth: int, columns: int) -> tuple[int, int]:
    """Of the weights, and of a block's inputs and products."""
    size = schedule.form.size**2 * F32.bits // 8
    return size * depth * columns, size * schedule.line_block * schedule.tiles * (depth + columns)


def _fits(schedule: WinogradSchedule, depth: int, columns: int, target: Target) -> bool:
    homes = target.memory_of("weights"), target.memory_of("data")
    needs = zip(_bytes(schedule, depth, columns), homes, strict=True)
    return all(size <= home.size * _MOST_OF_THE_MEMORY for size, home in needs)


def _step(channels: int, lanes: Lanes) -> float:
    """Cycles for a multiply-add on that many channels."""
    step = fma(var("x", F32), vector_var("w", F32), vector_var("sum", F32))
    return ceil(channels / lanes.count) * lanes.timing(step).occupancy


def _transforms(schedule: WinogradSchedule, depth: int, columns: int, lanes: Lanes) -> float:
    """Cycles for one block. Beyond the second cache, they do not overlap their transfers."""
    vectors = schedule.form.size**2 * schedule.line_block * schedule.tiles
    cycles = vectors * _TRANSFORM_STEPS * (_step(depth, lanes) + _step(columns, lanes))
    weights, scratch = _bytes(schedule, depth, columns)
    return max(cycles, scratch * _cycles_per_byte(weights + scratch, lanes.builder.target))


def _estimate(schedule: WinogradSchedule, contraction: Contraction, lanes: Lanes) -> Estimate:
    """Of the transforms, which stream from the input to the points and from those to the output."""
    depth, columns = greatest(contraction.depth.stop), greatest(contraction.columns.stop)
    blocks = greatest(contraction.slides[0].outputs) * ceil(schedule.lines / schedule.line_block)
    tiles, form = schedule.line_block * schedule.tiles, schedule.form

    def stream(points: int, channels: int, *, is_scratch: bool, reads: bool) -> Operand:
        size = points * channels * F32.bits // 8
        steps = {"tile": size, "block": 0 if is_scratch else size * tiles}
        return Operand(size, steps, reads, not reads, is_warm=reads, is_prefetched=True)

    operands = [
        stream(form.outputs * form.size, depth, is_scratch=False, reads=True),
        stream(form.size**2, depth, is_scratch=True, reads=False),
        stream(form.size**2, columns, is_scratch=True, reads=True),
        stream(form.outputs**2, columns, is_scratch=False, reads=False),
    ]
    vectors = blocks * tiles * form.size**2
    work = vectors * _TRANSFORM_STEPS * (_step(depth, lanes) + _step(columns, lanes))
    accesses = vectors * _ACCESSES * (depth + columns) / lanes.count
    loops = {"block": blocks, "tile": tiles}
    return estimate_loops(lanes.builder.target, loops, operands, work, accesses, Tiling())


def _cycles_per_byte(working_set: int, target: Target) -> float:
    """What the first two caches hold comes in time."""
    if working_set <= target.caches[:2][-1].size:
        return 0
    home = target.memory_of("weights")
    source = next((cache for cache in target.caches if working_set <= cache.size), home)
    return 1 / bandwidth_from(target, source)


def _cycles(schedule: WinogradSchedule, depth: int, columns: int, lanes: Lanes) -> float:
    vectors = schedule.form.size**2 * schedule.line_block * schedule.tiles
    products = vectors * (depth + _TILE_STEPS) * _step(columns, lanes)
    size = sum(_bytes(schedule, depth, columns))
    moving = size * _cycles_per_byte(size, lanes.builder.target)
    block = max(products, moving) + min(products, moving) / 3
    block += _transforms(schedule, depth, columns, lanes)
    return block * ceil(schedule.lines / schedule.line_block)
