"""Checks stack frames and the calling convention, by following what each register holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.registers import REGISTER_NUMBERS
from rivloom.isa.syntax import FILES
from rivloom.validate.flow import Routine, Step, upper_immediate
from rivloom.validate.rules import Rule

_Name = tuple[str, int]
"""A register by file and number, or a stack slot by its distance from the first `sp`."""
_Held = dict[_Name, tuple[_Name, int]]
"""Those that are known to hold what some register held on entry, plus a constant."""

_ZERO, _RA, _SP = (REGISTER_NUMBERS[name] for name in ("zero", "ra", "sp"))
_CALLEE_SAVED = {f"{s}{n}": REGISTER_NUMBERS[f"{s}{n}"] for s in ("s", "fs") for n in range(12)}
_ALIGNMENT = 16
_SCALAR_BYTES = {"b": 1, "h": 2, "w": 4, "d": 8}


@dataclass
class _Effect:
    """What a call of a function does to its caller."""

    depth: int
    preserved: set[_Name]


def validate_frames(
    routines: Mapping[int, Routine], isa: InstructionSet, vlen: int, stack_bytes: int
) -> None:
    """The caller may enter any function that the code itself does not call."""
    frames = _Frames(routines, isa, vlen, stack_bytes)
    called = {step.callee for routine in routines.values() for step in routine.steps.values()}
    for start, routine in routines.items():
        preserved = frames.effect_of(routine).preserved
        for name, register in _CALLEE_SAVED.items():
            if start not in called and register not in preserved:
                detail = f"the function that starts here does not restore {name}"
                raise routine.error(start, Rule.RESERVED_REGISTER, detail)


class _Frames:
    def __init__(
        self, routines: Mapping[int, Routine], isa: InstructionSet, vlen: int, stack_bytes: int
    ) -> None:
        self._routines, self._stack_bytes = routines, stack_bytes
        self._register_bytes = {"x": isa.xlen // 8, "f": isa.flen // 8, "v": vlen // 8}
        self._effects: dict[int, _Effect | None] = {}

    def effect_of(self, routine: Routine) -> _Effect:
        if routine.start not in self._effects:
            self._effects[routine.start] = None
            self._effects[routine.start] = self._follow(routine)
        if (effect := self._effects[routine.start]) is None:
            raise routine.error(routine.start, Rule.STACK, "the function calls itself")
        return effect

    def _follow(self, routine: Routine) -> _Effect:
        effect = _Effect(0, set(_CALLEE_SAVED.values()))
        joins = {
            successor
            for offset, step in routine.steps.items()
            for successor in step.successors
            if successor != offset + step.instruction.size
        }
        first: _Held = {each: (each, 0) for each in (_ZERO, _RA, _SP, *effect.preserved)}
        arriving: dict[int, _Held] = {}
        pending = [(routine.start, first)]
        while pending:
            offset, held = pending.pop()
            if offset in joins:
                earlier = arriving.get(offset)
                held = held if earlier is None else dict(held.items() & earlier.items())
                if held == earlier:
                    continue
                arriving[offset] = dict(held)
            step = routine.steps[offset]
            if problem := self._advance(step, held, effect):
                raise routine.error(offset, Rule.STACK, problem)
            for taken, successor in enumerate(step.successors):
                pending.append((successor, dict(held) if taken else held))
        return effect

    def _advance(self, step: Step, held: _Held, effect: _Effect) -> str | None:
        """Updates `held` and `effect`, and says what is wrong, if anything."""
        if (sp := held.get(_SP)) is None:
            return "sp depends on the way here"
        if not step.successors:
            effect.preserved = {each for each in effect.preserved if held.get(each) == (each, 0)}
            restored = all(held.get(each) == (each, 0) for each in (_SP, _RA))
            return None if restored else "sp and ra are not what they were on entry"
        result, below = _arithmetic(step, held), 0
        if (base := _address_operand(step.instruction)) is not None:
            origin, distance = held.get(("x", step.values[base]), (None, 0))
            if origin == _SP:
                first, size = self._extent(step, distance)
                if not held[_SP][1] <= first <= -size:
                    return "it reaches outside the function's frame"
                result = self._use_slot(step, held, first, size)
        if step.callee is not None:
            callee = self.effect_of(self._routines[step.callee])
            for name in [n for n in held if n[0] != "stack" and n not in (_ZERO, _SP)]:
                if name not in callee.preserved:
                    del held[name]
            below = callee.depth
        for file, position in _destinations(step.instruction):
            if (name := (file, step.values[position])) != _ZERO:
                held.pop(name, None)
                if result:
                    held[name] = result
        if held.get(_SP) == sp and not below:
            return None  # whatever put sp there was checked
        origin, distance = held.get(_SP, (None, 0))
        if origin != _SP or distance > 0 or distance % _ALIGNMENT:
            return f"sp is not a multiple of {_ALIGNMENT} bytes below where it was on entry"
        effect.depth = max(effect.depth, below - distance)
        if effect.depth > self._stack_bytes:
            return f"it needs {effect.depth} bytes of stack, and {self._stack_bytes} are declared"
        return None

    def _extent(self, step: Step, base: int) -> tuple[int, int]:
        """The first byte of an access to the stack, and how many it takes."""
        if step.instruction.is_vector:
            return base, step.instruction.operands[0].count * self._register_bytes["v"]
        letter = step.instruction.mnemonic.removeprefix("f")[1]
        return base + step.values[-1], _SCALAR_BYTES[letter]

    def _use_slot(self, step: Step, held: _Held, first: int, size: int) -> tuple[_Name, int] | None:
        """Gives what a load fetches."""
        file = FILES[step.instruction.operands[0].kind]
        is_whole = size == self._register_bytes[file]
        if step.instruction.writes:
            return held.get(("stack", first)) if is_whole else None
        for name in [n for n in held if n[0] == "stack"]:
            if first < name[1] + self._register_bytes[held[name][0][0]] and name[1] < first + size:
                del held[name]
        if is_whole and (value := held.get((file, step.values[0]))):
            held["stack", first] = value
        return None


@cache
def _destinations(instruction: Instruction) -> tuple[tuple[str, int], ...]:
    """The file and position of each register that it writes."""
    return tuple((FILES[instruction.operands[at].kind], at) for at in instruction.writes)


@cache
def _address_operand(instruction: Instruction) -> int | None:
    """The position of the base register of a load or a store."""
    accesses = instruction.mentions("load") or instruction.mentions("store")
    return 1 if accesses and instruction.operands[1].kind is Kind.X else None


def _arithmetic(step: Step, held: _Held) -> tuple[_Name, int] | None:
    """The result of one of the instructions that frame addresses are made with."""
    mnemonic, values = step.instruction.mnemonic, step.values
    if mnemonic == "lui":
        return _ZERO, upper_immediate(values[1])
    if mnemonic not in ("add", "addi") or not (base := held.get(("x", values[1]))):
        return None
    addend = held.get(("x", values[2])) if mnemonic == "add" else (_ZERO, values[2])
    return (base[0], base[1] + addend[1]) if addend and addend[0] == _ZERO else None
