"""What the register-tiled kernels share: loops over lines and taps, and the end of a tile."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import ceil, inf

from rivloom.expr import (
    LANE,
    Dim,
    DType,
    Expr,
    as_dim,
    cast,
    ceildiv,
    fma,
    greatest,
    linear_in,
    loads_in,
    minimum,
    substitute,
    vector_var,
)
from rivloom.expr.build import replace_loads
from rivloom.expr.dtypes import BF16, BOOL, F16, I8, I16, I32, U8
from rivloom.expr.formats import code_type
from rivloom.graph.fused import anchor_result
from rivloom.graph.passes.place_widenings import is_widening
from rivloom.kernels.arithmetic import Arithmetic
from rivloom.kernels.contraction import Contraction, Point
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.prefetch import line_bytes
from rivloom.kernels.pressure import vector_values
from rivloom.kernels.sliding import Slide, valid_taps

MAX_RUNS = 8
"""Each run of tiles is a copy of the inner loop."""
_MAX_UNROLLED_TAPS = 32

_LONGEST_UNROLLED_EPILOGUE = 10
_MOST_BORDER_OUTPUTS = 1 << 13
"""Each tile at a border is worked out by itself, for every schedule that is considered."""
_FEW_STEPS = 128
"""After more than these, a tile can afford to wait for the lines that it stores to."""
_FIT_IN_HALVES = (I8, U8, I16)
_HALVES = (F16, BF16)
_ROW_CYCLES = 8
"""Roughly what a row of stored sums costs besides its own work."""

Row = tuple[Point, Callable[[Dim], Expr]]
"""The position of a row of outputs, and its sum at each column of the panel."""


def is_tileable(builder: KernelBuilder, contraction: Contraction) -> bool:
    """Whether the taps along the width can be unrolled, and the operands at most need widening."""
    total, types = contraction.accumulator, [x.element.dtype for x in builder.problem.op.operands]
    fit = all(t is total or t in (_FIT_IN_HALVES if total is I32 else _HALVES) for t in types)
    window = contraction.width.window
    at_borders = (window.before + window.after) // window.stride
    is_small = window.size <= _MAX_UNROLLED_TAPS and at_borders <= _MOST_BORDER_OUTPUTS
    return is_small and (fit or contraction.dot is not None)


def sum_type(contraction: Contraction, in_vectors: bool) -> DType:
    """The type in which registers hold the sums."""
    return (in_vectors and contraction.partial_sums) or contraction.accumulator


def factor_type(contraction: Contraction, lanes: Lanes) -> DType:
    """The type in which registers hold the operands. Vector units multiply halves into words."""
    left, right = contraction.left, contraction.right
    if right is None or _takes_bits(contraction):
        return contraction.accumulator if right is None else code_type(left.dtype)
    if not lanes.in_vectors:
        return contraction.accumulator
    if contraction.accumulator is I32 and {left.dtype, right.dtype} <= {*_FIT_IN_HALVES}:
        return I16
    is_half = left.dtype is right.dtype and left.dtype in _HALVES
    widens = is_half and left.dtype in Arithmetic(lanes.builder.selector).halves
    return left.dtype if widens else contraction.accumulator


def _takes_bits(contraction: Contraction) -> bool:
    """Whether the operands are words or codes, and not numbers."""
    dot = contraction.dot
    return dot is not None and (contraction.bundle > 1 or dot.left.bits == 1 or dot.left.is_float)


def as_factor(element: Expr, dtype: DType) -> Expr:
    """An operand in `dtype`. A widening goes there in one step, and not by way of its own type."""
    if element.dtype is dtype or not is_widening(element):
        return cast(element, dtype)
    if element.op == "cast":
        is_exact = element.dtype.is_signed or not element.args[0].dtype.is_signed
        return cast(element.args[0] if is_exact else element, dtype)
    (low, high), (least_zero, most_zero) = (arg.interval for arg in element.args)
    if element.dtype.limits[0] <= low - most_zero and high - least_zero <= element.dtype.limits[1]:
        return as_factor(element.args[0], dtype) - as_factor(element.args[1], dtype)
    return cast(element, dtype)


def multiply_add(contraction: Contraction, a: Expr, b: Expr, total: Expr) -> Expr:
    if (dot := contraction.dot) and _takes_bits(contraction):
        is_whole = contraction.bundle == dot.depth and not dot.side
        return dot.add_words(total, a, b) if is_whole else dot.add_product(total, a, b)
    return fma(cast(a, total.dtype), cast(b, total.dtype), total)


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
        self.in_lanes = self.cycles < inf and (place.varying or not lanes.in_vectors)
        if not self.in_lanes:
            one = self._builder.selector.cost(contraction.epilogue, into=contraction.place)
            self.cycles = 2 * lanes.count * one
        short = self.in_lanes and len(vector_values(value)) <= _LONGEST_UNROLLED_EPILOGUE
        self._needed = lanes.temporaries(value) if self.in_lanes else lanes.capacity
        self._temporaries = self._needed if short else lanes.capacity

    def emit(self, totals: Sequence[Expr], point: Point, length: Dim) -> None:
        """`point` is the output's position for the first row and the first lane."""
        builder, count = self._builder, self._lanes.count
        moving = {self._contraction.width.variable} if len(totals) > 1 else None
        if (spare := self._lanes.capacity - len(totals) - self._temporaries) >= 0:
            value = self._sharing_loads(point, moving, spare)
            for row, total in enumerate(totals):
                self._finish(value, total, point, row, LANE)
            return
        tile = builder.scratch("tile", self._lanes.dtype, self._lanes.capacity * count)
        for row, total in enumerate(totals):
            builder.assign(tile[row * count + LANE], total)
        value = self._sharing_loads(point, moving, self.spare)
        with builder.loop("row", len(totals)) as at, ExitStack() as stack:
            lane = LANE if self.in_lanes else stack.enter_context(builder.loop("lane", length))
            self._finish(value, tile[at * count + lane], point, at, lane)

    @property
    def spare(self) -> int:
        """The groups of registers that are left while it finishes a row from memory. Two more
        stay free, for that row and for what the estimate misses."""
        return self._lanes.capacity - self._needed - 2 if self._lanes.in_vectors else -1

    def emit_rows(self, point: Point, rows: Iterable[Row], first: Dim) -> None:
        """For sums in memory, from the column `first` of their panel on."""
        along, slides = self._contraction.columns.variable, self._contraction.slides
        moving = {slide.variable for slide in slides}
        value = self._sharing_loads({**point, along: point[along] + first}, moving, self.spare)
        for at, total in rows:
            self._finish(value, total(first + LANE), at, 0, first + LANE)

    def row_inputs(self, point: Point, row: Dim) -> list[Expr]:
        """What it fetches for that row and not for the others: a residual, say, and the lines of
        the output if it fills them only in part."""
        contraction, across = self._contraction, self._contraction.width.variable
        own = [each for each in loads_in(contraction.epilogue) if across in each.variables]
        is_brief = contraction.taps * greatest(contraction.depth.stop) <= _FEW_STEPS
        if is_brief and (pitch := linear_in(contraction.place.args[0], across)) is not None:
            size, elements = contraction.place.dtype.bits // 8, greatest(pitch[0])
            if elements > self._lanes.count and elements * size % line_bytes(self._builder):
                own.append(contraction.place)
        return [self._at(each, point, row, LANE) for each in own]

    def _sharing_loads(self, point: Point, moving: set[Expr] | None, spare: int) -> Expr:
        """Loads that are the same for every row, such as a bias, are done once if there is room."""
        contraction, shared = self._contraction, dict[Expr, Expr]()
        for found in loads_in(contraction.epilogue):
            is_common = moving is not None and moving.isdisjoint(found.variables)
            if is_common and found.dtype is not BOOL:  # a mask is cheaper to make than to keep
                element = self._at(found, point, 0, LANE)
                spare -= ceil(found.dtype.bits / self._lanes.dtype.bits) if element.varying else 0
                if spare >= 0:
                    shared[found] = self._builder.let("shared", element)
        return replace_loads(contraction.epilogue, lambda found: shared.get(found, found))

    def _finish(self, value: Expr, total: Expr, point: Point, row: Dim, lane: Expr) -> None:
        value = substitute(self._at(value, point, row, lane), {self._result: total})
        self._builder.assign(self._at(self._contraction.place, point, row, lane), value)

    def _at(self, template: Expr, point: Point, row: Dim, lane: Expr) -> Expr:
        across, along = self._contraction.width.variable, self._contraction.columns.variable
        moved = {across: point.get(across, 0) + row, along: point[along] + lane}
        return substitute(template, {**point, **moved})


def finish_stored_rows(
    builder: KernelBuilder,
    contraction: Contraction,
    point: Point,
    length: Dim,
    rows: Callable[[], Iterable[Row]],
) -> None:
    """The epilogue of sums that lie in memory, at whatever width suits it. `rows` opens loops."""
    dtype, widths = contraction.accumulator, builder.vector_widths(contraction.accumulator.bits)

    def cycles(lanes: Lanes) -> float:
        epilogue = Epilogue(contraction, lanes)
        fits = epilogue.in_lanes and epilogue.spare >= 0
        return (
            ceil(greatest(length) / lanes.count) * (epilogue.cycles + _ROW_CYCLES) if fits else inf
        )

    costs = {(each := Lanes(builder, dtype, count, True)): cycles(each) for count in widths[:3]}
    lanes = min(costs, key=costs.__getitem__)
    if costs[lanes] == inf:
        lanes = Lanes(builder, dtype, 1, in_vectors=False)
    with builder.loop("strip", ceildiv(length, lanes.count)) as strip:
        first = strip * lanes.count
        with lanes.region(minimum(length - first, lanes.count)):
            Epilogue(contraction, lanes).emit_rows(point, rows(), first)
