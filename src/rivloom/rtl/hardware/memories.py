"""The scratchpad and the accumulator as banks behind a crossbar, and the way to main memory."""

from __future__ import annotations

from collections.abc import Sequence

from amaranth import Cat, Const, Elaboratable, Module, Mux, Signal, Value
from amaranth.utils import exact_log2

from rivloom.rtl.hardware.parts import Ram, first_lanes, lanes_of, one_of, register, wire


class Port:
    """A request lasts until it is granted. What is read comes in the cycle after."""

    def __init__(self, name: str, address_bits: int, lanes: int, lane_bits: int = 8) -> None:
        self.request, self.grant = Signal(name=f"{name}_request"), Signal(name=f"{name}_grant")
        self.address = Signal(address_bits, name=f"{name}_address")
        self.data = Signal(lanes * lane_bits, name=f"{name}_data")
        self.mask = Signal(lanes, name=f"{name}_mask")
        """The lanes to write."""


class _Shared(Elaboratable):
    """A memory that gives each of its users a port."""

    def __init__(self, address_bits: int, lanes: int, lane_bits: int) -> None:
        self.address_bits, self._lanes, self._lane_bits = address_bits, lanes, lane_bits
        self._readers: list[Port] = []
        self._writers: list[Port] = []

    def reader(self, name: str) -> Port:
        self._readers.append(Port(name, self.address_bits, self._lanes, self._lane_bits))
        return self._readers[-1]

    def writer(self, name: str) -> Port:
        self._writers.append(Port(name, self.address_bits, self._lanes, self._lane_bits))
        return self._writers[-1]


class Banked(_Shared):
    """Rows take turns among the banks, so ports that walk along them soon fall into step. An
    address counts lanes. Unless `is_aligned`, it may lie inside a row, and then takes two banks.
    The port that was made first goes first."""

    def __init__(self, size: int, banks: int, lanes: int, lane_bits: int, is_aligned: bool) -> None:
        super().__init__(exact_log2(size), lanes, lane_bits)
        self._banks = [Ram(size // lanes // banks, lanes, lane_bits) for _ in range(banks)]
        self._bank_bits, self._is_aligned = exact_log2(banks), is_aligned

    def elaborate(self, platform: object) -> Module:
        m = Module()
        for number, bank in enumerate(self._banks):
            m.submodules[f"bank{number}"] = bank
        reads, writes = (self._arbitrated(m, ports) for ports in (self._readers, self._writers))
        for port in self._readers:
            m.d.comb += port.data.eq(self._gathered(m, register(m, port.address, name="asked")))
        turned = [self._turned_for_banks(m, port) for port in self._writers]
        for bank, readers, writers in zip(self._banks, reads, writes, strict=True):
            masks = (
                (wins, Mux(is_second, second, first))
                for (wins, is_second, _), (_, first, second) in zip(writers, turned, strict=True)
            )
            m.d.comb += [
                bank.read.eq(Cat(wins for wins, _, _ in readers).any()),
                bank.read_address.eq(one_of([(wins, word) for wins, _, word in readers])),
                bank.write.eq(one_of([*masks])),
                bank.write_address.eq(one_of([(wins, word) for wins, _, word in writers])),
                bank.write_data.eq(
                    one_of([(x[0], y[0]) for x, y in zip(writers, turned, strict=True)])
                ),
            ]
        return m

    def _split(self, address: Value) -> tuple[Value, Value]:
        """The lane that it starts at, and its row."""
        bits = exact_log2(self._lanes)
        return Const(0, bits) if self._is_aligned else address[:bits], address[bits:]

    def _arbitrated(self, m: Module, ports: Sequence[Port]) -> list[list[tuple[Value, ...]]]:
        """For each bank and port: whether it has the bank, if for its second row, and the word."""
        count, taken = len(self._banks), Const(0, len(self._banks))
        claims: list[list[tuple[Value, ...]]] = [[] for _ in self._banks]
        for port in ports:
            lane, row = self._split(port.address)
            first = wire(m, Cat(row[: self._bank_bits] == n for n in range(count)), "first_bank")
            second = wire(m, Mux(lane.any(), first.rotate_left(1), 0), "second_bank")
            m.d.comb += port.grant.eq(port.request & ~((first | second) & taken).any())
            won = wire(m, Mux(port.grant, first | second, 0), "won")
            taken, word = wire(m, taken | won, "taken"), row[self._bank_bits :]
            for number, own in enumerate(claims):  # only bank 0 follows a row of the word before
                own.append((won[number], second[number], word if number else word + second[0]))
        return claims

    def _gathered(self, m: Module, address: Value) -> Value:
        lane, row = self._split(address)
        first, bits = row[: self._bank_bits], self._lane_bits
        columns = zip(*(lanes_of(bank.read_data, bits) for bank in self._banks), strict=True)
        following = wire(m, first + 1, "following_bank", self._bank_bits)
        picked = Cat(
            _picked(column, wire(m, Mux(has_wrapped, following, first), "bank"))
            for has_wrapped, column in zip(first_lanes(lane, self._lanes), columns, strict=True)
        )
        return _rotated(wire(m, picked, "picked"), lane, -bits)

    def _turned_for_banks(self, m: Module, port: Port) -> tuple[Value, Value, Value]:
        """Its data, and the masks of its two rows."""
        lane, _ = self._split(port.address)
        mask = wire(m, port.mask << lane, "mask", 2 * self._lanes)
        data = wire(m, _rotated(port.data, lane, self._lane_bits), "turned")
        return data, mask[: self._lanes], mask[self._lanes :]


def _picked(values: Sequence[Value], index: Value) -> Value:
    for bit in index:
        values = [Mux(bit, odd, even) for even, odd in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def _rotated(value: Value, lanes: Value, lane_bits: int) -> Value:
    """To the left, or with negative `lane_bits` to the right."""
    for at, bit in enumerate(lanes):
        value = Mux(bit, value.rotate_left(lane_bits << at), value)
    return value


class MainPort(_Shared):
    """Shares the one port of main memory, which takes any address. Writers go first."""

    def __init__(self, lanes: int) -> None:
        super().__init__(32, lanes, 8)
        self.outside, self.read_data = Port("memory", 32, lanes), Signal(8 * lanes)

    def elaborate(self, platform: object) -> Module:
        m, outside, ports = Module(), self.outside, [*self._writers, *self._readers]
        for at, port in enumerate(ports):
            m.d.comb += port.grant.eq(port.request & ~Cat(x.request for x in ports[:at]).any())
        m.d.comb += [port.data.eq(self.read_data) for port in self._readers]
        m.d.comb += [
            outside.request.eq(Cat(port.request for port in ports).any()),
            outside.address.eq(one_of([(port.grant, port.address) for port in ports])),
            outside.mask.eq(one_of([(port.grant, port.mask) for port in self._writers])),
            outside.data.eq(one_of([(port.grant, port.data) for port in self._writers])),
        ]
        return m
