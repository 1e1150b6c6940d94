"""The Pareto plot: latency against area and against power, on logarithmic axes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import Any

from rivloom.output.templating import render

_WIDTH, _HEIGHT, _MARGIN, _MOST_TICKS = 380, 300, 0.08, 7


@dataclass(frozen=True)
class _Axis:
    title: str
    key: str
    scale: float
    limit: float | None
    low: float
    high: float
    """Logarithms, in the unit of the title."""
    length: int

    def at(self, figure: float) -> float:
        share = (log10(figure * self.scale) - self.low) / (self.high - self.low)
        return round(share * self.length, 1)

    @property
    def ticks(self) -> list[tuple[str, float]]:
        """At the finest round numbers that are few enough."""
        decades = range(floor(self.low), ceil(self.high) + 1)
        for digits in range(10, 100), range(10, 100, 5), range(10, 100, 10), (10, 20, 50), (10,):
            values = [n * 10.0 ** (power - 1) for power in decades for n in digits]
            values = [value for value in values if self.low <= log10(value) <= self.high]
            if len(values) <= _MOST_TICKS:
                break
        return [(f"{value:.6g}", self.at(value / self.scale)) for value in values]


def pareto_plot(report: Mapping[str, Any]) -> str:
    chosen = report["front"] or [report["nearest"]]

    def axis(title: str, key: str, limit: str, length: int, scale: float = 1) -> _Axis:
        bound = report["limits"].get(limit)
        values = [each[key] for each in (*report["designs"], *chosen)] + ([bound] if bound else [])
        low, high = (log10(end(values) * scale) for end in (min, max))
        margin = max(_MARGIN * (high - low), 0.02)
        return _Axis(title, key, scale, bound, low - margin, high + margin, length)

    return render(
        "pareto.svg",
        package="rivloom.exploration",
        report=report,
        chosen=chosen,
        across=axis("latency, ms", "latency_s", "latency", _WIDTH, 1e3),
        ups=[
            axis("area, mm²", "area_mm2", "area", _HEIGHT),
            axis("power on the chip, mW", "power_mw", "power", _HEIGHT),
        ],
    )
