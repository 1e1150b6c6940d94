"""Whole TFLite models as machine code, held to LiteRT's reference kernels."""

import sys

import numpy as np
import pytest

import rivloom
from rivloom.frontends.tflite.survey import survey_tflite
from rivloom.options import Bindings
from rivloom.program import verify_each
from support.tflite_models import (
    Graph,
    Tensor,
    depthwise,
    int8,
    int16,
    ints,
    model_of,
    options,
    single,
    weights,
)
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


def test_an_int8_model_has_no_floating_point_instruction_even_where_the_target_has_them():
    mnemonics = compiled("tflm_hello_int8.tflite").report["mnemonics"]
    assert not [name for name in mnemonics if name.removeprefix("c.").startswith(("f", "vf"))]


def test_the_fused_lstm_matches():
    assert compiled("tflm_mnist_lstm.tflite").verify().ok


def upsampler(x, kernel, bias, between):
    """A transposed convolution, an activation, bilinear resizing and a dense layer."""
    a, b, c, y = (between() for _ in range(4))
    settings = options("TransposeConv", strideH=2, strideW=2)
    activation = "LEAKY_RELU" if x.dtype is np.int16 else "HARD_SWISH"
    dense = options("FullyConnected", keepNumDims=True, asymmetricQuantizeInputs=True)
    operations = [
        ("TRANSPOSE_CONV", [ints([1, 4, 4, 8]), kernel, x, bias], [a], settings),
        (activation, [a], [b], options("LeakyRelu", alpha=0.2) if x.dtype is np.int16 else None),
        ("RESIZE_BILINEAR", [b, ints([5, 3])], [c], options("ResizeBilinear")),
        ("FULLY_CONNECTED", [c, weights((4, 8), np.int8, 0.003)], [y], dense),
    ]
    return model_of(Graph([x], operations, [y]))


IMAGE, SCALES = (1, 2, 2, 4), np.linspace(0.001, 0.002, 8)
KERNEL = weights((8, 2, 2, 4), np.int8, SCALES)
UPSAMPLERS = {
    "int8": (
        int8(IMAGE, 0.05, 3),
        weights((8,), np.int32, SCALES * 0.05),
        lambda: int8((), 0.02, -9),
    ),
    "16x8": (int16(IMAGE, 2e-4), weights((8,), np.int64, SCALES * 2e-4), lambda: int16((), 1e-4)),
    "dynamic": (Tensor(IMAGE), weights((8,)), Tensor),
}


@pytest.mark.parametrize(
    ("form", "options"),
    [("int8", {"target": "mcu-vector"}), ("16x8", INTEGER_ONLY), ("dynamic", {})],
)
def test_each_form_of_quantization_verifies_as_machine_code(form, options, tmp_path):
    (x, bias, between), path = UPSAMPLERS[form], tmp_path / "upsampler.tflite"
    path.write_bytes(upsampler(x, KERNEL, bias, between))
    verification = rivloom.compile(path, **options).verify()
    assert verification.ok
    # Only floats that are quantized as the model runs call for a check layer by layer.
    assert bool(verification.layers) == (form == "dynamic")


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
    with pytest.raises(rivloom.Error, match=r'pip install "\.\[tflite\]"'):
        program.verify()


def test_a_bias_with_the_quantized_axis_of_its_weights_verifies(tmp_path):
    (tmp_path / "old.tflite").write_bytes(model_of(depthwise(int8((1, 4, 4, 1), 0.02), 2, 3)))
    assert rivloom.compile(tmp_path / "old.tflite").verify().ok


def test_a_reference_that_fails_says_that_the_model_still_compiles(tmp_path, monkeypatch):
    def refuse(**_):
        raise ValueError("unacceptable tensor\n" * 100)

    monkeypatch.setattr("ai_edge_litert.interpreter.Interpreter", refuse)
    (tmp_path / "abs.tflite").write_bytes(single("ABS", [Tensor((2,))], Tensor((2,))))
    with pytest.raises(rivloom.Error, match=r"tensor \[\.\.\.\]\n.*compiles without --verify"):
        rivloom.compile(tmp_path / "abs.tflite").verify()


def test_signal_operators_are_refused_with_their_substitute(tmp_path):
    path = tmp_path / "features.tflite"
    path.write_bytes(single("SignalRfft", [Tensor((8,))], Tensor((10,)), {"fft_length": 8}))
    with pytest.raises(rivloom.Error, match=r"SignalRfft.*rivloom\.signal"):
        rivloom.compile(path)
    assert "rivloom.signal" in survey_tflite(path, Bindings()).notices[-1]
