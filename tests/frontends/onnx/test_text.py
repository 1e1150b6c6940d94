"""The text language and onnxscript, and operators that users define."""

import re

import numpy as np
import onnxruntime
import pytest
from onnxscript import FLOAT, UINT8, script
from onnxscript import opset21 as op

import rivloom
from rivloom import image, signal
from rivloom import primitives as p
from support.texts import assert_close, saved
from support.tools import ROOT

TEXT = """# A comment with y = Relu(x) in it.
m (float[2, 8] x) => (float[2, 8] y)
<float[2] taps = {1, -1}>
{
    ["a = Relu("] a = Relu(x)
    b = rivloom.signal.FIR(
        a, taps)
    c = Relu(b)
    y = Softmax<axis = 1>(c)
}
"""
X = np.random.default_rng(0).standard_normal((2, 8), np.float32)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("Relu(b)", "Relu(b", r"line 9, column \d+: Expected character \)"),
        ("Relu(b)", "Rellu(b)", "line 8: there is no operator 'Rellu'.* Did you mean 'Relu'"),
        ("signal.FIR", "signal.Fir", "line 6: .*Did you mean 'rivloom.signal.FIR'"),
        (
            "Relu(b)",
            "Relu(tap)",
            "line 8: .*nothing in the model defines 'tap'. Did you mean 'taps'",
        ),
        ("Relu(b)", "MatMul(b, b)", r"line 8: .*cannot be multiplied: f32\[2, 8\]"),
        ("a, taps)", "a)", "line 6: .*input 'taps' is missing"),
        ("axis = 1", "axes = 1", "line 9: .*no attribute 'axes'.* Did you mean 'axis'"),
        ("float[2, 8] y", "float[2, 9] y", r"line 9: output 'y' is f32\[2, 8\], but is declared"),
        ("c = Relu(b)", "c = Relu(b)\n a = Relu(c)", "line 9: 'a' has a value already"),
        ("c = Relu(b)", "c = Relu(y)", "line 8: 'y' is used before it has a value"),
        ("{1, -1}", "{1, -1, 2}", r"line \d: 'taps' has 3 values, but its shape needs 2"),
        ("{1, -1}", "{1, -1}, uint8[1] k = {300}", "'k' has the value 300, which uint8 cannot"),
        ("{1, -1}", "{1, -1}, float16[1] k = {2}", "'k' seems to hold numbers"),
        ("c = Relu(b)", "c = Constant<value = int8 {200}>()", "line 8: the constant has the value"),
        ("float[2, 8] y", "float[2, 8] z", r"line \d: 'z' is never given a value"),
        ("Relu(b)", "Relu(b)" + "{" * 100_000, "line 8: brackets nest"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_reported_by_its_line(tmp_path, right, wrong, message):
    with pytest.raises(rivloom.Error, match=message):
        rivloom.compile(saved(tmp_path, TEXT.replace(right, wrong)))


def test_a_mistake_inside_a_function_has_the_functions_line(tmp_path):
    text = """m (float[4] x) => (float[4] y) { y = mine.Twice(x) }
    <domain: "mine">
    Twice (a) => (b) {
        b = rivloom.image.Crop<size = [1, 1]>(a)
    }"""
    with pytest.raises(rivloom.Error, match=r"line 4: .*an image is"):
        rivloom.compile(saved(tmp_path, text))


def test_text_as_windows_saves_it_gives_the_same_code(tmp_path):
    (tmp_path / "MODÈLE 1.ONNXTXT").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, theirs = (
        rivloom.compile(x) for x in (saved(tmp_path, TEXT), tmp_path / "MODÈLE 1.ONNXTXT")
    )
    np.testing.assert_array_equal(
        clean.run({"x": X}).outputs["y"], theirs.run({"x": X}).outputs["y"]
    )


def test_an_old_opset_may_stand_beside_our_operators(tmp_path):
    text = '<ir_version: 7, opset_import: ["": 13]>\n' + TEXT
    assert rivloom.compile(saved(tmp_path, text)).verify().ok


BLUR = np.full((3, 3), 1 / 9, np.float32)


@script()
def spectra(frame: UINT8[20, 30, 3]) -> FLOAT[10, 9, 2]:
    gray = image.ConvertColor(frame, source="rgb", to="gray")
    smooth = image.Correlate(image.Resize(gray, size=[10, 16]), BLUR, border="replicate")
    return signal.FFT(signal.Window(op.Sqrt(smooth) * 2.0))


def test_an_onnxscript_function_compiles_and_runs_eagerly_too():
    frame = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    verification = rivloom.compile(spectra).verify({"frame": frame})
    assert verification.ok
    assert_close(*verification.result.outputs.values(), spectra(frame))


def test_a_mistake_in_an_onnxscript_function_is_reported_by_its_line():
    @script()
    def wrong(x: FLOAT[4, 4]) -> FLOAT[4, 4]:
        y = op.Relu(x) + x
        return image.Crop(y, size=[9, 9])

    line = wrong.function.__code__.co_firstlineno + 3
    with pytest.raises(rivloom.Error, match=rf"test_text\.py, line {line}: .*do not fit"):
        rivloom.compile(wrong)


@rivloom.operator("tests", "Everything")
def everything(x, weights, *, gain: float = 1.0, order: tuple[int, ...] = (1, 0)):
    shifted = p.view(x, x.shape, lambda row, at: (row, p.maximum(at - 1, 0)))
    mixed = p.elementwise(lambda a, b, w: p.tanh(a - b) * gain + w, x, shifted, weights)
    lines = p.pad(p.reshape(p.concat([mixed, p.cumsum(x, -1)], 0), (1, 4, 8)), (0, 0, 1), (0, 0, 0))
    pooled = p.pool("max", p.conv(lines, np.ones((2, 4, 2))), [2], [2])
    picked = p.gather(p.transpose(p.reshape(pooled, (2, 4)), order), [3, 0])
    return p.matmul(picked, np.array([[1.0], [-2.0]])), p.reduce("min", x, [-1])


def test_an_operator_of_primitives_means_what_numpy_says(tmp_path):
    text = """m (float[2, 8] x) => (float[2, 1] y, float[2, 1] least)
    <float[2, 1] w = {3, 5}> { y, least = tests.Everything<gain = 2>(x, w) }"""
    mixed = np.tanh(X - X[:, [0, *range(7)]]) * 2 + [[3], [5]]
    total = np.vstack([mixed, X.cumsum(1)]).sum(0)
    pooled = (total + np.pad(total, (1, 0))[:-1]).reshape(4, 2).max(1)
    verification = rivloom.compile(saved(tmp_path, text)).verify({"x": X})
    assert verification.ok
    assert_close(verification.result.outputs["y"], -pooled[[3, 0], None])
    assert_close(verification.result.outputs["least"], X.min(1, keepdims=True), 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: p.view(x, x.shape, lambda a, b: (a, b + 1)), "may read outside axis 1"),
        (lambda x: x.no_such_thing, r"test_text\.py, line \d+: .*no_such_thing"),
        (lambda x: 3, "must return tensors"),
    ],
)
def test_a_faulty_operator_is_refused_at_the_line_that_calls_it(tmp_path, function, message):
    rivloom.operator("tests", "Faulty")(function)
    with pytest.raises(rivloom.Error, match=f"line 8: .*{message}"):
        rivloom.compile(saved(tmp_path, TEXT.replace("Relu(b)", "tests.Faulty(b)")))


