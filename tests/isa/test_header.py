"""Intrinsics, compiled by clang and run in the simulator."""

import numpy as np
import pytest

from rivloom.isa.extensions import instructions_in
from rivloom.isa.header import header
from rivloom.sim.structures import Stop
from rivloom.targets import load_target
from support import tools
from support.isa_tools import ASSORTED, EXAMPLES, image_of, linked
from support.machines import CODE, DATA, full_target, machine_with

STACK = 4096


def compiled(source, isa, folder, *options, extension=None, march=None):
    (folder / "mine.h").write_text(header(isa, instructions_in(isa, extension))[0])
    (folder / "main.c").write_text(f'#include "mine.h"\n{source}\n')
    target = f"--target=riscv{isa.xlen}", f"-march={march or isa.name}", "-ffreestanding"
    warnings = "-Wall", "-Wextra", "-Werror"
    files = folder / "main.c", "-o", folder / "main.o"
    tools.run(tools.llvm("clang"), *target, *warnings, "-c", *options, *files)
    return folder / "main.o"


def run(body, element, data, target, folder, level="-O2"):
    """`data` after the statements, which see it as `d`."""
    source = f'void start({element} *d) {{ {body} __asm__ volatile("ebreak" ::: "memory"); }}'
    path = compiled(source, target.instruction_set, folder, level, "-fno-unwind-tables")
    machine = machine_with(image_of(linked(path, CODE)), target, data.tobytes().ljust(STACK, b"\0"))
    machine.registers.x[10], machine.registers.x[2] = DATA, DATA + STACK
    assert machine.run(limit=10_000) is Stop.EBREAK
    return machine.memory(DATA, data.nbytes).view(data.dtype)


def assorted(name="spacemit-k1"):
    return load_target(name, {"descriptions": {"mine.isa": ASSORTED}})


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("name", ["spacemit-k1", "mcu-scalar"])
def test_scalar_intrinsics_do_what_their_descriptions_say(name, level, tmp_path):
    body = """d[0] = rv_relu_add(d[0], d[1]); d[2] = rv_relu_add(d[2], d[1]);
        d[3] = rv_maci(rv_maci(d[3], 1, 2), d[1], -1234);
        rv_sneg(d[1], d + 50, -184); d[5] = rv_clamp(d[5], -3, 9);"""
    data = np.array([5, -7, 20, 100, 0, 50], np.int32)
    result = run(body, "int32_t", data, assorted(name), tmp_path, level)
    assert result.tolist() == [0, -7, 13, 102 + 7 * 1234, 7, 9]


def test_the_scalar_example_runs(tmp_path):
    target = load_target(EXAMPLES / "custom_scalar/target.toml")
    body = "d[0] = rv_faddrelu_s(d[0], d[1]); d[2] = rv_faddrelu_s(d[2], d[1]);"
    result = run(body, "float", np.array([1, -2.5, 4], np.float32), target, tmp_path)
    assert result.tolist() == [0, -2.5, 1.5]


def test_the_vector_example_runs_between_the_compilers_own_intrinsics(tmp_path):
    target = load_target(EXAMPLES / "custom_vector/target.toml")
    body = """vfloat32m2_t a = __riscv_vle32_v_f32m2(d, 16), b = __riscv_vle32_v_f32m2(d + 16, 16);
        vbool16_t mask = __riscv_vmfgt_vf_f32m2_b16(a, 0, 16);
        __riscv_vse32_v_f32m2(d, rv_vfaddrelu_vv_f32m2(a, b, 13), 13);
        __riscv_vse32_v_f32m2_m(mask, d + 16, rv_vfaddrelu_vv_f32m2_m(mask, a, a, 16), 16);
        vfloat32m2_t few = rv_vfaddrelu_vv_f32m2(b, b, 1);
        __riscv_vse32_v_f32m2(d + 32, a, 16);
        __riscv_vse32_v_f32m2(d + 48, few, 1);"""
    data = np.random.default_rng(0).standard_normal(49).astype(np.float32)
    a, b = data[:16], data[16:32]
    parts = np.maximum(a + b, 0)[:13], a[13:], np.where(a > 0, 2 * a, b), a, [max(2 * b[0], 0)]
    assert run(body, "float", data, target, tmp_path).tolist() == np.concatenate(parts).tolist()


def test_a_widening_intrinsic_accumulates(tmp_path):
    body = """vint32m2_t sum = __riscv_vle32_v_i32m2(d, 8);
        vint16m1_t x = __riscv_vncvt_x_x_w_i16m1(sum, 8);
        __riscv_vse32_v_i32m2(d, rv_vwsqacc_vi_i32m2(sum, x, -3, 8), 8);"""
    data = np.arange(-400, 400, 100, dtype=np.int32)
    result = run(body, "int32_t", data, assorted(), tmp_path)
    assert result.tolist() == (data + data * (data - 3)).tolist()


def test_an_immediate_out_of_range_stops_the_compiler(tmp_path):
    source = "int f(int a) { return rv_maci(a, a, 2048); }"
    with pytest.raises(AssertionError, match="imm is out of range"):
        compiled(source, assorted().instruction_set, tmp_path)


def test_the_header_suits_cxx_and_a_narrower_march(tmp_path):
    source = "int f(int a) { return rv_maci(a, a, 1); }"
    compiled(source, assorted().instruction_set, tmp_path, "-xc++", march="rv64i_zve32x")
    isa = load_target(EXAMPLES / "custom_vector/target.toml").instruction_set
    compiled("", isa, tmp_path, march="rv64if_zve32f")


@pytest.mark.parametrize("extension", ["I", "A", "Zbb", "D", "Zicsr", "Zvfbfwma"])
def test_a_standard_extension_gives_a_header_that_compiles(extension, tmp_path):
    isa = full_target().instruction_set
    compiled("", isa, tmp_path, "-O1", "-femit-all-decls", extension=extension)
