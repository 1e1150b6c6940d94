"""What the units are built from: pipeline registers, loop nests, memory macros and queues."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeAlias

from amaranth import Cat, ClockSignal, Const, Elaboratable, Instance, Module, Mux, Signal, Value
from amaranth.utils import ceil_log2

Number: TypeAlias = Value | int
_COUNT_BITS = 29
"""A command has at most 2**28 elements."""


def register(m: Module, value: Value, stages: int = 1, name: str = "stage") -> Value:
    """The value so many cycles later. Data needs no reset."""
    for _ in range(stages):
        value, before = Signal(value.shape(), name=name, reset_less=True), value
        m.d.sync += value.eq(before)
    return value


def flags(m: Module, flag: Value, stages: int, name: str) -> Value:
    """Bit n is the flag of n + 1 cycles ago."""
    history = Signal(stages, name=name)
    m.d.sync += history.eq(Cat(flag, history))
    return history


def wire(m: Module, value: Value, name: str, bits: int | None = None) -> Value:
    """Names a value, which also keeps it from being built again for each use."""
    named = Signal(bits or value.shape(), name=name)
    m.d.comb += named.eq(value)
    return named


def lanes_of(value: Value, bits: int) -> list[Value]:
    return [value[at : at + bits] for at in range(0, len(value), bits)]


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask."""
    return Cat(count > lane if lane + 1 < 1 << len(count) else Const(0) for lane in range(lanes))


def one_of(choices: Sequence[tuple[Value, Number]]) -> Value:
    """The value whose condition holds. At most one does."""
    return reduce(or_, (Mux(condition, value, 0) for condition, value in choices))


class Loop(NamedTuple):
    total: Number
    by: int = 1


class Walker(Elaboratable):
    """Walks a nest of loops, a step in each cycle with `advance`. The totals and steps must hold
    still meanwhile. With a total of 0 it never becomes `valid`."""

    def __init__(self, loops: Sequence[Loop]) -> None:
        self.start, self.advance, self.valid = Signal(), Signal(), Signal()
        self._loops = [Loop(Value.cast(total)[:_COUNT_BITS], by) for total, by in loops]
        self._left = [
            Signal.like(loop.total, name=f"left{at}", reset_less=True)
            for at, loop in enumerate(self._loops)
        ]
        self.is_first, self.is_last = Signal(len(loops), reset_less=True), Signal(len(loops))
        self._forms: list[tuple[list[Signal], Number, Sequence[Number]]] = []

    def linear(self, name: str, bits: int, start: Number, steps: Sequence[Number]) -> Value:
        """`start`, plus each loop's step times the number of its iteration."""
        starts = [Signal(bits, name=f"{name}{at}", reset_less=True) for at in range(len(steps))]
        self._forms.append((starts, start, steps))
        return starts[-1]

    def extent(self, level: int) -> Value:
        """How much of the total this iteration covers."""
        by = self._loops[level].by
        return Mux(self.is_last[level], self._left[level][: by.bit_length()], by)

    def elaborate(self, platform: object) -> Module:
        m, levels = Module(), range(len(self._loops))
        m.d.comb += self.is_last.eq(Cat(self._left[at] <= self._loops[at].by for at in levels))
        # The innermost loop that has not finished steps, and those inside it start again.
        is_due = wire(m, Cat(self.is_last[at + 1 :].all() for at in levels), "is_due")
        steps = wire(m, is_due & ~self.is_last, "steps")
        with m.If(self.start):
            m.d.sync += self.valid.eq(Cat(loop.total != 0 for loop in self._loops).all())
        with m.Elif(self.advance & self.is_last.all()):
            m.d.sync += self.valid.eq(0)
        for at, (left, (total, by)) in enumerate(zip(self._left, self._loops, strict=True)):
            with m.If(self.start | (self.advance & is_due[at] & self.is_last[at])):
                m.d.sync += [left.eq(total), self.is_first[at].eq(1)]
            with m.Elif(self.advance & is_due[at]):
                m.d.sync += [left.eq(left - by), self.is_first[at].eq(0)]
        for starts, start, own_steps in self._forms:
            moved = one_of([*zip(steps, starts, strict=True)])
            moved += one_of([*zip(steps, own_steps, strict=True)])[: len(moved)]
            following = wire(m, Mux(self.start, start, moved), "following", len(starts[0]))
            for at, each in enumerate(starts):
                with m.If(self.start | (self.advance & is_due[at])):
                    m.d.sync += each.eq(following)
        return m


class Ram(Elaboratable):
    """A macro with one port to write and one to read, whose data comes a cycle later and stays."""

    def __init__(self, words: int, lanes: int, lane_bits: int) -> None:
        self._words, self._lane_bits, bits = words, lane_bits, max(ceil_log2(words), 1)
        self.read, self.read_address = Signal(), Signal(bits)
        self.write, self.write_address = Signal(lanes), Signal(bits)
        self.read_data, self.write_data = Signal(lanes * lane_bits), Signal(lanes * lane_bits)

    def elaborate(self, platform: object) -> Instance:
        names = "read", "read_address", "write", "write_address", "write_data"
        return Instance(
            "rivloom_ram",
            p_WORDS=Const(self._words, 32),
            p_LANES=Const(len(self.write), 32),
            p_LANE_BITS=Const(self._lane_bits, 32),
            i_clk=ClockSignal(),
            o_read_data=self.read_data,
            **{f"i_{name}": getattr(self, name) for name in names},
        )


class Fifo(Elaboratable):
    """In a macro. An entry can be taken two cycles after it was put in."""

    def __init__(self, entries: int, bits: int) -> None:
        self._entries, self._ram = entries, Ram(max(entries, 2), 1, bits)
        self.push, self.entering, self.has_room = Signal(), self._ram.write_data, Signal()
        self.pop, self.first, self.valid = Signal(), self._ram.read_data, Signal()
        self.level = Signal(range(entries + 1))

    def elaborate(self, platform: object) -> Module:
        m, ram = Module(), self._ram
        m.submodules.ram = ram
        m.d.comb += [
            self.has_room.eq(self.level < self._entries),
            ram.write.eq(self.push),
            ram.read.eq((self.level > self.valid) & (self.pop | ~self.valid)),
        ]
        m.d.sync += [
            self.level.eq(self.level + self.push - self.pop),
            self.valid.eq(ram.read | (self.valid & ~self.pop)),
        ]
        for moves, address in (ram.write, ram.write_address), (ram.read, ram.read_address):
            with m.If(moves):
                m.d.sync += address.eq(Mux(address == self._entries - 1, 0, address + 1))
        return m
