"""Draws each peer's cycles as a multiple of Rivloom's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.peers import PEERS
from bench.records import OURS
from bench.standings import Standing
from bench.workloads import TIMES

_COLOURS = dict(zip(PEERS, ("#0072b2", "#d55e00", "#009e73"), strict=True))
_MARKERS = {"verified": "o", "stopped": ">"}
_TICKS = (0.5, 1, 2, 3, 5, 10, 20)
_LANE = 0.22


def draw(standings: Sequence[Standing], path: Path) -> None:
    shown = [at for at in standings if at.speedup]
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for row, standing in enumerate(shown):
        ours = standing.best(OURS).measurement.cycles
        for lane, (peer, colour) in enumerate(_COLOURS.items(), -1):
            if (record := standing.best(peer)) and (at := record.measurement).counts:
                axes.plot(at.cycles / ours, row + _LANE * lane, _MARKERS[at.status], color=colour)
        if row % 2 == 0:
            axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(_TICKS, [f"{tick:g}{TIMES}" for tick in _TICKS])
    axes.set_yticks(range(len(shown)), [at.workload.title for at in shown])
    axes.set_ylim(max(len(shown), 1) - 0.5, -0.5)
    axes.set_xlabel("Simulated cycles on spacemit-k1, as a multiple of Rivloom's")
    entries = [(PEERS[peer].title, "o", colour) for peer, colour in _COLOURS.items()]
    handles = [
        Line2D([], [], label=label, marker=marker, color=colour, linestyle="none")
        for label, marker, colour in (*entries, ("stopped: a lower bound", ">", "0.4"))
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):  # the same bytes
        figure.savefig(path, metadata={"Date": None, "Creator": None})
