"""The forms of `.insn`, which spells an instruction by its fields instead of its name."""

from __future__ import annotations

from functools import cache

from rivloom.isa.description import read_description
from rivloom.isa.instruction import Instruction

OPCODES = {
    name: number << 2 | 3
    for number, name in enumerate(
        (
            *("LOAD", "LOAD_FP", "CUSTOM_0", "MISC_MEM", "OP_IMM", "AUIPC", "OP_IMM_32", ""),
            *("STORE", "STORE_FP", "CUSTOM_1", "AMO", "OP", "LUI", "OP_32", ""),
            *("MADD", "MSUB", "NMSUB", "NMADD", "OP_FP", "OP_V", "CUSTOM_2", ""),
            *("BRANCH", "JALR", "", "JAL", "SYSTEM", "OP_VE", "CUSTOM_3", ""),
        )
    )
    if name
}

# A register here may be of any file, so each is described as its number.
_FORMATS = """
@instruction(".insn r {op}, {f3}, {f7}, {rd}, {rs1}, {rs2}",
             "f7[6:0] rs2 rs1 f3[2:0] rd op[6:0]", unit="")
def r(op: UImm, f3: UImm, f7: UImm, rd: UImm, rs1: UImm, rs2: UImm): pass

@instruction(".insn {name} {op}, {f3}, {f2}, {rd}, {rs1}, {rs2}, {rs3}",
             "rs3 f2[1:0] rs2 rs1 f3[2:0] rd op[6:0]", unit="", each=table("name", "r4", "r"))
def r4(op: UImm, f3: UImm, f2: UImm, rd: UImm, rs1: UImm, rs2: UImm, rs3: UImm): pass

@instruction(".insn i {op}, {f3}, {rd}, {rest}", "imm[11:0] rs1 f3[2:0] rd op[6:0]", unit="",
             each=table("rest", "{rs1}, {imm}", "{imm}({rs1})"))
def i(op: UImm, f3: UImm, rd: UImm, rs1: UImm, imm: Imm): pass

@instruction(".insn s {op}, {f3}, {rs2}, {imm}({rs1})",
             "imm[11:5] rs2 rs1 f3[2:0] imm[4:0] op[6:0]", unit="")
def s(op: UImm, f3: UImm, rs2: UImm, rs1: UImm, imm: Imm): pass

@instruction(".insn {name} {op}, {f3}, {rs1}, {rs2}, {to}",
             "to[12|10:5] rs2 rs1 f3[2:0] to[4:1|11] op[6:0]", unit="",
             each=table("name", "b", "sb"))
def b(op: UImm, f3: UImm, rs1: UImm, rs2: UImm, to: Offset): pass

@instruction(".insn u {op}, {rd}, {imm}", "imm[19:0] rd op[6:0]", unit="")
def u(op: UImm, rd: UImm, imm: UImm): pass

@instruction(".insn {name} {op}, {rd}, {to}", "to[20|10:1|11|19:12] rd op[6:0]", unit="",
             each=table("name", "j", "uj"))
def j(op: UImm, rd: UImm, to: Offset): pass

@instruction(".insn {size}, {word}", "word[{top}:0]", unit="",
             each=table("size top", (2, 15), (4, 31)))
def whole(word: UImm): pass
"""


@cache
def raw_formats() -> list[Instruction]:
    return read_description([("", _FORMATS)]).instructions
