"""The machine IR's printer and verifier."""

import pytest

from rivloom.backend.idioms import Idioms
from rivloom.backend.machine import (
    Block,
    MachineFunction,
    Register,
    VectorState,
    format_machine_function,
    physical,
    verify_machine_function,
)
from rivloom.errors import MalformedError
from rivloom.isa.registers import VType
from support.loop_programs import target_for

op = Idioms(target_for()).op
A0 = physical("a0")


def function_of(*operations):
    return MachineFunction("f", [Block(".Ltop", 0, list(operations))], frame_bytes=32)


def test_the_text_numbers_open_registers_and_shows_the_vector_state():
    count, vector = Register("x"), Register("v", 2)
    load = op("vle32.v", vector, A0, 1)
    load.state = VectorState(count, VType(32, 1))
    function = function_of(op("addi", count, A0, -3), load, op("bne", count, A0, ".Ltop"))
    verify_machine_function(function)
    assert [" ".join(line.split()) for line in format_machine_function(function).splitlines()] == [
        "function f, frame of 32 bytes:",
        ".Ltop:",
        "addi %x0, a0, -3",
        "vle32.v %v1, (a0) # vl = %x0, e32, m2, ta, ma",
        "bne %x0, a0, .Ltop",
    ]


@pytest.mark.parametrize(
    ("operation", "problem"),
    [
        (op("addi", A0, A0), "wrong number of operands"),
        (op("addi", A0, physical("fa0"), 0), "wrong kind of rs1"),
        (op("addi", A0, A0, A0), "wrong kind of imm"),
        (op("beq", A0, A0, 8), "wrong kind of offset"),
        (op("beq", A0, A0, ".Lnowhere"), "goes to no block"),
        (op("addi", A0, Register("x"), 0), "nothing writes"),
        (op("vle32.v", Register("v"), A0, 1), "what vector state"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_instruction_is_named(operation, problem):
    with pytest.raises(MalformedError, match=f"f: {operation.instruction} .*{problem}"):
        verify_machine_function(function_of(operation))
