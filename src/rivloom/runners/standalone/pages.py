"""The memory of a Linux process: its segments, then the heap, then mappings and the stack."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.runners.loader import Executable
from rivloom.sim.address_space import Mapping, untouched_zeros
from rivloom.sim.machine import Machine
from rivloom.sim.structures import MAX_REGIONS

PAGE = 4096
READ, WRITE, EXECUTE = 1, 2, 4
_MAPPED = 8
_STACK_BYTES = 8 << 20
_GUARD_BYTES = 1 << 20
_ROOM_BYTES = 1 << 30
_LARGEST_IMAGE = 64 << 30


def page_start(address: int) -> int:
    return address - address % PAGE


def page_end(address: int) -> int:
    return address + -address % PAGE


class Pages:
    """One array of the host's stands behind all of it, so neighbouring mappings join up."""

    def __init__(self, machine: Machine, executable: Executable) -> None:
        self._machine, segments = machine, executable.segments
        self._bottom = page_start(min(at.address for at in segments))
        self._heap = self._break = page_end(max(at.address + at.size for at in segments))
        self.top = min(self._heap + _ROOM_BYTES, (1 << executable.xlen) - PAGE)
        stack = self.top - _STACK_BYTES
        if self._heap - self._bottom > _LARGEST_IMAGE or stack - _GUARD_BYTES < self._heap:
            raise Error(f"{executable.name} has segments that leave no room for a stack and a heap")
        self._bytes = untouched_zeros(self.top - self._bottom)
        self._rights = np.zeros(len(self._bytes) // PAGE, np.uint8)
        for at in segments:
            self._bytes[at.address - self._bottom :][: len(at.content)] = at.content
            pages = self._pages(page_start(at.address), at.address + at.size)
            self._rights[pages] |= _MAPPED | READ | WRITE * at.writable | EXECUTE * at.executable
        self._rights[self._pages(stack - _GUARD_BYTES, stack)] = _MAPPED
        if not self._grant(stack, self.top, _MAPPED | READ | WRITE):
            raise Error(f"{executable.name} has more segments than the simulator can map")

    def move_break(self, end: int) -> int:
        """What `brk` does: it returns the end of the heap, moved or not."""
        old, new = page_end(self._break), page_end(end)
        if not self._heap <= end <= self.top or self._rights[self._pages(old, new)].any():
            return self._break
        if self.map(old, new - old, READ | WRITE) if new > old else self.unmap(new, old - new):
            self._break = end
        return self._break

    def find_room(self, size: int) -> int | None:
        """The highest place above the heap where this many bytes are free."""
        size, heap_end = page_end(size), page_end(self._break)
        gaps = (span for span, rights in self._runs(self._rights) if not rights)
        places = (at.stop - size for at in gaps if at.stop - size >= max(at.start, heap_end))
        return max(places, default=None)

    def map(self, address: int, size: int, rights: int) -> bool:
        """Fresh zeros in place of whatever was there. Like the next two, it says if it could."""
        return self._replace(address, size, _MAPPED | rights)

    def unmap(self, address: int, size: int) -> bool:
        return self._replace(address, size, 0)

    def protect(self, address: int, size: int, rights: int) -> bool:
        if not self._spans(address, size):
            return False
        is_mapped = self._rights[self._pages(address, address + size)].all()
        return bool(is_mapped) and self._grant(address, address + size, _MAPPED | rights)

    def _replace(self, address: int, size: int, rights: int) -> bool:
        if not self._spans(address, size):
            return False
        were_mapped = self._rights[self._pages(address, address + size)].any()
        if not self._grant(address, address + size, rights):
            return False
        if were_mapped:  # pages that are zero already stay untouched, and cost the host nothing
            pages = self._bytes.reshape(-1, PAGE)[self._pages(address, address + size)]
            pages[pages.view(np.uint64).any(axis=1)] = 0
        return True

    def _spans(self, address: int, size: int) -> bool:
        return self._bottom <= address <= self.top - size

    def _pages(self, start: int, stop: int) -> slice:
        return slice((start - self._bottom) // PAGE, (page_end(stop) - self._bottom) // PAGE)

    def _grant(self, start: int, stop: int, rights: int) -> bool:
        table, memory = self._rights.copy(), self._machine.target.home_of("data")
        table[self._pages(start, stop)] = rights
        mappings = [
            Mapping(span.start, self._content(span), memory, bool(r & WRITE), bool(r & EXECUTE))
            for span, r in self._runs(table)
            if r & (READ | WRITE | EXECUTE)
        ]
        if len(mappings) > MAX_REGIONS:
            return False
        self._rights = table
        self._machine.space.arrange(mappings)
        return True

    def _content(self, span: range) -> Array:
        return self._bytes[span.start - self._bottom : span.stop - self._bottom]

    def _runs(self, table: Array) -> Iterator[tuple[range, int]]:
        """The addresses of each stretch of pages with the same rights."""
        starts = [0, *(np.flatnonzero(table[1:] != table[:-1]) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(table)], strict=True):
            yield range(self._bottom + start * PAGE, self._bottom + stop * PAGE), int(table[start])
