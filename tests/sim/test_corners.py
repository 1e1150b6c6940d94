"""What the specifications say, where QEMU 10.0 cannot judge or random cases seldom go."""

import numpy as np
import pytest

from rivloom.isa.assembler import assemble
from rivloom.sim.machine import TrapError
from rivloom.targets import load_target
from support.machines import DATA, full_target, machine_with, run_assembly, run_in_qemu

END = DATA + 0x1000


def test_a_scalar_narrower_than_the_elements_slides_in_with_its_sign():
    machine = run_assembly(
        """vsetivli t0, 2, e64, m1, ta, ma; li a0, -2
        vslide1up.vx v1, v3, a0; vslide1down.vx v2, v3, a0""",
        full_target(32),
    )
    assert machine.vector_registers[1:3, :16].view("<i8").tolist() == [[-2, 0], [0, -2]]


def test_a_bfloat_that_is_not_boxed_reads_as_nan():
    machine = run_assembly(
        """fmv.w.x f0, zero; fcvt.s.bf16 f1, f0; fmv.x.w a0, f1
        vsetivli t0, 1, e16, m1, ta, ma; vfwmaccbf16.vf v2, f0, v4"""
    )
    assert machine.registers.x[10] == machine.vector_registers[2].view("<u4")[0] == 0x7FC00000


def test_a_fault_only_first_load_keeps_whole_segments_and_traps_only_on_the_first():
    start = f"vsetivli t0, 8, e16, m1, tu, mu; vmv.v.i v9, -1; li a0, {END}"
    machine = run_assembly(f"{start}; addi a0, a0, -16; vlseg3e16ff.v v8, (a0); csrr a1, vl")
    assert machine.registers.x[11] == 2
    assert machine.vector_registers[9, :6].view("<i2").tolist() == [0, 0, -1]
    with pytest.raises(TrapError, match=f"loads from {END:#x}"):
        run_assembly(f"{start}; addi a0, a0, -4; vlseg3e16ff.v v8, (a0)")


def test_code_that_was_stored_runs_after_a_fence():
    isa = full_target().instruction_set
    first, second = (assemble(f"addi a0, a0, {step}", isa).code for step in (1, 100))
    machine = machine_with(
        f"""li s0, {2 * DATA}; jalr s0; li t0, {int.from_bytes(second, "little")}
        sw t0, 0(s0); fence.i; jalr s0; ebreak"""
    )
    patched = np.frombuffer(first + assemble("ret", isa).code, np.uint8).copy()
    machine.map(2 * DATA, patched, executable=True)
    machine.run()
    assert machine.registers.x[10] == 101


def test_a_description_cannot_reach_beyond_the_vector_registers(tmp_path):
    (tmp_path / "wild.isa").write_text("""extension("Xwild")
@instruction("wild {vd}, {rs1}", "0000000 00000 rs1 000 vd 0001011", unit="vadd")
def wild(vd: V[u8], rs1: X):
    vd[rs1] = vd[-rs1]
    for lane in range(rs1):
        vd = 7
""")
    (tmp_path / "chip.toml").write_text('extends = "spacemit-k1"\ndescriptions = ["wild.isa"]')
    text = "vsetvli t0, zero, e8, m1, ta, ma; li a0, 0x7fff00000000; wild v30, a0"
    registers = run_assembly(text, load_target(tmp_path / "chip.toml")).vector_registers
    assert (registers[30:] == 7).all() and not registers[:30].any()


@pytest.mark.parametrize(
    "work",
    [
        "vfrec7.v v8, v8",
        "vfrsqrt7.v v8, v8",
        "vfsqrt.v v8, v8",
        "vfcvt.x.f.v v8, v8",
        "vfcvt.rtz.xu.f.v v8, v8",
        "vfcvt.f.xu.v v8, v8",
        # A tiny addend decides the products that lie halfway between two halves.
        "vmv.v.i v16, 1; vfmadd.vf v8, f0, v16",
        "vmv.v.i v16, 1; vfmsub.vf v8, f0, v16",
    ],
)
def test_every_half_gives_what_qemu_gives(work, tmp_path):
    data = np.arange(1 << 16, dtype="<u2").tobytes()
    text = f"""li a1, {DATA}; li a2, {len(data)}; add a3, a1, a2; mv a0, a1
        li t0, 0x3e00; fmv.h.x f0, t0; vsetvli t0, zero, e16, m8, ta, ma
        next: vle16.v v8, (a0); {work}; vse16.v v8, (a0); sh1add a0, t0, a0; bne a0, a3, next
        li a0, 1; li a7, 64; ecall; li a0, 0; li a7, 93; ecall"""
    code = assemble(text, full_target().instruction_set).code
    machine = machine_with(code, data=data)
    machine.run()
    expected = np.frombuffer(run_in_qemu(code, full_target(), data, tmp_path), "<u2")
    np.testing.assert_array_equal(machine.memory(DATA, len(data)).view("<u2"), expected)
