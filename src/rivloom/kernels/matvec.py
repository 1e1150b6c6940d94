"""One row times constant weights. Each weight is used once, so they stream past in the order in
which they lie, and coded ones are decoded in registers.

    for each panel of columns           packed as a GEMM would pack it
      for each run of the depth         whose weights share their scales
        for each word of codes          its sums are scaled once, at the end of the run

Weights that are also a table of embeddings stay as the table has them. Then the depth lies in the
lanes, and each column ends in a fold.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from math import gcd, inf
from typing import NamedTuple

from rivloom.backend.selector import Selector
from rivloom.expr import (
    LANE,
    Dim,
    Expr,
    as_dim,
    as_index,
    cast,
    const,
    fma,
    fold,
    greatest,
    minimum,
    substitute,
    vector_var,
    walk,
)
from rivloom.expr.dtypes import F32, I8, integer
from rivloom.kernels.blocks import blocks_of
from rivloom.kernels.caches import transfer_cycles
from rivloom.kernels.choices import Menu
from rivloom.kernels.constants import Weights
from rivloom.kernels.contraction import Contraction, contraction_of, substituted
from rivloom.kernels.estimate import Estimate
from rivloom.kernels.kernel import KernelBuilder, Packed, Problem, Solution
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.matvec_weights import Panel, Product, Weight, weight_of
from rivloom.kernels.prefetch import LINES_AHEAD, line_bytes, prefetch
from rivloom.kernels.tiles import Epilogue, panel_length
from rivloom.kernels.unpacking import as_vectors, steady_parts, steps_in_a_word
from rivloom.loops.ir import Buffer

_SUM_REGISTERS = 8
_ROW_AHEAD = 64
"""In elements. The weights push the row out of the first cache between two panels."""
_ITERATION_BYTES = 256
"""Of weights. Only a few lines can be on their way, so they are asked for a few at a time."""
_DISTANCES = (8, 16, 32, 64)


class Schedule(NamedTuple):
    lanes: int
    """Columns in a panel."""
    depth_block: int
    """A panel's depth is filled up to a multiple of this."""
    prefetch: int
    """How many lines ahead."""


def matvec_kernel(problem: Problem, selector: Selector) -> Solution | None:
    builder = KernelBuilder(problem, selector)
    contraction, widths = contraction_of(builder), builder.vector_widths(F32.bits)
    if contraction is None or (weights := contraction.weights) is None or not widths:
        return None
    if not _is_one_row(contraction) or not (weights.encoding or line_bytes(builder)):
        return None
    origin = {group.variable: 0 for group in contraction.groups}
    origin |= {each: 0 for slide in contraction.slides for each in (slide.variable, slide.tap)}
    contraction = substituted(contraction, origin)
    count = next((n for n in widths if n >= greatest(contraction.columns.stop)), widths[2])
    lanes = Lanes(builder, F32, min(count, widths[2]), in_vectors=True)
    matvec = _Matvec(contraction, weights, lanes, weight_of(contraction, weights, lanes))
    if not matvec.is_possible():
        return None
    if problem.weights_are_a_table and matvec.suits_a_table():
        matvec.emit_by_columns()
        return Solution(problem.kind, "one row, the weights as their table", (builder.kernel(),))
    if (schedule := matvec.choose_schedule()) is None:
        return None
    matvec.emit_by_panels(schedule)
    text = f"one row, {schedule.lanes} columns at a time"
    return Solution(problem.kind, text, (builder.kernel(),))


def _is_one_row(contraction: Contraction) -> bool:
    sizes = [group.stop for group in contraction.groups]
    sizes += [n for s in contraction.slides for n in (s.outputs, s.inputs, s.window.span)]
    sizes += [1 + slide.window.before for slide in contraction.slides]
    is_float = contraction.accumulator is F32 and contraction.dot is None
    return is_float and not contraction.is_channelwise and all(size == 1 for size in sizes)


