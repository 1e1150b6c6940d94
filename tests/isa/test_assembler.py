"""The assembler and the disassembler, against llvm-mc and by running what they make."""

import random
import re
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

import pytest

from rivloom.errors import Error
from rivloom.isa.assembler import Label, Line, assemble, link
from rivloom.isa.disassembler import decode, disassemble
from rivloom.isa.instruction import Kind
from rivloom.isa.instruction_set import instruction_set
from rivloom.isa.legality import vector_problem
from rivloom.isa.registers import VType
from rivloom.sim.structures import Stop
from support import tools
from support.machines import full_target, machine_with, random_operands, run_assembly

BOTH_WIDTHS = pytest.mark.parametrize("xlen", [32, 64])
FEATURES = "+m,+a,+f,+d,+v,+zba,+zbb,+zicbop,+zifencei,+zfh,+zvfh,+zvfbfwma"


def llvm_code(text, xlen, folder):
    source, binary = folder / "code.o", folder / "code.bin"
    options = f"-triple=riscv{xlen}", f"-mattr={FEATURES}", "-filetype=obj"
    tools.run(tools.llvm("llvm-mc"), *options, "-o", source, stdin=text.encode())
    tools.run(tools.llvm("llvm-objcopy"), "-O", "binary", "-j", ".text", source, binary)
    return binary.read_bytes()


@cache
def random_lines(isa, each=8):
    """Every instruction, on registers that some vector type allows: llvm-mc refuses the rest."""
    generator, lines = random.Random(isa.xlen), []
    for instruction in isa.instructions.values():
        found = 0
        while found < each:
            values = random_operands(instruction, generator)
            vtypes = [VType(sew, 0) for sew in (16, 32, 64)]
            vectors = [
                v for o, v in zip(instruction.operands, values, strict=True) if o.kind is Kind.V
            ]
            if instruction.is_vector and (
                len(set(vectors)) < len(vectors)
                or all(vector_problem(isa, instruction, values, vtype) for vtype in vtypes)
            ):
                continue
            found += 1
            lines.append(Line(instruction, tuple(values)))
    return lines


@BOTH_WIDTHS
def test_every_instruction_encodes_as_llvm_encodes_it(xlen, tmp_path):
    isa = full_target(xlen).instruction_set
    lines = random_lines(isa)
    ours = link(lines, isa).code
    # With C on, LLVM would shorten the others too.
    texts = (f".option {'no' * (line.instruction.size == 4)}rvc\n{line}" for line in lines)
    theirs = llvm_code("\n".join(texts), xlen, tmp_path)
    starts = accumulate((line.instruction.size for line in lines), initial=0)
    words = [slice(*span) for span in pairwise(starts)]
    assert [
        str(line) for line, at in zip(lines, words, strict=True) if ours[at] != theirs[at]
    ] == []
    assert len(ours) == len(theirs)


@BOTH_WIDTHS
def test_every_instruction_survives_disassembly_and_reassembly(xlen):
    isa = full_target(xlen).instruction_set
    lines = random_lines(isa)
    code = link(lines, isa).code
    decoded = [found for _, found in disassemble(code, isa)]
    for line, found in zip(lines, decoded, strict=True):
        if found.instruction is line.instruction:
            assert found.values == line.arguments
        else:  # a special case of it, as c.nop is of c.addi
            assert found.instruction.encoding.mask > line.instruction.encoding.mask
    assert assemble("\n".join(map(str, decoded)), isa).code == code


@BOTH_WIDTHS
def test_any_word_disassembles_to_text_that_gives_it_back(xlen):
    isa = full_target(xlen).instruction_set
    generator = random.Random(1)
    words = [generator.getrandbits(32) | generator.choice([0, 3, 0x53]) for _ in range(20_000)]
    code = b"".join(word.to_bytes(4, "little") for word in words) + bytes(2)
    text = "\n".join(str(found) for _, found in disassemble(code, isa))
    assert assemble(text, isa).code == code


