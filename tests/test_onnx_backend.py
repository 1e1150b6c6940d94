"""ONNX's backend interface, and the conformance run that is built on it."""

import numpy as np
import pytest

import onnx_conformance
import rivloom
from rivloom import onnx_backend
from support.onnx_models import Input, model, node, single, weights


def test_only_an_input_that_decides_a_shape_is_fixed():
    nodes = [node("Abs", "sizes", "shape"), node("Reshape", "x shape", "y")]
    prepared = onnx_backend.prepare(model(nodes, {"x": ("n",), "sizes": Input((2,), np.int64)}))
    for shape in [(2, 3), (3, 2), (2, 4)]:
        x = weights(*shape)
        np.testing.assert_array_equal(prepared.run([x.ravel(), -np.int64(shape)])["y"], x)
        assert prepared.fixed_inputs == ["sizes"]


def test_data_whose_shape_is_read_stays_data():
    nodes = [
        node("Shape", "x", "own"),
        node("Mul", "own by", "shape"),
        node("Expand", "x shape", "y"),
    ]
    prepared = onnx_backend.prepare(model(nodes, {"x": (1,), "by": Input((1,), np.int64)}))
    assert prepared.run({"x": np.float32([7]), "by": np.int64([2])})[0].tolist() == [7, 7]
    assert prepared.fixed_inputs == ["by"]


def test_one_node_runs_on_a_chosen_target():
    (y,) = onnx_backend.run_node(node("Neg", "x", "y"), [np.float32([1, -2])], target="mcu-scalar")
    assert y.tolist() == [-1, 2]


def test_a_wrong_device_or_count_of_inputs_is_refused():
    with pytest.raises(rivloom.Error, match="no device 'CUDA'"):
        onnx_backend.prepare(single("Neg", (2,)), "CUDA")
    with pytest.raises(rivloom.Error, match="takes 1 input"):
        onnx_backend.run_model(single("Neg", (2,)), [])


@pytest.mark.parametrize(
    ("op", "expected", "outcome"),
    [("Neg", -1, "passed"), ("Neg", -1.01, "wrong"), ("Unheard", -1, "refused")],
)
def test_the_conformance_run_tells_outcomes_apart(op, expected, outcome):
    data = [([np.float32([1])], [np.float32([expected])])]
    case = onnx_conformance.Case("case", op, single(op, (1,)), data, 1e-3, 1e-7)
    assert onnx_conformance.judge(case, "spacemit-k1")[0] == outcome


def test_the_conformance_run_does_not_pass_a_result_that_was_folded():
    data = [([np.int64([2])], [np.float32([0, 0])])]
    proto = single("ConstantOfShape", Input((1,), np.int64))
    case = onnx_conformance.Case("case", "ConstantOfShape", proto, data, 1e-3, 1e-7)
    assert onnx_conformance.judge(case, "spacemit-k1")[0] == "folded"
