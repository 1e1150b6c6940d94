"""The generated SoC runs compiled programs as the simulator does, in about as many cycles."""

import json
import subprocess

import numpy as np
import pytest

import rivloom
from rivloom.targets import built_in_targets, load_target
from rivloom.targets.buildable import has_rtl
from support import onnx_models as om
from support import tools
from support.accelerators import codes, compiled, engines, in_bytes, random_bytes

for _module in ("amaranth", "pyosys", "pythondata_cpu_picorv32"):
    pytest.importorskip(_module, reason="the chip extra is not installed")

SMALL = {
    "array": 4,
    "depthwise": 4,
    "bandwidth": "4 B/cycle",
    "scratchpad": "8 KiB",
    "accumulator": "2 KiB",
}
SETTINGS = {f"accelerator.npu.{key}": value for key, value in SMALL.items()}
BIAS, SAME = np.arange(-5, 5, dtype=np.int32) * 300, {"pads": [1] * 4}
LAYERS = {
    "product": ("MatMul", [(37, 43), codes(43, 21)], {"zero": -9}),
    "one row": ("MatMul", [(1, 201), codes(201, 30)], {"zero": 130, "dtype": np.uint8}),
    "two activations": ("MatMul", [(2, 9, 22), (2, 22, 13)], {"step": 1.0, "zero": 3}),
    "strided": ("Conv", [(1, 7, 9, 8), codes(10, 7, 3, 2), BIAS], {"strides": [2, 3], **SAME}),
    "dilated": ("Conv", [(1, 6, 8, 9), codes(5, 6, 3, 3)], {"dilations": [2, 3]}),
    "depthwise": ("Conv", [(1, 10, 6, 7), codes(10, 1, 3, 3), BIAS], {"group": 10, **SAME}),
    "max pool": ("MaxPool", [(1, 6, 7, 7)], {"kernel_shape": [3, 3], "step": 1 / 32, **SAME}),
    "multiply": ("Mul", [(30, 33), (30, 33)], {"step": 1 / 8, "zero": -20}),
    "table": ("Sigmoid", [(30, 70)], {"step": 1 / 120}),
    "maximum of rows": ("ReduceMax", [(150, 7), np.array([1])], {"step": 1 / 32}),
}


@pytest.fixture(autouse=True)
def verilator():
    return tools.verilator()


def assert_as_simulated(program, feed, **options):
    ours, theirs = (program.run(feed, runner, **options) for runner in ("sim", "rtl"))
    assert all(len(np.unique(each)) > 8 for each in ours.outputs.values())
    om.assert_same_outputs(theirs.outputs.values(), ours.outputs.values(), 0)
    assert theirs.instructions == ours.instructions
    return ours.cycles / theirs.cycles


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_gives_the_simulators_bytes_and_cycles(name):
    op, operands, attributes = LAYERS[name]
    model = in_bytes(op, *operands, **attributes)
    program = compiled(model, "npu8", fields=SMALL)
    assert "npu" in engines(program)
    assert assert_as_simulated(program, random_bytes(model)) == pytest.approx(1, abs=0.1)


def test_a_transposed_right_operand_enters_the_array_by_columns():
    model = in_bytes("Gemm", (9, 22), (13, 22), transB=1, step=1.0, zero=3)
    program = compiled(model, "npu8", fields=SMALL)
    assert engines(program) == ["npu"]
    assert_as_simulated(program, random_bytes(model))


def test_a_published_model_with_tflites_rounding_verifies_at_the_default_size():
    pytest.importorskip("ai_edge_litert", reason="the tflite extra is not installed")
    program = rivloom.compile(tools.shared("data/models/tiny_kws_int8.tflite"), "npu8")
    verification = program.verify(runner="rtl")
    assert verification.ok and verification.outputs[0].error == 0
    pairs = zip(program.run().layers, verification.result.layers, strict=True)
    assert all(ours.cycles == pytest.approx(theirs.cycles, rel=0.1) for ours, theirs in pairs)


def test_a_later_model_of_a_pipeline_runs_with_its_dimensions():
    first, second = (in_bytes("MatMul", ("n", 20), codes(20, n)) for n in (9, 14))
    dims = {"n": rivloom.Range(1, 9)}
    program = rivloom.compile({"a": first, "b": second}, "npu8", settings=SETTINGS, dims=dims)
    assert_as_simulated(program, random_bytes(second, {"n": 7}), entry="b")


def test_the_written_folder_passes_lint_and_runs_in_another_simulator(tmp_path, cli, verilator):
    model, folder = in_bytes("MatMul", (6, 9), codes(9, 7)), tmp_path / "the rtl"
    program = rivloom.compile(model, "npu8", settings=SETTINGS | {"memory.sram.size": "32 KiB"})
    program.save(tmp_path / "out")
    np.savez(tmp_path / "x.npz", **(feed := random_bytes(model)))
    arguments = "rtl", tmp_path / "out", "-o", folder, "--input", tmp_path / "x.npz", "--json"
    manifest = json.loads(cli(*arguments).out)
    assert manifest["files"] == sorted(path.name for path in folder.iterdir())

    def run(*words):
        return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)

    files = [name for name in manifest["files"] if name.endswith(".v")]
    assert "lint_off" not in "".join((folder / x).read_text() for x in files if x != "picorv32.v")
    assert not run(verilator, "--lint-only", "--timing", "--top-module", "testbench", *files).stderr
    run(tools.icarus("iverilog"), "-g2012", "-s", "testbench", "-o", "bench", *files)
    assert "status 0" in run(tools.icarus("vvp"), "bench", "+dump=after.hex", "+limit=50000").stdout
    words = [x for x in (folder / "after.hex").read_text().splitlines() if not x.startswith("//")]
    address, size = manifest["symbols"]["model_output_0"]
    first = (address - 0x8000_0000) // 4
    content = np.array([int(x, 16) for x in words[first:][: -(-size // 4)]], "<u4").view(np.int8)
    np.testing.assert_array_equal(content[:size], program.run(feed).outputs["y"].ravel())


def test_only_npu8_has_rtl():
    assert [name for name in built_in_targets() if has_rtl(load_target(name))] == ["npu8"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-t", "spacemit-k1"], "there is no RTL for spacemit-k1: it has no Xnpu array"),
        (["-t", "npu32"], "the SoC's core is RV32IM"),
        (["--set", "accelerator.npu.array=16"], "accelerator.npu.depthwise must be 16"),
        (["--set", "core.units.alu.occupancy=1"], "with npu8's timing"),
        (["--synthesize"], "--synthesize and --liberty FILE go together"),
        (["--synthesize", "--liberty", __file__], "is not a Liberty file"),
    ],
)
def test_what_cannot_be_built_is_refused_with_its_cause(tmp_path, cli, arguments, cause):
    assert cause in cli("rtl", "-o", tmp_path / "rtl", *arguments, status=2).err
    assert not list(tmp_path.iterdir())


def test_synthesis_agrees_with_the_area_model(tmp_path, cli):
    settings = SETTINGS | {"accelerator.npu.depthwise": 0}
    options = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    cells = "--synthesize", "--liberty", tools.shared("data/cells/asap7_rvt_tt.lib.gz")
    found = json.loads(cli("rtl", "-o", tmp_path, *options, *cells, "--json").out)["synthesis"]
    assert found["estimated_npu_area_um2"] == pytest.approx(found["npu_area_um2"], rel=0.15)
    assert [found["modules"][f"rivloom_{x}"]["count"] for x in ("npu", "column")] == [1, 4]
    assert 0.3 < found["critical_path_ns"] < 3
