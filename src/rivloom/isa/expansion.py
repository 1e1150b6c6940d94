"""Turns one statement into the instructions that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from rivloom.errors import Error, suggestion
from rivloom.isa.aliases import ALIAS_KINDS, aliases_of
from rivloom.isa.arithmetic import Symbols, Value, evaluate
from rivloom.isa.compression import compressed
from rivloom.isa.description import Alias
from rivloom.isa.disassembler import size_of
from rivloom.isa.immediates import immediate_steps
from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.instruction_set import InstructionSet
from rivloom.isa.linker import Line, branch_around, length_of, reaches
from rivloom.isa.raw_formats import OPCODES, raw_formats
from rivloom.isa.registers import REGISTER_NUMBERS
from rivloom.isa.source import statements
from rivloom.isa.syntax import match_operands, parse_operands


@dataclass(frozen=True)
class Expander:
    isa: InstructionSet
    symbols: Symbols
    compress: bool = False
    is_placed: bool = False
    """Whether the statement depends on addresses. Then only its jumps are compressed, since the
    other values may grow as well as shrink while the layout settles."""
    ahead: int = 0
    """The bytes of the statement that come before this part of it."""

    def expand(self, mnemonic: str, operands: str) -> list[Line]:
        """The first reading that works. Failing that, the first one's fault is the likeliest."""
        faults = []
        for reading in self._readings(mnemonic):
            try:
                if (lines := reading(operands)) is not None:
                    return lines
            except Error as fault:
                faults.append(fault)
        raise faults[0] if faults else self._no_reading(mnemonic)

    def _readings(self, mnemonic: str) -> Iterator[Callable[[str], list[Line] | None]]:
        if mnemonic == "li":
            yield self._load_immediate
        if mnemonic == ".insn":
            yield self._raw
        if instruction := self.isa.instructions.get(mnemonic):
            yield partial(self._instruction, instruction)
        for alias in aliases_of(self.isa).get(mnemonic, ()):
            yield partial(self._alias, alias)

    def _no_reading(self, mnemonic: str) -> Error:
        isa, aliases = self.isa, aliases_of(self.isa)
        forms = [alias.spelling for alias in aliases.get(mnemonic, ())]
        if mnemonic in isa.instructions:
            forms = [f"{mnemonic} {isa[mnemonic].syntax}"]
        elif mnemonic == "li":
            forms = ["li {rd}, {value}"]
        elif mnemonic == ".insn":
            forms = [".insn and a word, or one of the formats r, r4, i, s, b, u and j"]
        if forms:
            return Error(f"expected {forms[0]}")
        hint = suggestion(mnemonic, [*isa.instructions, *aliases])
        return Error(f"{isa.name} has no {mnemonic!r}. {hint}")

    def _instruction(self, instruction: Instruction, operands: str) -> list[Line] | None:
        values = parse_operands(instruction, operands, self._number)
        if values is None:
            return None
        line = Line(instruction, values)
        is_long_branch = instruction.is_branch and instruction.size == 4
        is_relative = bool(values) and instruction.operands[-1].kind is Kind.OFFSET
        if is_long_branch and is_relative and not reaches(instruction, values[-1]):
            return self._far_branch(line)
        _checked(line)
        if self.compress and (is_relative or not self.is_placed):
            line = compressed(line, self.isa) or line
        return [line]

    def _far_branch(self, branch: Line) -> list[Line]:
        skip = branch_around(branch, 4, self.isa)
        if self.compress and len(skip) == 1:
            short = compressed(branch_around(branch, 2, self.isa)[0], self.isa)
            skip = [short] if short else skip  # being 2 bytes shorter, it skips 2 fewer
        distance = int(branch.arguments[-1]) - length_of(skip)
        return [*skip, _checked(Line(self.isa["jal"], (0, distance)))]

    def _number(self, kind: Kind, text: str) -> int:
        value, xlen = evaluate(text, self.symbols), self.isa.xlen
        if kind is Kind.OFFSET and value.is_address:
            return value.number - self.symbols.value_of(".").number - self.ahead
        if kind is Kind.IMMEDIATE and value.number >> xlen - 1 == 1:
            return value.number - (1 << xlen)
        return value.number

    def _alias(self, alias: Alias, operands: str) -> list[Line] | None:
        texts = match_operands(alias.spelling.partition(" ")[2], ALIAS_KINDS, operands)
        if texts is None or any(not texts[name] for name in texts.keys() - {"vm", "rm"}):
            return None
        return self._sequence(alias.meaning.format_map(texts))

    def _sequence(self, text: str) -> list[Line]:
        lines: list[Line] = []
        for part in statements(text):
            instruction = self.isa[part.name]
            found = replace(self, ahead=length_of(lines))._instruction(instruction, part.operands)
            if found is None:
                raise Error(f"expected {instruction} {instruction.syntax}")
            lines += found
        return lines

    def _load_immediate(self, operands: str) -> list[Line] | None:
        texts = match_operands("{rd}, {value}", ALIAS_KINDS, operands)
        if texts is None:
            return None
        value, xlen = evaluate(texts["value"], self.symbols).number, self.isa.xlen
        if not -(1 << xlen - 1) <= value < 1 << xlen:
            raise Error(f"{value:#x} does not fit in {xlen} bits")
        steps, source = [], "zero"
        for mnemonic, immediate in immediate_steps(value, xlen):
            registers = texts["rd"] if mnemonic == "lui" else f"{texts['rd']}, {source}"
            steps.append(f"{mnemonic} {registers}, {immediate}")
            source = texts["rd"]
        return self._sequence("; ".join(steps))

    def _raw(self, operands: str) -> list[Line] | None:
        def field_value(name: str) -> Value:
            if name in REGISTER_NUMBERS:
                return Value(REGISTER_NUMBERS[name][1])
            return Value(OPCODES[name]) if name in OPCODES else self.symbols.value_of(name)

        fields = replace(self, symbols=replace(self.symbols, value_of=field_value))
        if "," not in operands:
            operands = f"{size_of(evaluate(operands, self.symbols).number)}, {operands}"
        name = operands.replace(",", " ").lower().split()[:1]
        for form in raw_formats():
            is_named = form.syntax.replace(",", " ").split()[:1] == name
            if is_named and (values := parse_operands(form, operands, fields._number)):
                return [_checked(Line(form, values))]
        return None


def _checked(line: Line) -> Line:
    encode(line)
    return line


def encode(line: Line) -> bytes:
    """The bytes of a line that names no label."""
    word = line.instruction.encode([int(argument) for argument in line.arguments])
    return word.to_bytes(line.instruction.size, "little")
