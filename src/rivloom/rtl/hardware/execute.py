"""`npu.multiply`, `npu.add` and `npu.max`: two walks over the operands, the array, and the sums.

One walk loads the next square of weights while the other passes rows of `a` through the square
before. A reduction is the same with a square of one row for each term.
"""

from __future__ import annotations

from collections.abc import Sequence

from amaranth import Cat, Const, Elaboratable, Module, Mux, Signal, Value
from amaranth.utils import exact_log2

from rivloom.isa.npu_modes import Mode
from rivloom.rtl.hardware.lanes import CENTRED_BITS, Column
from rivloom.rtl.hardware.memories import Port
from rivloom.rtl.hardware.parts import (
    Loop,
    Number,
    Walker,
    first_lanes,
    flags,
    lanes_of,
    register,
    wire,
)
from rivloom.rtl.hardware.transfers import Memories, Registers

_BLOCK, _PART = 0, 3
"""Among the loops. A product has the taps between these two and the positions inside them, so that
its weights serve many rows. A reduction has them the other way round, so that its sums stay."""
_TO_ARRAY = 3
"""The cycles from asking for a row until it is at the multipliers."""


def has_mode(registers: Registers, bit: Mode) -> Value:
    return registers["mode"][exact_log2(bit)]


class Executor(Elaboratable):
    def __init__(self, registers: Registers, memories: Memories, column: Column) -> None:
        self.start, self.busy, self.is_reduction, self.is_max = (Signal() for _ in range(4))
        self._r, self._design, self._column = registers, memories.design, column
        self._a, self._b = memories.scratchpad.reader("a"), memories.scratchpad.reader("b")
        self._old = memories.accumulator.reader("old")
        self._new = memories.accumulator.writer("new")
        self._bits, self._width = memories.scratchpad.address_bits, memories.design.array
        self._is_transposed = has_mode(registers, Mode.TRANSPOSED)
        self._reduces = Signal(name="reduces")
        self._is_loaded, self._takes = Signal(name="is_loaded"), Signal(name="takes")

    def elaborate(self, platform: object) -> Module:
        m, r = Module(), self._r
        m.d.comb += self._reduces.eq(self.is_reduction & self._design.has_depthwise)
        has_b = ~self._reduces | has_mode(r, Mode.WEIGHTED) | has_mode(r, Mode.PAIRED)
        b_row = self._load(m, wire(m, has_b, "has_b"))
        m.submodules.rows = rows = self._walker(m, (r["lines"], r["rows"]))
        takes = has_b & (self._reduces | rows.is_first[_PART + 1 :].all())
        may_pass = wire(m, rows.valid & (self._is_loaded | ~takes), "may_pass")
        a_row, lane = self._read_rows(m, rows, may_pass)
        m.d.comb += [rows.start.eq(self.start), self._takes.eq(rows.advance & takes)]
        a = self._centred(m, self._a, "a", Mode.A_SIGNED)
        b = self._centred(m, self._b, "b", Mode.B_SIGNED)
        depth = register(m, Mux(self._reduces, self._width, rows.extent(_PART)), name="depth")
        inside = zip(first_lanes(depth, self._width), lanes_of(a, CENTRED_BITS), strict=True)
        x = register(m, Cat(Mux(is_inside, each, 0) for is_inside, each in inside), 2, "x")
        swap = flags(m, self._takes, _TO_ARRAY - 1, "swap")[-1]
        turns = self._reduces & self._is_transposed
        weights = register(m, Mux(self._reduces, a, b), name="weights")
        loading = Mux(self._reduces, Cat(turns & self._a.grant, a_row), Cat(self._b.grant, b_row))
        outputs = self._array(m, x, weights, loading, swap, lane)
        terms = [each["sum"] for each in outputs]
        if self._design.has_depthwise:
            x = wire(m, Mux(turns, Cat(each["picked"] for each in outputs), x), "terms")
            within = self._within_columns(m, x, b, swap, has_b)
            terms = [Mux(self._reduces, *pair) for pair in zip(within, terms, strict=True)]
        under_way = self._accumulate(m, rows, terms)
        m.d.comb += self.busy.eq(rows.valid | under_way)
        return m

    def _ordered(
        self, block: Number, taps: Sequence[Number], part: Number, positions: Sequence[Number]
    ) -> list[Number]:
        """Something for each loop, from the outermost."""
        outer = (Mux(self._reduces, *pair) for pair in zip(positions, taps, strict=True))
        inner = (Mux(self._reduces, *pair) for pair in zip(taps, positions, strict=True))
        return [block, *outer, part, *inner]

    def _walker(self, m: Module, positions: Sequence[Number]) -> Walker:
        r = self._r
        taps, depth = (r["taps.line"][:17], r["taps.row"][:17]), Mux(self._reduces, 1, r["depth"])
        totals = self._ordered(r["columns"], taps, depth, positions)
        loops = [
            Loop(wire(m, Value.cast(total), "total"), self._width if at in (_BLOCK, _PART) else 1)
            for at, total in enumerate(totals)
        ]
        return Walker(loops)

    def _product(self, m: Module, first: Value, second: Value) -> Value:
        """A step in the scratchpad, which is ready a cycle after its factors."""
        product = first[: self._bits] * second[: self._bits]
        return register(m, product[: self._bits], name="step")

    def _counted(
        self, m: Module, port: Port, rows: Value, step: Value
    ) -> tuple[Value, Value, Value]:
        """As the port reads the rows of a square: which, its offset, and whether that was all."""
        row, offset = Signal(exact_log2(self._width), name="row"), Signal(self._bits, name="offset")
        is_all = wire(m, port.grant & (row + 1 >= rows), "is_all")
        with m.If(port.grant):
            m.d.sync += [row.eq(Mux(is_all, 0, row + 1)), offset.eq(Mux(is_all, 0, offset + step))]
        return row, offset, is_all

    def _load(self, m: Module, has_b: Value) -> Value:
        """Reads `b`, a square ahead. Returns which row of it."""
        r, reduces = self._r, self._reduces
        positions = [Mux(reduces, r[name], 1) for name in ("lines", "rows")]
        m.submodules.squares = squares = self._walker(m, positions)
        is_turned, is_paired = ~reduces & self._is_transposed, reduces & has_mode(r, Mode.PAIRED)
        downwards = r["b.row"] * self._width
        steps = self._ordered(
            Mux(is_turned, downwards, r["b.block"]),
            [
                Mux(is_paired, 0, x)
                for x in (self._product(m, r["taps.row"], r["b.line"]), r["b.line"])
            ],
            Mux(is_turned, r["b.block"], downwards),
            [Mux(is_paired, r[name], 0) for name in ("b.line", "b.row")],
        )
        rows = Mux(reduces, 1, Mux(is_turned, squares.extent(_BLOCK), squares.extent(_PART)))
        row, offset, is_all = self._counted(m, self._b, rows, r["b.row"])
        m.d.comb += [
            squares.start.eq(self.start & has_b),
            squares.advance.eq(is_all),
            self._b.request.eq(squares.valid & (self._takes | ~self._is_loaded)),
            self._b.address.eq(squares.linear("b", self._bits, r["b"], steps) + offset),
        ]
        m.d.sync += self._is_loaded.eq(is_all | (self._is_loaded & ~self._takes))
        return row

    def _read_rows(self, m: Module, rows: Walker, may_pass: Value) -> tuple[Value, Value]:
        """Reads `a`. If that is transposed, a square of it first goes where weights are loaded.
        Returns which row of such a square is being read, and which of its lanes is wanted."""
        r, bits, turns = self._r, self._bits, self._reduces & self._is_transposed
        along = {
            name: [
                self._product(m, r[f"{name}.line"], r["a.line"]),
                Mux(turns, 0, self._product(m, r[f"{name}.row"], r["a.row"])),
            ]
            for name in ("dilation", "stride")
        }
        block = Mux(turns, r["a.row"] * self._width, Mux(self._reduces, r["a.block"], 0))
        steps = self._ordered(block, along["dilation"], r["a.block"], along["stride"])
        address = rows.linear("a", bits, r["a"], steps)
        across = rows.linear("across", bits, 0, [0, 0, r["stride.row"], 0, 0, r["dilation.row"]])
        low = exact_log2(self._width)
        # The square's place takes a cycle to work out, and only has to when it changes.
        wanted = wire(m, Cat(address, across[low:]), "wanted")
        held, is_held = Signal.like(wanted, name="held", reset_less=True), Signal(name="is_held")
        offset = self._product(m, across[low:], r["a.block"])
        is_settled = flags(m, rows.valid & ~rows.advance, 1, "is_settled")
        row, down, is_all = self._counted(
            m, self._a, Mux(turns, rows.extent(_BLOCK), 1), r["a.row"]
        )
        is_there = is_held & (held == wanted)
        m.d.comb += [
            self._a.request.eq(Mux(turns, rows.valid & is_settled & ~is_there, may_pass)),
            self._a.address.eq(address + Mux(turns, offset + down, 0)),
            rows.advance.eq(Mux(turns, may_pass & is_there, self._a.grant)),
        ]
        with m.If(self.start | is_all):
            m.d.sync += [held.eq(wanted), is_held.eq(is_all)]
        return row, across[:low]

    def _centred(self, m: Module, port: Port, tile: str, sign: Mode) -> Value:
        is_signed, zero = has_mode(self._r, sign), self._r[f"{tile}.zero"][:CENTRED_BITS]
        wide = (Cat(byte, byte[-1] & is_signed) for byte in lanes_of(port.data, 8))
        return wire(m, Cat((each - zero)[:CENTRED_BITS] for each in wide), f"{tile}_centred")

    def _array(
        self, m: Module, x: Value, weights: Value, loading: Value, swap: Value, lane: Value
    ) -> list[dict[str, Value]]:
        """`loading` tells whether a row of weights has been asked for, and above that which."""
        asked = register(m, loading, name="asked")
        row = register(m, Mux(asked[0], Const(1) << asked[1:], 0), name="row_to_load")
        is_whole, outputs = self._is_transposed, []
        shared = {"x": x, "whole": weights, "is_whole": is_whole, "swap": swap}
        if self._design.has_depthwise:
            shared["pick"] = register(m, lane, _TO_ARRAY - 1, "pick")
        for at, own in enumerate(lanes_of(weights, CENTRED_BITS)):
            load = Mux(is_whole, row[at].replicate(self._width), row)
            m.submodules[f"column{at}"], own_outputs = self._column.instance(
                own=own, load=load, **shared
            )
            outputs.append(own_outputs)
        return outputs

    def _within_columns(
        self, m: Module, x: Value, b: Value, swap: Value, has_b: Value
    ) -> list[Value]:
        """The depthwise unit, which takes as long as the array does."""
        arrived = flags(m, self._b.grant, 2, "factors_arrived")[-1]
        loaded, factors = (
            Signal.like(x, name=name, reset_less=True) for name in ("next", "factors")
        )
        arriving = register(m, b, name="arriving")
        with m.If(arrived):
            m.d.sync += loaded.eq(arriving)
        with m.If(swap):
            m.d.sync += factors.eq(loaded)
        is_summed, terms = has_mode(self._r, Mode.SUMMED), []
        for pair in zip(lanes_of(x, CENTRED_BITS), lanes_of(factors, CENTRED_BITS), strict=True):
            own, other = (each.as_signed() for each in pair)
            term = Mux(has_b, Mux(is_summed, own + other, own * other), own)
            terms.append(register(m, term, self._column.latency, "term"))
        return terms

    def _accumulate(self, m: Module, rows: Walker, terms: Sequence[Value]) -> Value:
        """Returns whether any row is under way. Nothing holds one up, as its ports go first."""
        r, reduces, old, new = self._r, self._reduces, self._old, self._new
        delay, bits = _TO_ARRAY + self._column.latency, len(old.address) + 2
        steps = self._ordered(r["to.block"], (0, 0), 0, (r["to.line"], r["to.row"]))
        place = rows.linear("to", bits, r["to"], steps)[2:]
        opens = Mux(reduces, rows.is_first[_PART + 1 :].all(), rows.is_first[1 : _PART + 1].all())
        closes = ~reduces | rows.is_last[_PART + 1 :].all()
        valid = flags(m, rows.advance, delay, "under_way")
        is_fresh = register(m, opens & ~has_mode(r, Mode.ACCUMULATES), delay - 1, "is_fresh")
        goes_on = register(m, reduces & ~opens, delay - 1, "goes_on")
        m.d.comb += old.address.eq(register(m, place, delay - 1, "place"))
        # The row before may not have been written yet.
        is_latest = wire(m, goes_on | (valid[-1] & (new.address == old.address)), "is_latest")
        is_latest_now, is_fresh_now = register(m, is_latest), register(m, is_fresh)
        latest = Signal.like(new.data, name="latest", reset_less=True)
        earlier = lanes_of(wire(m, Mux(is_latest_now, latest, old.data), "earlier"), 32)
        totals = []
        for before, term in zip((each.as_signed() for each in earlier), terms, strict=True):
            is_max = self.is_max & reduces
            combined = Mux(is_max, Mux(before > term, before, term), before + term)
            totals.append(wire(m, Mux(is_fresh_now, term, combined), "total", 32))
        with m.If(valid[-1]):
            m.d.sync += latest.eq(new.data)
        m.d.comb += [
            old.request.eq(valid[-2] & ~is_fresh & ~is_latest),
            new.request.eq(valid[-1] & register(m, closes, delay, "closes")),
            new.address.eq(register(m, old.address, name="place")),
            new.mask.eq(first_lanes(register(m, rows.extent(_BLOCK), delay, "count"), self._width)),
            new.data.eq(Cat(totals)),
        ]
        return valid.any()
