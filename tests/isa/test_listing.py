"""Disassembly for people, against llvm-objdump and by assembling it again."""

import random
import re

import pytest

from rivloom.isa.assembler import assemble
from rivloom.isa.binaries import Code
from rivloom.isa.instruction import Kind
from rivloom.isa.listing import listing_text, rows_of
from support import tools
from support.isa_tools import FEATURES, llvm_object
from support.machines import full_target, random_operands

BOTH_WIDTHS = pytest.mark.parametrize("xlen", [32, 64])


def special_words(isa):
    """Instructions on the few registers and numbers that aliases single out."""
    generator = random.Random(isa.xlen)
    meant = {alias.meaning.partition(" ")[0] for alias in isa.description.aliases}
    special = {Kind.CSR: [1, 2, 3, 0x300, 0xC00, 0xC02], Kind.IMMEDIATE: [0, 1, -1, 255]}
    special |= {Kind.X: [0, 1, 9], Kind.F: [1, 2], Kind.V: [8, 8, 16], Kind.ORDERING: [15, 3]}
    special[Kind.WHOLE] = [0, 8]
    for instruction in (isa[name] for name in sorted(meant & isa.instructions.keys())):
        for _ in range(60):
            values = random_operands(instruction, generator)
            for at, operand in enumerate(instruction.operands):
                if choices := [v for v in special.get(operand.kind, []) if operand.field.holds(v)]:
                    values[at] = generator.choice(choices)
            yield instruction.encode(values)


@BOTH_WIDTHS
@pytest.mark.parametrize("aliases", [True, False])
def test_aliases_are_printed_where_objdump_prints_them(xlen, aliases, tmp_path):
    isa = full_target(xlen).instruction_set
    words = sorted(set(special_words(isa)) - {0xC0001073})  # to LLVM, unimp is not an alias
    path = llvm_object("\n".join(f".insn 4, {word}" for word in words), xlen, tmp_path)
    options = f"--mattr={FEATURES}", "--no-print-imm-hex", *["-Mno-aliases"] * (not aliases)
    dump = tools.run(tools.llvm("llvm-objdump"), "-d", *options, path).decode()
    theirs = re.findall(r"^ +\w+: \w{8} +\t(.*)", dump, re.MULTILINE)
    code = b"".join(word.to_bytes(4, "little") for word in words)
    ours = [row.text for row in rows_of([Code(code)], isa, aliases)]

    def without_destination(text):
        return re.sub(r"\. [-+] \d+$|\.L\w+$|0x\w+ <.*| <.*", "", " ".join(text.split()))

    pairs = zip(map(without_destination, ours), map(without_destination, theirs), strict=True)
    assert [(a, b) for a, b in pairs if a != b] == []


@BOTH_WIDTHS
def test_any_bytes_come_back_from_their_listing(xlen):
    isa = full_target(xlen).instruction_set
    code = b"".join(word.to_bytes(4, "little") for word in sorted(set(special_words(isa))))
    code += random.Random(xlen).randbytes(12_001)
    symbols = ((0, "twice"), (4, "twice"), (8, "a0"), (12, "9 odd\n;name"), (16, "."))
    text = listing_text(list(rows_of([Code(code, 0x100, ".te xt", symbols)], isa)))
    assert assemble(text, isa).code == code
