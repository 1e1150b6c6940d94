"""The Linux system calls that a static C program makes. None reaches the host's files."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from enum import IntEnum

from rivloom.expr import Array
from rivloom.runners.standalone.pages import EXECUTE, PAGE, READ, WRITE, Pages
from rivloom.runners.standalone.streams import STDERR, STDIN, STDOUT, Streams
from rivloom.sim.machine import Machine, TrapError

_PROCESS_ID = 1
_SIGABRT = 6
_MAP_FIXED, _MAP_ANONYMOUS = 0x10, 0x20
_MOST_BUFFERS = 1024
_RIGHTS = READ | WRITE | EXECUTE


class _Errno(IntEnum):
    """Linux's numbers, which need not be the host's."""

    BADF = 9
    NOMEM = 12
    FAULT = 14
    INVAL = 22
    NOTTY = 25
    SPIPE = 29
    NOSYS = 38


class Exit(Exception):  # noqa: N818 - as with SystemExit, it is no error
    def __init__(self, status: int) -> None:
        self.status = status


class _CallError(Exception):
    def __init__(self, errno: _Errno) -> None:
        self.errno = errno


class SystemCalls:
    """Without `pages`, as on bare metal, the calls that manage memory are missing."""

    def __init__(self, machine: Machine, streams: Streams, pages: Pages | None) -> None:
        self._machine, self._streams = machine, streams
        self._word = "Q" if machine.target.xlen == 64 else "I"
        self.missing: set[int] = set()
        """The numbers of the calls that were answered with ENOSYS."""
        self._calls: dict[int, Callable[..., int]] = {
            29: lambda *_: -_Errno.NOTTY,  # ioctl
            57: lambda file, *_: 0 if file <= STDERR else -_Errno.BADF,  # close
            62: lambda *_: -_Errno.SPIPE,  # lseek
            63: self._read,
            64: self._write,
            65: self._readv,
            66: self._writev,
            **dict.fromkeys((93, 94), _exit),
            **dict.fromkeys((96, 172, 178), lambda *_: _PROCESS_ID),  # set_tid_address, get[pt]id
            113: lambda clock, address, *_: self._tell_time(address, self._word, 10**9),
            403: lambda clock, address, *_: self._tell_time(address, "Q", 10**9),
            169: lambda address, *_: self._tell_time(address, self._word, 10**6),  # gettimeofday
            **dict.fromkeys((129, 130), lambda process, signal, *_: _signal(signal)),  # [t]kill
            131: lambda process, thread, signal, *_: _signal(signal),  # tgkill
            **dict.fromkeys((134, 135), lambda *_: 0),  # rt_sigaction, rt_sigprocmask
            259: self._flush_icache,
            **(_memory_calls(pages) if pages else {}),
        }

    def call(self, number: int, arguments: Sequence[int]) -> int:
        """The result, or an error number negated. Arguments are unsigned."""
        if number not in self._calls:
            self.missing.add(number)
            return -_Errno.NOSYS
        try:
            return self._calls[number](*arguments)
        except _CallError as error:
            return -error.errno

    def _buffer(self, address: int, size: int, *, to_write: bool = False) -> Array:
        if (content := self._machine.space.bytes_at(address, size, to_write=to_write)) is None:
            raise _CallError(_Errno.FAULT)
        return content

    def _buffers(self, table: int, count: int) -> list[tuple[int, int]]:
        """The address and size of each `iovec` that is not empty."""
        if count > _MOST_BUFFERS:
            raise _CallError(_Errno.INVAL)
        record = struct.Struct(f"<2{self._word}")
        content = self._buffer(table, count * record.size).tobytes() if count else b""
        return [(address, size) for address, size in record.iter_unpack(content) if size]

    def _read(self, file: int, address: int, size: int, *_: int) -> int:
        return self._scatter(file, [(address, size)] if size else [])

    def _readv(self, file: int, table: int, count: int, *_: int) -> int:
        return self._scatter(file, self._buffers(table, count))

    def _scatter(self, file: int, spans: Sequence[tuple[int, int]]) -> int:
        if file != STDIN:
            return -_Errno.BADF
        buffers = [self._buffer(*span, to_write=True) for span in spans]
        content = rest = self._streams.read(sum(map(len, buffers)))
        for buffer in buffers:
            part, rest = rest[: len(buffer)], rest[len(buffer) :]
            buffer.data[: len(part)] = part
        return len(content)

    def _write(self, file: int, address: int, size: int, *_: int) -> int:
        return self._gather(file, [(address, size)] if size else [])

    def _writev(self, file: int, table: int, count: int, *_: int) -> int:
        return self._gather(file, self._buffers(table, count))

    def _gather(self, file: int, spans: Sequence[tuple[int, int]]) -> int:
        if file not in (STDOUT, STDERR):
            return -_Errno.BADF
        buffers = [self._buffer(*span) for span in spans]
        for buffer in buffers:
            self._streams.write(file, buffer.data)
        return sum(map(len, buffers))

    def _tell_time(self, address: int, field: str, parts_a_second: int) -> int:
        """Every clock shows the simulated time since the start."""
        machine = self._machine
        parts = int(machine.registers.cycle * parts_a_second / machine.target.core.clock)
        time = struct.pack(f"<2{field}", *divmod(parts, parts_a_second))
        self._buffer(address, len(time), to_write=True).data[:] = time
        return 0

    def _flush_icache(self, *_: int) -> int:
        self._machine.forget_code()
        return 0


def _exit(status: int, *_: int) -> int:
    raise Exit(status & 0xFF)


def _signal(signal: int) -> int:
    """Handlers never run, so any signal ends the program."""
    if signal:
        raise TrapError(
            "the program aborted" if signal == _SIGABRT else f"the program raised signal {signal}"
        )
    return 0


def _memory_calls(pages: Pages) -> dict[int, Callable[..., int]]:
    def mmap(address: int, size: int, rights: int, flags: int, *_: int) -> int:
        if not flags & _MAP_ANONYMOUS:
            return -_Errno.BADF
        place = address if flags & _MAP_FIXED else pages.find_room(size)
        if not size or (place or 0) % PAGE:
            return -_Errno.INVAL
        return place if place and pages.map(place, size, rights & _RIGHTS) else -_Errno.NOMEM

    def munmap(address: int, size: int, *_: int) -> int:
        return 0 if size and not address % PAGE and pages.unmap(address, size) else -_Errno.INVAL

    def mprotect(address: int, size: int, rights: int, *_: int) -> int:
        if address % PAGE:
            return -_Errno.INVAL
        return 0 if pages.protect(address, size, rights & _RIGHTS) else -_Errno.NOMEM

    return {214: lambda end, *_: pages.move_break(end), 215: munmap, 222: mmap, 226: mprotect}
