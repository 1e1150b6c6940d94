"""The two parts that are repeated for each column. Each is one Verilog module, whose inputs come
from registers and whose outputs are registers, so it can be synthesized and timed by itself."""

from __future__ import annotations

from operator import add

from amaranth import Cat, ClockDomain, ClockSignal, Instance, Module, Mux, Signal, Value, signed
from amaranth.lib.wiring import Component, In, Member, Out
from amaranth.utils import exact_log2

from rivloom.isa.npu_modes import MOST_PARAMETERS, Scaling
from rivloom.rtl.hardware.parts import lanes_of, register, wire

CENTRED_BITS = 9
"""Of a byte less its zero point."""


class _Repeated(Component):
    name: str

    def __init__(self, members: dict[str, Member]) -> None:
        super().__init__({"clk": In(1), **members})

    def instance(self, **inputs: Value) -> tuple[Instance, dict[str, Value]]:
        """One more of them, and its outputs."""
        members = self.signature.members.items()
        outputs = {name: Signal(x.shape, name=name) for name, x in members if x.flow is Out}
        ports = {f"i_{name}": x for name, x in inputs.items()}
        ports |= {f"o_{name}": x for name, x in outputs.items()}
        return Instance(self.name, i_clk=ClockSignal(), **ports), outputs

    def module(self) -> Module:
        """It holds only data, which needs no reset."""
        m = Module()
        m.domains.sync = domain = ClockDomain(reset_less=True)
        m.d.comb += domain.clk.eq(self.clk)
        return m


class Column(_Repeated):
    """Multiplies a row of inputs by its weights, and adds the products in a tree. The next weights
    are loaded meanwhile: one at a time from `own`, or if `is_whole` all at once from `whole`."""

    name = "rivloom_column"

    def __init__(self, height: int, can_pick: bool) -> None:
        self._height, self._can_pick, levels = height, can_pick, exact_log2(height)
        self.latency = 1 + -(-levels // 2)
        row = In(height * CENTRED_BITS)
        members = {"x": row, "whole": row, "own": In(CENTRED_BITS), "is_whole": In(1)}
        members |= {
            "load": In(height),
            "swap": In(1),
            "sum": Out(signed(2 * CENTRED_BITS + levels)),
        }
        if can_pick:  # to read the loaded weights back, which transposes them
            members |= {"pick": In(levels), "picked": Out(CENTRED_BITS)}
        super().__init__(members)

    def elaborate(self, platform: object) -> Module:
        m = self.module()
        loaded, weights = Signal.like(self.x, name="loaded"), Signal.like(self.x, name="weights")
        pairs = zip(*(lanes_of(each, CENTRED_BITS) for each in (loaded, self.whole)), strict=True)
        for load, (cell, own_of_whole) in zip(self.load, pairs, strict=True):
            with m.If(load):
                m.d.sync += cell.eq(Mux(self.is_whole, own_of_whole, self.own))
        with m.If(self.swap):
            m.d.sync += weights.eq(loaded)
        if self._can_pick:
            m.d.sync += self.picked.eq(loaded.word_select(self.pick, CENTRED_BITS))
        factors = zip(*(lanes_of(each, CENTRED_BITS) for each in (self.x, weights)), strict=True)
        terms = [register(m, x.as_signed() * w.as_signed(), name="product") for x, w in factors]
        while len(terms) > 1:
            for _ in range(min(exact_log2(len(terms)), 2)):
                terms = list(map(add, terms[::2], terms[1::2]))
            terms = [register(m, term, name="partial") for term in terms]
        m.d.comb += self.sum.eq(terms[0])
        return m


class Requantizer(_Repeated):
    """One column's part of `npu.finish`. It holds the column's parameters, and uses each no later
    than four cycles for each row of them after it takes a sum. So the next may follow at once."""

    name, latency = "rivloom_requantizer", 9

    def __init__(self) -> None:
        limit = In(signed(CENTRED_BITS + 1))
        members = {"clear": In(1), "load": In(MOST_PARAMETERS), "parameter": In(32)}
        members |= {"sum": In(signed(32)), "rounding": In(2), "is_wide": In(1), "zero": In(8)}
        super().__init__({**members, "low": limit, "high": limit, "result": Out(32)})

    def elaborate(self, platform: object) -> Module:
        m = self.module()
        names = "bias", "multiplier", "up", "down", "fourth", "tie"
        held = [Signal(signed(32), name=name) for name in names]
        for load, each in zip(self.load, held, strict=True):
            with m.If(load | self.clear):
                m.d.sync += each.eq(Mux(self.clear, 0, self.parameter))
        bias, multiplier, up, down, fourth, tie = held
        once = self.rounding == Scaling.ONCE

        def stage(name: str, value: Value) -> Value:
            return register(m, wire(m, value, f"{name}_next", 32).as_signed(), name=name)

        biased = stage("biased", self.sum + bias)
        size = stage("size", Mux(once & (biased < 0), -biased, biased))
        raised = stage("raised", Mux(once & (fourth < size), fourth, size) << up[:5])
        parts = raised[:16], raised[16:].as_signed()
        low, high = (register(m, part * multiplier, name="product") for part in parts)
        is_scaled = self.rounding != Scaling.NONE
        upper = stage("upper", Mux(is_scaled, (high + (low >> 16)) >> 16, register(m, raised)))
        nudged = stage("nudged", upper + Mux(once, 0, fourth) + Mux(~once & (upper < 0), tie, 0))
        lowered = stage("lowered", nudged >> down[:5])
        halved = wire(m, lowered + 1, "incremented", 32).as_signed() >> 1
        is_negative = register(m, biased < 0, 6, "is_negative")
        scaled = stage("scaled", Mux(once, Mux(is_negative, -halved, halved), lowered))
        clamped = Mux(scaled < self.low, self.low, Mux(scaled > self.high, self.high, scaled))
        m.d.sync += self.result.eq(
            Cat(Mux(self.is_wide, scaled, clamped + self.zero)[:8], scaled[8:])
        )
        return m
