"""Random programs over every described instruction do in the simulator what they do in QEMU.

A program is a row of cases. Each loads fresh operands, runs one instruction, and stores what that
wrote to a part of memory of its own, so that a difference names its instruction.
"""

import random
from bisect import bisect_right

import numpy as np
import pytest

from rivloom.isa.assembler import assemble
from rivloom.isa.instruction import Kind
from rivloom.isa.instruction_set import ELEMENT_WIDTHS
from rivloom.isa.legality import groups_of, vector_problem
from rivloom.isa.registers import CSRS, VType
from rivloom.isa.syntax import format_instruction
from rivloom.sim.structures import Stop
from support.machines import DATA, full_target, machine_with, random_operands, run_in_qemu

POOL_BYTES = 1 << 13
POOLS = [f"i{bits}" for bits in ELEMENT_WIDTHS] + ["f16", "f32", "f64"]
POINTER, SCRATCH = 3, 4  # gp and tp serve the cases, and are no instruction's operands


def pool(name, generator):
    """Random bits, mixed with the values at which arithmetic goes wrong."""
    dtype = np.dtype(f"{name[0]}{int(name[1:]) // 8}")
    values = np.frombuffer(generator.bytes(POOL_BYTES), dtype).copy()
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        special = np.array([0, 1, -1, limits.min, limits.max], dtype)
        ordinary = generator.integers(-70, 70, len(values)).astype(dtype)
    else:
        limits = np.finfo(dtype)
        powers = [
            2.0**bit for bit in (7, 8, 15, 16, 31, 32, 63, 64) if 2.0**bit < float(limits.max)
        ]
        edges = [0, 0.5, 1, 2.5, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
        special = np.array(edges + powers, dtype)
        signalling = (special[4:5].view(f"u{dtype.itemsize}") + 1).view(dtype)
        special = np.concatenate([special, -special, signalling])
        ordinary = generator.normal(0, 100, len(values)).astype(dtype)
    kinds = generator.integers(3, size=len(values))
    values[kinds == 1] = generator.choice(special, len(values))[kinds == 1]
    values[kinds == 2] = ordinary[kinds == 2]
    return values.tobytes()


class Program:
    def __init__(self, target, reads_flags, seed):
        self.isa, self.vlen, self.reads_flags = target.instruction_set, target.vlen, reads_flags
        self.random = random.Random(seed)
        self.pools = b"".join(pool(name, np.random.default_rng(seed)) for name in POOLS)
        self.lines, self.cases = [], []
        self.size = len(self.pools)
        self.word = "d" if self.isa.xlen == 64 else "w"

    def emit(self, text):
        self.lines.append(text)

    def fresh(self, size):
        """The address of some bytes that nothing else uses."""
        self.size += size + -size % 8
        return DATA + self.size - size - -size % 8

    def sample(self, dtype):
        """The address of at least half a pool of values of this type."""
        name = f"{'f' if dtype.is_float else 'i'}{max(8, dtype.bits)}"
        return DATA + POOLS.index(name) * POOL_BYTES + self.random.randrange(0, POOL_BYTES // 2, 8)

    def save(self, store, size):
        self.emit(f"li gp, {self.fresh(size)}; {store}(gp)")

    def save_csr(self, name):
        self.save(f"csrr tp, {name}; s{self.word} tp, 0", 8)

    def legal_operands(self, instruction, sew):
        while True:
            values = random_operands(instruction, self.random)
            kinds = [operand.kind for operand in instruction.operands]
            policies = self.random.random() < 0.5, self.random.random() < 0.5
            vtype = VType(sew, self.random.randint(-3, 3), *policies)
            for at, kind in enumerate(kinds):
                if kind is Kind.V and instruction.operands[at].field.pieces:
                    values[at] &= -self.random.choice([1, 8, 8])
            scalars = [v for v, kind in zip(values, kinds, strict=True) if kind is Kind.X]
            if POINTER in scalars or SCRATCH in scalars or not vtype.is_supported(self.isa.elen):
                continue
            if any(map(instruction.mentions, ("load", "store", "jump", "configure_vectors"))) and (
                not instruction.is_branch and (0 in scalars or len(set(scalars)) < len(scalars))
            ):
                continue
            if not (instruction.is_vector and vector_problem(self.isa, instruction, values, vtype)):
                return values, vtype

    def load_operands(self, instruction, types, values, groups):
        if groups:
            self.emit(f"li gp, {DATA + self.random.randrange(POOL_BYTES // 2)}; vl1re8.v v0, (gp)")
        for at, operand in enumerate(instruction.operands):
            if at in groups:
                load = f"vl{len(groups[at].registers)}re8.v v{values[at]}, "
            elif operand.kind is Kind.X:
                load = f"l{self.word} x{values[at]}, 0"
            elif operand.kind is Kind.F:
                load = f"fl{'w' if types[at].bits == 32 else 'd'} f{values[at]}, 0"
            else:
                continue
            self.emit(f"li gp, {self.sample(types[at])}; {load}(gp)")
            if operand.kind is Kind.F and types[at].bits == 16 and self.random.random() < 0.9:
                self.emit(f"lh tp, 0(gp); li gp, -65536; or tp, tp, gp; fmv.w.x f{values[at]}, tp")

    def aim(self, instruction, values, vtype):
        """Points the operands that must not be random at an address, a label or a CSR."""
        named = {operand.name: at for at, operand in enumerate(instruction.operands)}
        immediate = values[named["imm"]] if "imm" in named else 0
        if instruction.mentions("load") or instruction.mentions("store"):
            stride = (
                self.random.randint(-3, 3) * 4 if instruction.is_vector and "rs2" in named else 0
            )
            reach = abs(stride) * vtype.lanes(self.vlen)
            size = self.vlen if instruction.is_vector else 8
            writes = instruction.mentions("store")
            address = (self.fresh(2 * reach + size) if writes else DATA + 2 * POOL_BYTES) + reach
            self.emit(f"li x{values[named['rs1']]}, {address - immediate}")
            if instruction.is_vector and "rs2" in named:
                self.emit(f"li x{values[named['rs2']]}, {stride}")
        elif "offset" in named:
            values[named["offset"]] = 8
        elif instruction.mentions("jump"):
            base = f"x{values[named['rs1']]}"
            values[named["imm"]] = immediate = immediate // 2
            self.emit(f"auipc {base}, 0; addi {base}, {base}, {16 - immediate + immediate % 2}")
        elif "csr" in named:
            names = ["frm", "vxrm", "vxsat", "vcsr"] + ["fflags", "fcsr"] * self.reads_flags
            name = self.random.choice(names)
            values[named["csr"]] = CSRS[name]
            if name == "vxrm":  # QEMU keeps the bits above these two, which the standard reserves
                source = named["src"]
                if instruction.operands[source].kind is Kind.X:
                    self.emit(f"andi x{values[source]}, x{values[source]}, 3")
                else:
                    values[source] &= 3
            return name
        return None

    def add_case(self, instruction, sew):
        values, vtype = self.legal_operands(instruction, sew)
        types = self.isa.types(instruction, sew)
        groups = groups_of(instruction, types, values, vtype)
        start, first_line = self.size, len(self.lines)
        # The host's floats serve only rounding to nearest even.
        nearest = not self.reads_flags and self.random.random() < 0.8
        if nearest and (at := instruction.position_of(Kind.ROUNDING)) is not None:
            values[at] = self.random.choice([0, 7])
        self.emit(
            f"csrrwi zero, fcsr, 0; csrrwi zero, frm, {0 if nearest else self.random.randrange(5)}"
        )
        if instruction.is_vector:
            lanes = vtype.lanes(self.vlen)
            length = self.random.choice([lanes, lanes, 2 * lanes, self.random.randint(0, lanes)])
            self.emit(f"li tp, {length}; vsetvli tp, tp, {vtype}")
        self.load_operands(instruction, types, values, groups)
        csr = self.aim(instruction, values, vtype)
        self.emit(format_instruction(instruction, values))
        if instruction.mentions("jump"):
            self.emit("addi tp, zero, 77")
            self.save("sw tp, 0", 4)
            self.emit("addi tp, zero, 0")
        self.save_results(instruction, values, groups)
        configures = instruction.mentions("configure_vectors")
        for name in filter(
            None, [csr, self.reads_flags and "fflags", *["vl", "vtype"] * configures]
        ):
            self.save_csr(name)
        self.cases.append((start, "\n".join(self.lines[first_line:])))

    def save_results(self, instruction, values, groups):
        for at in instruction.writes:
            if at in groups:
                count = len(groups[at].registers)
                self.save(f"vs{count}r.v v{values[at]}, ", count * self.vlen // 8)
            elif instruction.operands[at].kind is Kind.X:
                self.save(f"s{self.word} x{values[at]}, 0", 8)
            else:
                self.save(f"fsd f{values[at]}, 0", 8)

    def finish(self):
        """Saves every register, and writes all of memory to standard output."""
        self.cases.append((self.size, "the registers at the end"))
        for number in range(32):
            self.save(f"s{self.word} x{number}, 0", 8)
            self.save(f"fsd f{number}, 0", 8)
            self.save(f"vs1r.v v{number}, ", self.vlen // 8)
        self.emit(f"li a0, 1; li a1, {DATA}; li a2, {self.size}; li a7, 64; ecall")
        self.emit("li a0, 0; li a7, 93; ecall")
        text = "\n".join(["li sp, 0", *self.lines])
        return assemble(text, self.isa).code, self.pools.ljust(self.size, b"\0")


def differing_cases(target, reads_flags, seed, folder):
    program = Program(target, reads_flags, seed)
    isa = target.instruction_set
    tested = isa.instructions.keys() - {"ecall", "ebreak"}
    for instruction in (each for each in isa.instructions.values() if each.mnemonic in tested):
        for sew in ELEMENT_WIDTHS:
            if isa.types(instruction, sew):
                program.add_case(instruction, sew)
    code, data = program.finish()
    expected = np.frombuffer(run_in_qemu(code, target, data, folder), np.uint8)
    machine = machine_with(code, target, data)
    assert machine.run() is Stop.ECALL
    assert machine.exact_floats == reads_flags
    assert tested <= machine.instruction_mix().keys()
    starts = [start for start, _ in program.cases]
    different = np.flatnonzero(machine.memory(DATA, len(data)) != expected)
    return [program.cases[at - 1][1] for at in sorted({bisect_right(starts, d) for d in different})]


@pytest.mark.parametrize("reads_flags", [True, False], ids=["exact", "host floats"])
@pytest.mark.parametrize(("xlen", "vlen"), [(64, 128), (64, 256), (64, 1024), (32, 128), (32, 512)])
def test_every_instruction_does_what_qemu_does(xlen, vlen, reads_flags, tmp_path):
    seed = xlen + vlen + reads_flags
    different = differing_cases(full_target(xlen, vlen), reads_flags, seed, tmp_path)
    assert not different, "\n\n".join(different[:5])
