"""The description language: what a record gives, and how a faulty one is reported."""

import re

import pytest

from rivloom.isa.assembler import assemble
from rivloom.isa.description import BUILT_IN, read_description
from rivloom.isa.elaborate import behaviour_of, operand_types
from rivloom.isa.instruction import DescriptionError
from rivloom.isa.instruction_set import instruction_set
from support.tools import ROOT

RECORD = """extension("Xmine")

@instruction("relu.add {rd}, {rs1}, {rs2}", "0000001 rs2 rs1 000 rd 0001011", unit="alu")
def relu_add(rd: X, rs1: X, rs2: X):
    total = rs1 + rs2
    rd = max(total, 0)
"""


def elaborated(text, before=()):
    description = read_description([*before, ("mine.isa", text)])
    for instruction in description.instructions:
        if instruction.file == "mine.isa" and operand_types(instruction, 64, 32):
            behaviour_of(instruction, 64, 32)
    return description


def built_in_files():
    return [(path.name, path.read_text("utf-8")) for path in BUILT_IN]


def test_one_record_gives_an_encoding_and_the_registers_that_it_uses():
    isa = instruction_set("rv64i_xmine", elaborated(RECORD, built_in_files()))
    word = 0b0000001_00011_00010_000_00001_0001011
    assert assemble("relu.add x1, x2, x3", isa).code == word.to_bytes(4, "little")
    assert (isa["relu.add"].writes, isa["relu.add"].reads) == ((0,), (1, 2))


def test_the_manuals_examples_are_valid():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/isa.md").read_text("utf-8"), re.S)
    description = elaborated("\n".join(examples), built_in_files())
    assert sum(each.file == "mine.isa" for each in description.instructions) >= len(examples)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("rs1 + rs2", "rs1 +", 5, "invalid syntax"),
        ("rs1 + rs2", "rs1 + rs3", 5, "unknown name 'rs3'"),
        ("rs1 + rs2", "rs1 ** rs2", 5, "Pow is not supported"),
        ("rs1 + rs2", "rs1 + f32(rs2)", 5, ""),
        ("rs1 + rs2", "1 / 0", 5, "zero"),
        ("rs1 + rs2", "rs1.real", 5, "cannot contain"),
        ("rs1 + rs2", "open('file')", 5, "unknown name 'open'"),
        ("rs1 + rs2", "wide(wide(Word))(rs1)", 5, "type"),
        ("rd = max(total, 0)", "max(total, 0)", 6, "no effect"),
        ("rd = max(total, 0)", "bits(total)", 6, "no effect"),
        ("rd = max(total, 0)", "vl = 3", 6, "cannot assign"),
        ("max(total, 0)", "i8(total)", 6, "rd is i64, but gets i8"),
        ("total = rs1 + rs2", "while rs1: pass", 5, "cannot contain"),
        ("rs1 + rs2", "count_ones(f32(rs1))", 5, "count_ones cannot take f32"),
        ("rs1 + rs2", "saturate(f32, rs1)", 5, "saturate cannot give f32"),
        ("total = rs1 + rs2", "for i in range(rs1): pass", 5, "only a loop over `lane` may vary"),
        ('unit="alu"', 'unit="alu", reserved={rs3: 0}', 4, "reserved takes operands"),
        ('unit="alu"', 'unit="alu", needs_at=64', 4, "needs_at must be written as"),
        ('extension("Xmine")', 'short_form("c.x", "0000000000000000")', 1, "must be `of` an"),
        ("0000001", "000001", 4, "31 bits"),
        ("rs2 rs1 000", "rs3 rs1 000", 4, "rs2 is not in the encoding"),
        (", {rs2}", "", 4, "rs2 must be both an operand and in the syntax"),
        ("rs2: X", "rs2: Y", 4, "operand rs2 must be one of"),
        ("rs2: X", "rs2: F", 4, "needs an element type"),
        ('unit="alu"', 'units="alu"', 4, "Did you mean 'unit'"),
        (', unit="alu"', "", 4, "needs a unit"),
        ('unit="alu"', 'unit="alu", each=ROWS', 4, "no table 'ROWS'"),
        ('extension("Xmine")', "import os", 1, "expected an instruction"),
        ('extension("Xmine")', "format_version = 2", 1, "newer Rivloom"),
        ('extension("Xmine")', 'T = table("a b", (1, 2), (3,))', 1, "needs 2 cells"),
    ],
)
def test_a_fault_is_reported_with_its_file_and_line(old, new, line, message):
    assert old in RECORD
    with pytest.raises(DescriptionError, match=f"^mine.isa:{line}: .*{re.escape(message)}"):
        elaborated(RECORD.replace(old, new))
