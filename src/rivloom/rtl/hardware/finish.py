"""`npu.finish`: for each block of columns, loads its parameters and then passes its sums."""

from __future__ import annotations

from amaranth import Cat, Const, Elaboratable, Module, Mux, Signal, Value
from amaranth.utils import exact_log2

from rivloom.isa.npu_modes import MOST_PARAMETERS, TABLE_BYTES, Mode, Scaling
from rivloom.rtl.hardware.execute import has_mode
from rivloom.rtl.hardware.lanes import CENTRED_BITS, Requantizer
from rivloom.rtl.hardware.parts import Fifo, Loop, Ram, Walker, flags, lanes_of, register, wire
from rivloom.rtl.hardware.transfers import Memories, Registers, Run, scatter
from rivloom.targets.buildable import RESULT_ENTRIES

_QUARTERS = 4
"""The reads that a row of 32-bit parameters takes."""
_DELAY = 2 + Requantizer.latency + 1
"""From asking for sums, past the requantizers and the table."""


class Finisher(Elaboratable):
    def __init__(self, registers: Registers, memories: Memories, lane: Requantizer) -> None:
        self.start, self.busy = Signal(), Signal()
        self._r, self._design, self._lane = registers, memories.design, lane
        self._constants = memories.scratchpad.reader("constants")
        self._sums = memories.accumulator.reader("sums")
        self._writers = memories.scratchpad.writer("near_out"), memories.main.writer("far_out")
        self._rounding = registers["mode"][exact_log2(Mode.ROUNDING) :][:2]

    def elaborate(self, platform: object) -> Module:
        m, r, width = Module(), self._r, self._design.array
        m.submodules.rows = rows = Walker(
            [Loop(r["columns"], width), Loop(r["lines"]), Loop(r["rows"])]
        )
        source, place = (
            rows.linear(x, bits, r[x], [r[f"{x}.block"], r[f"{x}.line"], r[f"{x}.row"]])
            for x, bits in (("a", len(self._sums.address) + 2), ("to", 32))
        )
        table, parameters = self._read_constants(m, rows)
        values = self._through_table(m, table, self._requantized(m, parameters))
        is_wide = has_mode(r, Mode.WIDE)
        size = wire(m, Mux(is_wide, rows.extent(0) * 4, rows.extent(0)), "size")
        data = Mux(is_wide, Cat(values), Cat(value[:8] for value in values))
        m.submodules.results = results = Fifo(RESULT_ENTRIES, 32 + len(size) + len(data))
        owed, tag = Signal(range(RESULT_ENTRIES + 1)), 32 + len(size)
        leaving = Run(results.valid, results.first[:32], results.first[32:tag])
        is_prepared = ~table.valid & ~parameters.valid
        m.d.comb += [
            rows.start.eq(self.start),
            rows.advance.eq(self._sums.grant),
            self._sums.request.eq(rows.valid & is_prepared & (owed < RESULT_ENTRIES)),
            self._sums.address.eq(source[2:]),
            results.push.eq(flags(m, rows.advance, _DELAY, "under_way")[-1]),
            results.entering.eq(Cat(register(m, Cat(place, size), _DELAY, "destination"), data)),
            results.pop.eq(scatter(m, self._design, self._writers, leaving, results.first[tag:])),
            self.busy.eq(rows.valid | owed.any()),
        ]
        m.d.sync += owed.eq(owed + rows.advance - results.pop)
        return m

    def _read_constants(self, m: Module, rows: Walker) -> tuple[Walker, Walker]:
        """The table comes once, and the parameters before each block."""
        r, width, port = self._r, self._design.array, self._constants
        count, bits = r["depth"][: MOST_PARAMETERS.bit_length()], len(port.address)
        count = Mux(self._rounding == Scaling.NONE, count.any(), count)
        m.submodules.table = table = Walker(
            [Loop(Mux(has_mode(r, Mode.TABLE), TABLE_BYTES, 0), width)]
        )
        m.submodules.parameters = parameters = Walker([Loop(count), Loop(_QUARTERS)])
        parameter = rows.linear("c", bits, r["c"], [r["c.block"], 0, 0])
        parameter += parameters.linear("within", bits, 0, [r["c.row"], width])
        has_more = rows.advance & rows.is_last[1:].all() & ~rows.is_last[0]
        m.d.comb += [
            table.start.eq(self.start),
            table.advance.eq(port.grant & table.valid),
            parameters.start.eq(self.start | has_more),
            parameters.advance.eq(port.grant & ~table.valid),
            port.request.eq(table.valid | parameters.valid),
            port.address.eq(
                Mux(table.valid, table.linear("at", bits, r["table"], [width]), parameter)
            ),
        ]
        return table, parameters

    def _requantized(self, m: Module, parameters: Walker) -> list[Value]:
        r, width = self._r, self._design.array
        row = parameters.linear("row", 3, 0, [1, 0])
        quarter = parameters.linear("quarter", 2, 0, [0, 1])
        loads = register(
            m, Mux(parameters.advance, Const(1) << row, 0)[:MOST_PARAMETERS], name="loads"
        )
        quarter = register(m, quarter, name="quarter")
        words = lanes_of(register(m, self._constants.data, name="parameters"), 32)
        loading = [
            register(m, Mux(quarter == at, loads, 0), name="load") for at in range(_QUARTERS)
        ]
        low, high = (
            register(m, (r[name] - r["to.zero"])[: CENTRED_BITS + 1], name=name)
            for name in ("low", "high")
        )
        shared = {"rounding": self._rounding, "is_wide": has_mode(r, Mode.WIDE), "low": low}
        clear = flags(m, self.start, 1, "clear")
        shared |= {"high": high, "zero": r["to.zero"][:8], "clear": clear}
        results = []
        for at, total in enumerate(lanes_of(register(m, self._sums.data, name="sums"), 32)):
            own_quarter, word = divmod(at, width // _QUARTERS)
            m.submodules[f"lane{at}"], outputs = self._lane.instance(
                sum=total, load=loading[own_quarter], parameter=words[word], **shared
            )
            results.append(outputs["result"])
        return results

    def _through_table(self, m: Module, table: Walker, values: list[Value]) -> list[Value]:
        """Each lane has a copy, with a read of the scratchpad in each word."""
        width, is_used, results = self._design.array, has_mode(self._r, Mode.TABLE), []
        low, words = exact_log2(width), TABLE_BYTES // width
        word = register(m, table.linear("word", exact_log2(words), 0, [1]), name="table_word")
        arrives = flags(m, table.advance, 1, "table_arrives")
        for at, value in enumerate(values):
            m.submodules[f"table{at}"] = copy = Ram(words, 1, 8 * width)
            m.d.comb += [
                copy.write.eq(arrives),
                copy.write_address.eq(word),
                copy.write_data.eq(self._constants.data),
                copy.read.eq(is_used),
                copy.read_address.eq(value[low:8]),
            ]
            plain = register(m, value, name="plain")
            results.append(
                wire(m, Mux(is_used, copy.read_data.word_select(plain[:low], 8), plain), "value")
            )
        return results
