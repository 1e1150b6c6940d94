"""A simulated machine. It runs machine code from memory and knows nothing of where that is from."""

from __future__ import annotations

import ctypes
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rivloom.errors import CheckError
from rivloom.expr import Array
from rivloom.expr.dtypes import integer
from rivloom.isa.disassembler import decode, size_of
from rivloom.isa.registers import CSRS, VType
from rivloom.sim import structures
from rivloom.sim.accelerator import Accelerator
from rivloom.sim.address_space import AddressSpace, Mapping
from rivloom.sim.build import core_library
from rivloom.sim.operations import Operations
from rivloom.sim.predecode import IllegalInstructionError, predecode
from rivloom.sim.structures import (
    MODE_VECTOR,
    MODE_VILL,
    TICKS,
    AddressMap,
    Hierarchy,
    Registers,
    Stop,
)
from rivloom.targets import Memory, Target
from rivloom.targets.accelerator import SCRATCHPAD
from rivloom.targets.model import MAX_CACHES

NO_LIMIT = (1 << 64) - 1
_SLICE = 1 << 24  # instructions between returns to Python, so that Ctrl-C is heard
_TRAPS = {
    Stop.BAD_LOAD: "it loads from {fault:#x}, where there is no memory",
    Stop.BAD_STORE: "it stores to {fault:#x}, where there is no writable memory",
    Stop.BAD_CSR: "CSR {fault:#x} does not allow this access",
    Stop.BAD_SHAPE: "a matrix instruction needs vl to be one whole register of {fault} bytes",
}


class TrapError(CheckError):
    """The simulated program did something illegal."""

    def __init__(self, message: str, address: int | None = None, stop: Stop | None = None) -> None:
        super().__init__(message)
        self.address, self.stop = address, stop


@dataclass(frozen=True)
class Traffic:
    """What one cache or memory has served."""

    accesses: int
    misses: int
    bytes: int


def traffic_between(before: Traffic, after: Traffic, plus: Traffic | None = None) -> Traffic:
    counts = (vars(each).values() for each in (after, before, plus or Traffic(0, 0, 0)))
    return Traffic(*(now - then + more for now, then, more in zip(*counts, strict=True)))


