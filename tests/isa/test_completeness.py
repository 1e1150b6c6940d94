"""The descriptions have every instruction that LLVM has in their extensions, and no other."""

import random
import re
import subprocess

import pytest

from rivloom.isa.instruction import Kind
from rivloom.isa.legality import vector_problem
from rivloom.isa.registers import ROUNDING_MODES
from support import tools
from support.machines import full_target

FEATURES = "+m,+a,+f,+d,+c,+v,+zba,+zbb,+zicbop,+zifencei,+zfh,+zvfh,+zvfbfwma"
PRIVILEGED = {"mret", "sret", "dret", "wfi", "sfence.vma"}
TRAPS = {"unimp", "c.unimp"}


def sweep():
    """Every 16-bit word, and 32-bit ones with every opcode, funct3 and funct7. Some instructions
    are told apart by one register field, so each of its values is tried too."""
    generator = random.Random(0)
    yield from (word for word in range(1 << 16) if word & 3 != 3)
    for opcode in range(3, 128, 4):
        if opcode & 0x1F == 0x1F:
            continue  # longer than 32 bits
        for funct3 in range(8):
            for funct7 in range(128):
                fixed = funct7 << 25 | funct3 << 12 | opcode
                if opcode in (0x07, 0x13, 0x1B, 0x27, 0x53):
                    yield from (fixed | rs2 << 20 | 8 << 15 | 8 << 7 for rs2 in range(17))
                elif opcode == 0x57 and funct7 >> 5 == 1:
                    yield from (fixed | rs1 << 15 | 8 << 7 for rs1 in range(32))
                else:
                    yield from (fixed, fixed | 1 << 20, fixed | 3 << 20 | 7 << 15)
                    yield fixed | generator.getrandbits(32) & 0x01FF8F80


def llvm_mnemonics(words, xlen):
    sizes = (4 if word & 3 == 3 else 2 for word in words)
    spelt = (
        word.to_bytes(size, "little").hex(" ") for word, size in zip(words, sizes, strict=True)
    )
    text = "\n".join("0x" + each.replace(" ", " 0x") for each in spelt)
    options = f"-triple=riscv{xlen}", f"-mattr={FEATURES}", "-M", "no-aliases", "-show-encoding"
    command = [tools.llvm("llvm-mc"), "-disassemble", "--no-warn", *options]
    listing = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    found = re.findall(r"^\t(\S+).*# encoding: \[(.*)\]", listing.stdout, re.M)
    return {
        int.from_bytes(bytes.fromhex(re.sub("0x|,", "", encoding)), "little"): mnemonic
        for mnemonic, encoding in found
    }


def our_mnemonic(word, isa):
    instruction = isa.identify(word)
    if instruction is None:
        return ""
    values, rounding = instruction.decode(word), instruction.position_of(Kind.ROUNDING)
    if rounding is not None and values[rounding] not in ROUNDING_MODES.values():
        return ""
    if instruction.is_vector and not instruction.uses_vtype:
        return "" if vector_problem(isa, instruction, values, None) else instruction.mnemonic
    is_hint = instruction.mnemonic == "c.addi" and values[0] == 0
    return "c.nop" if is_hint else instruction.mnemonic


@pytest.mark.parametrize("xlen", [32, 64])
def test_words_decode_as_llvm_decodes_them(xlen):
    isa = full_target(xlen).instruction_set
    words = list(sweep())
    theirs = llvm_mnemonics(words, xlen)
    different = {}
    for word in words:
        ours, expected = our_mnemonic(word, isa), theirs.get(word, "")
        if ours != expected and expected not in PRIVILEGED | TRAPS:
            different[ours, expected] = hex(word)
    assert not different, different
    assert set(theirs.values()) - PRIVILEGED - TRAPS <= isa.instructions.keys()
    assert len(set(theirs.values())) > 0.98 * len(isa.instructions)
