"""What one run of a program gives."""

from __future__ import annotations

from dataclasses import dataclass

from rivloom.expr import Array


@dataclass(frozen=True)
class LayerResult:
    name: str
    kind: str
    macs: int
    cycles: int
    instructions: int
    latency_s: float
    share_of_peak: float | None
    """Its MACs a cycle, over the most that the target's f32 multiply-add could do."""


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
    energy_pj: float | None = None
    share_of_peak: float | None = None
    layers: tuple[LayerResult, ...] = ()
    notices: tuple[str, ...] = ()
