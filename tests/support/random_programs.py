"""Random programs over every instruction of a target, run in the simulator and under QEMU.

A program is a row of cases. Each loads fresh operands from pools of values, runs one instruction,
and stores what that wrote to a part of memory of its own, so that a difference names its case.
"""

import random
from bisect import bisect_right

import numpy as np

from rivloom.expr.dtypes import DTYPES
from rivloom.isa.assembler import assemble
from rivloom.isa.instruction import Kind
from rivloom.isa.instruction_set import ELEMENT_WIDTHS
from rivloom.isa.legality import groups_of, vector_problem
from rivloom.isa.registers import CSRS, VType
from rivloom.isa.syntax import format_instruction
from rivloom.sim.structures import Stop
from support.machines import DATA, machine_with, random_operands, run_in_qemu

POOL_BYTES = 1 << 13
POOLS = [
    *(f"{kind}{bits}" for kind in "iu" for bits in ELEMENT_WIDTHS),
    *("f16", "bf16", "f32", "f64"),
]
"""The unsigned ones are for indexed accesses."""
POINTER, SCRATCH = 3, 4  # gp and tp serve the cases, and are no instruction's operands
UNTESTED = {"ecall", "ebreak", "c.ebreak"}
_TAKE_A_LANE = {"vslideup.vx", "vslidedown.vx", "vrgather.vx"}
_INSERT = {"vslide1up.vx", "vslide1down.vx"}
_PAGE = 0x1000
_END = "END_OF_MEMORY"


def _least_index(bits):
    """Indices have their top bit set, which shows whether they are extended with zeros."""
    return 1 << bits - 1


