"""C that clang has optimized and vectorized computes in the simulator what it does under QEMU."""

from pathlib import Path

import numpy as np
import pytest

from rivloom.sim.structures import Stop
from support import tools
from support.machines import CODE, DATA, full_target, machine_with, run_in_qemu

SOURCE = Path(__file__).with_name("loops.c")
SIZE = 1 << 16


def build(xlen, folder, *flags):
    script, image, binary = (folder / name for name in ("link.ld", "loops.elf", "loops.bin"))
    sections = "*(.text.start) *(.text*) *(.rodata* .srodata* .sdata*)"
    script.write_text(f"SECTIONS {{ . = {CODE}; .text : {{ {sections} }} }}")
    tools.run(
        *(tools.llvm("clang"), f"--target=riscv{xlen}", "-O3", "-ffreestanding", "-nostdlib"),
        *("-fno-math-errno", f"--ld-path={tools.llvm('ld.lld')}", f"-DDATA={DATA}", *flags),
        *(f"-DSIZE={SIZE}", "-T", script, SOURCE, "-o", image),
    )
    tools.run(tools.llvm("llvm-objcopy"), "-O", "binary", "-j", ".text", image, binary)
    return binary.read_bytes()


@pytest.mark.parametrize(
    ("xlen", "vlen", "flags"),
    [
        (64, 256, ["-march=rv64gcv"]),
        (64, 128, ["-march=rv64gcv_zba_zbb_zfh_zvfh", "-ffast-math"]),
        (32, 512, ["-march=rv32gcv_zbb"]),
    ],
)
def test_optimized_c_leaves_the_same_memory_as_under_qemu(xlen, vlen, flags, tmp_path):
    target, code = full_target(xlen, vlen), build(xlen, tmp_path, *flags)
    data = np.random.default_rng(xlen).bytes(SIZE) + bytes(SIZE)
    machine = machine_with(code, target, data)
    assert machine.run(limit=10_000_000) is Stop.ECALL
    assert machine.memory(DATA, SIZE).tobytes() == run_in_qemu(code, target, data, tmp_path)
    assert machine.memory(DATA, SIZE).tobytes() != data[:SIZE]
    executed = " ".join(machine.instruction_mix())
    for family in ("c.", "amo", "sc.", "vlseg", "vw", "vsadd", "vred", "vfm"):
        assert f" {family}" in f" {executed}"
