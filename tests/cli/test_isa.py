"""`rivloom isa`, as a user and a script see it."""

import re
from functools import partial
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

import rivloom
from support.isa_tools import EXAMPLES, RELU_ADD, command
from support.sample_programs import cnn


@pytest.fixture
def isa(tmp_path, monkeypatch, capfd):
    """Runs a subcommand in a folder that holds `mine.isa`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIVLOOM_TRACEBACK", "1")
    Path("mine.isa").write_text(RELU_ADD)
    return partial(command, capfd)


@pytest.mark.parametrize("target", ["mcu-vector", str(EXAMPLES / "custom_vector/target.toml")])
def test_a_models_text_and_its_disassembly_both_give_its_object_code(isa, target):
    rivloom.compile(cnn(), target=target).save("out")
    with Path("out/model.o").open("rb") as file:
        code = ELFFile(file).get_section_by_name(".text.model").data()
    isa("asm", "out/model.s", "-t", "out/target.toml", "-o", "first.bin")
    isa("disasm", "out/model.o", "-t", target, "-o", "again.s")
    isa("asm", "again.s", "-t", target, "-o", "second.bin")
    assert Path("first.bin").read_bytes() == Path("second.bin").read_bytes() == code
    assert "\nmodel_run:\n" in Path("again.s").read_text()
    assert "\n_start:\n" in isa("disasm", "out/model.elf")[0]


def test_a_description_file_teaches_the_assembler_and_the_disassembler(isa):
    Path("a.s").write_text("top: relu.add x1, x2, x3\nj top")
    assert isa("asm", "mine.isa", "a.s", "--base", "0x100")[0].split("\n") == [
        "top:",
        "     100:  0231008b  relu.add ra, sp, gp",
        "     104:  ffdff06f  j top",
        "",
    ]
    report, _ = isa("asm", "mine.isa", "a.s", "--json")
    assert report == {"bytes": 8, "hex": "8b0031026ff0dfff", "labels": {"top": 0}}
    report, _ = isa("disasm", "mine.isa", "0x0231008b", "00008067", "4501", "--json")
    texts = [each["text"] for each in report["instructions"]]
    assert texts == ["relu.add ra, sp, gp", "ret", "c.li a0, 0"]
    assert "jalr" in isa("disasm", "8067", "--no-aliases")[0]


def test_check_lists_every_problem_of_a_target_that_would_be_refused(isa):
    assert isa("check", "mine.isa")[0] == "1 instruction, no problems\n"
    Path("mine.isa").write_text(RELU_ADD.replace("alu", "relu").replace("rs1 + rs2", "rs1"))
    Path("t.toml").write_text('extends = "mcu-scalar"\ndescriptions = ["mine.isa"]')
    report, _ = isa("check", "-t", "t.toml", "--json", status=1)
    assert not report["ok"]
    assert [(each["file"], each["line"]) for each in report["problems"]] == [("mine.isa", 4)] * 2
    assert "mine.isa:4: relu.add: its behaviour never" in isa("check", "mine.isa", status=1)[0]


def test_the_manual_gives_the_encoding_behaviour_and_timing(isa):
    text, _ = isa("manual", "mine.isa")
    assert "| 31:25 | 24:20 | 19:15 | 14:12 | 11:7 | 6:0 |" in text
    assert "| `0000001` | `rs2` | `rs1` | `000` | `rd` | `0001011` |" in text
    assert "rd = max(rs1 + rs2, 0)" in text
    text, _ = isa(
        "manual", "-t", EXAMPLES / "custom_vector/target.toml", "--extension", "Xvaddrelu"
    )
    assert "Each lane's sum" in text
    assert re.search(r"\| 32 \|.* 5 / 1 \| 5 / 2 \| 6 / 4 \| 9 / 8 \|", text)


def test_the_manual_has_the_targets_subset_and_its_own_instructions(isa):
    subset = '--set=instructions=["add", "beq", "mulh"]'
    text, _ = isa("manual", "mine.isa", "-t", "mcu-scalar", subset)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)[1:-1]
    assert headings == ["I", "`beq`", "`add`", "M", "`mulh`", "Xmine", "`relu.add`"]
    assert "`offset[10:5]`" in text
    assert "if rs1 == rs2:" in text
    assert "def high_product" in text


def test_the_manual_has_no_timing_for_an_instruction_whose_types_the_target_lacks(isa):
    subset = '--set=instructions=["vl1re32.v", "vl1re64.v"]'
    _, narrow, wide = isa("manual", "-t", "mcu-vector", subset)[0].split("### ")
    assert "latency" in narrow
    assert "no timing" in wide


def test_a_users_text_stays_inert(isa):
    prose = r'"""# <script> [a](b) ``` | */ \x1b[2J\n#error x \\"""'
    Path("mine.isa").write_text(RELU_ADD.replace("    rd =", f"    {prose}\n    rd ="))
    (line,) = (line for line in isa("manual", "mine.isa")[0].split("\n") if "script" in line)
    assert not re.search(r"[<>\[\]`|\\\x1b]|^#", line)
    for tool in ("header", "tablegen"):
        (line,) = (line for line in isa(tool, "mine.isa")[0].split("\n") if "#error x" in line)
        assert line.startswith("// ")
        assert line.isprintable()
        assert not line.endswith("\\")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("asm absent.s", "cannot read absent.s"),
        ("asm mine.isa", "give one file"),
        ("asm bad.s -o out", "bad.s:2: "),
        ("asm bad.s --base x", "--base x"),
        ("disasm bad.s -o bad.s", "would overwrite"),
        ("disasm cut.elf", "damaged ELF"),
        ("disasm 0x13050000", "not one instruction"),
        ("check absent.isa", "cannot read the description"),
        ("header", "no instructions of its own"),
        ("tablegen --extension Zbbb", "Did you mean 'zbb'"),
        ("manual mine.isa -o no/folder.md", "cannot write"),
    ],
)
def test_bad_input_is_refused(isa, arguments, message):
    Path("bad.s").write_bytes(b"nop\n\xff\x00")
    Path("cut.elf").write_bytes(b"\x7fELF\x02\x01\x01" + bytes(20))
    assert message in isa(*arguments.split(), status=2)[1]
    assert not Path("out").exists()
