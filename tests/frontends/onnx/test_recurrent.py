"""Recurrent layers, against onnxruntime."""

import numpy as np
import onnx
import pytest

from rivloom import Error, Range
from support import compiling
from support.importing import check, imported, primitives, run
from support.onnx_models import Input, random_inputs, run_onnxruntime, single, weights
from support.tools import shared

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LENGTHS = {"x4": np.int32([5, 2, 1])}


def layer(op, x=(5, 3, 6), *, everything=False, outputs=None, direction="forward", **attributes):
    sides, rows = 2 if direction == "bidirectional" else 1, GATES[op] * 4
    tensors = [x, weights(sides, rows, 6) / 2, weights(sides, rows, 4) / 2]
    if everything:
        tensors += [weights(sides, 2 * rows), Input((3,), np.int32), (sides, 3, 4)]
        tensors += [(sides, 3, 4), weights(sides, 12)] if op == "LSTM" else []
    outputs = outputs or ("y h c" if op == "LSTM" else "y h")
    return single(op, *tensors, outputs=outputs, hidden_size=4, direction=direction, **attributes)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_every_direction_with_and_without_the_optional_inputs(op, direction):
    check(layer(op, direction=direction))
    check(layer(op, direction=direction, everything=True), LENGTHS)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {"clip": 0.5}),
        ("GRU", {"clip": 0.5}),
        ("LSTM", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "ScaledTanh"],
                "activation_alpha": [0.1, 2.0],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
)
def test_attributes(op, attributes):
    check(layer(op, everything=True, **attributes), LENGTHS)


def test_the_batch_may_come_first():
    usual = layer("GRU", direction="bidirectional")
    feeds = random_inputs(usual)
    y, h = run_onnxruntime(usual, feeds)
    model = imported(layer("GRU", (3, 5, 6), direction="bidirectional", layout=1))
    actual = run(model, {"x0": feeds["x0"].swapaxes(0, 1)})
    np.testing.assert_allclose(actual[0], y.transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(actual[1], h.swapaxes(0, 1), atol=1e-5)


def test_an_output_may_be_skipped_in_the_middle():
    check(layer("LSTM", outputs="y _ c"))


def test_a_single_step_needs_no_loop():
    assert "Loop" not in primitives(check(layer("LSTM", (1, 3, 6))).graph)


def test_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(Error, match=r"needs a tensor of shape \[1, 16, 7\]"):
        imported(layer("LSTM", (5, 3, 7)))


def test_machine_code_takes_a_sequence_of_any_length():
    model = layer("LSTM", ("steps", 3, 6), direction="bidirectional")
    sizes = [{"steps": steps} for steps in (1, 4, 9)]
    compiling.check(model, sizes=sizes, dims={"steps": Range(1, 9)})


def test_a_streaming_denoiser():
    compiling.check(onnx.load(shared("data/models/dtln_lstm.onnx")), tolerance=1e-4)
