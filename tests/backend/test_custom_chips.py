"""Targets that add instructions of their own, and targets that leave instructions out."""

import re
from importlib.resources import files

import numpy as np
import pytest

import networks
import rivloom
from rivloom.targets import load_target
from support import onnx_models as om
from support import tools
from support.compiling import check, layers
from support.onnx_models import Input, node, single, weights

DEMO = str(files("rivloom.demo") / "fashion.onnx")
EXAMPLES = {"custom_scalar": "mcu-scalar", "custom_vector": "spacemit-k1"}


def with_instruction(tmp_path, operands, behaviour, unit="alu"):
    """Settings for a target with one more instruction, `mine`."""
    (tmp_path / "mine.isa").write_text(
        f'@instruction("mine {{rd}}, {{rs1}}, {{rs2}}", "0000001 rs2 rs1 000 rd 0001011", '
        f'unit="{unit}")\ndef mine(rd: {operands}, rs1: {operands}, rs2: {operands}):\n'
        f"    {behaviour}\n"
    )
    return {"descriptions": [tmp_path / "mine.isa"]}


def add_relu(dtype):
    nodes = [node("Add", "a b", "s"), node("Relu", "s", "y")]
    return om.model(nodes, {"a": Input((50,), dtype), "b": Input((50,), dtype)})


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_instruction_lowers_the_cycles_and_changes_no_result(example):
    folder = tools.ROOT / "examples" / example
    assert len((folder / "add_relu.isa").read_text().splitlines()) <= 15
    plain, custom = (rivloom.compile(DEMO, t) for t in (EXAMPLES[example], folder / "target.toml"))
    (use,) = custom.report["custom_instructions"]
    assert use["count"] == custom.report["mnemonics"][use["mnemonic"]] > 0
    before, after = plain.run(), custom.run()
    assert after.cycles < before.cycles
    assert after.outputs["probabilities"].tobytes() == before.outputs["probabilities"].tobytes()


def test_the_output_folder_stands_alone_and_clang_assembles_its_custom_instructions(tmp_path):
    settings = with_instruction(tmp_path, "X", "rd = max(rs1 + rs2, 0)")
    check(add_relu(np.int32), target="mcu-scalar", settings=settings).save(tmp_path / "out")
    (tmp_path / "mine.isa").unlink()
    assert rivloom.load(tmp_path / "out").verify(model=add_relu(np.int32)).ok
    assert ".insn" in (tmp_path / "out" / "model.s").read_text()
    flags = "--target=riscv32", "-march=rv32imfc", "-c", "-o", tmp_path / "theirs.o"
    tools.run(tools.llvm("clang"), *flags, tmp_path / "out" / "model.s")
    theirs, ours = (
        tools.run(tools.llvm("llvm-objcopy"), "-O", "binary", "-j", ".text.model", path, "-")
        for path in (tmp_path / "theirs.o", tmp_path / "out" / "model.o")
    )
    assert theirs == ours != b""


@pytest.mark.parametrize(
    ("operands", "behaviour", "unit", "reason"),
    [
        ("X", "rd = min(rs1 ^ rs2, 77)", "alu", r"no scalar code .* min\(rs1 \^ rs2, 77\) in i32"),
        ("X", "rd = max(rs1 + rs2, 0)", "div", "other instructions were as fast or faster"),
        ("F[f32]", "rd = rs1 * rs2 + rs1", "fma", r"write fma"),
        ("F[f32]", "rd = rs1 if rs1 > rs2 else rs2", "fma", r"as max\(a, b\)"),
        ("X", "rd = rs1; store(rs1, rs2)", "alu", "one expression"),
    ],
)
def test_the_report_says_why_an_instruction_was_not_used(
    tmp_path, operands, behaviour, unit, reason
):
    settings = with_instruction(tmp_path, operands, behaviour, unit)
    program = check(add_relu(np.int32), target="mcu-scalar", settings=settings)
    (use,) = program.report["custom_instructions"]
    assert use["count"] == 0
    assert re.search(reason, use["reason"])


