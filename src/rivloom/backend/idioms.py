"""The few instructions that the back end needs by role and not by what they compute: constants,
copies, jumps, and the stack."""

from __future__ import annotations

from rivloom.backend.machine import RA, SP, ZERO, Argument, Operation, Register
from rivloom.isa.assembler import immediate_steps
from rivloom.isa.instruction_set import InstructionSet

STACK = "stack"
"""The buffer of every spill."""

_IMMEDIATES = range(-2048, 2048)


class Idioms:
    def __init__(self, isa: InstructionSet) -> None:
        self._isa = isa

    def op(self, mnemonic: str, *arguments: Argument) -> Operation:
        return Operation(self._isa[mnemonic], list(arguments))

    def constant(self, result: Register, value: int) -> list[Operation]:
        return [
            self.op(mnemonic, result, immediate)
            if mnemonic == "lui"
            else self.op(mnemonic, result, result if step else ZERO, immediate)
            for step, (mnemonic, immediate) in enumerate(immediate_steps(value, self._isa.xlen))
        ]

    def add(
        self, result: Register, base: Register, value: int, scratch: Register
    ) -> list[Operation]:
        if value in _IMMEDIATES:
            return [self.op("addi", result, base, value)]
        return [*self.constant(scratch, value), self.op("add", result, base, scratch)]

    def copy(self, result: Register, source: Register) -> Operation:
        if result.file == "x":
            op = self.op("addi", result, source, 0)
        elif result.file == "f":
            op = self.op(f"fsgnj.{'d' if self._isa.flen == 64 else 's'}", result, source, source)
        else:
            op = self.op(f"vmv{result.size}r.v", result, source)
        op.is_copy = True
        return op

    def jump(self, label: str) -> Operation:
        return self.op("jal", ZERO, label)

    def leave(self) -> Operation:
        return self.op("jalr", ZERO, RA, 0)

    def slot_bytes(self, register: Register, vlen: int) -> int:
        bits = {"x": self._isa.xlen, "f": self._isa.flen, "v": vlen * register.size}
        return bits[register.file] // 8

    def stack_access(
        self, register: Register, offset: int, scratch: Register, *, store: bool
    ) -> list[Operation]:
        """Save or restore all of a register. `scratch` holds the address if need be."""
        setup, base = [], SP
        if offset not in _IMMEDIATES or (offset and register.file == "v"):
            setup, base, offset = self.add(scratch, SP, offset, scratch), scratch, 0
        if register.file == "v":
            mnemonic = f"vs{register.size}r.v" if store else f"vl{register.size}re8.v"
            access = self.op(mnemonic, register, base)
        else:
            size = "d" if self.slot_bytes(register, 0) == 8 else "w"
            mnemonic = ("f" if register.file == "f" else "") + ("s" if store else "l") + size
            access = self.op(mnemonic, register, base, offset)
        access.buffer = STACK
        return [*setup, access]