@dataclass(frozen=True)
class _Matvec:
    contraction: Contraction
    weights: Weights
    lanes: Lanes
    weight: Weight

    @property
    def _builder(self) -> KernelBuilder:
        return self.lanes.builder

    @property
    def _depth(self) -> int:
        return greatest(self.contraction.depth.stop)

    @property
    def _run(self) -> int:
        """The steps of the depth that share their parameters."""
        return (self.weights.encoding and self.weights.encoding.period) or self._depth

    @property
    def _fields(self) -> int:
        return steps_in_a_word(self.weights, 1)

    def _left(self, k: Dim) -> Expr:
        return substitute(self.contraction.left, {self.contraction.depth.variable: k})

    def _step(self, left: Expr) -> Expr:
        """A typical one."""
        weight = cast(as_vectors(self.weight.factor), F32)
        return fma(cast(left, F32), weight, vector_var("sum", F32))

    def is_possible(self) -> bool:
        weight, lanes = self.weight, self.lanes
        if self._depth % self._run or self._run % self._fields or not self._depth:
            return False
        loaded = [weight.stored.dtype]
        if encoding := self.weights.encoding:
            word = integer(max(self._fields * encoding.bits, 8))
            loaded = [word, *(each.variable.dtype for each in encoding.parameters)]
        work = [self._step(self._left(0))]
        work += [] if weight.scale is None else [as_vectors(weight.scale)]
        work += [replace(lanes, dtype=dtype).element for dtype in loaded]
        is_narrow = all(part.dtype.bits <= F32.bits for part in walk(as_vectors(weight.factor)))
        in_lanes = Epilogue(self.contraction, lanes).in_lanes
        return is_narrow and in_lanes and all(lanes.cost(each) < inf for each in work)

    def choose_schedule(self) -> Schedule | None:
        """None if the weights are packed already, in panels too wide for the registers."""
        builder, lanes = self._builder, self.lanes
        ahead = LINES_AHEAD if line_bytes(builder) else 0
        columns = greatest(self.contraction.columns.stop)
        is_wide = self.weights.encoding is not None and columns > lanes.count
        default = Schedule(lanes.count * (1 + is_wide), self._depth, ahead)
        if packing := builder.problem.chooser.packing:
            default = Schedule(*packing, ahead)
        sums = builder.selector.group_size(F32, lanes.count) * -(-default.lanes // lanes.count)
        is_whole = default.depth_block % self._fields == 0 or default.depth_block == self._depth
        if sums > _SUM_REGISTERS or default.lanes.bit_count() != 1 or not is_whole:
            return None
        options = [default._replace(prefetch=n) for n in _DISTANCES if ahead]
        bits = self.weight.bits or self.weights.dtype.bits
        moved = [columns * self._depth * bits / 8] * len(builder.target.caches)
        estimate = Estimate(max(transfer_cycles(builder.target, moved)[1], 1))
        return builder.decide(Menu("matvec", default, lambda: options, lambda _: estimate))

    def emit_by_panels(self, schedule: Schedule) -> None:
        builder, contraction = self._builder, self.contraction
        lanes = replace(self.lanes, count=min(self.lanes.count, schedule.lanes))
        blocks = blocks_of(contraction, schedule.lanes, schedule.depth_block, 1)
        strips = range(0, schedule.lanes, lanes.count)
        with builder.loop("panel", blocks.panels) as panel:
            with lanes.region(lanes.count):
                totals = self._emit_panel(
                    Panel(builder, contraction, blocks, panel), strips, schedule.prefetch
                )
            for start, total in zip(strips, totals, strict=True):
                left_over = panel_length(contraction, panel, blocks.columns) - start
                length = as_dim(minimum(left_over, lanes.count))
                point = self._at({contraction.columns.variable: panel * blocks.columns + start})
                with builder.when(as_index(length) > 0), lanes.region(length):
                    Epilogue(contraction, lanes).emit([builder.let("total", total)], point, length)

    def _emit_panel(self, panel: Panel, strips: range, ahead: int) -> list[Expr]:
        """Gives each strip's totals. Those of scaled sums wait in memory, to spare registers."""
        builder, scale = self._builder, self.weight.scale
        factor, stored = self.weight.factor, self.weight.stored
        sums = [builder.mutable("sum", F32, vector=True) for _ in strips]
        totals = sums
        if scale is not None:
            waiting = builder.scratch("totals", F32, strips.stop)
            totals = [waiting[start + LANE] for start in strips]
        self._clear(totals)
        with builder.loop("run", self._depth // self._run) as run:
            self._clear([] if scale is None else sums)
            parameters = [panel.parameters(run * self._run, start) for start in strips]
            for later in panel.parameters((run + 1) * self._run, 0).values() if ahead else ():
                prefetch(builder, later, strips.stop)
            steady = [steady_parts(builder, factor, stored, each) for each in parameters]
            self._emit_run(panel, run, dict(zip(strips, sums, strict=True)), steady, ahead)
            if scale is not None:
                for total, each, values in zip(totals, sums, parameters, strict=True):
                    builder.assign(total, fma(each, substitute(scale, values), total))
        return totals

    def _clear(self, places: Sequence[Expr]) -> None:
        for place in places:
            self._builder.assign(place, const(0, F32))

    def _at(self, point: Mapping[Expr, Dim]) -> dict[Expr, Dim]:
        return {self.contraction.width.variable: 0, **point}

    def _emit_run(
        self,
        panel: Panel,
        run: Expr,
        sums: Mapping[int, Expr],
        steady: Sequence[Mapping[Expr, Expr]],
        ahead: int,
    ) -> None:
        """`sums` are by the first column of their strip."""
        builder, fields = self._builder, self._fields
        words = self._run // fields
        row_bits = panel.blocks.columns * panel.word(0, 0).dtype.bits
        unroll = gcd(words, max(_ITERATION_BYTES * 8 // row_bits, 1))
        with builder.loop("words", words // unroll) as group:
            first = run * words + group * unroll
            if ahead:
                _ask_ahead(builder, panel.word(first, 0), unroll * panel.blocks.columns, ahead)
                prefetch(builder, self._left(first * fields + _ROW_AHEAD))
            products = [
                Product(self._left(word * fields + n), panel.word(word, start), n, values, total)
                for word in (first + each for each in range(unroll))
                for n in range(fields)
                for (start, total), values in zip(sums.items(), steady, strict=True)
            ]
            self.weight.add_products(self.lanes, products)

    def suits_a_table(self) -> bool:
        """Each weight must be an element of its own, and each column have one scale."""
        encoding, columns = self.weights.encoding, greatest(self.contraction.columns.stop)
        is_plain = self.weight.factor.variables == {self.weight.stored} and self._run == self._depth
        step = self._step(self._left(LANE))
        folded = fold("add", const(0, F32), vector_var("sum", F32))
        has_instructions = is_plain and max(self.lanes.cost(step), self.lanes.cost(folded)) < inf
        fits = self._depth % self.lanes.count == 0 and columns % self.lanes.count == 0
        return has_instructions and fits and (encoding is None or encoding.bits == 8)

    def emit_by_columns(self) -> None:
        builder, contraction, lanes = self._builder, self.contraction, self.lanes
        weights, depth, columns = self.weights, self._depth, greatest(contraction.columns.stop)
        dtype = I8 if weights.encoding else weights.dtype
        pack = Packed(weights.position, lambda data: weights.dense(data).reshape(depth, columns).T)
        table = builder.packed(dtype, columns * depth, pack)
        sums = builder.scratch("sums", F32, lanes.count)
        blocks = blocks_of(contraction, lanes.count, depth, 1)
        with builder.loop("panel", blocks.panels) as panel, lanes.region(lanes.count):
            with builder.loop("column", lanes.count) as column:
                self._emit_column(table, (panel * lanes.count + column) * depth, sums[column])
            total = sums[LANE]
            if self.weight.scale is not None:
                total *= substitute(
                    self.weight.scale, Panel(builder, contraction, blocks, panel).parameters(0, 0)
                )
            point = self._at({contraction.columns.variable: panel * lanes.count})
            Epilogue(contraction, lanes).emit([builder.let("sum", total)], point, lanes.count)

    def _emit_column(self, table: Buffer, first: Expr, into: Expr) -> None:
        builder, count = self._builder, self.lanes.count
        totals = [builder.mutable("sum", F32, vector=True) for _ in range(2)]
        strips = self._depth // count
        most = _ITERATION_BYTES * 8 // (count * table.dtype.bits)
        unroll = max(n for n in range(1, max(most, 1) + 1) if strips % n == 0)
        self._clear(totals)
        with builder.loop("strips", strips // unroll) as group:
            start = group * unroll * count
            if line_bytes(builder):
                _ask_ahead(builder, table[first + start + LANE], unroll * count, LINES_AHEAD)
            ks = zip((start + at * count + LANE for at in range(unroll)), cycle(totals))
            self.weight.add_products(
                self.lanes, [Product(self._left(k), table[first + k], 0, {}, x) for k, x in ks]
            )
        builder.assign(into, fold("add", const(0, F32), totals[0] + totals[1]))


def _ask_ahead(builder: KernelBuilder, access: Expr, elements: int, lines: int) -> None:
    """For as many elements as an iteration reads."""
    later = access.args[0] + lines * line_bytes(builder) * 8 // access.dtype.bits
    prefetch(builder, access.value[later], elements)
