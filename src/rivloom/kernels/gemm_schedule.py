"""Schedules for the GEMM kernel: all that are legal, and the few that compete for the default."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, gcd, inf, lcm

from rivloom.expr import Expr, cast, greatest, loads_in, var, vector_var
from rivloom.graph.ops import MOST_PARTIAL_TERMS
from rivloom.kernels.caches import balanced, transfer_cycles
from rivloom.kernels.choices import Menu, sizes_up_to
from rivloom.kernels.contraction import Contraction
from rivloom.kernels.estimate import Estimate
from rivloom.kernels.gemm_blocks import (
    NO_PREFETCH,
    PREFETCH_ALL,
    PREFETCH_ROWS,
    GemmSchedule,
    blocked_extent,
    may_be_short,
    tiles_in_block,
)
from rivloom.kernels.gemm_walk import Walk
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.lanes import Lanes, lanes_for
from rivloom.kernels.prefetch import line_bytes
from rivloom.kernels.sliding import Run, tile_count, tile_runs
from rivloom.kernels.tiles import MAX_RUNS, Epilogue, factor_type, multiply_add, sum_type
from rivloom.kernels.unpacking import steps_in_a_word
from rivloom.targets import Target
from rivloom.targets.timing import timing_of

_TILES_THAT_HIDE_A_MISS = 100
"""Where this many tiles read a block of weights, it matters little that the first must wait."""
_UNROLLS, _PANEL_BLOCKS = (1, 2, 4, 8, 16), (2, 4, 8)
_MOST_UNROLLED_STEPS, _SHALLOWEST_BLOCK = 24, 32
_FEW_STEPS, _MANY_STEPS = 4, 16
"""For each iteration, where its overhead hides behind the arithmetic and where it does not."""
_DEEP, _TALL = 96, 24
"""A single product of this depth and these rows has iterations enough to spread its prefetches
over, even with twice the few steps in each."""
_WAITS = 0.5
"""How often an iteration waits for its arithmetic. The default is chosen as if every step did,
since in a whole model the narrow tiles that this concerns have no slack to hide their misses."""
_MOST_ROWS = {True: 8, False: 14}
"""With vectors and without. More would save few loads, and need more pointers and cache sets."""
_FEW_ROWS = 64
"""With no more, the next block of weights arrives so soon that the first cache must hold both."""
_DECODED_BYTES = 1 << 13
"""For a block of decoded weights, where no cache decides."""
_DECODING_STEPS = 10
"""Roughly what decoding a vector of weights takes, counted in multiply-adds."""
_SPILLING = 4
"""How much longer an epilogue takes if its values do not fit the registers."""
_CACHE_SHARE = 0.6
"""How much of a cache the block that should stay in it may fill."""
_PRICE_OF_A_RUN = 0.01
"""The share of the cycles that another copy of the tile's code must save."""
_EXPOSED = 0.2
"""The share of a transfer that stays exposed even where there is arithmetic enough to hide it."""


def gemm_widths(builder: KernelBuilder, contraction: Contraction) -> list[Lanes]:
    """None if the target cannot multiply and accumulate this type."""
    sums, step = partial(sum_type, contraction), partial(_step, contraction)
    widths = lanes_for(builder, sums, step, contraction.columns.stop)
    # Partial sums in wider vectors could not be widened.
    most = max(builder.vector_widths(contraction.accumulator.bits), default=0)
    return [lanes for lanes in widths if not lanes.in_vectors or lanes.count <= most]


