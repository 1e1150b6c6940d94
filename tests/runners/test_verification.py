"""Verification passes what is right, and fails what is not."""

import numpy as np
import onnx
import pytest

import rivloom
from rivloom.runners.comparison import Tolerance, compare
from support.onnx_models import Input, graph, model, node, random_inputs
from support.sample_programs import cnn, cnn_program, sequence, sequence_program

NAN, INF = float("nan"), float("inf")


def with_scaled(weight, factor):
    proto = cnn()
    (tensor,) = (tensor for tensor in proto.graph.initializer if tensor.name == weight)
    scaled = onnx.numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(scaled, weight))
    return proto


@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        ([100, 0.009], [100, 0], True),
        ([100, 0.011], [100, 0], False),
        ([1e-9, 1e-12], [1e-9, 0], False),
        ([1e-30], [0], False),
        ([NAN, INF, -INF, 1], [NAN, INF, -INF, 1], True),
        ([NAN, 1], [1, 1], False),
        ([1, 1], [NAN, 1], False),
        ([-INF], [INF], False),
        ([INF, 2], [INF, 1], False),
        ([[1]], [1], False),
        ([], [], True),
    ],
)
def test_floats_agree_within_a_share_of_the_largest_finite_value(actual, expected, ok):
    assert compare("y", np.float32(actual), np.float32(expected), Tolerance()).ok == ok


def test_integers_must_be_equal_however_large():
    expected = np.array([2**62, 5])
    assert compare("y", expected.copy(), expected, Tolerance()).ok
    assert not compare("y", expected + np.array([1, 0]), expected, Tolerance()).ok


@pytest.mark.parametrize("value", [-1, NAN, INF])
def test_a_tolerance_that_means_nothing_is_refused(value):
    with pytest.raises(rivloom.Error, match="--rtol"):
        cnn_program().verify(rtol=value)


def test_another_model_fails_until_the_tolerance_covers_it():
    other = with_scaled("w3", 1.001)
    verification = cnn_program().verify(model=other)
    assert not verification.ok
    assert "not the one that was compiled" in verification.notices[0]
    assert cnn_program().verify(model=other, rtol=2e-3).ok
    assert cnn_program().verify(model=other, atol=2e-3 * verification.outputs[0].largest).ok


@pytest.mark.parametrize(("weight", "layer"), [("w1", "first"), ("w2", "second"), ("w3", "dense")])
def test_per_layer_names_the_first_layer_that_departs(weight, layer):
    verification = cnn_program().verify(model=with_scaled(weight, 1.01), per_layer=True)
    assert (verification.ok, verification.first_departure) == (False, layer)


def test_per_layer_passes_a_right_program_at_a_symbolic_length():
    inputs = random_inputs(sequence(), {"seq": 7})
    verification = sequence_program().verify(inputs, per_layer=True)
    assert verification.ok
    assert {"y", "twice"} <= {layer.comparison.tensor for layer in verification.layers}


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize("form", ["external", "text"])
def test_a_loaded_folder_finds_its_source_model(form, per_layer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if form == "text":
        proto = cnn()
        proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [1, 11]))
        (tmp_path / (file := "m.onnxtxt")).write_text(onnx.printer.to_text(proto))
    else:
        onnx.save(cnn(), file := "m.onnx", save_as_external_data=True, size_threshold=0)
    rivloom.compile(file).save("out")
    monkeypatch.chdir(tmp_path / "out")
    assert rivloom.load(".").verify(per_layer=per_layer).ok


def test_a_source_that_changed_or_went_is_refused(tmp_path):
    onnx.save(cnn(), path := tmp_path / "m.onnx")
    program = rivloom.compile(path)
    onnx.save(cnn(seed=1), path)
    with pytest.raises(rivloom.Error, match=r"m\.onnx has changed"):
        program.verify()
    path.unlink()
    with pytest.raises(rivloom.Error, match=r"is gone.*--model"):
        program.verify()


def test_a_folder_from_a_model_in_memory_asks_for_it(tmp_path):
    cnn_program().save(tmp_path)
    with pytest.raises(rivloom.Error, match="--model"):
        rivloom.load(tmp_path).verify()
    assert rivloom.load(tmp_path).verify(model=cnn()).ok


@pytest.mark.parametrize("other", [cnn(y="z"), sequence()], ids=["outputs", "inputs"])
def test_a_model_with_another_interface_is_refused(other):
    with pytest.raises(rivloom.Error, match=r"no output 'y'|onnxruntime cannot run"):
        cnn_program().verify(model=other)


def test_weights_that_differ_from_the_images_fail(tmp_path):
    cnn_program().save(tmp_path)
    content = bytearray((tmp_path / "weights.bin").read_bytes())
    content[-1] ^= 1
    (tmp_path / "weights.bin").write_bytes(content)
    verification = rivloom.load(tmp_path).verify(model=cnn())
    assert not verification.ok
    assert "weights.bin differs" in verification.problems[0]


def test_per_layer_says_when_layers_go_unchecked():
    branches = {
        "then_branch": graph([node("Relu", "x", "p")], {}, "p"),
        "else_branch": graph([node("Abs", "x", "q")], {}, "q"),
    }
    proto = model([node("If", "c", "y", **branches)], {"c": Input((), bool), "x": (5,)})
    verification = rivloom.compile(proto).verify(per_layer=True)
    assert verification.ok
    assert "went unchecked" in verification.notices[-1]