class Machine:
    """One hart with cold caches and an empty address space."""

    def __init__(self, target: Target) -> None:
        isa = target.instruction_set
        self.target = target
        self._library = core_library(isa.xlen)
        hart_size, self._line_size, *sizes = (ctypes.c_uint64 * 6).in_dll(self._library, "sizes")
        assert sizes == [ctypes.sizeof(mirror) for mirror in structures.MIRRORED]
        self._hart = (ctypes.c_uint64 * (hart_size // 8))()
        self.operations = Operations()
        self._lines: list[Array] = []
        self.exact_floats = False
        self._at_breakpoint = False
        self.vector_registers = _aligned_zeros(4 * target.vlen).reshape(32, target.vlen // 8)
        self.registers = Registers.from_buffer(self._hart)
        self.registers.v = self.vector_registers.ctypes.data
        self.registers.vlenb, self.registers.elen = target.vlen // 8 if isa.elen else 0, isa.elen
        self.registers.mode = MODE_VILL
        self.registers.issue_width = target.core.issue_width
        self.registers.mispredict_penalty = target.core.mispredict_penalty
        self._library.map_of.restype = ctypes.POINTER(AddressMap)
        self.accelerator = Accelerator(target) if target.engine else None
        permanent = []
        if engine := self.accelerator:
            self.registers.accelerator = engine.address
            if scratchpad := target.addressable.get(SCRATCHPAD):
                permanent = [Mapping(scratchpad.span.start, engine.scratchpad, SCRATCHPAD)]
        self.space = AddressSpace(self._library.map_of(self._hart).contents, target, permanent)
        self._library.hierarchy_of.restype = ctypes.POINTER(Hierarchy)
        self._levels = self._build_hierarchy(self._library.hierarchy_of(self._hart).contents)

    def _build_hierarchy(self, hierarchy: Hierarchy) -> dict[str, Any]:
        target, core = self.target, self.target.core
        hierarchy.cache_count = len(target.caches)
        hierarchy.miss_slots = core.outstanding_misses
        hierarchy.stream_count = core.prefetch_streams
        hierarchy.prefetch_distance = core.prefetch_distance
        levels = dict(zip(target.addressable, hierarchy.memories, strict=False))
        for name, memory in (target.memory | target.addressable).items():
            if memory.level:
                levels[name] = self._build_cache(hierarchy, memory)
            else:
                levels[name].base, levels[name].size = memory.base, memory.size
            levels[name].latency = memory.latency
            levels[name].ticks_per_byte = TICKS / memory.bandwidth
        return levels

    def _build_cache(self, hierarchy: Hierarchy, cache: Memory) -> Any:
        assert cache.level and cache.ways and cache.line
        level = hierarchy.caches[cache.level - 1]
        self._lines.append(np.zeros(cache.size // cache.line * self._line_size, np.uint8))
        level.lines = self._lines[-1].ctypes.data
        level.ways, level.sets = cache.ways, cache.size // cache.line // cache.ways
        hierarchy.line_shift = cache.line.bit_length() - 1
        return level

    def map(
        self, address: int, content: Array, *, writable: bool = True, executable: bool = False
    ) -> None:
        """Put `content`, an array of bytes, at `address`. The machine works on that very array."""
        memory = self.target.memory_at(address) or self.target.home_of("data")
        mapping = Mapping(address, content, memory, writable, executable)
        self.space.arrange([*self.space.mappings, mapping])
        if executable:
            self.expect_code(content)

    def expect_code(self, code: Array) -> None:
        """Floats take the slow, exact path in a program that could see the difference."""
        self.exact_floats |= _may_read_flags(code)

    def forget_code(self) -> None:
        """Make changed code visible, as `fence.i` does."""
        self._library.forget_code(self._hart)

    def memory(self, address: int, size: int) -> Array:
        """The bytes at `address`, to read or to write."""
        if (content := self.space.bytes_at(address, size)) is None:
            raise TrapError(f"there are no {size} bytes of memory at {address:#x}")
        return content

    def unsigned(self, register: int) -> int:
        """The content of an integer register."""
        return int(self.registers.x[register]) % (1 << self.target.xlen)

    def set_register(self, register: int, value: int) -> None:
        self.registers.x[register] = integer(self.target.xlen).wrap(value)

    def break_at(self, address: int) -> None:
        """Make `run` return each time the instruction at `address` is about to execute."""
        if (code := self.space.code_at(address)) is None:
            raise TrapError(f"there is no code at {address:#x}")
        code.slots[(address - code.addresses.start) // 2] = (0, 1)

    def run(self, limit: int = NO_LIMIT) -> Stop:
        """Run from `registers.pc` to a breakpoint, past an `ecall`, an `ebreak` or a watched store,
        or until `limit` instructions have retired in all. Anything illegal raises `TrapError`."""
        registers, start = self.registers, self.registers.instructions
        while True:
            resuming = self._at_breakpoint and registers.instructions == start
            pause = ctypes.c_uint64(min(limit, registers.instructions + _SLICE))
            stop = Stop(self._library.run(self._hart, pause, resuming))
            if stop is Stop.BAD_FETCH:
                if not self.space.open_code(registers.pc):
                    raise self._lost()
            elif stop in _TRAPS:
                raise self._trap(_TRAPS[stop].format(fault=registers.fault), stop)
            elif stop is Stop.ACCELERATOR and self.accelerator:
                raise self._trap(self.accelerator.explain_trap(registers.fault), stop)
            elif stop is Stop.DECODE:
                self._decode()
            elif stop is not Stop.LIMIT or registers.instructions >= limit:
                self._at_breakpoint = stop is Stop.BREAKPOINT
                return stop

    def require_awaited(self) -> None:
        """Traps if the accelerator may still be at work, for all that the core has waited for."""
        engine = self.accelerator
        if engine and self._library.is_unawaited(ctypes.c_void_p(engine.address)):
            raise TrapError(engine.explain_trap(0), self.registers.previous_pc, Stop.ACCELERATOR)

    def _decode(self) -> None:
        word, isa = self.registers.word, self.target.instruction_set
        decoded = decode(word, isa)
        if decoded.instruction is None and self.target.instructions is not None:
            cause = f"illegal instruction: {self.target.name} does not list it"
            if replace(isa, subset=None).identify(word) is not None:
                cause += f". `--set instructions=false` gives it all of {self.target.isa}"
            raise self._trap(cause, Stop.DECODE)
        try:
            operation = predecode(decoded, self.registers.mode, self.target, not self.exact_floats)
        except IllegalInstructionError as error:
            raise self._trap(f"illegal instruction: {error}", Stop.DECODE) from None
        assert decoded.instruction is not None
        vtype = VType.decode(self.registers.mode & MODE_VECTOR)
        kept = self.operations.add(operation, decoded.instruction, vtype)
        self._library.add_operation(self._hart, ctypes.byref(kept))

    def instruction_at(self, address: int) -> str:
        """The address, and what it holds if it is in memory: `0x80000010 (lw a0, 0(a1))`."""
        first = self.space.bytes_at(address, 1)
        word = None if first is None else self.space.bytes_at(address, size_of(int(first[0])))
        if word is None:
            return f"{address:#x}"
        isa, bits = self.target.instruction_set, int.from_bytes(word, "little")
        if isa.identify(bits) is None:  # it helps to see which instruction the target lacks
            isa = replace(isa, extensions=frozenset(isa.description.extensions), subset=None)
        return f"{address:#x} ({decode(bits, isa)})"

    def out_of_instructions(self, limit: int) -> TrapError:
        pc = self.registers.pc
        reason = f"it reached the limit of {limit:,} instructions"
        return TrapError(f"the program stopped before {self.instruction_at(pc)}: {reason}", pc)

    def _trap(self, cause: str, stop: Stop) -> TrapError:
        pc = self.registers.pc
        return TrapError(f"the program trapped at {self.instruction_at(pc)}: {cause}", pc, stop)

    def _lost(self) -> TrapError:
        """The instruction to blame is the one that led here."""
        pc, previous = self.registers.pc, self.registers.previous_pc
        message = f"the program trapped at {pc:#x}: there is no code here"
        if not self.registers.instructions:
            return TrapError(message, pc)
        return TrapError(f"{message}. It came from {self.instruction_at(previous)}", previous)

    def instruction_mix(self) -> Counter[str]:
        """How many times each mnemonic has executed."""
        mix = Counter[str]()
        counts = self.operations.executions().tolist()
        for mnemonic, count in zip(self.operations.mnemonics, counts, strict=True):
            mix[mnemonic] += count
        return mix

    def traffic(self) -> dict[str, Traffic]:
        """Of the caches, from the core outwards, and then of the memories."""
        memories = self.target.memory | self.target.addressable
        names = sorted(self._levels, key=lambda name: memories[name].level or MAX_CACHES + 1)
        levels = {name: self._levels[name] for name in names}
        return {name: Traffic(at.accesses, at.misses, at.bytes) for name, at in levels.items()}

    def stalls(self) -> dict[str, int]:
        """The cycles in which nothing issued while `registers.counting` was set, by cause."""
        return dict(zip(structures.STALL_CAUSES, self.registers.stalls, strict=True))


def _aligned_zeros(size: int) -> Array:
    """Bytes that start on one of the host's cache lines, so that no wide access straddles two."""
    padded = np.zeros(size + 64, np.uint8)
    return padded[-padded.ctypes.data % 64 :][:size]


def _may_read_flags(code: Array) -> bool:
    """Whether any 32 bits of `code` look like a CSR instruction that reads `fflags` or `fcsr`."""
    halves = code[: len(code) // 2 * 2].view("<u2").astype(np.uint32)
    words = halves[:-1] | halves[1:] << 16
    is_csr_read = (words & 0x7F == 0x73) & (words >> 12 & 3 != 0) & (words >> 7 & 31 != 0)
    return bool((is_csr_read & np.isin(words >> 20, (CSRS["fflags"], CSRS["fcsr"]))).any())