def test_an_operator_needs_a_domain_of_its_own_and_typed_attributes():
    with pytest.raises(rivloom.Error, match="domain"):
        rivloom.operator("rivloom.image")
    with pytest.raises(rivloom.Error, match="annotate attribute 'gain'"):
        rivloom.operator("tests", "Vague")(lambda x, *, gain=1: x)


def test_a_quantized_model_keeps_our_operators_and_runs_in_stock_onnxruntime(tmp_path):
    text = TEXT.replace("{1, -1}", f"{{1, -1}}, float[8, 8] w = {{{str([*range(64)])[1:-1]}}}")
    path = saved(
        tmp_path, text.replace("Relu(b)", "MatMul(b, w)").replace("Softmax<axis = 1>", "Neg")
    )
    rivloom.quantize(path, calibration=[{"x": X}]).save(tmp_path / "int8.onnx")
    program = rivloom.compile(tmp_path / "int8.onnx")
    assert "filter" in [layer["kind"] for layer in program.report["layers"]]
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "int8.onnx").run(None, {"x": X})
    assert_close(program.run({"x": X}).outputs["y"], theirs, share=0.02)


def test_the_manuals_operator_compiles_from_the_command_line(tmp_path, monkeypatch, cli):
    page = (ROOT / "docs/language.md").read_text("utf-8").partition("## Your own operators")[2]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme.py").write_text(blocks["python"])
    saved(tmp_path, blocks["text"])
    assert "Verified" in cli(blocks["sh"].removeprefix("rivloom ")).out
    outputs = rivloom.load("out").run({"x": np.float32([[1, 3, 6, 10]])}).outputs
    assert outputs["y"].tolist() == [[0, 1, 1.5, 2]]
