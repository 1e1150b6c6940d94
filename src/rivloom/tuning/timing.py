"""Times a program in the simulator or on a board, in cycles either way."""

from __future__ import annotations

from math import sqrt

from rivloom.compiled import Compiled
from rivloom.output.bundle import Bundle, bundle_of
from rivloom.output.names import Names
from rivloom.runners import native, simulator, ssh
from rivloom.runners.feed import Feed
from rivloom.runners.result import LayerResult, Result
from rivloom.tuning.options import CYCLES, ENERGY, SIMULATOR

_SECONDS, _CYCLES_A_SECOND = 60, 500_000


def ample_seconds(cycles: float) -> float:
    """Enough to run a program that is ten times slower than that, even on a slow emulator."""
    return _SECONDS + cycles / _CYCLES_A_SECOND


def cost_of(run: Result | LayerResult, objective: str) -> float:
    """For energy-delay the root of the product, which like the others doubles with the work."""
    if objective == CYCLES or run.energy is None:
        return run.cycles or 0
    energy = run.energy.total_pj
    return energy if objective == ENERGY else sqrt(energy * (run.cycles or 0))


def bundle_for_timing(compiled: Compiled) -> Bundle:
    return bundle_of(compiled, Names("model"), {})


def timed(
    bundle: Bundle, feed: Feed, runner: str, deadline: float | None = None
) -> tuple[Result, float]:
    """A board's seconds count at the target's clock. It stops a program at the deadline."""
    if runner == SIMULATOR:
        result = simulator.run(bundle, feed)
        return result, result.cycles or 0
    if runner == "native":
        result = native.run(bundle, feed, ssh.TIMINGS)
    else:
        result = ssh.run(runner, bundle, feed, deadline=deadline)
    return result, (result.latency_s or 0) * bundle.target.core.clock
