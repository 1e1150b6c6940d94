"""`model.elf`: where its parts lie, and what its start-up code does."""

import re

import pytest
from elftools.elf.elffile import ELFFile

import rivloom
from support import tools
from support.sample_programs import RV32, cnn, cnn_program


def separate_memories(data_size="64 KiB", far=0x4000_0000):
    def memory(base, size, holds):
        timing = {"latency": "1 cycle", "bandwidth": "8 B/cycle"}
        return {"base": base, "size": size, "holds": [holds], **timing}

    return {
        **{f"memory.{name}": False for name in ("l1", "l2", "dram")},
        "memory.imem": memory(0, "64 KiB", "code"),
        "memory.dmem": memory(0x2000_0000, data_size, "data"),
        "memory.wmem": memory(far, "1 MiB", "weights"),
    }


def disassembly(path, section):
    options = ["-d", "-M", "no-aliases", "--no-show-raw-insn", "-j", section]
    text = tools.run(tools.llvm("llvm-objdump"), *options, path).decode()
    return re.findall(r"^ *[0-9a-f]+:\s+(\S+)\s*(.*)", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("isa", "far"), [("rv32imf_zve32f", 0xF000_0000), ("rv64gcv", 0x12_3456_7000)]
)
def test_each_part_lies_in_the_memory_that_holds_it(isa, far, tmp_path):
    program = rivloom.compile(cnn(), settings={"isa": isa, **separate_memories(far=far)})
    program.save(tmp_path)
    with (tmp_path / "model.elf").open("rb") as file:
        elf = ELFFile(file)
        symbols = {s.name: s["st_value"] for s in elf.get_section_by_name(".symtab").iter_symbols()}
        assert elf["e_entry"] == symbols["_start"] == 0 < symbols["model_run"] < 64 << 10
    assert symbols["model_weights"] == far
    for name in ("tohost", "model_arena", "model_input_0", "model_output_0", "_stack_top"):
        assert 0 <= symbols[name] - 0x2000_0000 < 64 << 10
    used = program.report["memories"]["wmem"]["used_bytes"]
    assert used == (tmp_path / "weights.bin").stat().st_size
    assert program.verify().ok


def test_a_memory_that_is_too_small_is_told_exactly_what_it_needs():
    fitting = rivloom.compile(cnn(), settings=separate_memories())
    needed = fitting.report["memories"]["dmem"]["used_bytes"]
    assert rivloom.compile(cnn(), settings=separate_memories(f"{needed} B")).verify().ok
    with pytest.raises(rivloom.Error, match=rf"'dmem'.* needs {needed:,} .*memory\.dmem\.size"):
        rivloom.compile(cnn(), settings=separate_memories(f"{needed - 1} B"))


@pytest.mark.parametrize("settings", [{}, RV32], ids=["rv64", "rv32"])
def test_the_report_counts_the_mnemonics_that_llvm_finds(settings, tmp_path):
    program = rivloom.compile(cnn(), settings=settings)
    program.save(tmp_path)
    start_up = [name for name, _ in disassembly(tmp_path / "model.elf", ".text.start")]
    found = start_up + [name for name, _ in disassembly(tmp_path / "model.elf", ".text.model")]
    assert program.report["mnemonics"] == {name: found.count(name) for name in found}
    for_wide_addresses = set() if settings else {"slli"}
    assert set(start_up) == {"lui", "addi", "add", "csrrw", "jalr", "sw"} | for_wide_addresses


def test_start_up_turns_on_the_float_and_vector_units_first(tmp_path):
    cnn_program().save(tmp_path)
    assert disassembly(tmp_path / "model.elf", ".text.start")[:4] == [
        ("lui", "t0, 0x2"),  # FS is bits 13 and 14, VS bits 9 and 10
        ("addi", "t0, t0, 0x200"),
        ("csrrw", "zero, mstatus, t0"),
        ("csrrw", "zero, fcsr, zero"),
    ]
