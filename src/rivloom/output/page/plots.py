"""The geometry of the page's plots. Positions are shares of the frame, from its lower left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil, floor, log10
from typing import NamedTuple

from rivloom.compiled import CORE
from rivloom.output.chip import ISSUE, QUEUES
from rivloom.output.formulas import evaluate
from rivloom.output.page.rows import Row
from rivloom.output.units import byte_text, count_text
from rivloom.targets import Target
from rivloom.targets.peak import array_macs, peak_macs

Ticks = list[tuple[float, str]]
_STEPS = 4


class Box(NamedTuple):
    row: int
    """The layer that it belongs to."""
    left: float
    right: float
    low: float
    high: float
    note: str


class Point(NamedTuple):
    row: int
    x: float
    y: float
    weight: float
    """Its share of the cycles."""
    note: str


@dataclass(frozen=True)
class Roofline:
    memory: str
    roofs: dict[str, list[tuple[float, float]]]
    points: list[Point]
    across: Ticks
    up: Ticks


@dataclass(frozen=True)
class Boxes:
    boxes: list[Box]
    across: Ticks
    up: Ticks


def roofline(rows: Sequence[Row], target: Target) -> Roofline | None:
    """Against the memory that is busiest. A layer that never reaches it lies at the right edge."""
    costs = {at: row.cost for at, row in enumerate(rows) if row.cost and row.cost.cycles}
    products = {at: cost for at, cost in costs.items() if cost.macs}
    peaks = {"f32 peak": peak_macs(target), "array peak": array_macs(target)}
    others = {rows[at].layer.peak_macs for at in products} - {*peaks.values()}
    peaks["low-precision peak"] = max(filter(None, others), default=None)
    if not products:
        return None

    def cycles_in(name: str) -> float:
        return sum(x.bytes.get(name, 0) for x in costs.values()) / target.memory[name].bandwidth

    memory = max(target.address_map, key=cycles_in)
    bandwidth, total = target.memory[memory].bandwidth, sum(x.cycles for x in costs.values())
    rates = {at: cost.macs / cost.cycles for at, cost in products.items()}
    ratios = {at: x.macs / x.bytes[memory] for at, x in products.items() if x.bytes.get(memory)}
    roofs = {name: peak for name, peak in peaks.items() if peak}
    across = _Decades([*ratios.values(), *(peak / bandwidth / 2 for peak in roofs.values()), 1])
    up = _Decades([*rates.values(), *(peak * 1.2 for peak in roofs.values())])

    def roof(peak: float) -> list[tuple[float, float]]:
        start = max(10.0**across.low, 10.0**up.low / bandwidth)
        corners = (start, start * bandwidth), (peak / bandwidth, peak), (10.0**across.high, peak)
        return [(across.at(x), up.at(y)) for x, y in corners]

    points = [
        Point(
            at,
            across.at(ratios[at]) if at in ratios else 1,
            up.at(rates[at]),
            cost.cycles / total,
            f"{rates[at]:.3g} MACs a cycle, {byte_text(cost.bytes.get(memory, 0))} of {memory}",
        )
        for at, cost in sorted(products.items(), key=lambda pair: -pair[1].cycles)
    ]
    lines = {f"{name}, {peak:g}": roof(peak) for name, peak in roofs.items()}
    return Roofline(memory, lines, points, across.ticks, up.ticks)


class _Decades:
    def __init__(self, values: Sequence[float]) -> None:
        self.low = floor(log10(min(values)))
        self.high = max(ceil(log10(max(values))), self.low + 1)
        self.ticks = [(self.at(10.0**n), f"{10.0**n:g}") for n in range(self.low, self.high + 1)]

    def at(self, value: float) -> float:
        return (log10(value) - self.low) / (self.high - self.low)


def timeline(rows: Sequence[Row], target: Target) -> Boxes:
    """A lane for the core and for each queue. A layer fills it as far as it keeps that busy."""
    lanes = {CORE: "core"} | {x: f"{name} {x}" for name in target.accelerator for x in QUEUES}
    spans, boxes, height = _spans(rows), [], 1 / len(lanes)
    floors = {lane: 1 - (at + 1) * height for at, lane in enumerate(lanes)}
    for at, (row, (start, stop)) in enumerate(zip(rows, spans, strict=True)):
        busy = row.cost.busy if row.cost else {}
        for lane, low in floors.items():
            own = (x for name, x in busy.items() if name == ISSUE or name.endswith(" pipe"))
            share = min(max(own, default=0) if lane == CORE else busy.get(f"{lane} queue", 0), 1)
            if share:
                boxes.append(
                    Box(at, start, stop, low, low + 0.9 * height * share, f"{share:.0%} busy")
                )
    return Boxes(boxes, _time_ticks(rows), [(floors[x] + 0.45 * height, lanes[x]) for x in lanes])


def occupancy(rows: Sequence[Row], space: str) -> Boxes | None:
    """Each buffer of one memory, from the first layer that uses it to the last."""
    lives: dict[str, tuple[int, int, int, int]] = {}
    for at, row in enumerate(rows):
        for each in (x for call in row.layer.calls for x in call.arguments if x.space == space):
            offset, size = (evaluate(formula, row.sizes) for formula in (each.offset, each.bytes))
            first, _, _, known = lives.get(each.buffer, (at, at, offset, 0))
            lives[each.buffer] = first, at, offset, max(size, known)
    top = max((offset + size for *_, offset, size in lives.values()), default=0)
    if not top:
        return None
    spans = _spans(rows)
    boxes = [
        Box(
            first,
            spans[first][0],
            spans[last][1],
            offset / top,
            (offset + size) / top,
            byte_text(size),
        )
        for first, last, offset, size in lives.values()
    ]
    return Boxes(
        boxes,
        _time_ticks(rows),
        [(n / _STEPS, byte_text(top * n // _STEPS)) for n in range(_STEPS + 1)],
    )


def _durations(rows: Sequence[Row]) -> list[int]:
    """Without a run, every layer gets the same."""
    return [row.cost.cycles if row.cost else 1 for row in rows]


def _spans(rows: Sequence[Row]) -> list[tuple[float, float]]:
    ends = list(accumulate(_durations(rows), initial=0))
    return list(pairwise(end / max(ends[-1], 1) for end in ends))


def _time_ticks(rows: Sequence[Row]) -> Ticks:
    total = max(sum(_durations(rows)), 1)
    marks = sorted({total * step // _STEPS for step in range(_STEPS + 1)})
    return [(mark / total, count_text(mark)) for mark in marks]