def _pool(name, generator):
    """Random bits, mixed with the values at which arithmetic goes wrong."""
    dtype = DTYPES[name].numpy
    values = np.frombuffer(generator.bytes(POOL_BYTES), dtype).copy()
    if name[0] == "u":
        return (values % 128 + dtype.type(_least_index(8 * dtype.itemsize))).tobytes()
    if name[0] == "i":
        limits = np.iinfo(dtype)
        halves = [1 << 4 * dtype.itemsize - 1, limits.min // 2, limits.max // 2 + 1]
        special = np.array([0, 1, -1, limits.min, limits.max, *halves], dtype)
        ordinary = generator.integers(-70, 70, len(values)).astype(dtype)
    else:
        special = _special_floats(dtype)
        ordinary = generator.normal(0, 100, len(values)).astype(dtype)
    kinds = generator.integers(3, size=len(values))
    values[kinds == 1] = generator.choice(special, len(values))[kinds == 1]
    values[kinds == 2] = ordinary[kinds == 2]
    return values.tobytes()


def _special_floats(dtype):
    bits = np.dtype(f"u{dtype.itemsize}")
    powers = [2.0**bit for bit in (7, 8, 15, 16, 31, 32, 63, 64) if bit < 16 or dtype != "f2"]
    plain = np.array([np.inf, np.nan, 0, 0.5, 1, 2.5, *powers], dtype).view(bits)
    infinity = int(plain[0])
    least_normal = infinity & -infinity
    edges = [1, least_normal // 4, least_normal - 1, least_normal, infinity - 1, infinity + 1]
    positive = np.concatenate([plain, plain[6:] - 1, np.array(edges, bits)])
    return np.concatenate([positive, positive | bits.type(1 << 8 * bits.itemsize - 1)]).view(dtype)


class RandomProgram:
    """With `reads_flags` the simulator computes floats exactly, and without it on the host."""

    def __init__(self, target, *, reads_flags, seed):
        self.target, self.isa, self.reads_flags = target, target.instruction_set, reads_flags
        self.random = random.Random(seed)
        self.cases = []
        self._lines = ["li sp, 0"]
        self._size = len(POOLS) * POOL_BYTES
        self._word = "d" if self.isa.xlen == 64 else "w"
        self._float = "d" if self.isa.flen == 64 else "w"
        self.tested = set()
        for instruction in self.isa.instructions.values():
            widths = [sew for sew in self._widths() if self.isa.types(instruction, sew) is not None]
            if instruction.mnemonic in UNTESTED or not widths:
                continue
            if instruction.fields > 1:
                widths = [self.random.choice(widths)]
            elif not instruction.uses_sew:
                widths = self.random.choices(widths, k=2)
            for sew in widths:
                self._add_case(instruction, sew)
        self.code = self._finish()

    def differences(self, seed, folder):
        """The cases that differ when the pools are drawn from `seed`."""
        generator = np.random.default_rng(seed)
        pools = np.frombuffer(b"".join(_pool(name, generator) for name in POOLS), np.uint8)
        data = np.resize(pools, self._size).tobytes()
        expected = np.frombuffer(run_in_qemu(self.code, self.target, data, folder), np.uint8)
        self.machine = machine = machine_with(self.code, self.target, data)
        assert machine.run() is Stop.ECALL
        starts = [start for start, _ in self.cases]
        different = np.flatnonzero(machine.memory(DATA, len(data)) != expected)
        return [
            self.cases[at - 1][1] for at in sorted({bisect_right(starts, d) for d in different})
        ]

    def _widths(self):
        return [sew for sew in ELEMENT_WIDTHS if sew <= max(self.isa.elen, 8)]

    def _emit(self, text):
        self._lines.append(text)

    def _fresh(self, size):
        """The address of some bytes that nothing else uses."""
        self._size += size + -size % 8
        return DATA + self._size - size - -size % 8

    def _sample(self, name):
        """The address of at least half a pool."""
        return DATA + POOLS.index(name) * POOL_BYTES + self.random.randrange(0, POOL_BYTES // 2, 8)

    def _save(self, store, size):
        self._emit(f"li gp, {self._fresh(size)}; {store}(gp)")

    def _save_vector(self, register):
        self._save(f"vs1r.v v{register}, ", self.target.vlen // 8)

    def _legal_operands(self, instruction, sew):
        """Some segment accesses have no legal LMUL at some SEW, so after a while that gives way."""
        kinds = [operand.kind for operand in instruction.operands]
        needs_address = any(map(instruction.mentions, ("load", "store", "jump")))
        for attempt in range(10_000):
            sew = sew if attempt < 100 or instruction.fields == 1 else self._widths()[-1]
            policies = self.random.random() < 0.5, self.random.random() < 0.5
            vtype = VType(sew, self.random.randint(-3, 3), *policies)
            if instruction.is_vector and not vtype.is_supported(self.isa.elen):
                continue
            values = random_operands(instruction, self.random, self.isa.elen)
            for at, operand in enumerate(instruction.operands):
                if operand.kind in (Kind.V, Kind.WHOLE) and operand.field.pieces:
                    values[at] &= -self.random.choice([1, 2, 8, 8])
            scalars = [v for v, kind in zip(values, kinds, strict=True) if kind is Kind.X]
            sources = [values[at] for at in instruction.reads if kinds[at] is Kind.X]
            if POINTER in scalars or SCRATCH in scalars:
                continue
            if self.isa.identify(instruction.encode(values)) is not instruction:
                continue  # a special case, as a prefetch is of ori
            aimed = needs_address and not instruction.is_branch
            if aimed and (0 in sources or len(set(sources)) < len(sources)):
                continue
            if instruction.mentions("configure_vectors") and len(set(scalars)) < len(scalars):
                continue
            if not (instruction.is_vector and vector_problem(self.isa, instruction, values, vtype)):
                return values, vtype
        raise AssertionError(f"{instruction} has no legal operands at e{sew}")

    def _load_operands(self, instruction, types, values, groups):
        if groups:
            self._emit(f"li gp, {self._sample('i8')}; vl1re8.v v0, (gp)")
        for at, (operand, dtype) in enumerate(zip(instruction.operands, types, strict=True)):
            name = dtype.name if dtype.is_float else f"i{dtype.bits}"
            if at in groups:
                is_index = operand.name == "vs2" and _accesses_memory(instruction)
                first = self._sample(dtype.name if is_index else name)
                step = groups[at].alignment
                for register in groups[at].registers[::step]:
                    self._emit(f"li gp, {first + register * 8}; vl{step}re8.v v{register}, (gp)")
                if dtype.name == "bool" and self.random.random() < 0.3:
                    self._emit(f"vmandn.mm v{values[at]}, v{values[at]}, v0")
            elif operand.kind is Kind.X:
                self._emit(f"li gp, {self._sample(name)}; l{self._word} x{values[at]}, 0(gp)")
            elif operand.kind is Kind.F:
                # QEMU 10.0 reads a bf16 that is not boxed as f16's NaN, which is a number.
                boxed = self.random.random() < 0.9 or name == "bf16"
                size = {16: "h", 32: "w", 64: "d"}[dtype.bits] if boxed else self._float
                self._emit(f"li gp, {self._sample(name)}; fl{size} f{values[at]}, 0(gp)")

    def _aim_access(self, instruction, types, values, vtype, named):
        """Gives a load or a store an address at which all that it touches exists."""
        base, vlen = f"x{values[named['rs1']]}", self.target.vlen
        below, size = 0, 8
        offset = values[named["imm"]] if "imm" in named else 0
        if instruction.is_vector:
            size = vlen + 256
        if instruction.is_vector and "rs2" in named:
            stride = self.random.randint(-3, 3) * self.random.choice([1, 4])
            below = abs(stride) * vtype.lanes(vlen)
            self._emit(f"li x{values[named['rs2']]}, {stride}")
        elif "vs2" in named:
            offset = _least_index(types[named["vs2"]].bits)
        if instruction.mentions("stop_at_fault") and instruction.fields > 1:
            self._emit(f"li {base}, {DATA}")  # QEMU 10.0 aborts if these cross a page
            return
        if instruction.mentions("stop_at_fault") and self.random.random() < 0.5:
            left = self.random.randint(1, vtype.lanes(vlen)) * types[0].bits // 8
            self._emit(f"li {base}, {_END}; li tp, {left}; sub {base}, {base}, tp")
            return
        address = self._fresh(2 * below + size) + below
        self._emit(f"li {base}, {(address - offset) % (1 << self.isa.xlen)}")
        if instruction.mentions("release") and self.random.random() < 0.7:
            self._emit(f"l{instruction.mnemonic.replace('sc', 'r')} tp, ({base})")

    def _aim_csr(self, instruction, values, named):
        names = ["frm", *["fflags", "fcsr"] * self.reads_flags] * bool(self.isa.flen)
        name = self.random.choice([*names, "vxrm", "vxsat", "vcsr"])
        values[named["csr"]] = CSRS[name]
        if name == "vxrm":  # QEMU keeps the bits above these two, which the standard reserves
            source = named["src"]
            if instruction.operands[source].kind is Kind.X:
                self._emit(f"andi x{values[source]}, x{values[source]}, 3")
            else:
                values[source] &= 3
        return name

    def _aim(self, instruction, types, values, vtype):
        """Steers the operands that must not be random. Returns the CSRs to save afterwards."""
        named = {operand.name: at for at, operand in enumerate(instruction.operands)}
        if _accesses_memory(instruction):
            self._aim_access(instruction, types, values, vtype, named)
            return ["vl"] * instruction.mentions("stop_at_fault")
        if "csr" in named:
            return [self._aim_csr(instruction, values, named)]
        if instruction.mentions("configure_vectors"):
            if "rs2" in named:
                bits = random_operands(self.isa["vsetvli"], self.random, self.isa.elen)[-1]
                bits |= self.random.choice([0, 0, 0, 0x20, 0x100])
                self._emit(f"li x{values[named['rs2']]}, {bits}")
            return ["vl", "vtype"]
        if "offset" in named:
            values[named["offset"]] = instruction.size + 4
        elif instruction.mentions("jump"):
            values[named["imm"]] = immediate = values[named["imm"]] // 2
            base, distance = f"x{values[named['rs1']]}", 12 + instruction.size + immediate % 2
            self._emit(f"auipc {base}, 0; addi {base}, {base}, {distance - immediate}")
        elif instruction.mnemonic in _TAKE_A_LANE and self.random.random() < 0.8:
            lane = self.random.randint(0, vtype.lanes(self.target.vlen))
            self._emit(f"li x{values[named['src']]}, {lane}")
        elif instruction.mnemonic in _INSERT and vtype.sew > self.isa.xlen:
            source = f"x{values[named['src']]}"  # QEMU 10.0 fails to extend its sign
            self._emit(f"srli {source}, {source}, 1")
        return ["vxsat"] * instruction.is_vector

    def _set_modes(self, instruction, types, values, vtype):
        if any(dtype.is_float for dtype in types):
            # The host's floats serve only rounding to nearest even.
            nearest = not self.reads_flags and self.random.random() < 0.9
            if nearest and (at := instruction.position_of(Kind.ROUNDING)) is not None:
                values[at] = self.random.choice([0, 7])
            mode = 0 if nearest else self.random.randrange(5)
            self._emit(f"csrrwi zero, fflags, 0; csrrwi zero, frm, {mode}")
        if instruction.is_vector:
            lanes = vtype.lanes(self.target.vlen)
            length = self.random.choice([lanes, 2 * lanes, self.random.randint(0, lanes)])
            self._emit(f"csrrwi zero, vcsr, {2 * self.random.randrange(4)}")
            self._emit(f"li tp, {length}; vsetvli tp, tp, {vtype}")

    def _add_case(self, instruction, sew):
        values, vtype = self._legal_operands(instruction, sew)
        types = self.isa.types(instruction, vtype.sew)
        groups = groups_of(instruction, types, values, vtype)
        start, first_line = self._size, len(self._lines)
        self._set_modes(instruction, types, values, vtype)
        self._load_operands(instruction, types, values, groups)
        csrs = self._aim(instruction, types, values, vtype)
        self._emit(format_instruction(instruction, values))
        if instruction.mentions("jump"):
            self._emit("addi tp, zero, 77")
            self._save("sw tp, 0", 4)
            self._emit("addi tp, zero, 0")
        self._save_results(instruction, values, groups)
        csrs += ["fflags"] * (self.reads_flags and any(dtype.is_float for dtype in types))
        for name in csrs:
            self._save(f"csrrs tp, {name}, zero; s{self._word} tp, 0", 8)
        self.cases.append((start, "\n".join(self._lines[first_line:])))
        self.tested.add(instruction.mnemonic)

    def _save_results(self, instruction, values, groups):
        for at in instruction.writes:
            if at in groups:
                step = groups[at].alignment
                for register in groups[at].registers[::step]:
                    self._save(f"vs{step}r.v v{register}, ", step * self.target.vlen // 8)
            elif instruction.operands[at].kind is Kind.X:
                self._save(f"s{self._word} x{values[at]}, 0", 8)
            else:
                self._save(f"fs{self._float} f{values[at]}, 0", 8)

    def _finish(self):
        """Saves every register, and writes all of memory to standard output."""
        self.cases.append((self._size, "the registers at the end"))
        for number in range(32):
            self._save(f"s{self._word} x{number}, 0", 8)
            if self.isa.flen:
                self._save(f"fs{self._float} f{number}, 0", 8)
            self._save_vector(number)
        self._size += _PAGE + -self._size % _PAGE
        self._emit(f"li a0, 1; li a1, {DATA}; li a2, {self._size}; li a7, 64; ecall")
        self._emit("li a0, 0; li a7, 93; ecall")
        text = "\n".join(self._lines).replace(_END, str(DATA + self._size))
        return assemble(text, self.isa).code


def _accesses_memory(instruction):
    return instruction.mentions("load") or instruction.mentions("store")
