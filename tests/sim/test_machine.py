"""The machine around the instructions: traps, stops, counters and the first build."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

from rivloom.sim.machine import TrapError
from rivloom.sim.structures import Stop
from rivloom.targets import load_target
from support.machines import CODE, DATA, full_target, machine_with, run_assembly

END = DATA + 0x1000
VECTORS = "vsetvli t0, zero, e32, m1, ta, ma"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (".insn 4, 0xffffffff", "illegal instruction"),
        (".insn 2, 0", "illegal instruction"),
        ("vadd.vv v1, v2, v3", "no valid vector type"),
        ("vsetvli t0, zero, e64, mf8, ta, ma; vadd.vv v1, v2, v3", "no valid vector type"),
        ("vsetvli t0, zero, e8, m8, ta, ma; vadd.vv v31, v8, v8", "v31 cannot start a group"),
        ("csrrwi zero, frm, 5; fadd.s f0, f0, f0", "rounding mode 5"),
        ("csrr a0, 0x7c0", "CSR 0x7c0"),
        ("csrw vlenb, a0", "CSR 0xc22"),
        ("lw a0, 0(zero)", r"\(lw a0, 0\(zero\)\): it loads from 0x0,"),
        ("ld a0, -4(zero)", "loads from 0xfffffffffffffffc"),
        (f"li a0, {END}; lw a0, -3(a0)", f"loads from {END - 3:#x}"),
        (f"li a0, {DATA}; sh a0, -1(a0)", f"stores to {DATA - 1:#x}"),
        (f"li a0, {CODE}; sw a0, 0(a0)", "no writable memory"),
        (f"{VECTORS}; li a0, {END - 28}; vle32.v v1, (a0)", "loads from"),
        (f"{VECTORS}; li a0, {END - 28}; vse32.v v1, (a0)", "stores to"),
        (f"{VECTORS}; li a0, {DATA}; li a1, -4; vsse32.v v1, (a0), a1", f"to {DATA - 4:#x}"),
        (f"li a0, {END - 255}; vs8r.v v8, (a0)", "stores to"),
        ("jalr zero, 0(zero)", "at 0x0: there is no code"),
        (f"li a0, {DATA}; jalr a0", "there is no code"),
        ("j . + 8", "there is no code"),
    ],
)
def test_an_illegal_act_traps_and_says_why(text, message):
    with pytest.raises(TrapError, match=message):
        run_assembly(text)


def test_an_instruction_that_the_target_lacks_traps():
    code = machine_with("mul a0, a0, a0").memory(CODE, 4).tobytes()
    with pytest.raises(TrapError, match="rv64i has no such instruction"):
        machine_with(code, load_target(settings={"isa": "rv64i"})).run()


def test_an_instruction_cut_short_by_the_end_of_memory_traps():
    with pytest.raises(TrapError, match="there is no code"):
        machine_with(b"\x13\x00").run()


def test_lanes_that_are_masked_off_or_past_vl_touch_no_memory():
    machine = run_assembly(
        f"""{VECTORS}; li a0, {END - 8}; vmv.v.i v1, 7; vmv.v.i v0, 3; vse32.v v1, (a0), v0.t
        vsetivli t0, 0, e32, m1, ta, ma; vle32.v v1, (zero); prefetch.r 0(zero)"""
    )
    assert machine.memory(END - 12, 12).view("<u4").tolist() == [0, 7, 7]


@pytest.mark.parametrize("xlen", [32, 64])
def test_random_words_never_reach_the_hosts_memory(xlen):
    generator = random.Random(xlen)
    instructions = list(full_target(xlen).instruction_set.instructions.values())
    accesses = [each for each in instructions if each.mentions("store") or each.mentions("load")]
    chosen = [each.encoding for each in instructions + accesses * 20]
    words = [each.match | generator.getrandbits(32) & ~each.mask for each in chosen]
    machine = machine_with(np.array(words, "<u4").tobytes(), full_target(xlen))
    guarded = np.full(3 * 512, 0xA5, np.uint8)
    machine.map(2 * DATA, guarded[512:1024])
    setup = machine_with("vsetvli t0, zero, e16, m2, ta, ma").memory(CODE, 4)
    machine.map(CODE // 2, setup, writable=False, executable=True)
    traps = 0
    for at in range(len(words)):
        for pc in (CODE // 2, CODE + 4 * at):
            machine.registers.x[1:] = [2 * DATA + generator.randint(-64, 576) for _ in range(31)]
            machine.registers.pc = pc
            try:
                machine.run(limit=machine.registers.instructions + 1)
            except TrapError:
                traps += 1
        assert machine.registers.x[0] == 0
    assert 0 < traps < len(words)
    assert (guarded[512:1024] != 0xA5).any()
    assert (np.delete(guarded, slice(512, 1024)) == 0xA5).all()


def test_a_breakpoint_stops_before_its_instruction_every_time():
    machine = machine_with("li a0, 3; again: addi a0, a0, -1; bnez a0, again; ecall")
    machine.break_at(CODE + 4)
    stops = [(machine.run(), machine.registers.x[10]) for _ in range(4)]
    assert stops == [*((Stop.BREAKPOINT, left) for left in (3, 2, 1)), (Stop.ECALL, 0)]
    assert machine.instruction_mix() == {"addi": 4, "bne": 3, "ecall": 1}


def test_a_limit_stops_an_endless_loop():
    machine = machine_with("again: addi a0, a0, 1; j again")
    assert machine.run(limit=1001) is Stop.LIMIT
    assert (machine.registers.instructions, machine.registers.x[10]) == (1001, 501)


def test_a_program_can_read_its_own_counters():
    chain = "mulw a5, a5, a5; " * 10
    x = run_assembly(
        f"csrr a0, cycle; {chain} mv a5, a5; csrr a1, cycle; csrr a2, instret"
    ).registers.x
    assert x[12] == 13
    assert x[11] - x[10] == 10 * full_target().core.units["mulw"].latency


def test_a_word_means_what_the_vector_type_of_the_moment_says():
    machine = run_assembly(
        """vsetivli t0, 4, e8, m1, ta, ma; jal count; vsetivli t0, 1, e32, m1, ta, ma; jal count
        j end; count: vadd.vi v1, v1, -1; ret; end:"""
    )
    assert machine.vector_registers[1, :5].tolist() == [0xFE, 0xFF, 0xFF, 0xFF, 0]


def test_a_second_pass_over_data_that_fits_in_l1_misses_nothing():
    one_pass = f"li a0, {DATA}; li a1, {END}; LOOP: lw t0, 0(a0); addi a0, a0, 4; bne a0, a1, LOOP"
    target = load_target(settings={"core.prefetch_streams": 0})
    text = f"{one_pass.replace('LOOP', 'first')}; {one_pass.replace('LOOP', 'second')}"
    traffic = run_assembly(text, target).traffic()
    assert (traffic["l1"].accesses, traffic["l1"].misses) == (2048, 64)
    assert traffic["dram"].bytes == 4096


def test_two_first_builds_at_once_both_succeed(tmp_path):
    script = "from rivloom.sim.build import core_library; core_library(32).run"
    environment = os.environ | {"RIVLOOM_CACHE": str(tmp_path / "a new folder")}
    builds = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [build.wait() for build in builds] == [0, 0]
    assert sorted(path.suffix for path in (tmp_path / "a new folder").iterdir()) == [".so", ".txt"]