def transformer_block():
    nodes = [
        node("Gather", "table ids", "x"),
        node("LayerNormalization", "x gain bias", "n"),
        node("Transpose", "n", "k"),
        node("MatMul", "n k", "scores"),
        node("Equal", "ids zero", "is_padding"),
        node("Where", "is_padding lowest scores", "masked"),
        node("Softmax", "masked", "shares"),
        node("MatMul", "shares n", "mixed"),
        node("Gelu", "mixed", "hidden"),
        node("Tanh", "hidden", "squashed"),
        node("Sigmoid", "squashed", "gate"),
        node("ReduceMean", "gate", "y"),
    ]
    tensors = {"table": weights(5, 48), "ids": Input((21,), np.int32), "zero": np.int32(0)}
    tensors |= {"gain": weights(48) / 4, "bias": weights(48, seed=1) / 4, "lowest": -1e9}
    return om.model(nodes, tensors, "y hidden", opset=20)


@pytest.mark.parametrize("model", [DEMO, transformer_block()], ids=["cnn", "transformer"])
def test_llvm_finds_only_the_61_instructions_in_an_asic61_image(model, tmp_path):
    listed = set(load_target("asic61").instructions)
    assert len(listed) <= 61
    program = rivloom.compile(model, "asic61")
    assert program.verify().ok
    program.save(tmp_path)
    tools.llvm("llvm-objdump")
    found = networks.mnemonics_in(tmp_path / "model.elf")
    assert len(found) > 20
    assert found <= listed


@pytest.mark.parametrize(
    "model",
    [
        *(single(op, (4, 50)) for op in ("LogSoftmax", "Softplus", "IsNaN", "Floor")),
        *(single(op, (50,), (50,)) for op in ("Equal", "GreaterOrEqual", "Pow")),
        *(single("Cast", Input((50,), dtype), to=1) for dtype in (np.int8, np.uint8, np.int64)),
        *(single("Cast", (50,), to=to) for to in (3, 6)),
        single("ArgMax", (1, 50), axis=1),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_asic61_does_the_everyday_operators_and_conversions(model):
    program = check(model, target="asic61")
    if model.graph.node[0].op_type != "ArgMax":
        assert all("lanes" in schedule for schedule in layers(program, "schedule"))


@pytest.mark.parametrize("settings", [{}, {"instructions": False}])
def test_the_header_warns_of_c_code_only_if_the_target_lists_its_instructions(tmp_path, settings):
    rivloom.compile(single("Relu", (4,)), "asic61", settings=settings).save(tmp_path)
    is_warned = "only the 61 instructions" in (tmp_path / "model.h").read_text()
    assert is_warned == (not settings)


def test_a_refusal_names_an_instruction_that_the_target_does_lack():
    with pytest.raises(rivloom.Error, match=r"such as vmfle\.vv"):
        rivloom.compile(single("Mod", (40,), (40,), fmod=1), "asic61")


def test_a_vector_instruction_with_a_scalar_timing_gets_a_notice(tmp_path):
    (tmp_path / "v.isa").write_text(
        (tools.ROOT / "examples/custom_vector/add_relu.isa")
        .read_text()
        .replace('"vfaddrelu"', '"alu"')
    )
    program = rivloom.compile(add_relu(np.float32), settings={"descriptions": [tmp_path / "v.isa"]})
    assert "has no pipe" in program.report["notices"][0]


@pytest.mark.parametrize("march", ["rv64i2p1_m2p0_f2p2_zicsr2p0", "rv64gcv_zicntr_zba_zbs"])
def test_an_isa_string_may_be_written_as_for_gcc(march):
    check(add_relu(np.float32), march=march)


def without(pattern):
    everything = load_target().instruction_set.instructions
    return {"instructions": [name for name in everything if not re.fullmatch(pattern, name)]}


@pytest.mark.parametrize(
    "missing",
    [
        r"v?f(add|r?sub|mul)\..*",
        r"v?fn?m(acc|add|sac|sub)\..*",
        r"v?f(min|sgnj.?)\..*",
        r"v.*\.v[fxi]m?|vsetivli",
        r"vmv\dr\.v|vl\dre\d+\.v|vs\dr\.v|vm.*\.mm|vmfg[te]\.vf",
        r"v?ori?(\..*)?|remu?w?|srli?w?|sltiu?|bgeu?|minu?|maxu?|sh\dadd|andi|xori",
        r"bne|beq",
    ],
)
def test_what_a_target_lacks_is_done_with_what_it_has(missing):
    program = check(transformer_block(), settings=without(missing))
    assert not [name for name in program.report["mnemonics"] if re.fullmatch(missing, name)]


def test_what_cannot_be_done_is_refused_with_the_layer_and_the_operation():
    with pytest.raises(rivloom.Error, match=r"layer 'it': .* sqrt of f32.*vfsqrt\.v"):
        rivloom.compile(single("Sqrt", (9,)), settings=without(r"v?fsqrt\..*"))
