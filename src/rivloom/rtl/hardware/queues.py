"""The three queues with their registers, and the events that order them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from amaranth import Cat, Elaboratable, Module, Mux, Signal, Value

from rivloom.isa.npu_modes import EVENTS, MOST_SIGNALS
from rivloom.rtl.hardware.decoder import COMMAND_BITS, COMMANDS, REGISTERS
from rivloom.rtl.hardware.parts import Fifo, one_of, wire


class Events(Elaboratable):
    """One signal or wait passes in a cycle."""

    def __init__(self) -> None:
        self.clear = Signal()
        self._users: list[tuple[Value, Value, Value, Value]] = []

    def passes(self, valid: Value, command: Value, event: Value) -> Value:
        """The signal that the command, if it is a signal or a wait, takes effect."""
        signals, waits = (valid & (command == COMMANDS[x]) for x in ("npu.signal", "npu.wait"))
        self._users.append(
            (signals, waits, event[: (EVENTS - 1).bit_length()], Signal(name="passes"))
        )
        return self._users[-1][-1]

    def elaborate(self, platform: object) -> Module:
        m = Module()
        counts = [Signal(range(MOST_SIGNALS + 1), name=f"event{at}") for at in range(EVENTS)]
        is_given = wire(m, Cat(count.any() for count in counts), "is_given")
        ready = [
            wire(m, up | (down & is_given.bit_select(x, 1)), "ready")
            for up, down, x, _ in self._users
        ]
        for at, (*_, passes) in enumerate(self._users):
            m.d.comb += passes.eq(ready[at] & ~Cat(ready[:at]).any())
        chosen = wire(
            m, one_of([(passes, Cat(up, x)) for up, _, x, passes in self._users]), "chosen"
        )
        count = wire(m, Cat(counts).word_select(chosen[1:], len(counts[0])), "count")
        count = wire(m, Mux(chosen[0], count + 1, count - 1), "counted", len(count))
        for at, each in enumerate(counts):
            with m.If(self.clear):
                m.d.sync += each.eq(0)
            with m.Elif(Cat(ready).any() & (chosen[1:] == at)):
                m.d.sync += each.eq(count)
        return m


class _Unit(Protocol):
    start: Value
    busy: Value
    """From the cycle after `start`."""


class Queue(Elaboratable):
    """A command stays first until its unit has finished, so the registers hold still for it, and a
    signal needs to wait for nothing."""

    def __init__(self, entries: int, events: Events) -> None:
        self.fifo = Fifo(entries, COMMAND_BITS + 32)
        self.command, self._value = self.fifo.first[:COMMAND_BITS], self.fifo.first[COMMAND_BITS:]
        self.registers = {name: Signal(32, name=name.replace(".", "_")) for name in REGISTERS}
        self.units: Mapping[tuple[str, ...], _Unit] = {}
        """By the instructions that each carries out."""
        self._passes = events.passes(self.fifo.valid, self.command, self._value)

    def elaborate(self, platform: object) -> Module:
        m, r, fifo = Module(), self.registers, self.fifo
        m.submodules.fifo = fifo
        for name, number in REGISTERS.items():
            with m.If(fifo.valid & (self.command == number)):
                m.d.sync += r[name].eq(self._value)
        is_started, starts = Signal(), []
        has_work = Cat(r[name].as_signed() > 0 for name in ("lines", "rows", "columns")).all()
        for mnemonics, unit in self.units.items():
            is_its = self.command.matches(*(COMMANDS[each] for each in mnemonics))
            m.d.comb += unit.start.eq(fifo.valid & is_its & has_work & ~is_started)
            starts.append(unit.start)
        is_working = Cat(*starts, *(unit.busy for unit in self.units.values())).any()
        is_event = self.command.matches(COMMANDS["npu.signal"], COMMANDS["npu.wait"])
        m.d.comb += fifo.pop.eq(fifo.valid & Mux(is_event, self._passes, ~is_working))
        m.d.sync += is_started.eq(is_working)
        return m
