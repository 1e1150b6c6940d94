"""The geometry of the plot of a tuning run."""

from __future__ import annotations

from dataclasses import dataclass

from rivloom.output.report import Tuning

_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 620, 15, 215
_LABEL_HEIGHT = 12
_MARGIN = 0.08
"""Above and below the data, as a share of their range."""


@dataclass(frozen=True)
class Convergence:
    steps: str
    """The path of the cycles that the trials so far promised."""
    levels: tuple[tuple[str, int, float], ...]
    """The title, cycles and height of each mark on the axis."""
    trials: int
    frame: tuple[int, int, int, int] = _LEFT, _RIGHT, _TOP, _BOTTOM


def convergence(tuning: Tuning) -> Convergence:
    points = ((0, tuning.default_cycles), *tuning.convergence)
    values = [tuning.cycles, *(cycles for _, cycles in points)]
    span = max(max(values) - min(values), tuning.default_cycles / 100, 1)
    trials, top = max(points[-1][0], 1), max(values) + _MARGIN * span

    def height(cycles: int) -> float:
        return round(_TOP + (top - cycles) / (span * (1 + 2 * _MARGIN)) * (_BOTTOM - _TOP), 1)

    steps = "".join(
        f"H{_LEFT + at / trials * (_RIGHT - _LEFT):.1f}V{height(cycles)}" for at, cycles in points
    )
    marks = {"default": tuning.default_cycles, "tuned": tuning.cycles, "promised": points[-1][1]}
    levels: list[tuple[str, int, float]] = []
    for title, cycles in marks.items():
        if all(abs(height(cycles) - taken) > _LABEL_HEIGHT for *_, taken in levels):
            levels.append((title, cycles, height(cycles)))
    return Convergence(f"M{_LEFT} {height(tuning.default_cycles)}{steps}", tuple(levels), trials)
