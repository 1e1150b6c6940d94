"""Assembly as people write it, against what llvm-mc and lld make of the same text."""

import random
import re

import pytest

from rivloom.errors import Error
from rivloom.isa.aliases import aliases_of
from rivloom.isa.assembler import Line, assemble
from rivloom.isa.disassembler import decode
from rivloom.isa.instruction_set import instruction_set
from support.isa_tools import FEATURES, image_of, linked, llvm_object
from support.machines import full_target, random_operands

BOTH_WIDTHS = pytest.mark.parametrize("xlen", [32, 64])

PROGRAM = r"""
    .file "program.s"   // every style of comment
    .equ COUNT, 4 * (3 + 1)  # another; with a semicolon
    STEP = COUNT >> 2 | 1 << 4
    .option push
    .option {rvc}
    .section .text.first, "ax", @progbits
    .globl start; .type start, @function
start: /* one that spans
    lines */ ADDI SP, sp, -COUNT
1:  lui a0, %hi(table + 4); lw a1, %lo(table + 4)(a0); sw a1, (COUNT + 4) * 2 ( sp )
2:  auipc a2, %pcrel_hi(message); addi a2, a2, %pcrel_lo(2b)
    j 4f
3:  lbu a3, %pcrel_lo(4f)(a3); j 1f
4:  auipc a3, %pcrel_hi(message + 1); bnez a3, 3b
1:  bgt a0, a1, 1b; beq a0, a1, 1f; beqz a0, far; blt a0, a1, far
    la a0, table; lla a1, message; call far; tail start; lw a4, table; fsw fa0, table, t0
    .set STEP, STEP + 1
    li a0, STEP; li a1, 'a' + 010 + 0b11; li a2, ';'; li a3, -7 / 2; li a4, -7 % 4; li a5, ~5
    .balign 16
1:  vsetvli t0, a0, e32, m4, ta, ma; VSETIVLI zero, 8, E8, MF2, TU, MU
    csrr a0, mepc; csrw mtvec, a0; fadd.s fa0, fa1, fa2, RTZ
    .option pop
    .insn r CUSTOM_0, 1, 2, a0, fa1, v3; .insn i 0x13, 0, a0, a1, -1; .insn i LOAD, 2, a0, 8(sp)
    .insn s STORE, 2, a0, -8(sp); .insn b BRANCH, 1, a0, a1, 1b; .insn u LUI, a0, 0xfffff
    .insn j JAL, ra, 1b; .insn r4 MADD, 7, 0, fa0, fa1, fa2, fa3; .insn 0x13; .insn 4, 0x0b
    .size start, . - start
    .rodata
message: .asciz "a#b;\"c\"\n\101\x42", "/* */"
    .p2align 3
table: .word start, far - start, . - table; .half -1, 0xffff; .byte 1, 2; .align 2
    .dword 1 << 63, -2; .float 1.5; .double -0.1; .zero 3
    .section .text.first
    .space 5000
far: ret
    .section .debug_mine, "", @progbits; .uleb128 300
    .section .note.GNU-stack, "", @progbits
"""


def expected(text, xlen, folder, base=0, features=FEATURES):
    return image_of(linked(llvm_object(text, xlen, folder, features), base))


@BOTH_WIDTHS
@pytest.mark.parametrize("rvc", ["rvc", "norvc"])
def test_a_program_gives_the_bytes_that_llvm_gives(xlen, rvc, tmp_path):
    text = PROGRAM.replace("{rvc}", rvc)
    ours = assemble(text.replace("\n", "\r\n"), full_target(xlen).instruction_set, base=0x7000_0800)
    lowered = re.sub("ADDI SP|VSETIVLI.*|RTZ", lambda found: found[0].lower(), text)
    theirs = expected(".option rvc\n.option norvc\n" + lowered, xlen, tmp_path, 0x7000_0800)
    assert ours.code.hex(" ", -2) == theirs.hex(" ", -2)


def test_a_constant_may_be_defined_after_its_use():
    isa = full_target().instruction_set
    later = assemble("li a0, BIG; j end; end: .word SIZE; BIG = 0x12345; SIZE = end + 1", isa)
    assert later.code == assemble("li a0, 0x12345; j . + 4; .word 13", isa).code


def test_omitted_vector_policies_are_undisturbed():
    isa = full_target().instruction_set
    short = "vsetvli t0, a0, e32; vsetvli t0, a0, e8, m2; vsetvli t0, a0, e16, mf2, ta"
    full = "e32, m1, tu, mu", "e8, m2, tu, mu", "e16, mf2, ta, mu"
    assert [str(line) for line in assemble(short, isa).items] == [
        f"vsetvli t0, a0, {vtype}" for vtype in full
    ]


