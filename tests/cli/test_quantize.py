"""`rivloom quantize`, and `compile` with a precision."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from support import float_models as fm
from support.onnx_models import single, weights
from support.sample_programs import cnn


@pytest.fixture
def cli(cli, tmp_path, monkeypatch):
    """Runs a command in a folder that holds `m.onnx` and samples, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    onnx.save(fm.residual_network(), "m.onnx")
    np.save("c.npy", weights(12, 3, 8, 8))
    np.savez("e.npz", x=weights(4, 3, 8, 8))
    return cli


def test_the_summary_gives_formats_size_worst_layers_and_accuracy(cli):
    Path("labels.txt").write_text("1\n2\n3\n4\n")
    out = cli(
        "quantize m.onnx -o q.onnx --calibration c.npy --evaluation e.npz --labels labels.txt"
    ).out
    assert "int8 weights per channel and int8 activations in 6 layers" in out
    for fact in ("depthwise", "worst layers", "12 samples, mse", "4 evaluation samples", "top-1"):
        assert fact in out
    cli("compile q.onnx -o out --verify")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("-t 'my chip.toml' --set vlen=512 --dim rows=1..4", None),
        ("-t spacemit-k1 --march rv64gcv --shape x0=1x3x8", None),
        ("--calibration rows.npy", "-t spacemit-k1 --dim rows=5"),
    ],
)
def test_the_suggested_command_compiles_the_result(cli, options, kept):
    onnx.save(single("MatMul", ("batch", "rows", 8), weights(8, 4)), "rows.onnx")
    np.save("rows.npy", weights(2, 5, 8))
    Path("my chip.toml").write_text('format_version = 1\nextends = "generic-rv64v"\n')
    out = cli(f"quantize rows.onnx -o q.onnx --weights int8 {options}").out
    command = out.partition("Try: rivloom ")[2].strip()
    assert command == f"compile q.onnx {kept or options} -o out"
    cli(command)


def test_a_dimension_without_a_size_is_asked_for_and_an_unknown_one_refused(cli):
    onnx.save(single("Gemm", (2, "depth"), weights(8, 4), (4,)), "g.onnx")
    np.save("bias.npy", weights(4))
    line = "quantize g.onnx -o q.onnx --precision fp16"
    assert "for each N: rivloom compile q.onnx -t spacemit-k1 --dim depth=N -o" in cli(line).out
    assert "--const x2=bias.npy" in cli(f"{line} --dim depth=8 --const x2=bias.npy").out
    assert "Did you mean 'depth'" in cli(f"{line} --dim dept=8", status=2).err


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("-t spacemit-k1", "try -t spacemit-k1-ime, or the float model with --precision fp16."),
        ("-t asic61", "may take longer."),
        ("-t spacemit-k1-ime", None),
        ("-t mcu-vector", None),
        ("-t mcu-scalar", None),
        ("-t spacemit-k1 --weights int8", None),
        ("-t spacemit-k1 --precision binary", None),
    ],
)
def test_int8_has_a_note_only_where_vectors_multiply_it_no_faster(cli, options, advice):
    onnx.save(fm.dense(weights(8, 8)), "d.onnx")
    np.save("d.npy", weights(3, 8))
    first = cli(f"quantize d.onnx -o q.onnx --calibration d.npy {options}")
    for printed in (first, cli(first.out.partition("Try: rivloom ")[2])):
        notes = [line for line in printed.err.splitlines() if "no faster than f32" in line]
        assert [note.endswith(advice or "?") for note in notes] == [True] * bool(advice)


def test_verify_lists_only_the_layers_that_depart_unless_asked(cli):
    first, second = weights(8, 16), weights(16, 4)
    np.save("d.npy", weights(3, 8))
    for name, last in (("d", second), ("other", second[::-1])):
        onnx.save(fm.dense(first, last), f"{name}.onnx")
        cli(f"quantize {name}.onnx -o q{name}.onnx --calibration d.npy")
    cli("compile qd.onnx -o out")
    count = len(json.loads(cli("verify out --json").out)["layers"])
    out = cli("verify out").out
    assert out.count(" ok\n") == 1 and f"agree: {count} of {count}." in out
    assert cli("verify out --per-layer").out.count(" ok\n") == count + 1
    out = cli("verify out --model qother.onnx", status=1).out
    assert " ok\n" not in out and out.count(" departs\n") == 2


def test_json_is_all_of_standard_output(cli):
    printed = cli("quantize m.onnx -o q.onnx --weights int4 --group-size 8 --json")
    report = json.loads(printed.out)
    assert [row["group_size"] for row in report["layers"]][:3] == ["channel", 8, "channel"]
    assert report["accuracy"] is None
    assert "rounded to nearest" in printed.err


def test_compile_says_what_it_chose_and_the_folder_verifies_by_itself(cli):
    err = cli(
        "compile m.onnx -o out --precision int8 --calibration c.npy --calibration-method kl"
    ).err
    assert "Quantized: int8 weights per channel and int8 activations" in err
    Path("m.onnx").unlink()
    cli("verify out")


def test_an_image_folder_calibrates_with_its_options(cli):
    Path("images").mkdir()
    for at, level in enumerate((0, 255)):
        Image.new("RGB", (30, 20), (level,) * 3).save(f"images/{at}.png")
    cli("quantize m.onnx -o q.onnx --calibration images --resize 10 --mean 0.2 --std .5,.5,.5")
    found = fm.constants(onnx.load("q.onnx"))
    assert (found["x_scale"], found["x_zero_point"]) == (pytest.approx(2 / 255), 51)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o q.onnx", "--calibration DATA"),
        ("-o q.onnx --calibration bad.npy", "bad.npy, sample 1: input 'x' has inf"),
        ("-o q.onnx --calibration c.npy --mean 0.5", "are for images"),
        ("-o q.onnx --calibration c.npy --evaluation c.npy --std 2", "are for images"),
        ("-o q.onnx --calibration c.npy --mean red", "write it as in --mean 0.485"),
        ("-o q.onnx --precision fp32", "nothing to quantize"),
        ("-o m.onnx --precision fp16", "is the float model itself"),
        ("-o missing/q.onnx --precision fp16", "there is no folder missing"),
        ("-o out --precision fp16", "ends in .onnx"),
    ],
)
def test_a_refusal_leaves_the_files_as_they_were(cli, options, message):
    np.save("bad.npy", np.stack([np.zeros((3, 8, 8)), np.full((3, 8, 8), np.inf)]))
    Path("q.onnx").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in cli(f"quantize m.onnx {options}", status=2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_layers_name_stays_plain_text(cli):
    onnx.save(cnn(names=("\x1b[2Jfirst", "[bold]second", "dense")), "m.onnx")
    out = cli("quantize m.onnx -o q.onnx --precision fp16").out
    assert "[bold]second" in out
    assert "\x1b" not in out
