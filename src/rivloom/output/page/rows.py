"""What the page says of each layer: its figures, its code, and what limits it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rivloom.output.chip import ISSUE, Cost, Simulation
from rivloom.output.content import Content
from rivloom.output.formulas import evaluate
from rivloom.output.names import Names
from rivloom.output.report import Layer, Report, Sizes
from rivloom.output.units import byte_text, count_text
from rivloom.targets import Target

_SATURATED, _NOTABLE = 0.6, 0.2
"""Shares of a layer's cycles."""


@dataclass(frozen=True)
class Row:
    layer: Layer
    sizes: Sizes
    cost: Cost | None
    """None without a run."""
    limit: str


class Code(NamedTuple):
    loops: str
    assembly: str


def rows_of(report: Report, run: Simulation | None, target: Target) -> list[Row]:
    sizes = {dim.symbol: dim.high for dim in report.dims + report.computed_dims}
    sizes |= run.dims if run else {}
    layers, rows = report.at(sizes).layers if run else report.layers, []
    for at, layer in enumerate(layers):
        cost = run.layers[at] if run else None
        limit = _limit(cost) if cost else _estimated_limit(layer, sizes, target)
        rows.append(Row(layer, sizes, cost, limit))
    return rows


def _limit(cost: Cost) -> str:
    if not cost.cycles or not cost.busy:
        return "It did not run."
    (first, share), *others = sorted(cost.busy.items(), key=lambda pair: -pair[1])
    text = f"Limited by {_title(first)}, busy for {min(share, 1):.0%} of its cycles."
    if share < _SATURATED:
        text = (
            "Limited by latency: instructions wait for their operands. "
            f"Nothing is busier than {_title(first)}, at {share:.0%}."
        )
    notable = [f"{_title(name)} {part:.0%}" for name, part in others[:2] if part >= _NOTABLE]
    return f"{text} Next: {', '.join(notable)}." if notable else text


def _title(resource: str) -> str:
    return "instruction issue" if resource == ISSUE else f"the {resource.replace('_', ' ')}"


def _estimated_limit(layer: Layer, sizes: Sizes, target: Target) -> str:
    """From its products and the sizes of its buffers alone."""
    buffers = {each.buffer: each for call in layer.calls for each in call.arguments}
    size = sum(evaluate(each.bytes, sizes) for each in buffers.values())
    home, peak = target.home_of("data"), layer.peak_macs
    moving, computing = size / target.memory[home].bandwidth, layer.macs / peak if peak else 0
    if computing > moving:
        least = count_text(round(computing))
        return f"Estimated: limited by arithmetic, which takes {least} cycles at the peak."
    least = count_text(round(moving))
    return f"Estimated: limited by memory. Its {byte_text(size)} take {least} cycles from {home}."


def code_of(report: Report, files: Mapping[str, Content]) -> dict[str, Code]:
    """By each kernel's symbol. A file that the user has deleted leaves its part empty."""
    names = Names(report.name)
    loops, assembly = (
        bytes(files[name].view()).decode(errors="replace") if name in files else ""
        for name in (names.loops, names.assembly)
    )
    functions = re.finditer(r"^function (\w+)\(.*\n(?: .*\n)*", loops, re.MULTILINE)
    by_symbol = {names.symbol(found[1]): found[0] for found in functions}
    routines = re.finditer(r"^(\w+):\n(?:(?!    \.size ).*\n)*", assembly, re.MULTILINE)
    return {found[1]: Code(by_symbol.get(found[1], ""), found[0]) for found in routines}