def choose_gemm_schedule(
    contraction: Contraction, widths: list[Lanes], copies_rows: bool
) -> tuple[GemmSchedule, Lanes] | None:
    """None if no tile fits the registers."""
    models = {(w.count, int(w.in_vectors)): _Model(contraction, w, copies_rows) for w in widths}
    candidates = [(model, each) for model in models.values() for each in model.schedules()]
    if packing := widths[0].builder.problem.chooser.packing:
        alike = [(model, model.packed_in(each, *packing)) for model, each in candidates]
        candidates = [(model, each) for model, each in alike if each] or candidates
    cycles = {each: model.cycles(each) for model, each in candidates}
    default = min(cycles, key=cycles.__getitem__, default=None)
    if default is None or cycles[default] == inf:
        return None
    menu = Menu(
        "gemm",
        default,
        lambda: (each for model in models.values() for each in model.options()),
        lambda each: models[each.lanes, each.in_vectors].estimate(each),
        options_like=lambda like: (
            each
            for key, model in models.items()
            if key[0] == like.lanes
            for each in model.options(like)
        ),
    )
    schedule = widths[0].builder.decide(menu)
    return schedule, models[schedule.lanes, schedule.in_vectors].lanes


def _step(contraction: Contraction, lanes: Lanes) -> Expr:
    dtype, total = factor_type(contraction, lanes), vector_var("c", lanes.dtype)
    return multiply_add(contraction, var("a", dtype), vector_var("b", dtype), total)


def _scalar_load_latency(target: Target) -> int:
    """Taken from the description, since a subset may have other loads than this one."""
    described = target.instruction_set.description.instructions
    return timing_of(target, next(i for i in described if i.mnemonic == "lw"), None).latency


