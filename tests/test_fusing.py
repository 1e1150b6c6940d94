"""Several models compiled as one graph."""

import numpy as np
import pytest

import rivloom
from support import onnx_models as om
from support.onnx_models import node, weights
from support.texts import assert_close, saved
from support.tools import ROOT, shared

CAMERA = """m (uint8[60, 64] frame) => (float[1, 3, 24, 24] pixels) <int64[1] first = {0}> {
    colour = rivloom.image.ConvertColor<source = "nv12">(frame)
    middle = rivloom.image.Crop<size = [30, 31]>(colour)
    small = rivloom.image.Resize<size = [24, 24]>(middle)
    scaled = rivloom.image.Normalize<mean = [0.4, 0.5, 0.6], std = 0.25>(small)
    planes = Transpose<perm = [2, 0, 1]>(scaled)
    pixels = Unsqueeze(planes, first)
}"""
NETWORK = om.model(
    [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("ReduceMean", "b axes", "y", keepdims=0),
    ],
    {"x": ("batch", 3, 24, 24), "w": weights(16, 3, 3, 3), "axes": np.array([2, 3])},
)
LABEL = ROOT / "examples/camera/label.onnxtxt"
FRAME = np.random.default_rng(0).integers(0, 256, (60, 64), np.uint8)


def test_a_fused_chain_gives_what_its_models_give_in_turn(tmp_path):
    models = {"camera": saved(tmp_path, CAMERA), "net": NETWORK, "top": LABEL}
    program = rivloom.compile(models, fuse=True)
    pixels = rivloom.compile(models["camera"]).run({"frame": FRAME}).outputs
    (scores,) = om.run_onnxruntime(NETWORK, {"x": pixels["pixels"]})
    verification = program.verify({"camera.frame": FRAME}, per_layer=True)
    assert verification.ok
    assert "net.a" in [layer.name for layer in verification.layers]
    label, probability = verification.result.outputs.values()
    assert label == scores.argmax()
    assert_close(probability, np.exp(scores).max(1) / np.exp(scores).sum())
    assert not program.report["entries"]


def test_work_on_both_sides_of_a_seam_is_one_kernel(tmp_path):
    before = (
        "m (float[300] x) => (float[300] y) <float[2] k = {1, 2}> { y = rivloom.signal.FIR(x, k) }"
    )
    after = "m (float[n] x) => (float[n] y) { y = Abs(x) }"
    program = rivloom.compile(
        {"a": saved(tmp_path, before, "a"), "b": saved(tmp_path, after, "b")}, fuse=True
    )
    (layer,) = program.report["layers"]
    assert set(layer["nodes"]) == {"a.y", "b.y"}
    assert program.verify().ok


def test_only_the_cropped_pixels_are_converted_and_normalizing_takes_no_pass(tmp_path):
    *_, colours, resized = rivloom.compile(saved(tmp_path, CAMERA)).report["layers"]
    assert colours["result"]["shape"] == [1, 30, 31, 3]
    assert {"small", "scaled", "planes"} <= set(resized["nodes"])


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_seam_must_fit_at_any_precision(tmp_path, precision):
    after = saved(tmp_path, "m (float[16, 1] x) => (y) { y = Softmax(x) }")
    with pytest.raises(rivloom.Error, match=r"net.y is f32\[1, 16\], but top.x is f32\[16, 1\]"):
        rivloom.compile({"net": NETWORK, "top": after}, fuse=True, precision=precision)


def test_a_chain_is_calibrated_on_the_first_models_inputs(tmp_path):
    models, inputs = {"camera": saved(tmp_path, CAMERA), "net": NETWORK}, {"camera.frame": FRAME}
    real = rivloom.compile(models, fuse=True).run(inputs)
    program = rivloom.compile(models, fuse=True, precision="int8", calibration=[inputs])
    verification = program.verify(inputs)
    assert verification.ok
    assert_close(verification.result.outputs["net.y"], real.outputs["net.y"], share=0.03)


def test_state_and_ranges_pass_through_a_chain(tmp_path):
    stream = """m (float[n] x, float[1] before) => (float[n] y, float[1] after)
    <float[2] k = {1, -1}> { y, after = rivloom.signal.FIR(x, k, before) }"""
    total = "m (float[k] x) => (float[1] y) { y = ReduceSum(x) }"
    models = {"a": saved(tmp_path, stream, "a"), "b": saved(tmp_path, total, "b")}
    options = {
        "dims": {"n": rivloom.Range(1, 9)},
        "specialize": {"n": 2},
        "state": {"after": "before"},
    }
    program = rivloom.compile(models, fuse=True, **options)
    session = program.session()
    steps = [session.run({"a.x": x}).outputs["b.y"] for x in ([1.0, 4.0], [2.0, 0.0, 9.0])]
    assert steps == [
        4,
        5,
    ]  # the differences add up to the last sample less the one before the first
    assert program.verify().ok


def test_ports_that_do_not_pair_up_need_a_wire(tmp_path):
    models = {
        "top": LABEL,
        "next": saved(tmp_path, "m (float[1] x) => (float[1] y) { y = Neg(x) }"),
    }
    with pytest.raises(rivloom.Error, match=r"cannot pair top.label, top.probability with next.x"):
        rivloom.compile(models, fuse=True, dims={"classes": 3})
    wires = {"top.probability": "next.x"}
    program = rivloom.compile(models, fuse=True, dims={"classes": 3}, wires=wires)
    assert [port["name"] for port in program.report["outputs"]] == ["top.label", "next.y"]


def test_audio_goes_into_an_int8_tflite_model_as_tensorflow_would_take_it(tmp_path, cli):
    tf, example = pytest.importorskip("tensorflow"), ROOT / "examples/keyword"
    models = (
        example / "features.onnxtxt",
        shared("data/models/tiny_kws_int8.tflite"),
        example / "word.onnxtxt",
    )
    cli("compile", *models, "--fuse", "-t", "mcu-vector", "-o", tmp_path / "out")
    time = np.arange(16000) / 16000
    samples = (
        9000 * np.sin(4000 * time**2) + 900 * np.random.default_rng(0).standard_normal(16000)
    ).astype("i2")
    verification = rivloom.load(tmp_path / "out").verify({"features.samples": samples})
    assert verification.ok
    assert verification.runtime == "onnxruntime and LiteRT"
    assert "tiny_kws_int8.input_1" in [layer.name for layer in verification.layers]

    spectra = np.abs(tf.signal.stft(np.float32(samples / samples.max()), 480, 320))
    mel = spectra @ tf.signal.linear_to_mel_weight_matrix(40, 257, 16000, 20, 4000).numpy()
    theirs = tf.signal.mfccs_from_log_mel_spectrograms(np.log(mel + 1e-6)).numpy()[:, :10]
    ours = rivloom.compile(models[0]).run({"samples": samples}).outputs["cepstra"]
    assert_close(ours[0, ..., 0], theirs, share=1e-4)
