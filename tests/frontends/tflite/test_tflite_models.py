"""Whole TFLite models as machine code, held to LiteRT's reference kernels."""

import sys

import numpy as np
import pytest

import rivloom
from rivloom.program import verify_each
from support.tflite_models import int8, options, single
from support.tools import shared

INTEGER_ONLY = {"target": "mcu-scalar", "march": "rv32imac", "mabi": "ilp32"}


def compiled(name, **options):
    return rivloom.compile(shared(f"data/models/{name}"), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tflm_hello_int8.tflite", {"dims": {"serving_default_dense_input:0:0": 9}}),
        ("tiny_kws_int8.tflite", INTEGER_ONLY),
        ("tiny_resnet8_int8.tflite", {"target": "mcu-vector"}),
    ],
)
def test_an_int8_model_is_exact_in_every_layer(name, options):
    program = compiled(name, **options)
    verification = program.verify(per_layer=True)
    assert verification.ok
    assert {layer.comparison.error for layer in verification.layers} == {0}
    (port,), rng = program.report["inputs"], np.random.default_rng(0)
    samples = [{port["name"]: rng.integers(-n, n, port["shape"], np.int8)} for n in (9, 127)]
    assert all(each.ok for each in verify_each(program, samples))


def test_the_fused_lstm_matches():
    assert compiled("tflm_mnist_lstm.tflite").verify().ok


@pytest.fixture
def program(tmp_path):
    path, inputs = tmp_path / "add.tflite", [int8((5,), 0.5, -7), int8((5,), 0.125)]
    path.write_bytes(single("ADD", inputs, int8((5,), 0.25, 3), options("Add")))
    return rivloom.compile(path)


def test_the_header_and_the_report_give_scales_and_zero_points(program, tmp_path):
    program.save(tmp_path / "out")
    header = (tmp_path / "out" / "model.h").read_text()
    assert "MODEL_INPUT_0_SCALE 0.5f\n#define MODEL_INPUT_0_ZERO_POINT (-7)\n" in header
    (output,) = rivloom.load(tmp_path / "out").report["outputs"]
    assert (output["scale"], output["zero_point"], output["step"]) == (0.25, 3, 0)


def test_verifying_without_litert_names_the_extra(program, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(rivloom.Error, match=r"pip install 'rivloom\[tflite\]'"):
        program.verify()
