"""The check of descriptions: what it finds, and what it lets pass."""

import pytest

from rivloom.errors import Error
from rivloom.isa.check import check_description
from rivloom.isa.description import built_in_description
from rivloom.targets import load_target
from support.isa_tools import ASSORTED, RELU_ADD


def record(syntax, encoding, operands, body):
    return f'@instruction("{syntax}", "{encoding}", unit="alu")\ndef f({operands}):\n    {body}\n'


def unary(name, encoding, operands="rd: X, rs1: X", body="rd = rs1"):
    return record(f"{name} {{rd}}, {{rs1}}", encoding, operands, body)


def with_immediate(name, encoding):
    return record(f"{name} {{rd}}, {{imm}}", encoding, "rd: X, imm: Imm", "rd = imm")


FAULTS = [
    (unary("a", "0000000 00001 rs1 000 rd 0110011"), "overlaps that of add (rivloom/base.isa:"),
    (with_immediate("b", "0000001 imm[12:0] rd 0001011"), None),
    (with_immediate("c", "imm[16:0] 000 rd 0001011"), "overlaps that of b (mine.isa:"),
    (unary("mul", "1000000 00000 rs1 001 rd 0101011"), "already defined at rivloom/"),
    (with_immediate("d", "imm[17:9|7:0] 010 rd 0101011"), "leaves bit 8 of imm unassigned"),
    (with_immediate("e", "imm[14:0|4:3] 011 rd 0101011"), "assigns bits 3, 4 of imm twice"),
    (unary("f", "000000 00000 rs1 100 rd 0101011"), "has 31 bits"),
    (unary("g", "0000000 00000 rs1 101 rd 0101011", body="rd = 1"), "never uses rs1"),
    (unary("h", "0000000 00000 rs1 110 rd 0101011", "rd: X, rs1: X[i64]"), "(at XLEN 32)"),
    (unary("i", "0000000 00000 rs1 111 rd 0101011", "rd: V[Int], rs1: V[i32]"), "SEW 8)"),
    (unary("J", "0000000 00000 rs1 000 rd 1011011"), "lower-case"),
    (unary("k", "0000000 0000 rs1[5:0] 001 rd 1011011"), "rs1 has 6 bits"),
    (unary("l", "0000000 00000 rs1 010 rd 1011011").replace("alu", "fast"), "core.units.fast"),
    (unary("m", "0000000 00000 rs1 011 rd 1011011").replace('alu"', 'alu", needs="Zbbb"'), "'zbb'"),
    (unary("n", "0000000 00000 rs1 100 rd 1011010"), "must end in 11"),
]


def test_the_built_in_descriptions_have_no_problem():
    findings = check_description()
    assert findings.problems == []
    assert findings.instructions == len(built_in_description().instructions)


def test_every_fault_is_found_in_one_go_with_its_line():
    text = "".join(source for source, _ in FAULTS)
    problems = check_description([("mine.isa", text)], units={"alu"}).problems
    wanted = [(at, message) for at, (_, message) in enumerate(FAULTS) if message]
    assert [(each.file, (each.line - 1) // 3) for each in problems] == [
        ("mine.isa", at) for at, _ in wanted
    ]
    for problem, (_, message) in zip(problems, wanted, strict=True):
        assert message in problem.message


def test_special_cases_and_hints_are_not_overlaps():
    special = unary("relu", "0000001 00000 rs1 000 rd 0001011", body="rd = max(rs1, 0)")
    hint = record("warm {rs1}", "0000000 00000 rs1 010 00000 0010011", "rs1: X", "prefetch(rs1)")
    assert check_description([("mine.isa", ASSORTED + special + hint)]).problems == []


def test_a_target_with_a_faulty_description_is_refused_at_once():
    text = RELU_ADD.replace("0001011", "0110011").replace("rs1 + rs2", "rs1")
    with pytest.raises(Error, match=r"mine.isa:4: .*never uses rs2\nmine.isa:4: .*that of mul"):
        load_target("mcu-scalar", {"descriptions": {"mine.isa": text}})