class _Model:
    """Cycles for one group, at one vector width."""

    def __init__(self, contraction: Contraction, lanes: Lanes, copies_rows: bool) -> None:
        self._builder, self._contraction, self._lanes = lanes.builder, contraction, lanes.count
        self.lanes, self._copies_rows = lanes, copies_rows
        assert contraction.right is not None
        self._is_coded = bool(contraction.weights and contraction.weights.encoding)
        stored = (contraction.right if self._is_coded else loads_in(contraction.right)[0]).dtype
        self._size, self._sum_size = stored.bits // 8, contraction.accumulator.bits // 8
        self._walk = Walk(
            self._builder.target, contraction, self._size, copies_rows, self._builder.repeats
        )
        self._may_be_short = may_be_short(contraction) and lanes.in_vectors
        self._is_partial = lanes.dtype is not contraction.accumulator
        self._groups, self._instructions = lanes.capacity, lanes.instructions
        self._in_vectors = lanes.in_vectors
        self._depth = greatest(contraction.depth.stop)
        self._panels = ceil(greatest(contraction.columns.stop) / lanes.count)
        self._lines = contraction.line_count
        self._caches = lanes.builder.caches()
        self._fma = lanes.timing(step := _step(contraction, lanes))
        if contraction.dot and contraction.dot.left.bits == 1:  # it is several instructions
            self._fma = replace(self._fma, occupancy=lanes.cost(step) / 2, latency=1)
        self._row_cycles, core = self._fma.occupancy, self._builder.target.core
        if core.issue_width == 1 and lanes.in_vectors:
            # The next row's scalar load may not finish before this product, and then takes a slot.
            waiting = self._fma.latency - _scalar_load_latency(self._builder.target)
            self._row_cycles = max(self._row_cycles, waiting + 1)
        narrow = vector_var("w", stored)
        self._widening = (
            lanes.cost(cast(narrow, factor_type(contraction, lanes))) * lanes.in_vectors
        )
        self._store = lanes.store_timing()
        self._load = lanes.load_timing("weights" if contraction.weights else "data", stored)
        count = lanes.count * lanes.dtype.bits // contraction.accumulator.bits
        wide = replace(lanes, dtype=contraction.accumulator, count=count)
        epilogue = Epilogue(contraction, wide)
        spills = (
            epilogue.in_lanes and lanes.in_vectors and wide.capacity <= 4 and epilogue.spare < 0
        )
        self._epilogue = epilogue.cycles * lanes.count / count * (_SPILLING if spills else 1)

    def schedules(self) -> Iterator[GemmSchedule]:
        unroll = self._unroll()
        outputs = greatest(self._contraction.width.outputs)
        most = min(self._groups - 1, _MOST_ROWS[self._in_vectors], outputs)
        heights = range(most, (most - 1) // 2, -1)
        # Rows that are left over go one at a time, and users' sizes are often round.
        for rows in [1 << most.bit_length() - 1] if self._may_be_short and most else heights:
            if len(tile_runs(self._contraction.width, rows)) <= MAX_RUNS:
                for depth_block in self._depth_blocks(unroll):
                    for row_block in self._row_blocks(rows):
                        yield self._plain(rows, unroll, depth_block, row_block)

    def packed_in(self, own: GemmSchedule, lanes: int, block: int) -> GemmSchedule | None:
        """With its weights in the order that such blocks give, if its panels are as wide."""
        if own.lanes != lanes:
            return None
        are_even = self._depth % own.depth_block == self._depth % block == 0
        if are_even and self._contraction.taps == 1:
            return own
        if self._is_partial and block * self._contraction.taps > MOST_PARTIAL_TERMS:
            return None
        unroll = gcd(own.unroll, block) if block < self._depth else own.unroll
        return own._replace(unroll=unroll, depth_block=block)

    def _plain(self, rows: int, unroll: int, depth_block: int, row_block: int) -> GemmSchedule:
        is_shared = tiles_in_block(self._contraction, rows, row_block) >= _TILES_THAT_HIDE_A_MISS
        is_shared &= not self._may_be_short
        prefetch = PREFETCH_ROWS if is_shared and self._contraction.weights else PREFETCH_ALL
        if not (line_bytes(self._builder) and self._in_vectors):
            prefetch = NO_PREFETCH
        sizes = self._lanes, rows, unroll, depth_block, row_block
        return GemmSchedule(*sizes, prefetch=prefetch, in_vectors=int(self._in_vectors))

    def options(self, like: GemmSchedule | None = None) -> Iterator[GemmSchedule]:
        """All, or those with the same register tile as `like`."""
        contraction, width = self._contraction, self._contraction.width
        most = min(self._groups - 1, max(_MOST_ROWS.values()), greatest(width.outputs))
        heights = [n for n in range(1, most + 1) if len(tile_runs(width, n)) <= MAX_RUNS]
        longest = min(max(_MOST_UNROLLED_STEPS // width.window.size, 1), self._depth)
        unrolls = {self._unroll(), *(n for n in _UNROLLS if n <= longest)}
        prefetches = range(3) if line_bytes(self._builder) and self._in_vectors else [NO_PREFETCH]
        for rows, unroll in product(heights, sorted(unrolls)):
            if like is None or (rows, unroll) == (like.rows, like.unroll):
                extent = blocked_extent(contraction, rows)[1]
                others = sizes_up_to(extent) if self._builder.target.caches else ()
                depths, in_vectors = self._all_depth_blocks(unroll), int(self._in_vectors)
                for row_block in sorted({*self._row_blocks(rows), *others}):
                    blocks = self._blockings(rows, depths, row_block, row_block < extent)
                    for sizes, prefetch in product(blocks, prefetches):
                        yield GemmSchedule(self._lanes, rows, unroll, *sizes, prefetch, in_vectors)

    def _all_depth_blocks(self, unroll: int) -> list[int]:
        contraction, limit = self._contraction, self._builder.scratch_limit
        multiple = lcm(unroll, steps_in_a_word(contraction.weights, contraction.bundle))
        most = MOST_PARTIAL_TERMS // contraction.taps if self._is_partial else self._depth
        if self._is_coded or contraction.weights is None:  # a block may need scratch memory
            most = min(most, limit // (contraction.taps * self._lanes * self._size))
        sizes = sizes_up_to(self._depth, multiple, _SHALLOWEST_BLOCK // contraction.taps)
        return sorted({*self._depth_blocks(unroll), *(size for size in sizes if size <= most)})

    def _blockings(
        self, rows: int, depths: list[int], row_block: int, is_tall: bool
    ) -> Iterator[tuple[int, int, int, int]]:
        """The blocks and loop orders that differ in effect, and whose scratch memory has room."""
        room = self._builder.scratch_limit / (
            tiles_in_block(self._contraction, rows, row_block) * rows
        )
        if self._copies_rows and self._depth * self._size > room:
            return
        has_caches = bool(self._builder.target.caches)
        counts = {min(n, self._panels) for n in _PANEL_BLOCKS if has_caches} | {1}
        for depth, panels in product(depths, sorted(counts)):
            is_deep = depth < self._depth
            if is_deep and panels * self._lanes * self._sum_size > room:
                continue
            if panels == 1 or is_deep:
                yield depth, row_block, panels, 0
            if 1 < panels < self._panels and is_tall and not self._copies_rows:
                yield depth, row_block, panels, 1

    def _unroll(self) -> int:
        taps, depth = self._contraction.width.window.size, self._contraction.depth.stop
        is_hidden = self._in_vectors and self._builder.target.core.issue_width > 1
        is_single = all(greatest(group.stop) == 1 for group in self._contraction.groups)
        rows = self._lines * greatest(self._contraction.width.outputs)
        few = _FEW_STEPS * (2 if is_single and self._depth >= _DEEP and rows >= _TALL else 1)
        steps = few if is_hidden else _MANY_STEPS // self._instructions
        if isinstance(depth, int) and depth <= 3:
            return depth
        # Two vectors of weights take turns, so the steps should be even in number.
        least = 2 if self._in_vectors and taps == 3 else 1
        return 1 << max(steps // taps, least).bit_length() - 1

    def _depth_blocks(self, unroll: int) -> set[int]:
        """The whole depth, and what fits in each cache: in whole lines of the input if it can."""
        contraction, blocks = self._contraction, {self._depth}
        unroll = lcm(unroll, steps_in_a_word(contraction.weights, contraction.bundle))
        per_element = contraction.taps * self._lanes * self._size
        is_brief = self._lines * greatest(contraction.width.outputs) <= _FEW_ROWS
        is_brief |= self._may_be_short
        rooms = [
            (cache.size // parts, cache.line or 1)
            for cache, parts in zip(self._caches, (4 if is_brief else 2, 2), strict=False)
        ]
        most = self._depth
        if self._is_coded:  # a block is decoded into scratch memory
            rooms = rooms[:1] or [(_DECODED_BYTES, 1)]
            most = max(rooms[0][0] // per_element, unroll)
        if self._is_partial:
            most = min(most, max(MOST_PARTIAL_TERMS // contraction.taps, 1))
            rooms.append((most * per_element, rooms[0][1] if rooms else 1))
        for room, line in rooms:
            fitting, whole_lines = room // per_element, lcm(unroll, line // self._size or 1)
            for multiple in (whole_lines, unroll) if fitting < whole_lines else (whole_lines,):
                sizes = range(fitting // multiple * multiple, fitting // 2, -multiple)
                divisor = next((size for size in sizes if self._depth % size == 0), None)
                blocks.add(divisor or balanced(self._depth, fitting, multiple))
        return {size for size in blocks if size <= most}

    def _row_blocks(self, rows: int) -> set[int]:
        extent = blocked_extent(self._contraction, rows)[1]
        fitting = (
            int(c.size * _CACHE_SHARE / self._bytes_per_unit(rows)) for c in self._caches[1:]
        )
        return {extent, *(balanced(extent, count) for count in fitting)}

    def _bytes_per_unit(self, rows: int) -> int:
        """The input, the partial sums and the output that one line or tile adds to a row block."""
        contraction = self._contraction
        inputs = rows * min(contraction.width.window.stride, contraction.width.window.size)
        if blocked_extent(contraction, rows)[0]:
            window, rows = contraction.lines[-1].window, greatest(contraction.width.outputs)
            inputs = greatest(contraction.width.inputs) * min(window.stride, window.size)
        return inputs * self._depth * self._size + 2 * rows * self._lanes * self._sum_size

    def cycles(self, schedule: GemmSchedule) -> float:
        runs, work = tile_runs(self._contraction.width, schedule.rows), self._work(schedule, 1)
        in_turn, at_once = transfer_cycles(self._builder.target, list(self._traffic(schedule)))
        cycles = work + _EXPOSED * in_turn + (1 - _EXPOSED) * max(at_once - work, 0)
        return cycles * (1 + _PRICE_OF_A_RUN * len(runs))

    def _work(self, schedule: GemmSchedule, waits: float) -> float:
        """`waits` is the share of the steps that wait for the arithmetic before them."""
        runs = tile_runs(self._contraction.width, schedule.rows)
        if self._may_be_short:  # at a round size, no rows are left over
            runs = tuple(run for run in runs if run.rows == schedule.rows)
        line = sum(greatest(run.count) * self._tile_cycles(run, schedule, waits) for run in runs)
        work = self._panels * self._lines * line
        if self._is_coded:
            by_lines, extent = blocked_extent(self._contraction, schedule.rows)
            passes = ceil(extent / schedule.row_block) * self._lines // (extent if by_lines else 1)
            vectors = passes * self._panels * self._contraction.taps * self._depth
            work += vectors * _DECODING_STEPS * self._fma.occupancy
        return work

    def estimate(self, schedule: GemmSchedule) -> Estimate:
        steps = schedule.unroll * self._contraction.width.window.size
        return self._walk.estimate(schedule, self._work(schedule, _WAITS / steps))

    def _tile_cycles(self, run: Run, schedule: GemmSchedule, waits: float) -> float:
        arithmetic, load, contraction = self._fma, self._load, self._contraction
        instructions = (run.rows + 1) * (self._instructions + 1)
        issue = instructions / self._builder.target.core.issue_width
        step = max(run.rows * self._row_cycles, load.occupancy, arithmetic.latency, issue)
        # Results are written in order, so stepping a pointer waits for the arithmetic before it.
        wait = max(0, arithmetic.latency - 1 - arithmetic.occupancy)
        step += waits * (wait * (1 + run.rows / 5) if arithmetic.occupancy < 4 else wait / 2)
        step += self._widening
        if self._groups - run.rows < 2:  # no register to load the next weights into meanwhile
            step += max(0, load.latency - arithmetic.occupancy) + 2 * self._widening
        steps = contraction.taps * self._depth
        iterations = steps / (schedule.unroll * contraction.width.window.size)
        blocks = ceil(self._depth / schedule.depth_block)
        ends = blocks * load.occupancy + (blocks - 1) * self._store.occupancy + self._epilogue
        ends += blocks * self._is_partial * 3 * (load.occupancy + self._store.occupancy)
        starts = blocks * contraction.taps // contraction.width.window.size
        is_pipelined = self._in_vectors and self._groups - run.rows > 1
        restart = 2 if is_pipelined else load.latency + 2
        return steps * step + iterations * restart + run.rows * ends + starts * 20

    def _traffic(self, schedule: GemmSchedule) -> Iterator[float]:
        """The bytes to bring into each cache, of what does not stay there between its uses."""
        contraction = self._contraction
        by_lines, extent = blocked_extent(contraction, schedule.rows)
        units = extent * (self._lines // extent if by_lines else self._lines)
        tiles = self._lines * tile_count(contraction.width, schedule.rows)
        block = contraction.taps * schedule.depth_block * self._lanes * self._size
        weights = self._panels * contraction.taps * self._depth * self._lanes * self._size
        inputs = units * self._bytes_per_unit(schedule.rows)
        spills = ceil(self._depth / schedule.depth_block) - 1
        sums = 2 * spills * self._panels * tiles * schedule.rows * self._lanes * self._sum_size
        for cache in self._caches:
            room = cache.size * _CACHE_SHARE
            passes = tiles if block > room else units / schedule.row_block if weights > room else 1
            rows_stay = schedule.row_block * self._bytes_per_unit(schedule.rows) <= room
            # A block that takes only part of each line of its input fetches all of it.
            wasted = (
                max((cache.line or 1) / (schedule.depth_block * self._size), 1) if spills else 1
            )
            yield weights * passes + (
                inputs if rows_stay else inputs * wasted * self._panels + sums
            )
