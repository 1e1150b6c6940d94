"""What the register-tiled kernels share: loops over lines and taps, and the end of a tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import ceil, inf

from rivloom.expr import LANE, Dim, Expr, as_dim, ceildiv, loads_in, minimum, substitute, vector_var
from rivloom.expr.build import replace_loads
from rivloom.expr.dtypes import BOOL
from rivloom.graph.ops import anchor_result
from rivloom.kernels.contraction import Contraction, Point
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.pressure import vector_values
from rivloom.kernels.sliding import Slide, valid_taps

MAX_RUNS = 8
"""Each run of tiles is a copy of the inner loop."""
MAX_UNROLLED_TAPS = 32

_LONGEST_UNROLLED_EPILOGUE = 10


def is_tileable(builder: KernelBuilder, contraction: Contraction) -> bool:
    """Whether the taps along the width can be unrolled, and the operands need no conversion."""
    op, width = builder.problem.op, contraction.width
    assert op.anchor is not None
    (result,) = op.anchor.infer(*(operand.type for operand in op.operands))
    same_types = all(operand.element.dtype is result.dtype for operand in op.operands)
    return same_types and width.window.size <= MAX_UNROLLED_TAPS


def panel_length(contraction: Contraction, panel: Dim, lanes: int) -> Dim:
    """How many columns lie in one panel of `lanes`."""
    return as_dim(minimum(contraction.columns.stop - panel * lanes, lanes))


def panel_count(contraction: Contraction, lanes: int) -> Dim:
    return ceildiv(contraction.columns.stop, lanes)


@contextmanager
def tap_loops(builder: KernelBuilder, lines: Sequence[Slide], outputs: Point) -> Iterator[Point]:
    """Loops over the taps that fall inside the input. Gives the taps and the input's positions."""
    point = dict(outputs)
    with ExitStack() as stack:
        for line in lines:
            start, stop = valid_taps(line.window, line.inputs, outputs[line.variable])
            point[line.tap] = stack.enter_context(builder.loop("tap", stop, start))
            point[line.variable] = line.window.position(outputs[line.variable], point[line.tap])
        yield point


class Epilogue:
    """Takes a tile from its accumulators to the output.

    A short epilogue is unrolled over the accumulators. A long one would need their registers and
    multiply the code, so the tile goes to scratch memory and one loop finishes its rows.
    """

    def __init__(self, contraction: Contraction, lanes: Lanes) -> None:
        self._builder, self._contraction, self._lanes = lanes.builder, contraction, lanes
        self._result, column = anchor_result(lanes.dtype), contraction.columns.variable
        spread = {column: column + LANE, self._result: vector_var("sum", lanes.dtype)}
        value, place = (substitute(e, spread) for e in (contraction.epilogue, contraction.place))
        self.cycles = lanes.cost(value, into=place)
        """For one row."""
        self._in_lanes = self.cycles < inf
        if not self._in_lanes:
            one = self._builder.selector.cost(contraction.epilogue, into=contraction.place)
            self.cycles = 2 * lanes.count * one
        short = self._in_lanes and len(vector_values(value)) <= _LONGEST_UNROLLED_EPILOGUE
        self._temporaries = lanes.temporaries(value) if short else lanes.capacity

    def emit(self, totals: Sequence[Expr], point: Point, length: Dim) -> None:
        """`point` is the output's position for the first row and the first lane."""
        builder, count = self._builder, self._lanes.count
        if (spare := self._lanes.capacity - len(totals) - self._temporaries) >= 0:
            self._unrolled(totals, point, spare)
            return
        tile = builder.scratch("tile", self._lanes.dtype, self._lanes.capacity * count)
        for row, total in enumerate(totals):
            builder.assign(tile[row * count + LANE], total)
        with builder.loop("row", len(totals)) as at, ExitStack() as stack:
            lane = LANE if self._in_lanes else stack.enter_context(builder.loop("lane", length))
            self._finish(self._contraction.epilogue, tile[at * count + lane], point, at, lane)

    def _unrolled(self, totals: Sequence[Expr], point: Point, spare: int) -> None:
        """Loads that are the same for every row, such as a bias, are done once if there is room."""
        contraction, shared = self._contraction, dict[Expr, Expr]()
        for found in loads_in(contraction.epilogue):
            is_common = len(totals) > 1 and contraction.width.variable not in found.variables
            if is_common and found.dtype is not BOOL:  # a mask is cheaper to make than to keep
                element = self._at(found, point, 0, LANE)
                spare -= ceil(found.dtype.bits / self._lanes.dtype.bits) if element.varying else 0
                if spare >= 0:
                    shared[found] = self._builder.let("shared", element)
        value = replace_loads(contraction.epilogue, lambda found: shared.get(found, found))
        for row, total in enumerate(totals):
            self._finish(value, total, point, row, LANE)

    def _finish(self, value: Expr, total: Expr, point: Point, row: Dim, lane: Expr) -> None:
        value = substitute(self._at(value, point, row, lane), {self._result: total})
        self._builder.assign(self._at(self._contraction.place, point, row, lane), value)

    def _at(self, template: Expr, point: Point, row: Dim, lane: Expr) -> Expr:
        across, along = self._contraction.width.variable, self._contraction.columns.variable
        return substitute(
            template, {**point, across: point[across] + row, along: point[along] + lane}
        )
