"""`--march`, `--mabi`, `--place` and `--max-ram`."""

import pytest
from elftools.elf.elffile import ELFFile

import rivloom
from rivloom.errors import Error
from rivloom.targets import load_target
from support.sample_programs import cnn


@pytest.mark.parametrize(
    ("march", "abi"), [("rv32imac", "ilp32"), ("rv32gc", "ilp32d"), ("RV32IMF_Zve32f", "ilp32f")]
)
def test_a_32_bit_march_clips_the_memory_and_picks_the_abi(march, abi):
    target = load_target(march=march)
    assert (target.xlen, target.abi) == (32, abi)
    assert target.address_map["dram"] == range(1 << 31, 1 << 32)


def test_march_lifts_a_subset_and_brings_a_vector_unit():
    assert load_target("asic61", march="rv32imf_zve32f").instructions is None
    assert load_target("mcu-scalar", march="rv32imf_zve32f").vlen == 128
    assert load_target("mcu-scalar", march="rv32imf_zve32f_zvl512b").vlen == 512
    assert load_target(march="rv64gcv_zvl128b").vlen == 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"march": "rv32imac", "mabi": "ilp32f"}, "cannot have 'ilp32f'. Choose from: ilp32."),
        ({"mabi": "ilp32"}, "Choose from: lp64, lp64f, lp64d"),
        ({"march": "x86"}, "--march: 'x86' is not an ISA string"),
        ({"place": {"weight": "dram"}}, "Did you mean 'weights'"),
        ({"place": {"data": "l2"}}, "has it as a cache. Choose from: dram"),
        ({"max_ram": "12 parsecs"}, "--max-ram: .* needs one of the units"),
        ({"max_ram": 0}, "--max-ram must be 1 byte or more"),
    ],
)
def test_an_impossible_override_is_refused(options, message):
    with pytest.raises(Error, match=message):
        rivloom.compile(cnn(), **options)


def test_the_abi_and_the_places_reach_the_folder(tmp_path):
    place = {"weights": "sram", "code": "flash"}
    rivloom.compile(cnn(), "mcu-scalar", mabi="ilp32", place=place).save(tmp_path)
    assert load_target(tmp_path / "target.toml").abi == "ilp32"
    assert '#define MODEL_ABI "ilp32"' in (tmp_path / "model.h").read_text()
    for name in ("model.o", "model.elf"):
        with (tmp_path / name).open("rb") as file:
            elf = ELFFile(file)
            assert elf["e_flags"] == 1  # compressed instructions, and floats in integer registers
            addresses = {section.name: section["sh_addr"] for section in elf.iter_sections()}
    assert addresses[".text.model"] >> 28 == 2
    assert addresses[".rodata.model.weights"] >> 28 == 8
    assert rivloom.load(tmp_path).verify(model=cnn()).ok
