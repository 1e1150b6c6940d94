"""The tilings that fit an accelerator's memories, and an estimate of the cycles of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil, lcm, prod
from typing import NamedTuple

from rivloom.expr import greatest
from rivloom.kernels.choices import sizes_up_to
from rivloom.kernels.estimate import Estimate, Tiling
from rivloom.kernels.offload.layer import Layer
from rivloom.kernels.offload.plan import INPUT, NEITHER, WEIGHTS, Flow, Plan, Tiles
from rivloom.targets import Memory, Target
from rivloom.targets.accelerator import Accelerator
from rivloom.targets.model import Content

_MOST_SLOTS, _LONGEST_POOL_LINE = 128, 127
_SHARE_FOR_TILES = 0.5
"""Of a scratchpad that can also keep tensors from layer to layer."""
_ALIGNMENT_SLACK = 512
_CROWDED = 3
"""Two tiles of weights, and as much again as one for the input."""
_PRICE_OF_ROOM = 0.04
"""What taking the whole scratchpad is taken to cost, in tensors that then cannot stay there."""
_EXPOSED = 0.1
"""The share of the work of the less busy queues that stays unhidden."""
_STEP_INSTRUCTIONS, _TILE_INSTRUCTIONS, _START_INSTRUCTIONS = 110, 90, 150
_SQUARE_INSTRUCTIONS, _PIECE_INSTRUCTIONS, _RAGGED_INSTRUCTIONS = 24, 5, 15
"""For an accelerator that takes one square of the array at a time."""


class _Steps(NamedTuple):
    """Some steps of one unit, and what each loads."""

    times: int
    cycles: float
    moves: int
    """Instructions, if each takes a square of the array."""


@dataclass(frozen=True)
class Model:
    layer: Layer
    target: Target
    finishing: Callable[[int], float]
    """The cycles that the core takes for what is left of a result, in a tile of so many columns."""

    @property
    def engine(self) -> Accelerator:
        assert self.target.engine is not None
        return self.target.engine

    def plan(self, tiles: Tiles) -> Plan:
        return Plan(self.layer, tiles, self.engine)

    def default(self) -> Tiles | None:
        """Single buffers compete only where double ones would need parts of squares, or not fit."""
        is_crowded = self._depths[0] < min(self.engine.array, self.layer.depth.size)
        buffers = (1,) if self.engine.use == "plain" else (1, 2, 3) if is_crowded else (2, 3)
        candidates = [*self._candidates(buffers)] or self._candidates((1,))
        return min(candidates, key=self._merit, default=None)

    def _candidates(self, buffers: tuple[int, ...]) -> Iterator[Tiles]:
        """For the default: the result tiles that fill a fair share of the accumulator."""
        shapes = [
            each
            for each in self._result_shapes()
            if self._fits(Tiles(*each, self._depths[0], NEITHER, buffers[0]), self._share)
        ]
        largest = max(map(prod, shapes), default=0)
        wide = [
            each for each in shapes if prod(each) * 16 > largest and self._keeps_lines(each, shapes)
        ]
        return self._completed(wide, buffers, self._share)

    def _keeps_lines(self, shape: tuple[int, int, int], shapes: list[tuple[int, int, int]]) -> bool:
        """A tile of several lines is as wide as will fit."""
        return shape[0] == 1 or shape[1] == max(rows for _, rows, _ in shapes)

    def options(self) -> Iterator[Tiles]:
        return self._completed(list(self._result_shapes()), (1, 2, 3), 1)

    def _result_shapes(self) -> Iterator[tuple[int, int, int]]:
        layer, width = self.layer, self.engine.array
        lines, rows = (sizes_up_to(greatest(each.outputs)) for each in (layer.lines, layer.rows))
        rows = sorted({*rows, *sizes_up_to(rows[-1], width)})
        rows = [
            n for n in rows if n % width == 0 or n == rows[-1] or (n < width and n.bit_count() == 1)
        ]
        room = self.engine.accumulator // self.engine.units // 4
        shapes = product(lines, rows, sizes_up_to(layer.columns.size, width))
        return (each for each in shapes if prod(each) <= room)

    @cached_property
    def _depths(self) -> list[int]:
        """Whole squares of the array, unless a square for each tap would crowd the scratchpad."""
        layer, engine, right = self.layer, self.engine, self.layer.right
        multiple, room = engine.array, engine.scratchpad * self._share / engine.units
        while multiple > 2 and _CROWDED * layer.taps * multiple * engine.array > room:
            multiple //= 2
        return sizes_up_to(
            layer.depth.size, lcm(multiple, right.group if right and right.group else 1)
        )

    def _completed(
        self, shapes: list[tuple[int, int, int]], buffers: tuple[int, ...], share: float
    ) -> Iterator[Tiles]:
        is_dense = self.layer.combine == "multiply"
        for shape, depth, count in product(shapes, self._depths, buffers):
            # With the whole depth in one tile, whichever the outer loop moves stays anyway.
            orders = (
                (NEITHER, INPUT, WEIGHTS) if depth < self.layer.depth.size else (INPUT, WEIGHTS)
            )
            for stays in orders if is_dense and count > 1 else (NEITHER,):
                if self._fits(tiles := Tiles(*shape, depth, stays, count), share):
                    yield tiles

    @property
    def _share(self) -> float:
        """Of the scratchpad, for the tiles of a default schedule."""
        return _SHARE_FOR_TILES if self.engine.address and self.engine.use != "plain" else 1

    def _fits(self, tiles: Tiles, share: float) -> bool:
        plan, engine, layer = self.plan(tiles), self.engine, self.layer
        room = (engine.scratchpad * share - _ALIGNMENT_SLACK) / engine.units
        if layer.combine == "pool" and plan.left_shape[1] > _LONGEST_POOL_LINE:
            return False
        if tiles.stays and greatest(plan.loops[-1].count) > _MOST_SLOTS:
            return False
        return (
            plan.accumulator_bytes * engine.units <= engine.accumulator
            and plan.scratchpad_bytes <= room
        )

    def _merit(self, tiles: Tiles) -> float:
        """The lower the better."""
        plan = self.plan(tiles)
        taken = plan.scratchpad_bytes * self.engine.units / self.engine.scratchpad
        return self._cycles(plan) * (1 + _PRICE_OF_ROOM * taken * bool(self.engine.address))

    def estimate(self, tiles: Tiles) -> Estimate:
        layer, width = self.layer, self.engine.array
        extents = layer.results // layer.columns.size, layer.columns.size, layer.depth.size
        block = tiles.lines * tiles.rows, tiles.columns, tiles.depth
        tiling = Tiling(extents, block, (1, width, width), tiles.stays, tiles.buffers)
        return Estimate(self._cycles(self.plan(tiles)), tiling=tiling)

    def _cycles(self, plan: Plan) -> float:
        layer, engine, data = self.layer, self.engine, self._home("data")
        tiles, steps, kinds = plan.results.tiles, plan.steps, self._kinds_of_step(plan)
        stored = self._moving(plan.result_shape, layer.stage.dtype.bits, data) * self._filled(plan)
        passing = plan.room(plan.result_shape) / engine.array * self._filled(plan)
        stores, array = max(stored, passing) * tiles, self._array(plan)
        loads = sum(kind.times * kind.cycles for kind in kinds) + self._extras(plan) * tiles
        traffic = (loads + stored * tiles * (layer.rest is None)) * engine.units
        issue = steps * _STEP_INSTRUCTIONS + tiles * _TILE_INSTRUCTIONS
        finishing = self.finishing(plan.tiles.columns) * layer.results
        core = issue * engine.units + finishing
        start = _START_INSTRUCTIONS * engine.units + 2 * data.latency
        if plan.tiles.buffers == 1:
            return start + array + traffic + core + (steps + tiles) * data.latency
        if not self.target.interface.has_signals:
            starting = len(layer.addends) * stores + tiles * data.latency
            return (
                start
                + sum(self._in_order(x, array / steps) for x in kinds)
                + starting
                + stores
                + core
            )
        ends = kinds[0].cycles + (stores + finishing) / tiles
        # While the operand that stays is still coming, the steps may have to wait for it.
        waiting = kinds[0].times * max(kinds[0].cycles * engine.units - array / steps, 0)
        # A slot is not free for the next tile but one until this one has been loaded and used.
        turns = (loads + array + steps * (data.latency + 2 * engine.array)) / plan.tiles.buffers
        work = array + waiting, traffic, stores, core, turns
        return start + ends + max(work) + _EXPOSED * (sum(work[:4]) - max(work[:4]))

    def _in_order(self, kind: _Steps, product: float) -> float:
        """With short queues, the array stands still while the core waits for a place in another."""
        excess = max(kind.moves - self.engine.queues.load, 0) / max(kind.moves, 1)
        held = excess * kind.cycles + bool(excess) * self._home("data").latency
        return kind.times * max(product + held, kind.cycles)

    def _home(self, content: Content) -> Memory:
        return self.target.memory_of(content)

    def _filled(self, plan: Plan) -> float:
        """The share of the result tiles that lies inside the layer."""
        return self.layer.results / (
            prod(plan.result_shape) * plan.results.tiles * self.engine.units
        )

    def _moving(self, shape: tuple[int, int, int], bits: int, memory: Memory) -> float:
        """A row takes whole beats, unless the next follows it in memory, as the shortest do."""
        rate, size = min(memory.bandwidth, self.engine.bandwidth), shape[2] * bits / 8
        is_whole = shape[2] in (self.layer.columns.size, self.layer.depth.size)
        return shape[0] * shape[1] * (size / rate if is_whole else ceil(size / rate))

    def _kinds_of_step(self, plan: Plan) -> list[_Steps]:
        """Those that load both operands, and those that load only the one that does not stay."""
        layer, widest = self.layer, self.target.interface.largest_move or 1 << 30

        def of(flow: Flow, bits: int, content: Content, *shapes: tuple[int, int, int]) -> _Steps:
            cycles = sum(self._moving(shape, bits, self._home(content)) for shape in shapes)
            lines, rows, columns = shapes[0]
            moves = 1 + lines * ceil(rows / self.engine.array) * ceil(columns / widest)
            return _Steps(flow.tiles, cycles * _inside(flow), moves)

        kinds = [_Steps(plan.steps, 0, 0)] * 2
        if layer.left:
            kinds[0] = of(plan.left, layer.left.element.dtype.bits, "data", plan.left_shape)
        if layer.right:
            kinds[1] = of(plan.right, 8, "weights", plan.right_shape, plan.multipliers_shape)
        rare, common = sorted(kinds)
        both = _Steps(rare.times, rare.cycles + common.cycles, rare.moves + common.moves)
        others = common._replace(times=common.times - rare.times)
        return [both, others, _Steps(plan.steps - common.times, 0, 0)]

    def _extras(self, plan: Plan) -> float:
        """The cycles that the parameters and the residual of a tile take to load."""
        cycles = self._moving(plan.parameters_shape, 32, self._home("weights"))
        if residual := self.layer.stage.residual:
            bits = residual.element.dtype.bits
            cycles += self._moving(plan.result_shape, bits, self._home("data"))
        return cycles * self._filled(plan)

    def _array(self, plan: Plan) -> float:
        """The cycles of the execute queue of one unit."""
        layer, engine, tiles, width = self.layer, self.engine, plan.tiles, self.engine.array
        if layer.combine == "none" or layer.is_direct:
            return 0
        groups = prod(greatest(axis.stop) for axis in layer.groups) / engine.units
        squares = (
            layer.taps
            * ceil(layer.columns.size / width)
            * ceil(layer.depth.size / min(width, tiles.depth))
        )
        pieces = product(
            *(
                _pieces(greatest(s.outputs), n)
                for s, n in zip((layer.lines, layer.rows), tiles, strict=False)
            )
        )
        is_ragged = any(greatest(loop.total) % loop.size for loop in plan.loops if loop.count != 1)
        passes = sum(m * n * self._pass(lines, rows, is_ragged) for (lines, m), (rows, n) in pieces)
        return groups * squares * passes + plan.steps * width * (layer.combine == "multiply")

    def _pass(self, lines: int, rows: int, is_ragged: bool) -> float:
        """The cycles for which one square of weights serves so many results."""
        engine, width, right = self.engine, self.engine.array, self.layer.right
        if not self.target.interface.has_signals:
            issue = _SQUARE_INSTRUCTIONS + lines * ceil(rows / width) * _PIECE_INSTRUCTIONS
            issue += is_ragged * (2 + lines) * _RAGGED_INSTRUCTIONS
            return max(lines * rows + max(width - (rows % width or width), 0), issue)
        if self.layer.combine != "multiply":
            return lines * rows * (ceil(width / engine.depthwise) + self.layer.is_transposed)
        if lines * rows == 1 and engine.stream and right:
            return min(width * width / right.steps_in_a_row / engine.stream, width)
        return max(lines * rows, min(width, self.layer.depth.size))


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    """Each length of tile, with how many there are."""
    return [(n, count) for n, count in ((size, total // size), (total % size, 1)) if n and count]


def _inside(flow: Flow) -> float:
    """The share of its tiles that lies inside the layer."""
    shares = (
        greatest(x.total) / (x.size * greatest(x.count)) for x in flow.loops if not x.is_shared
    )
    return prod(shares)
