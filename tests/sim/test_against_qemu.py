"""Random programs over every described instruction do in the simulator what they do in QEMU.

`benchmarks/against_qemu.py` runs many more.
"""

import pytest

from rivloom.targets import load_target
from support.machines import full_target
from support.random_programs import UNTESTED, RandomProgram


def assert_same(program, seed, folder):
    different = program.differences(seed, folder)
    assert not different, f"{len(different)} cases differ:\n" + "\n\n".join(different[:5])
    assert program.tested <= program.machine.instruction_mix().keys()


@pytest.mark.parametrize("reads_flags", [True, False], ids=["exact", "host floats"])
@pytest.mark.parametrize("vlen", [128, 256, 1024])
@pytest.mark.parametrize("xlen", [32, 64])
def test_every_instruction_does_what_qemu_does(xlen, vlen, reads_flags, tmp_path):
    target, seed = full_target(xlen, vlen), xlen + vlen + reads_flags
    program = RandomProgram(target, reads_flags=reads_flags, seed=seed)
    assert program.tested == target.instruction_set.instructions.keys() - UNTESTED
    assert_same(program, seed, tmp_path)
    assert program.machine.exact_floats == reads_flags


@pytest.mark.parametrize("isa", ["rv32imfc_zve32f_zvfhmin_zfbfmin", "rv64im_zve64x"])
def test_a_subset_has_nothing_that_qemu_denies_it(isa, tmp_path):
    target = load_target("spacemit-k1", {"isa": isa, "vlen": 128, "memory.dram.size": "1 GiB"})
    assert_same(RandomProgram(target, reads_flags=False, seed=1), 1, tmp_path)
