"""HTIF, by which a bare-metal program talks to Spike: commands in `tohost`, replies in `fromhost`.

A command has a device in its top byte, an operation in the next, and a payload in the rest.
"""

from __future__ import annotations

import struct

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.runners.loader import Executable
from rivloom.runners.standalone.streams import STDOUT, Streams
from rivloom.runners.standalone.system_calls import Exit, SystemCalls
from rivloom.sim.machine import NO_LIMIT, Machine, TrapError

_PAYLOAD_BITS = 48
_SYSTEM, _GET_CHARACTER, _PUT_CHARACTER = 0x0000, 0x0100, 0x0101
_IS_CHARACTER = 0x100
_REQUEST = struct.Struct("<8Q")
_WHOLE_COMMAND = 0xFF
# RV32 writes a command as two words, in either order, and some programs write only the low one.
_INSTRUCTIONS_FOR_THE_REST = 64


class Htif:
    def __init__(
        self, machine: Machine, executable: Executable, streams: Streams, calls: SystemCalls
    ) -> None:
        self._machine, self._streams, self._calls = machine, streams, calls
        self._tohost, self._fromhost = (self._word(executable, n) for n in ("tohost", "fromhost"))
        machine.registers.watched = executable.symbols["tohost"].start
        machine.registers.watched_size = len(self._tohost)
        self.deadline = NO_LIMIT
        """The count of instructions at which a half-written command is taken as it is."""

    def _word(self, executable: Executable, name: str) -> Array:
        span = executable.symbols.get(name)
        if span is None:
            return self._machine.memory(executable.entry, 0)
        if (content := self._machine.space.bytes_at(span.start, 8)) is None:
            raise Error(f"{executable.name} has its {name} at {span.start:#x}, outside all memory")
        return content

    def poll(self) -> None:
        """Carry out the command in `tohost`, if the program has finished writing one."""
        registers = self._machine.registers
        if not registers.watched_stores:
            return
        if registers.watched_stores != _WHOLE_COMMAND and registers.instructions < self.deadline:
            self.deadline = min(self.deadline, registers.instructions + _INSTRUCTIONS_FOR_THE_REST)
            return
        registers.watched_stores, self.deadline = 0, NO_LIMIT
        if command := int.from_bytes(self._tohost, "little"):
            self._tohost.fill(0)
            kind, payload = divmod(command, 1 << _PAYLOAD_BITS)
            reply = kind << _PAYLOAD_BITS | self._serve(kind, payload)
            self._fromhost.data[:] = reply.to_bytes(8, "little")[: len(self._fromhost)]

    def _serve(self, kind: int, payload: int) -> int:
        if kind == _SYSTEM and payload & 1:
            raise Exit(payload >> 1)
        if kind == _SYSTEM:
            return self._proxy(payload)
        if kind == _PUT_CHARACTER:
            self._streams.write(STDOUT, memoryview(bytes([payload & 0xFF])))
            return _IS_CHARACTER | payload & 0xFF
        if kind == _GET_CHARACTER:
            return sum(_IS_CHARACTER | character for character in self._streams.read(1))
        raise TrapError(f"HTIF has no command {kind & 0xFF} for device {kind >> 8}")

    def _proxy(self, address: int) -> int:
        """A system call: its number and arguments are in memory, where its result goes too."""
        modulus = 1 << self._machine.target.xlen  # RV32 programs may sign-extend their pointers
        request = self._machine.memory(address % modulus, _REQUEST.size)
        number, *arguments = (word % modulus for word in _REQUEST.unpack(request.data))
        struct.pack_into("<q", request.data, 0, self._calls.call(number, arguments))
        return 1