def spelt(alias):
    """The alias with operands of the right kinds."""
    name = alias.spelling.partition(" ")[0]
    is_float = "." in name and name[0] == "f"
    operands = {"rd": "a0", "rs": "a1", "rt": "a2", "imm": "3", "offset": "here", "symbol": "here"}
    operands |= {"csr": "mstatus", "vd": "v8", "vs": "v4", "va": "v4", "vb": "v2", "vt": "v6"}
    if is_float:
        operands |= {"rs": "a1" if name == "fmv.s.x" else "fa1", "rt": "fa2"}
    if (is_float and not re.match(r"fg|fmv\.x", name)) or re.fullmatch("f[ls][hwd]", name):
        operands["rd"] = "fa0"
    return {alias.spelling.format(**operands, vm=mask) for mask in ("", ", v0.t")}


@pytest.mark.parametrize("name", ["rv32gv_zfh", "rv64gv_zfh", "rv64gv_zba_zbb_zfh"])
def test_every_alias_means_what_it_means_to_llvm(name, tmp_path):
    isa = instruction_set(name)
    lines = sorted({t for each in aliases_of(isa).values() for a in each for t in spelt(a)})
    text = "here: " + "\n".join(lines)
    features = "+m,+d,+v,+zfh" + ",+zba,+zbb" * ("zba" in name)
    assert len(lines) > 150
    theirs = expected(text, isa.xlen, tmp_path, features=features)
    assert assemble(text, isa).code.hex(" ", -4) == theirs.hex(" ", -4)


@BOTH_WIDTHS
def test_compression_chooses_what_llvm_chooses(xlen, tmp_path):
    isa, generator = full_target(xlen).instruction_set, random.Random(xlen)
    lines = []
    for short in (each for each in isa.instructions.values() if each.size == 2):
        for _ in range(40):
            full, values = short.expand(random_operands(short, generator))
            near = list(values)
            if len(near) == 3 and full.operands[2].kind is full.operands[1].kind:
                near[1:] = near[2], near[1]
            elif near:
                at = generator.randrange(len(near))
                near[at] = random_operands(full, generator)[at]
            lines += [Line(full, values), Line(full, tuple(near))]
    lines = [line for line in lines if "." not in str(line)] + ["1: j 1b; beqz a0, 1b; jal 1b"]
    text = ".option rvc\n" + "\n".join(map(str, lines))
    ours = assemble(text, isa)
    theirs = image_of(llvm_object(text, xlen, tmp_path), "-j", ".text")
    offset = 0
    for line in ours.items:
        word = int.from_bytes(theirs[offset : offset + 4], "little")
        word &= 0xFFFF if word & 3 != 3 else -1
        assert str(line) == str(decode(word, isa))
        offset += line.instruction.size
    assert ours.code == theirs


def test_nothing_is_compressed_unless_asked():
    assert len(assemble("addi a0, a0, 1; c.addi a0, 1", full_target().instruction_set).code) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("j 1b", "1b is not defined"),
        ("lw a0, 4096(a1)", "takes -2048 to 2047"),
        ("addi a0, a0, 1 2", "not a number"),
        ("addi a0, a0, (1", "expected|not a number"),
        ("li a0, 1 / 0", "divides by zero"),
        ("li a0, 1 << 99999999999", "cannot shift"),
        ("li a0, " + "(" * 999 + "1" + ")" * 999, "too long"),
        ("li a0", "expected li"),
        ("mv a0", "expected mv"),
        ("addi a0, a0, %pcrel_lo(.)", "label of an instruction with %pcrel_hi"),
        ("lui a0, %got(x)", "x is not defined"),
        ("vsetvli t0, a0, e33, m1", "not a vector type"),
        ("a = b; b = a; .word a", "in terms of itself"),
        (".byte 256", "does not fit in 8 bits"),
        (".balign 3", "power of two"),
        (".space 1 << 40", "takes a size"),
        (".space end; end:", "only constants"),
        (".wrod 1", "Did you mean '.word'"),
        (".option pop", "no .option push"),
        (".ascii text", "double quotes"),
        (".insn q 1, 2", "formats"),
        ("j end; .space 1 << 20; end:", "jal cannot encode"),
        ("c.addi4spn a0, sp, 0", "cannot encode 0"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_refused_with_its_file_and_line(text, message):
    with pytest.raises(Error, match=rf"^bad\.s:3: .*({message})"):
        assemble(f"/*\n*/ nop\n{text}", full_target().instruction_set, "bad.s")


def test_all_faults_are_reported_together():
    with pytest.raises(Error) as raised:
        assemble("j nowhere\nnop\nfrob a0", full_target().instruction_set, "bad.s")
    assert re.findall(r"bad\.s:(\d)", str(raised.value)) == ["1", "3"]
