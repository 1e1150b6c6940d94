"""What one run of a program gives."""

from __future__ import annotations

from dataclasses import dataclass, field

from rivloom.compiled import CORE
from rivloom.expr import Array
from rivloom.output.chip import Simulation
from rivloom.ppa.energy import Energy
from rivloom.sim.machine import Traffic


@dataclass(frozen=True)
class SymbolCost:
    symbol: str
    cycles: int
    """Spent in it, and not in what it calls."""
    instructions: int


@dataclass(frozen=True)
class Counters:
    memories: dict[str, Traffic]
    """Of each cache and memory."""
    stalls: dict[str, int] | None
    """The cycles in which nothing issued, by cause, if they were asked for."""
    profile: tuple[SymbolCost, ...] | None
    """The costliest first, if it was asked for."""
    queues: dict[str, int] | None = None
    """The cycles for which an accelerator's queues were at work, summed over its units."""


@dataclass(frozen=True)
class LayerResult:
    name: str
    kind: str
    macs: int
    cycles: int
    instructions: int
    latency_s: float
    share_of_peak: float | None
    """Its MACs a cycle, over the most of their kind that the core could do, or if it ran on the
    accelerator, its arrays."""
    memories: dict[str, Traffic] | None = None
    """What each cache and memory served meanwhile, if counters were asked for."""
    engine: str = CORE
    energy: Energy | None = None


@dataclass(frozen=True)
class Result:
    """A figure that the runner cannot give is None."""

    outputs: dict[str, Array]
    """In the model's order."""
    runner: str
    source: str = "simulated"
    """Where the figures come from: `simulated` or `measured`."""
    cycles: int | None = None
    """Of one inference, from entry to return, starting with cold caches."""
    warm_cycles: int | None = None
    """Of the last call, if there were several."""
    instructions: int | None = None
    latency_s: float | None = None
    share_of_peak: float | None = None
    """If an accelerator ran any product: the share of the time for which its arrays were busy."""
    layers: tuple[LayerResult, ...] = ()
    memories: dict[str, Traffic] | None = None
    stalls: dict[str, int] | None = None
    profile: tuple[SymbolCost, ...] | None = None
    notices: tuple[str, ...] = ()
    queues: dict[str, int] | None = None
    energy: Energy | None = None
    _simulation: Simulation | None = field(default=None, repr=False)
    """What the reports keep of it."""

    @property
    def energy_pj(self) -> float | None:
        """Estimated, with that of memories off the chip."""
        return self.energy.total_pj if self.energy else None

    @property
    def power_mw(self) -> float | None:
        """Estimated, on the chip."""
        return (
            self.energy.on_chip_pj / self.latency_s / 1e9
            if self.energy and self.latency_s
            else None
        )
