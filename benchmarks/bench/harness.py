"""Links a peer's kernels with no runtime, and runs one inference on the simulator."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from bench.drivers.job import KERNELS, PROGRAM
from rivloom.errors import CheckError
from rivloom.expr import Array
from rivloom.isa.registers import REGISTER_NUMBERS
from rivloom.runners.standalone.run import open_executable
from rivloom.sim.address_space import untouched_zeros
from rivloom.sim.machine import NO_LIMIT, Machine
from rivloom.sim.structures import Stop
from rivloom.targets import Target

CPU = "spacemit-x60"
"""Gives LLVM its scheduling model of the K1's core."""
FEATURES = (
    *("+m", "+a", "+f", "+d", "+c", "+v", "+zba", "+zbb", "+zicbop", "+zfh", "+zvfh", "+zvl256b"),
    *("-b", "-zbs", "-zbc", "-zbkc", "-zicond"),  # the core has these, but not the simulated one
)
_SOURCES = Path(__file__).with_name("freestanding")
C_COMPILER = (
    *("clang-22", "--target=riscv64-linux-gnu", f"-mcpu={CPU}", "-mrvv-vector-bits=zvl"),
    "-march=rv64gcv_zba_zbb_zicbop_zfh_zvfh_zvl256b",
    "-fno-asynchronous-unwind-tables",  # their 32-bit fields do not reach the target's addresses
    *("-mcmodel=medany", "-fno-pic", "--sysroot=/usr/riscv64-linux-gnu", f"-I{_SOURCES}"),
)
_RA, _SP, _TP = (REGISTER_NUMBERS[name][1] for name in ("ra", "sp", "tp"))
_STACK_BYTES = 1 << 30  # emx-onnx-cgen keeps every tensor there
_LONGEST_GAP = 16 << 20
_THREAD_BYTES = 4096
_MOST_CYCLES_AN_INSTRUCTION = 256
"""Only a guess, to size the steps towards a limit. A worse program overshoots it a little."""


@dataclass(frozen=True)
class Run:
    outputs: list[Array] | None
    """None if it was stopped."""
    cycles: int
    instructions: int
    dynamic_bytes: int
    """The most stack and heap that it used."""


def link(folder: Path, target: Target) -> Path:
    image, base = folder / "program.elf", target.address_map[target.home_of("code")].start
    command = [
        *(*C_COMPILER, "-O2", "-ffreestanding", "-static", "-nostdlib", "-fuse-ld=lld"),
        *(f"-Wl,--image-base={base:#x},--entry=bench_run", "-o", image),
        *(PROGRAM, KERNELS, _SOURCES / "runtime.c", "-lm", "-lc"),
    ]
    subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return image


def code_bytes(library: Path) -> int:
    with library.open("rb") as file:
        sections = ELFFile(file).iter_sections()
        return sum(at["sh_size"] for at in sections if at["sh_flags"] & SH_FLAGS.SHF_EXECINSTR)


def run(
    image: Path, target: Target, inputs: Sequence[Array], like: Sequence[Array], limit: int
) -> Run:
    """Prepare the weights, then time an inference on a second machine, whose caches are cold.
    The outputs have the types and shapes of `like`. It is stopped once past `limit` cycles."""
    memory = _Memory(image, target)
    memory.call("bench_prepare", NO_LIMIT)
    for array, content in zip(inputs, memory.tensors("bench_inputs", inputs), strict=True):
        content[...] = array
    memory.bytes_of("bench_heap_bytes").fill(0)
    machine, stack, has_returned = memory.call("bench_run", limit)
    outputs = [each.copy() for each in memory.tensors("bench_outputs", like)]
    heap_bytes = int(memory.bytes_of("bench_heap_bytes").view("<u8")[0])
    registers = machine.registers
    return Run(
        outputs if has_returned else None,
        *(registers.cycle, registers.instructions, heap_bytes + stack),
    )


class _Memory:
    """The image in the target's main memory. It outlasts the machines that run it."""

    def __init__(self, image: Path, target: Target) -> None:
        self._executable, self._target = open_executable(image), target
        segments = self._executable.segments
        self._base = target.address_map[target.home_of("code")].start
        end = max(at.address + at.size for at in segments)
        self._thread = end + -end % _THREAD_BYTES
        self._content = untouched_zeros(self._thread + _THREAD_BYTES - self._base)
        for segment in segments:
            self._at(segment.address, len(segment.content))[:] = segment.content

    def _at(self, address: int, size: int) -> Array:
        return self._content[address - self._base :][:size]

    def bytes_of(self, symbol: str) -> Array:
        span = self._executable.symbol(symbol)
        return self._at(span.start, len(span))

    def tensors(self, table: str, like: Sequence[Array]) -> list[Array]:
        addresses = self.bytes_of(table).view("<u8").tolist()
        return [
            self._at(address, array.nbytes).view(array.dtype).reshape(array.shape)
            for address, array in zip(addresses, like, strict=True)
        ]

    def call(self, function: str, limit: int) -> tuple[Machine, int, bool]:
        """Returns the machine, the bytes of stack used, and whether the function returned."""
        machine, stack = Machine(self._target), untouched_zeros(_STACK_BYTES)
        for at in self._executable.segments:
            content = self._at(at.address, at.size)
            machine.map(at.address, content, writable=at.writable, executable=at.executable)
        machine.exact_floats = False  # libm reads the flags, but only to put them back
        machine.map(self._thread, self._at(self._thread, _THREAD_BYTES))
        bottom = self._thread + 2 * _THREAD_BYTES
        machine.map(bottom, stack)
        registers, end = machine.registers, self._executable.symbol("bench_return").start
        for register, value in ((_RA, end), (_SP, bottom + len(stack)), (_TP, self._thread)):
            machine.set_register(register, value)
        registers.pc = self._executable.symbol(function).start
        machine.break_at(end)
        stop = Stop.LIMIT
        while stop is Stop.LIMIT and registers.cycle < limit:
            step = (limit - registers.cycle) // _MOST_CYCLES_AN_INSTRUCTION + 1
            stop = machine.run(registers.instructions + step)
        if stop not in (Stop.LIMIT, Stop.BREAKPOINT):
            raise CheckError(f"{function} executed {machine.instruction_at(registers.previous_pc)}")
        depth = max(_depth(stack), bottom + len(stack) - machine.unsigned(_SP))
        return machine, depth, stop is Stop.BREAKPOINT


def _depth(stack: Array) -> int:
    """From the top to the lowest word that is not zero, looking no further than a long gap."""
    words, depth = stack.view(np.uint64)[::-1], 0
    while (used := np.flatnonzero(words[depth:][: _LONGEST_GAP // 8])).size:
        depth += int(used[-1]) + 1
    return 8 * depth
