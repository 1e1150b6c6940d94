"""A simulated machine with a program's image in it, handled as a debugger would handle it: by
symbols and breakpoints."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from math import prod

import numpy as np

from rivloom.errors import CheckError
from rivloom.expr import Array
from rivloom.isa.registers import REGISTER_NUMBERS
from rivloom.output.bundle import Bundle
from rivloom.output.formulas import evaluate
from rivloom.output.names import Names
from rivloom.output.report import Location, Report, Sizes
from rivloom.output.status import require_success
from rivloom.progress import Advance
from rivloom.runners.feed import Feed
from rivloom.runners.loader import boot, read_executable
from rivloom.runners.meter import Meter, Reading
from rivloom.runners.ownership import Guard
from rivloom.runners.probes import Monitor, Probes
from rivloom.runners.result import Counters
from rivloom.sim.machine import NO_LIMIT, Traffic, TrapError, traffic_between
from rivloom.sim.structures import Stop

Observer = Callable[[int, Array], Array | None]
"""Is given a layer's position and a copy of its result, as soon as the layer has finished. What it
returns, if anything, takes the result's place for the later layers."""

_RA, _SP, _A0 = (REGISTER_NUMBERS[name][1] for name in ("ra", "sp", "a0"))
_START_UP_INSTRUCTIONS = 256
_NOT_A_NUMBER = 0xFF


@dataclass
class Profile:
    """By the layer's position."""

    cycles: Counter[int] = field(default_factory=Counter)
    instructions: Counter[int] = field(default_factory=Counter)
    runs: Counter[int] = field(default_factory=Counter)
    """A layer in a branch or a loop may run never, or many times."""
    traffic: dict[int, dict[str, Traffic]] = field(default_factory=dict)
    readings: dict[int, Reading] = field(default_factory=dict)
    counters: Counters | None = None
    mnemonics: Counter[str] = field(default_factory=Counter)


