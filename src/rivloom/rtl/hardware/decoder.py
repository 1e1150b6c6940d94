"""The decoder, from the ISA description: each encoding, and the call that its behaviour makes."""

from __future__ import annotations

from amaranth import Cat, Const, Elaboratable, Module, Signal, Value

from rivloom.expr import Expr
from rivloom.isa.behaviour import Do
from rivloom.isa.description import built_in_description
from rivloom.isa.elaborate import behaviour_of
from rivloom.isa.instruction import Instruction, Kind
from rivloom.rtl.hardware.parts import one_of, wire
from rivloom.targets.accelerator import NPU

COMMAND_BITS, _QUEUE_BITS = 7, 2
_SET = "npu.set."


def _calls() -> dict[Instruction, tuple[Expr, ...]]:
    """Each instruction's command, queue and value."""
    calls = {}
    for instruction in built_in_description().instructions:
        if NPU.extension in instruction.needs:
            (statement,) = behaviour_of(instruction, 32, 32)
            assert isinstance(statement, Do)
            calls[instruction] = statement.call.args
    return calls


_CALLS = _calls()
COMMANDS: dict[str, int] = {each.mnemonic: call[0].value for each, call in _CALLS.items()}
REGISTERS = {name.removeprefix(_SET): n for name, n in COMMANDS.items() if name.startswith(_SET)}
"""The command that sets each."""


class Decoder(Elaboratable):
    def __init__(self, word: Value, rs1: Value) -> None:
        self._word, self._rs1 = word, rs1
        self.is_known, self.command = Signal(), Signal(COMMAND_BITS)
        self.queue, self.value = Signal(_QUEUE_BITS), Signal(32)

    def elaborate(self, platform: object) -> Module:
        m, matches = Module(), {}
        for instruction in _CALLS:
            encoding, name = instruction.encoding, instruction.mnemonic.replace(".", "_")
            matches[instruction] = wire(
                m, self._word & encoding.mask == encoding.match, f"is_{name}"
            )
        m.d.comb += self.is_known.eq(Cat(matches.values()).any())
        for at, output in enumerate((self.command, self.queue, self.value)):
            choices = [(matches[x], self._argument(x, call[at])) for x, call in _CALLS.items()]
            m.d.comb += output.eq(one_of(choices))
        return m

    def _argument(self, instruction: Instruction, argument: Expr) -> Value:
        if argument.op == "cast":
            return self._argument(instruction, argument.args[0])
        if argument.op == "const":
            return Const(argument.value)
        (operand,) = (each for each in instruction.operands if each.name == argument.value)
        if operand.kind is Kind.X:
            return self._rs1
        pieces = sorted(operand.field.pieces, key=lambda piece: piece.value_bit)
        return Cat(self._word[piece.word_bit :][: piece.width] for piece in pieces)
