"""`rivloom quantize`, and `compile` with a precision."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from support import float_models as fm
from support.onnx_models import weights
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
