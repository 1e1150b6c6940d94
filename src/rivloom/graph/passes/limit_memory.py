"""Brings the tensors that are alive at once under a budget, at the least cost in repeated work.

It chooses which runs of nodes to compute in bands, by dynamic programming over the nodes' order.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from rivloom.expr import greatest
from rivloom.graph.bands import Band, bands_behind, cut, in_bands
from rivloom.graph.fused import Fused
from rivloom.graph.ir import Graph, Node, TensorType, Value
from rivloom.graph.passes.layout import Layouts

_BAND_COUNTS = (2, 3, 4, 6, 8, 12, 16, 32)
_LONGEST_RUN = 40
_CALL_COST = 2000
"""In multiply-accumulates: the price of one more small kernel."""


@dataclass(frozen=True)
class _Run:
    """Nodes `first` to `last`, whole or in bands."""

    first: int
    last: int
    bands: tuple[Band, ...]
    memory: int
    extra_work: float


def limit_memory(graph: Graph, layouts: Layouts, budget: int) -> Graph:
    """For a fused graph. If no choice meets the budget, this makes the one that comes nearest."""
    lives = _Lives(graph)
    runs = [list(lives.runs_ending_at(last, budget)) for last in range(len(graph.nodes))]
    lowest = [0]
    for ending in runs:
        lowest.append(min(max(lowest[run.first], run.memory) for run in ending))
    budget = max(budget, lowest[-1])
    best: dict[int, tuple[float, _Run | None]] = {0: (0, None)}
    for ending in runs:
        options = [
            (best[run.first][0] + run.extra_work, run)
            for run in ending
            if run.memory <= budget and run.first in best
        ]
        if options:
            best[ending[0].last + 1] = min(options, key=lambda option: option[0])
    pieces, end = [], len(graph.nodes)
    while run := best[end][1]:
        nodes, end = graph.nodes[run.first : end], run.first
        pieces.append(in_bands(nodes, run.bands, layouts) if run.bands else list(nodes))
    return graph.with_nodes([node for piece in reversed(pieces) for node in piece])


class _Lives:
    """When each tensor of the arena is made, and when it is last read."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._outputs = graph.nodes, set(graph.outputs)
        self._last = {
            value: at for at, node in enumerate(graph.nodes) for value in node.outputs + node.inputs
        }
        made = [sum(map(self._bytes, node.outputs)) for node in graph.nodes]
        freed = [0] * len(made)
        for value in graph.producers:
            freed[self._last[value]] += self._bytes(value)
        self._before = list(
            accumulate((a - b for a, b in zip(made, freed, strict=True)), initial=0)
        )
        self._during = [before + new for before, new in zip(self._before, made, strict=False)]

    def _bytes(self, value: Value) -> int:
        return 0 if value in self._outputs else greatest(value.type.bytes)

    def runs_ending_at(self, last: int, budget: int) -> Iterator[_Run]:
        yield _Run(last, last, (), self._during[last], 0)
        earliest = max(last + 1 - _LONGEST_RUN, 0)
        if max(self._during[earliest : last + 1]) <= budget or self._nodes[last].op.bodies:
            return
        result = self._nodes[last].output
        for axis in range(result.rank):
            for count in sorted({*_BAND_COUNTS, min(greatest(result.shape[axis]), 32)} - {0, 1}):
                if bands := cut(result, axis, count):
                    yield from self._banded(earliest, last, tuple(bands))

    def _banded(self, earliest: int, last: int, bands: tuple[Band, ...]) -> Iterator[_Run]:
        """Judged by the largest of the bands at the ends and in the middle."""
        nodes = self._nodes[earliest : last + 1]
        samples = dict.fromkeys((bands[0], bands[len(bands) // 2], bands[-1]))
        inside = [0] * len(nodes)  # the bytes of bands that are alive at each node
        extra_work = 0.0
        for back, found in enumerate(zip(*(bands_behind(nodes, b) for b in samples), strict=False)):
            first, node = last - back, found[0][0]
            value = node.output
            shapes = (band.shape_in(value.shape) for _, band in found)
            size = max(greatest(TensorType(value.dtype, shape).bytes) for shape in shapes)
            if back and (self._last[value] > last or value in self._outputs):
                return
            for at in range(first, self._last[value] + 1) if back else ():
                inside[at - earliest] += size
            repeats = size * len(bands) / max(greatest(value.type.bytes), 1) - 1
            extra_work += max(repeats, 0) * _work(node) + len(bands) * _CALL_COST
            if back:
                memory = self._before[first] + self._bytes(nodes[-1].output) + max(inside)
                yield _Run(first, last, bands, memory, extra_work)


def _work(node: Node) -> int:
    assert isinstance(node.op, Fused)
    return greatest(node.op.macs) + 4 * greatest(node.output.type.size)
