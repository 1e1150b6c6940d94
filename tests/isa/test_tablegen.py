"""TableGen, against llvm-tblgen with LLVM's own Target.td."""

import re
from pathlib import Path

import pytest

from support import tools
from support.isa_tools import ASSORTED, EXAMPLES, command


def generated(path):
    """What LLVM's three generators make of the file."""
    program = tools.llvm("llvm-tblgen")
    include = Path(program).resolve().parents[1] / "include"
    if not (include / "llvm/Target/Target.td").exists():
        pytest.skip(f"llvm-{tools.LLVM_VERSION}-dev is not installed")
    return [
        tools.run(program, "-I", include, f"-gen-{kind}", path).decode()
        for kind in ("instr-info", "emitter", "dag-isel")
    ]


def selections(matcher):
    """The nodes that select each instruction, outermost first."""
    pairs = re.findall(r"// Src: (.*) - Complexity.*\n.*// Dst: \((\w+)", matcher)
    return {name: re.findall(r"\((\w+)[: ]", source) for source, name in pairs}


def test_the_scalar_example_is_encoded_and_selected(capfd, tmp_path):
    target = EXAMPLES / "custom_scalar/target.toml"
    command(capfd, "tablegen", "-t", target, "-o", tmp_path / "x.td")
    info, emitter, matcher = generated(tmp_path / "x.td")
    assert "XADDRELU_FADDRELU_S" in info
    assert re.search(rf"UINT64_C\({0b0001011}\),\s*// XADDRELU_FADDRELU_S", emitter)
    assert set(selections(matcher)["XADDRELU_FADDRELU_S"]) == {"fmaxnum", "fadd", "fpimm"}


def test_the_vector_example_is_selected_at_every_width_and_grouping(capfd, tmp_path):
    target = EXAMPLES / "custom_vector/target.toml"
    command(capfd, "tablegen", "-t", target, "-o", tmp_path / "x.td")
    _, _, matcher = generated(tmp_path / "x.td")
    found = selections(matcher)
    assert len(found) == 6 + 5 + 4  # the values of LMUL for 16, 32 and 64 bits
    assert set(found["XVADDRELU_VFADDRELU_VV_E32_M4"]) >= {"fmaxnum", "fadd", "splat_vector"}
    assert re.search(r"Dst: \(\w+_E32_M4:\{ \*:\[nxv8f32\] \}", matcher)


@pytest.mark.parametrize("target", ["spacemit-k1", "mcu-vector"])
def test_patterns_follow_the_behaviours(target, capfd, tmp_path):
    (tmp_path / "mine.isa").write_text(ASSORTED)
    _, notes = command(
        capfd, "tablegen", tmp_path / "mine.isa", "-t", target, "-o", tmp_path / "x.td"
    )
    _, emitter, matcher = generated(tmp_path / "x.td")
    found = selections(matcher)
    assert notes == ""
    assert re.search(rf"UINT64_C\({0x0200000B}\),\s*// XMINE_RELU_ADD", emitter)
    assert found["XMINE_RELU_ADD"] == ["smax", "add"]
    assert found["XMINE_CLAMP"] == ["smin", "smax"]
    assert found["XMINE_SNEG"][:2] == ["st", "sub"]
    assert found["XMINE_MACI"][0] == ("sext_inreg" if target == "spacemit-k1" else "add")
    assert set(found["XMINE_VWSQACC_VI_E16_M1"]) >= {"add", "mul", "sext"}


@pytest.mark.parametrize("extension", ["I", "C", "F"])
def test_llvm_accepts_a_standard_extension(extension, capfd, tmp_path):
    command(capfd, "tablegen", "--extension", extension, "-o", tmp_path / "x.td")
    assert f"{extension.upper()}_" in generated(tmp_path / "x.td")[0]
