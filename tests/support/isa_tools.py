"""What the tests of the `rivloom isa` tools share: LLVM's assembler, and instructions to try."""

import json

import pytest

from rivloom.cli import main
from support import tools

EXAMPLES = tools.ROOT / "examples"
FEATURES = "+m,+a,+f,+d,+v,+zba,+zbb,+zicbop,+zifencei,+zfh,+zvfh,+zvfbfwma"

RELU_ADD = """extension("Xmine")

@instruction("relu.add {rd}, {rs1}, {rs2}", "0000001 rs2 rs1 000 rd 0001011", unit="alu")
def relu_add(rd: X, rs1: X, rs2: X):
    rd = max(rs1 + rs2, 0)
"""
ASSORTED = f"""{RELU_ADD}
@instruction("maci {{rd}}, {{rs1}}, {{imm}}", "imm[11:0] rs1 001 rd 0001011", unit="mul")
def maci(rd: X[i32], rs1: X[i32], imm: Imm[i32]):
    rd = rd + rs1 * imm

@instruction("sneg {{rs2}}, {{imm}}({{rs1}})", "imm[11:5] rs2 rs1 010 imm[4:0] 0001011",
             unit="store")
def store_negated(rs2: X[i16], rs1: X, imm: Imm):
    store(rs1 + imm, -rs2)

@instruction("clamp {{rd}}, {{rs1}}, {{rs2}}, {{rs3}}", "rs3 00 rs2 rs1 011 rd 0001011", unit="alu")
def clamp(rd: X, rs1: X, rs2: X, rs3: X):
    rd = min(max(rs1, rs2), rs3)

@instruction("vwsqacc.vi {{vd}}, {{vs2}}, {{imm}}{{vm}}", "000001 vm vs2 imm 011 vd 1011011",
             unit="vmul", needs="Zve32x")
def square(vd: V[wide(Int)], vs2: V[Int], imm: Imm[Int], vm: Mask):
    vd = vd + wide(Int)(vs2) * wide(Int)(vs2 + imm)
"""


def command(capfd, *arguments, status=0):
    """The standard output and error of `rivloom isa`."""
    capfd.readouterr()
    with pytest.raises(SystemExit) as exit:
        main(["isa", *map(str, arguments)])
    out, err = capfd.readouterr()
    assert exit.value.code == status, out + err
    return json.loads(out) if "--json" in arguments and out else out, err


def llvm_object(text, xlen, folder, features=FEATURES):
    path = folder / "code.o"
    options = f"-triple=riscv{xlen}", f"-mattr={features}", "-filetype=obj"
    tools.run(tools.llvm("llvm-mc"), *options, "-o", path, stdin=text.encode())
    return path


def image_of(path, *options):
    binary = path.with_suffix(".bin")
    tools.run(tools.llvm("llvm-objcopy"), "-O", "binary", *options, path, binary)
    return binary.read_bytes()


def linked(path, base=0):
    """An executable with the code at `base`, and the data straight after it."""
    script, program = path.with_suffix(".ld"), path.with_suffix(".elf")
    sections = ".text : { *(.text*) } .rodata : { *(.rodata*) } .data : { *(.data*) }"
    script.write_text(f"SECTIONS {{ . = {base}; {sections} }}")
    tools.run(tools.llvm("ld.lld"), "--no-relax", "-e", base, "-T", script, path, "-o", program)
    return program
