"""The few instructions that the back end needs by role and not by what they compute: constants,
copies, jumps, and the stack."""

from __future__ import annotations

from dataclasses import replace

from rivloom.backend.machine import (
    IMMEDIATES,
    RA,
    SP,
    ZERO,
    Argument,
    MachineFunction,
    Operation,
    Register,
    VectorState,
)
from rivloom.isa.assembler import immediate_steps
from rivloom.isa.registers import VType
from rivloom.targets import Target

_STACK = "stack"
"""The buffer of every spill."""


class Idioms:
    def __init__(self, target: Target) -> None:
        self._isa, self._vlen = target.instruction_set, target.vlen
        self._unrestricted = replace(self._isa, subset=None) if self._isa.subset else self._isa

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
        if value in IMMEDIATES:
            return [self.op("addi", result, base, value)]
        return [*self.constant(scratch, value), self.op("add", result, base, scratch)]

    def copy(self, result: Register, source: Register) -> Operation:
        """Most copies vanish in allocation, so the target need not have this instruction."""
        arguments: list[Argument] = [result, source]
        if result.file == "v":
            mnemonic = f"vmv{result.size}r.v"
        elif result.file == "f":
            mnemonic = f"fsgnj.{'d' if self._isa.flen == 64 else 's'}"
            arguments.append(source)
        else:
            mnemonic = "addi"
            arguments.append(0)
        return Operation(self._unrestricted[mnemonic], arguments, is_copy=True)

    def real_copy(self, copy: Operation, function: MachineFunction) -> list[Operation]:
        """A copy that has not vanished, in instructions that the target has."""
        if copy.instruction.mnemonic in self._isa.instructions:
            return [copy]
        (result,), source = copy.writes, copy.reads[0]
        for mnemonic in ("vor.vv", "vand.vv") if result.file == "v" else ():
            if mnemonic in self._isa.instructions:
                return [self._on_all_lanes(mnemonic, result, source, source)]
        slot = function.reserve(self.slot_bytes(result))
        saving = self.stack_access(source, slot, Register("x"), store=True)
        return saving + self.stack_access(result, slot, Register("x"), store=False)

    def _on_all_lanes(self, mnemonic: str, group: Register, *sources: Register) -> Operation:
        op, vtype = self.op(mnemonic, group, *sources, 1), VType(32, group.size.bit_length() - 1)
        op.state = VectorState(vtype.lanes(self._vlen), vtype)
        return op

    def jump(self, label: str) -> Operation:
        return self.op("jal", ZERO, label)

    def leave(self) -> Operation:
        return self.op("jalr", ZERO, RA, 0)

    def slot_bytes(self, register: Register) -> int:
        bits = {"x": self._isa.xlen, "f": self._isa.flen, "v": self._vlen * register.size}
        return bits[register.file] // 8

    def stack_access(
        self, register: Register, offset: int, scratch: Register, *, store: bool
    ) -> list[Operation]:
        """Save or restore all of a register. `scratch` holds the address if need be."""
        setup, base = [], SP
        if offset not in IMMEDIATES or (offset and register.file == "v"):
            setup, base, offset = self.add(scratch, SP, offset, scratch), scratch, 0
        if register.file == "v":
            mnemonic = f"vs{register.size}r.v" if store else f"vl{register.size}re8.v"
            if mnemonic in self._isa.instructions:
                access = self.op(mnemonic, register, base)
            else:
                access = self._on_all_lanes("vse32.v" if store else "vle32.v", register, base)
        else:
            size = "d" if self.slot_bytes(register) == 8 else "w"
            mnemonic = ("f" if register.file == "f" else "") + ("s" if store else "l") + size
            access = self.op(mnemonic, register, base, offset)
        access.buffer = _STACK
        return [*setup, access]