class Board:
    """It starts with the state cleared, as the image has it."""

    def __init__(self, bundle: Bundle, probes: Probes, check: bool = False) -> None:
        entries = (bundle.whole or bundle.report).entry_points
        self._names = Names(bundle.report.name, entries[0].entry)
        self.report = bundle.report
        """As of the last inputs: with the layers of their entry point and version."""
        self._given: Sizes = {}
        self.image = read_executable(self._names.image, bundle.file(self._names.image))
        self._machine = boot(self.image, bundle.target)
        self._monitor, self._limit = Monitor(self._machine, self.image, probes), probes.limit
        self.meter = Meter(self._machine)
        self._checks, self._counts_traffic = check, probes.counters
        self._guard: Guard | None = None
        self._return_address = 0
        self._ends: dict[int, list[int]] = {}
        self.work: list[int] = []
        """A guess at each layer's share of the time, for the progress bar."""
        for entry in entries:
            for cache in (tensor for tensor in entry.state if tensor.is_cache):
                self._shared("state")[cache.offset :][: cache.bytes] = _NOT_A_NUMBER

    def _choose(self, report: Report, sizes: Sizes) -> None:
        self.report, self._given = report.at(sizes), sizes
        self._names = Names(report.name, report.entry)
        if self._checks:
            self._guard = Guard(self._machine, self.image, self.report, self.sizes)
        entry, self._ends = self.symbol("run").start, defaultdict(list)
        for at, layer in enumerate(self.report.layers):
            self._ends[entry + layer.done].append(at)
        for address in (entry, *self._ends):
            self._machine.break_at(address)
        largest = report.with_computed(sizes, (dim.high for dim in report.computed_dims))
        self.work = [
            evaluate(layer.macs_formula, largest) + prod(layer.result.shape_at(largest))
            for layer in self.report.layers
        ]

    def reset(self) -> None:
        """Calls the program's own `reset`, and has it return to a breakpoint that exists anyway."""
        machine, symbol = self._machine, self.image.symbol
        if state := self.image.symbols.get(self._names.symbol("state")):
            back, stack_top = self.symbol("run").start, symbol("_stack_top").start
            for register, value in (_A0, state.start), (_RA, back), (_SP, stack_top):
                machine.set_register(register, value)
            machine.break_at(back)
            machine.registers.pc = symbol(self._names.symbol("reset")).start
            limit = machine.registers.instructions + 2 * len(state) + _START_UP_INSTRUCTIONS
            if machine.run(limit) is not Stop.BREAKPOINT:
                raise CheckError(f"{self._names.symbol('reset')} does not return")

    @property
    def macs(self) -> list[int]:
        """Of each layer, in the last call."""
        sizes = self.sizes()
        return [evaluate(layer.macs_formula, sizes) for layer in self.report.layers]

    @property
    def start_address(self) -> int:
        return self.image.symbol(self._names.start).start

    def symbol(self, label: str) -> range:
        """Of the chosen entry point."""
        return self.image.symbol(self._names.own(label))

    def layers_ending_at(self, address: int) -> list[int]:
        return self._ends.get(address, [])

    def snapshot(self, memory: range) -> Array:
        """Whole words, up to the last that the image takes."""
        parts = [at for at in self._machine.space.mappings if at.address in memory]
        end = max(at.address + len(at.content) for at in parts) - memory.start
        content = np.zeros(end + -end % 4, np.uint8)
        for at in parts:
            content[at.address - memory.start :][: len(at.content)] = at.content
        return content

    def restore(self, memory: range, content: Array) -> None:
        for at in self._machine.space.mappings:
            if at.writable and at.address in memory:
                at.content[:] = content[at.address - memory.start :][: len(at.content)]

    def sizes(self) -> Sizes:
        """Of the last call."""
        computed = self._buffer("dims").view("<i4")[len(self.report.dims) :]
        return self.report.with_computed(self._given, computed)

    def _object(self, symbol: str) -> Array:
        span = self.image.symbol(symbol)
        return self._machine.memory(span.start, len(span)) if span else np.zeros(0, np.uint8)

    def _shared(self, label: str) -> Array:
        return self._object(self._names.symbol(label))

    def _buffer(self, label: str) -> Array:
        return self._object(self._names.own(label))

    def write_inputs(self, report: Report, feed: Feed) -> None:
        """For the entry point that the report has as its own. The arena and the outputs get NaNs,
        so that a program that counts on zeros there shows it."""
        self._choose(report, feed.sizes)
        self._shared("arena").fill(_NOT_A_NUMBER)
        if self._machine.accelerator:
            self._machine.accelerator.scratchpad.fill(_NOT_A_NUMBER)
        for at in range(len(report.outputs)):
            self._buffer(f"output_{at}").fill(_NOT_A_NUMBER)
        for at, port in enumerate(self.report.inputs):
            content = port.stored(feed.arrays[port.name])
            self._buffer(f"input_{at}")[: len(content)] = content
        given = [self._given[dim.symbol] for dim in self.report.dims]
        self._buffer("dims").view("<i4")[: len(given)] = given

    def read_outputs(self) -> dict[str, Array]:
        return {
            port.name: port.loaded(self._buffer(f"output_{at}"), self.sizes())
            for at, port in enumerate(self.report.outputs)
        }

    def _elements(self, location: Location) -> Array:
        memory, sizes = self._shared("state" if location.is_state else "arena"), self.sizes()
        if location.is_on_chip and self._machine.accelerator:
            memory = self._machine.accelerator.scratchpad
        if location.output is not None:
            memory = self._buffer(f"output_{location.output}")
        strides = [evaluate(step, sizes) * location.numpy.itemsize for step in location.strides]
        offset = evaluate(location.offset, sizes)
        return np.ndarray(location.shape_at(sizes), location.numpy, memory.data, offset, strides)

    def call(self, advance: Advance, observer: Observer | None, watched: bool = False) -> Profile:
        machine, registers = self._machine, self._machine.registers
        registers.pc = self.start_address
        self._object("tohost").fill(0)
        if machine.run(registers.instructions + _START_UP_INSTRUCTIONS) is not Stop.BREAKPOINT:
            raise CheckError(f"the start-up code of {self.image.name} does not call the model")
        with self._monitor.watching() if watched else nullcontext():
            profile = self._profile_until_return(advance, observer)
        if watched:
            profile.counters = self._monitor.counters()
        machine.run(registers.instructions + _START_UP_INSTRUCTIONS)
        command = int.from_bytes(self._object("tohost"), "little")
        if not command & 1:
            raise CheckError(f"{self.image.name} reported no status through tohost")
        require_success(command >> 1, self._names.stem.upper())
        return profile

    def _profile_until_return(self, advance: Advance, observer: Observer | None) -> Profile:
        """The entry point's prologue counts towards the first layer, its epilogue to the last."""
        registers, profile, last = self._machine.registers, Profile(), 0
        return_address = self._return_address = self._machine.unsigned(_RA)
        self._machine.break_at(return_address)
        limit = min(registers.instructions + (self._limit or NO_LIMIT), NO_LIMIT)
        reading, executed = self.meter.read(), self._machine.instruction_mix()
        while registers.pc != return_address:
            cycle, instructions = registers.cycle, registers.instructions
            served = self._machine.traffic() if self._counts_traffic else {}
            self._resume(limit)
            while registers.pc != return_address and registers.pc not in self._ends:
                self._resume(limit)
            finished = self.layers_ending_at(registers.pc)
            for at in finished:
                advance(0 if at in profile.cycles else self.work[at])
                if observer and self.report.layers[at].result.name:
                    elements = self._elements(self.report.layers[at].result)
                    if (replacement := observer(at, elements.copy())) is not None:
                        elements[...] = replacement
            last = finished[0] if finished else last
            profile.runs.update(finished)
            profile.cycles[last] += registers.cycle - cycle
            profile.instructions[last] += registers.instructions - instructions
            before, reading = reading, self.meter.read()
            profile.readings[last] = profile.readings.get(last, Reading()) + (reading - before)
            for name, after in self._machine.traffic().items() if served else ():
                own = profile.traffic.setdefault(last, {})
                own[name] = traffic_between(served[name], after, plus=own.get(name))
        profile.mnemonics = self._machine.instruction_mix() - executed
        return profile

    def _resume(self, limit: int) -> None:
        """Run to the next breakpoint."""
        machine = self._machine
        try:
            stop = self._monitor.run(limit)
            if stop is Stop.LIMIT and machine.registers.pc == self._return_address:
                stop = machine.run()  # the last instruction allowed has led to this breakpoint
            if stop is Stop.LIMIT:
                raise machine.out_of_instructions(self._limit or NO_LIMIT)
            if stop is not Stop.BREAKPOINT:
                address = machine.registers.previous_pc
                raise TrapError(f"the program executed {machine.instruction_at(address)}", address)
            machine.require_awaited()
        except TrapError as error:
            message = self._guard.explain(error) if self._guard else error
            raise TrapError(f"{self._whereabouts(error.address)}{message}") from None
        if self._guard:
            self._guard.at_breakpoint()

    def _whereabouts(self, address: int | None) -> str:
        """The function at an address, and the layers that may be using it."""
        if address is None or (found := self.image.function_at(address)) is None:
            return ""
        users = [layer for layer in self.report.layers if found[0] in layer.kernels]
        if self._guard and self._guard.layer:
            users = [self._guard.layer]
        names = list(dict.fromkeys(repr(layer.name) for layer in users))
        layers = f" (layer {' or '.join(names[:3])})" if names else ""
        return f"in {self._monitor.whereabouts(address)}{layers}, "
