"""The images of each memory, as a Verilog simulator and LLVM read them."""

import pytest
from elftools.elf.elffile import ELFFile

import rivloom
from support import tools
from support.sample_programs import cnn

BASES = {"imem": 0x1000_0000, "dmem": 0x2000_0000, "wmem": 0x8000_0000}
BENCH = """
module bench;
    reg [{bits}-1:0] memory [0:{words}-1];
    integer i;
    initial begin
        $readmemh("{path}", memory);
        for (i = 0; i < {size}; i = i + 1)
            $write("%h", memory[i / ({bits}/8)][i % ({bits}/8) * 8 +: 8]);
    end
endmodule
"""


def stored(path, base):
    """The bytes of an ELF file's sections in the 256 MiB from `base`, with zeros between them."""
    content = bytearray()
    with path.open("rb") as file:
        for section in ELFFile(file).iter_sections("SHT_PROGBITS"):
            if 0 <= (offset := section["sh_addr"] - base) < 1 << 28:
                content = content.ljust(offset, b"\0") + section.data()
    return bytes(content)


@pytest.mark.parametrize("bits", [32, 128, 512])
def test_icarus_verilog_reads_back_the_elfs_bytes(bits, tmp_path):
    settings = {f"memory.{name}.word": f"{bits // 8} B" for name in BASES}
    rivloom.compile(cnn(), "asic61", settings=settings).save(tmp_path, emit="readmemh")
    for name, base in BASES.items():
        expected, path = stored(tmp_path / "model.elf", base), tmp_path / f"{name}.hex"
        words = -(-len(expected) * 8 // bits)
        bench = BENCH.format(bits=bits, words=words, size=len(expected), path=path)
        (tmp_path / "bench.v").write_text(bench)
        tools.run(tools.icarus("iverilog"), "-o", tmp_path / "bench", tmp_path / "bench.v")
        assert tools.run(tools.icarus("vvp"), tmp_path / "bench").decode() == expected.hex() != ""


def test_llvm_reads_the_elfs_bytes_from_intel_hex_at_their_addresses(tmp_path):
    rivloom.compile(cnn(), "asic61").save(tmp_path, emit="ihex")
    for name, base in BASES.items():
        files = tmp_path / f"{name}.ihex", tmp_path / "read.elf"
        tools.run(tools.llvm("llvm-objcopy"), "-I", "ihex", "-O", "elf32-littleriscv", *files)
        expected = stored(tmp_path / "model.elf", base)
        assert stored(files[1], base).rstrip(b"\0") == expected.rstrip(b"\0") != b""


def test_only_memories_with_content_have_an_image_and_only_while_asked_for(tmp_path):
    program = rivloom.compile(cnn(), "mcu-scalar", place={"weights": "sram"})
    program.save(tmp_path, emit="readmemh,ihex")
    assert {path.name for path in tmp_path.glob("*hex")} == {"sram.hex", "sram.ihex"}
    assert set(map(len, (tmp_path / "sram.hex").read_text().splitlines())) == {8}
    rivloom.load(tmp_path).save(tmp_path)
    assert not list(tmp_path.glob("*hex"))


def test_intel_hex_refuses_addresses_beyond_32_bits(tmp_path):
    program = rivloom.compile(cnn(), settings={"memory.dram.base": 1 << 32})
    with pytest.raises(rivloom.Error, match="Intel HEX has 32-bit addresses"):
        program.save(tmp_path, emit="ihex")
