"""Runs a program's bare-metal image in the simulator, from reset until it reports its status."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from rivloom.compiled import CORE
from rivloom.errors import CheckError
from rivloom.output.bundle import Bundle
from rivloom.output.chip import Cost, Simulation
from rivloom.output.report import Layer, Report
from rivloom.progress import task, unseen
from rivloom.runners.board import Board, Observer, Profile
from rivloom.runners.feed import Feed
from rivloom.runners.meter import Reading
from rivloom.runners.probes import Probes
from rivloom.runners.result import LayerResult, Result
from rivloom.targets import Target

_NO_PROBES = Probes()


def run(
    bundle: Bundle,
    feed: Feed,
    repeat: int = 1,
    observer: Observer | None = None,
    probes: Probes = _NO_PROBES,
    check: bool = False,
) -> Result:
    """Calls after the first find the caches and the arena as the one before left them, and the
    state reset. Only the first is traced, profiled and counted."""
    board = Board(bundle, probes, check)
    board.write_inputs(bundle.report, feed)
    bar = task("Simulating", repeat * sum(board.work))  # it would cut into a trace
    with nullcontext(unseen) if probes.trace else bar as advance:
        cold = warm = board.call(advance, observer, watched=True)
        outputs = board.read_outputs()
        for _ in range(repeat - 1):
            board.reset()
            warm = board.call(advance, None)
            if any(outputs[n].tobytes() != a.tobytes() for n, a in board.read_outputs().items()):
                raise CheckError("two calls with the same inputs gave different outputs")
    warm_cycles = warm.cycles.total() if repeat > 1 else None
    return replace(
        result_of(bundle.target, board, cold, "sim", feed.notices), warm_cycles=warm_cycles
    )


class Machine:
    """Calls one after another. Each finds the state and the caches as the last one left them."""

    def __init__(self, bundle: Bundle, check: bool = False) -> None:
        self._target, self._board = bundle.target, Board(bundle, _NO_PROBES, check)

    def call(self, report: Report, feed: Feed, observer: Observer | None = None) -> Result:
        board = self._board
        board.write_inputs(report, feed)
        with task("Simulating", sum(board.work)) as advance:
            profile = board.call(advance, observer)
        return result_of(self._target, board, profile, "sim", feed.notices)

    def reset(self) -> None:
        self._board.reset()


def run_each(bundle: Bundle, feeds: Sequence[Feed]) -> list[Result]:
    """On one machine, which decodes the code only once. Only the first call has cold caches, so
    only its result has figures."""
    machine = Machine(bundle)
    first, *others = (machine.call(bundle.report, feed) for feed in feeds)
    return [first, *(Result(each.outputs, "sim") for each in others)]


def result_of(
    target: Target, board: Board, cold: Profile, runner: str, notices: tuple[str, ...]
) -> Result:
    clock = target.core.clock
    layer_macs = [macs * cold.runs[at] for at, macs in enumerate(board.macs)]
    work = list(zip(board.report.layers, layer_macs, strict=True))
    offloaded = [(layer, macs) for layer, macs in work if macs and layer.engine != CORE]
    energies = {at: board.meter.energy(reading) for at, reading in cold.readings.items()}
    energy = board.meter.energy(sum(cold.readings.values(), Reading())) if energies else None
    layers = tuple(
        LayerResult(
            layer.name,
            layer.kind,
            macs,
            cold.cycles[at],
            cold.instructions[at],
            cold.cycles[at] / clock,
            _share_of_peak([(layer, macs)], cold.cycles[at]),
            memories=cold.traffic.get(at),
            engine=layer.engine,
            energy=energies.get(at),
        )
        for at, (layer, macs) in enumerate(work)
    )
    result = Result(
        board.read_outputs(),
        runner,
        notices=notices,
        cycles=cold.cycles.total(),
        instructions=cold.instructions.total(),
        latency_s=cold.cycles.total() / clock,
        share_of_peak=_share_of_peak(offloaded or work, cold.cycles.total()),
        layers=layers,
        energy=energy,
        **(vars(cold.counters) if cold.counters else {}),
    )
    return replace(result, _simulation=_for_reports(result, board, cold))


def _share_of_peak(work: Sequence[tuple[Layer, int]], cycles: int) -> float | None:
    """The share of `cycles` that these MACs would take, each at its layer's peak."""
    least = 0.0
    for layer, macs in work:
        if layer.peak_macs:
            least += macs / layer.peak_macs
        elif macs:
            return None
    return least / cycles if least and cycles else None


def _for_reports(result: Result, board: Board, profile: Profile) -> Simulation | None:
    def cost(name: str, figures: Result | LayerResult, macs: int, reading: Reading) -> Cost:
        moved = {memory: reading.traffic[memory] for memory in board.report.memories}
        counts = figures.cycles or 0, figures.energy, figures.instructions or 0, macs
        return Cost(name, *counts, reading.busy, moved)

    if not (result.latency_s and result.power_mw):
        return None
    readings = [profile.readings.get(at, Reading()) for at in range(len(result.layers))]
    layers = [cost(x.name, x, x.macs, own) for x, own in zip(result.layers, readings, strict=True)]
    total = cost("total", result, sum(x.macs for x in layers), sum(readings, Reading()))
    where = board.report.entry, {symbol: int(size) for symbol, size in board.sizes().items()}
    mix = dict(profile.mnemonics.most_common())
    return Simulation(total, result.latency_s, result.power_mw, tuple(layers), *where, mix)