@BOTH_WIDTHS
def test_aliases_and_labels_mean_what_they_mean_to_llvm(xlen, tmp_path):
    text = """
        top: nop; mv a0, fp; ret
        j end; jal top; jalr t1  # a comment; with a semicolon
        beqz a0, top; bnez x31, end; bltu a0, a1, .+8
        csrr t0, vlenb; csrw frm, a0; csrs 0x300, a1
        lw a0, (sp); addi a0, a0, -0x10; fence rw, w
        vsetvli t0, a0, e32, m4, tu, ma; fcvt.w.s a0, f10, rtz; fadd.s f0, f1, f2
        fcvt.d.s f0, f1; fcvt.d.w f0, a0; fcvt.d.wu f0, a0
        end:
    """
    ours = assemble(text, full_target(xlen).instruction_set).code
    assert ours.hex(" ", 4) == llvm_code(text, xlen, tmp_path).hex(" ", 4)


@BOTH_WIDTHS
def test_li_builds_any_constant(xlen):
    generator = random.Random(xlen)
    edges = [(1 << bit) + near for bit in range(xlen) for near in (-0x801, -0x800, -1, 0, 0x7FF)]
    values = [value for value in edges if value < 1 << xlen]
    values += [-value for value in values if value <= 1 << xlen - 1]
    values += [generator.getrandbits(generator.randint(1, xlen)) for _ in range(200)]
    for start in range(0, len(values), 31):
        batch = values[start : start + 31]
        text = "\n".join(f"li x{at}, {value}" for at, value in enumerate(batch, 1))
        registers = run_assembly(text, full_target(xlen)).registers.x[1 : 1 + len(batch)]
        assert [r % 2**xlen for r in registers] == [value % 2**xlen for value in batch]


def run_across(gap, before, after, without=()):
    """Runs two pieces of text that have `gap` bytes between them, which must be jumped over."""
    isa = full_target().instruction_set
    linker_isa = replace(isa, subset=frozenset(isa.instructions.keys() - without))

    def items(text):
        for statement in text.split(";"):
            if statement.endswith(":"):
                yield Label(statement.strip(" :"))
            elif named := re.search(r"\b(far|back|start)$", statement):
                (line,) = assemble(statement[: named.start()] + ". + 0", isa).items
                yield Line(line.instruction, (*line.arguments[:-1], named[0]))
            else:
                yield from assemble(statement, isa).items

    filler = [Line(isa["ecall"], ())] * (gap // 4)
    machine = machine_with(link([*items(before), *filler, *items(after)], linker_isa).code)
    assert machine.run(limit=100) is Stop.EBREAK
    return machine.registers.x


@pytest.mark.parametrize("gap", [4080, 4084, 4088, 4092, 4096, 1 << 20])
@pytest.mark.parametrize("without", [(), ("bge", "bgeu")], ids=["all", "no opposites"])
def test_branches_reach_labels_at_any_distance(gap, without):
    x = run_across(
        gap,
        "li a0, 1; beq a0, zero, far; li a1, 5; bltu zero, a0, far; back:; addi a2, a2, 7; ebreak",
        "far:; blt a0, zero, back; addi a2, a1, 30; bne a0, zero, back; ecall",
        without,
    )
    assert x[12] == 42


def test_a_far_call_returns_to_its_caller():
    x = run_across(1 << 20, "jal far; addi a0, a0, 2; ebreak", "far:; li a0, 40; ret")
    assert x[10] == 42


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nop\nvfmac.vf v0, f0, v8", r"line 2: .*no 'vfmac.vf'.*'vfm[as]c?a?c.vf'"),
        ("add a0, a1", "line 1: expected add"),
        ("add a0, a1, f2", "'f2' is not one of the x registers"),
        (
            "nop\naddi a0, a0, 2048",
            "line 2: addi cannot encode 2048 as imm: it takes -2048 to 2047",
        ),
        ("addi a0, a0,", "not a number"),
        ("li a0, 0x10000000000000000", "does not fit"),
        ("beq a0, a1, . + 3", "in steps of 2"),
        ("j nowhere", "nowhere is not defined"),
        ("here: nop\nhere: nop", "here is defined twice"),
        (".insn 4, 0x100000003", "cannot encode 4294967299"),
    ],
)
def test_bad_assembly_is_refused_with_its_cause(text, message):
    with pytest.raises(Error, match=message):
        assemble(text, full_target().instruction_set)


def test_an_instruction_set_has_only_its_own_extensions():
    word = int.from_bytes(assemble("mul a0, a1, a2", instruction_set("rv32im")).code, "little")
    assert decode(word, instruction_set("rv32i")).instruction is None
    for isa, text in [("rv32i", "mul a0, a1, a2"), ("rv32imf", "ld a0, 0(a1)")]:
        with pytest.raises(Error, match="has no"):
            assemble(text, instruction_set(isa))
