"""What the reports say of the chip: its area, and the power and performance of a run on it."""

from __future__ import annotations

from dataclasses import dataclass, field

from rivloom.ppa.area import area_of
from rivloom.ppa.energy import Energy
from rivloom.ppa.figures import Figure
from rivloom.targets import Target
from rivloom.targets.accelerator import NPU
from rivloom.targets.buildable import has_rtl
from rivloom.targets.technology import Source, unit_of

ISSUE = "issue"
QUEUES = "load", "execute", "store"
"""With the pipes and the memories, what a `Cost` can keep busy."""


@dataclass(frozen=True)
class Stated:
    """A coefficient."""

    value: float
    unit: str
    source: Source
    error: float | None
    note: str


@dataclass(frozen=True)
class Chip:
    technology: str
    clock_hz: float
    has_rtl: bool
    area_mm2: Figure
    components_mm2: dict[str, Figure]
    leakage_mw: Figure
    coefficients: dict[str, Stated]
    caveat: str = ""

    @staticmethod
    def of(target: Target) -> Chip:
        area, technology = area_of(target), target.technology
        return Chip(
            technology.title,
            target.core.clock,
            has_rtl(target),
            area.total,
            area.components,
            area.leakage,
            {
                name: Stated(unit=unit_of(name), **dict(x))
                for name, x in technology.resolved.items()
            },
            clock_caveat(target),
        )


def clock_caveat(target: Target) -> str:
    """Only one design has been timed, so it speaks for all of its kind."""
    path = target.technology.resolved["npu_critical_path"].value
    if target.engine is None or target.interface is not NPU or path * target.core.clock <= 1e9:
        return ""
    return (
        f"The clock is {target.core.clock / 1e6:.0f} MHz, but npu8's RTL was synthesized to only "
        f"{1e3 / path:.0f} MHz at {target.technology.name}."
    )


@dataclass(frozen=True)
class Cost:
    """Of a layer, or of a whole run. Its cycles are simulated, and its energy estimated."""

    name: str
    cycles: int
    energy: Energy | None
    """None for a layer that did not run."""
    instructions: int = 0
    macs: int = 0
    busy: dict[str, float] = field(default_factory=dict)
    """The share of its cycles for which each pipe, memory and queue was at work."""
    bytes: dict[str, int] = field(default_factory=dict)
    """That each memory served."""


@dataclass(frozen=True)
class Simulation:
    total: Cost
    latency_s: float
    power_mw: float
    """On the chip."""
    layers: tuple[Cost, ...]
    entry: str = ""
    dims: dict[str, int] = field(default_factory=dict)
    mnemonics: dict[str, int] = field(default_factory=dict)
    """How often each was executed."""
