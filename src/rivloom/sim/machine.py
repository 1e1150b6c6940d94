"""A simulated machine. It runs machine code from memory and knows nothing of where that is from."""

from __future__ import annotations

import ctypes
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from rivloom.errors import CheckError, Error
from rivloom.expr import Array
from rivloom.isa.disassembler import decode, size_of
from rivloom.isa.registers import CSRS
from rivloom.sim import structures
from rivloom.sim.build import core_library
from rivloom.sim.predecode import IllegalInstructionError, predecode
from rivloom.sim.structures import MODE_VILL, TICKS, Hierarchy, Operation, Region, Registers, Stop
from rivloom.targets import Memory, Target

_NO_LIMIT = (1 << 64) - 1
_SLICE = 1 << 24  # instructions between returns to Python, so that Ctrl-C is heard
_TRAPS = {
    Stop.BAD_FETCH: "there is no code here",
    Stop.BAD_LOAD: "it loads from {fault:#x}, where there is no memory",
    Stop.BAD_STORE: "it stores to {fault:#x}, where there is no writable memory",
    Stop.BAD_CSR: "CSR {fault:#x} does not allow this access",
}


class TrapError(CheckError):
    """The simulated program did something illegal."""


@dataclass(frozen=True)
class Traffic:
    """What one cache or memory has served."""

    accesses: int
    misses: int
    bytes: int


@dataclass(frozen=True)
class _Mapping:
    address: int
    content: Array
    slots: Array | None


class Machine:
    """One hart with cold caches and an empty address space."""

    def __init__(self, target: Target) -> None:
        isa = target.instruction_set
        self.target = target
        self._library = core_library(isa.xlen)
        hart_size, self._line_size, *sizes = (ctypes.c_uint64 * 6).in_dll(self._library, "sizes")
        assert sizes == [ctypes.sizeof(mirror) for mirror in structures.MIRRORED]
        self._hart = (ctypes.c_uint64 * (hart_size // 8))()
        self._mappings: list[_Mapping] = []
        self._operations: list[tuple[str, Operation]] = []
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
        self._library.hierarchy_of.restype = ctypes.POINTER(Hierarchy)
        self._levels = self._build_hierarchy(self._library.hierarchy_of(self._hart).contents)

    def _build_hierarchy(self, hierarchy: Hierarchy) -> dict[str, Any]:
        target, core = self.target, self.target.core
        hierarchy.cache_count = len(target.caches)
        hierarchy.miss_slots = core.outstanding_misses
        hierarchy.stream_count = core.prefetch_streams
        hierarchy.prefetch_distance = core.prefetch_distance
        levels = dict(zip(target.address_map, hierarchy.memories, strict=False))
        for name, memory in target.memory.items():
            if memory.level:
                levels[name] = self._build_cache(hierarchy, memory)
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
        spans = self.target.address_map
        inside = (at for at, span in enumerate(spans.values()) if address in span)
        memory = next(inside, list(spans).index(self.target.home_of("data")))
        assert content.dtype == np.uint8 and content.flags.c_contiguous
        assert content.flags.writeable or not writable
        slots = np.zeros((len(content) // 2 + 1, 2), np.uint64) if executable else None
        self._mappings.append(_Mapping(address, content, slots))
        self.exact_floats |= executable and _may_read_flags(content)
        slots_at = None if slots is None else slots.ctypes.data
        region = Region(address, len(content), content.ctypes.data, slots_at, writable, memory)
        if not self._library.add_region(self._hart, ctypes.byref(region)) & 1:
            raise Error("the program has more segments than the simulator can map")

    def memory(self, address: int, size: int) -> Array:
        """The bytes at `address`, to read or to write."""
        mapping = self._mapping_at(address, size)
        return mapping.content[address - mapping.address :][:size]

    def _mapping_at(self, address: int, size: int) -> _Mapping:
        for mapping in self._mappings:
            if mapping.address <= address <= mapping.address + len(mapping.content) - size:
                return mapping
        raise TrapError(f"there are no {size} bytes of memory at {address:#x}")

    def break_at(self, address: int) -> None:
        """Make `run` return each time the instruction at `address` is about to execute."""
        mapping = self._mapping_at(address, 2)
        assert mapping.slots is not None
        mapping.slots[(address - mapping.address) // 2] = (0, 1)

    def run(self, limit: int = _NO_LIMIT) -> Stop:
        """Run from `registers.pc` to a breakpoint, past an `ecall` or `ebreak`, or until `limit`
        instructions have retired in all. Anything illegal raises `TrapError`."""
        registers, start = self.registers, self.registers.instructions
        while True:
            resuming = self._at_breakpoint and registers.instructions == start
            pause = ctypes.c_uint64(min(limit, registers.instructions + _SLICE))
            stop = Stop(self._library.run(self._hart, pause, resuming))
            if stop in _TRAPS:
                raise self._trap(_TRAPS[stop].format(fault=registers.fault))
            if stop is Stop.DECODE:
                self._decode()
            elif stop is not Stop.LIMIT or registers.instructions >= limit:
                self._at_breakpoint = stop is Stop.BREAKPOINT
                return stop

    def _decode(self) -> None:
        decoded = decode(self.registers.word, self.target.instruction_set)
        try:
            operation = predecode(decoded, self.registers.mode, self.target, not self.exact_floats)
        except IllegalInstructionError as error:
            raise self._trap(f"illegal instruction: {error}") from None
        self._operations.append((str(decoded.instruction), operation))
        self._library.add_operation(self._hart, ctypes.byref(operation))

    def _trap(self, cause: str) -> TrapError:
        pc = self.registers.pc
        try:
            word = self.memory(pc, size_of(int(self.memory(pc, 1)[0])))
            text = f" ({decode(int.from_bytes(word, 'little'), self.target.instruction_set)})"
        except TrapError:
            text = ""
        return TrapError(f"the program trapped at {pc:#x}{text}: {cause}")

    def instruction_mix(self) -> Counter[str]:
        """How many times each mnemonic has executed."""
        mix = Counter[str]()
        for mnemonic, operation in self._operations:
            mix[mnemonic] += operation.executions
        return mix

    def traffic(self) -> dict[str, Traffic]:
        return {n: Traffic(at.accesses, at.misses, at.bytes) for n, at in self._levels.items()}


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
