"""Runs an executable from its entry point until it exits, traps or reaches its limit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rivloom.errors import CheckError, Error
from rivloom.isa.registers import REGISTER_NUMBERS
from rivloom.output.content import Content
from rivloom.runners.loader import Executable, read_executable
from rivloom.runners.meter import Meter
from rivloom.runners.probes import Monitor, Probes
from rivloom.runners.result import Counters
from rivloom.runners.standalone.htif import Htif
from rivloom.runners.standalone.pages import PAGE, Pages
from rivloom.runners.standalone.start import load_bare_metal, map_bare_metal, push_arguments
from rivloom.runners.standalone.streams import Streams
from rivloom.runners.standalone.system_calls import Exit, SystemCalls
from rivloom.sim.machine import NO_LIMIT, Machine, TrapError
from rivloom.sim.structures import Stop
from rivloom.targets import Target

_ARGUMENTS = [REGISTER_NUMBERS[f"a{number}"][1] for number in range(8)]


@dataclass(frozen=True)
class Outcome:
    exit_code: int | None
    problem: str | None
    """Why it stopped, unless it exited with 0."""
    cycles: int
    instructions: int
    latency_s: float
    counters: Counters
    notices: tuple[str, ...]
    energy_pj: float


def open_executable(path: Path) -> Executable:
    try:
        return read_executable(str(path), Content.of_file(path))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def run_executable(
    executable: Executable,
    target: Target,
    arguments: Sequence[str],
    streams: Streams,
    probes: Probes,
) -> Outcome:
    if executable.xlen != target.xlen:
        raise Error(
            f"{executable.name} is for RV{executable.xlen}, but {target.name} is RV{target.xlen}. "
            f"Choose another target, or give --march rv{executable.xlen}gc."
        )
    system = _System(executable, target, arguments, streams, probes)
    exit_code = problem = None
    try:
        with system.monitor.watching():
            system.run(min(probes.limit or NO_LIMIT, NO_LIMIT))
    except Exit as exit:
        exit_code = exit.status
        problem = f"the program exited with status {exit_code}" if exit_code else None
    except CheckError as error:
        address = error.address if isinstance(error, TrapError) else None
        function = system.monitor.whereabouts(address)
        problem = f"in {function}, {error}" if function else str(error)
    registers, meter = system.machine.registers, Meter(system.machine)
    return Outcome(
        exit_code,
        problem,
        cycles=registers.cycle,
        instructions=registers.instructions,
        latency_s=registers.cycle / target.core.clock,
        counters=system.monitor.counters(),
        notices=system.notices(),
        energy_pj=meter.energy(meter.read()).total_pj,
    )


def _is_bare_metal(executable: Executable, target: Target) -> bool:
    """Linux programs are linked just above address 0, so a memory there says nothing."""
    memory = target.memory_at(executable.entry)
    return "tohost" in executable.symbols or bool(memory and target.address_map[memory].start)


class _System:
    """A machine with the program in it, and what answers the program's calls."""

    def __init__(
        self,
        executable: Executable,
        target: Target,
        arguments: Sequence[str],
        streams: Streams,
        probes: Probes,
    ) -> None:
        self.machine = machine = Machine(target)
        self.monitor = Monitor(machine, executable, probes)
        self._bytes_outside, pages = 0, None
        if _is_bare_metal(executable, target):
            self._bytes_outside = map_bare_metal(machine, executable)
            stack_top = target.address_map[target.home_of("data")].stop
            push_arguments(machine, executable, stack_top, arguments)
            load_bare_metal(machine, executable)
        else:
            pages = Pages(machine, executable)
            push_arguments(machine, executable, pages.top, arguments)
        for segment in executable.segments:
            if segment.executable:
                machine.expect_code(segment.content)
        machine.registers.pc = executable.entry
        self._calls = SystemCalls(machine, streams, pages)
        has_htif = "tohost" in executable.symbols
        self._htif = Htif(machine, executable, streams, self._calls) if has_htif else None

    def run(self, limit: int) -> NoReturn:
        machine, registers, htif = self.machine, self.machine.registers, self._htif
        while registers.instructions < limit:
            stop = self.monitor.run(min(limit, htif.deadline if htif else NO_LIMIT))
            if htif:
                htif.poll()
            if stop is Stop.ECALL:
                *arguments, number = map(machine.unsigned, _ARGUMENTS)
                machine.set_register(_ARGUMENTS[0], self._calls.call(number, arguments))
            elif stop is Stop.EBREAK:
                address = registers.previous_pc
                raise TrapError(
                    f"the program stopped at {machine.instruction_at(address)}", address
                )
        raise machine.out_of_instructions(limit)

    def notices(self) -> tuple[str, ...]:
        notices, target = [], self.machine.target
        if self._bytes_outside > PAGE:  # linkers often put the ELF header just below the code
            notices.append(
                f"The program has {self._bytes_outside:,} bytes outside the memories of "
                f"{target.name}. They are timed as {target.home_of('data')}."
            )
        if numbers := sorted(self._calls.missing):
            listed = ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10)
            notices.append(f"These system calls returned ENOSYS: {listed}.")
        return tuple(notices)
