"""Published models with trees, branches and shape arithmetic, against onnxruntime."""

import numpy as np
import onnx
import pytest

import rivloom
from support.onnx_models import assert_same_outputs, run_onnxruntime, weights
from support.tools import shared


def test_boosted_trees_from_scikit_learn_classify_as_onnxruntime_does():
    path = shared("data/models/sklearn_tree.onnx")
    program = rivloom.compile(path, target="mcu-scalar", shapes={"input": (8, 20)})
    for seed in range(3):
        feeds = {"input": weights(8, 20, seed=seed)}
        outputs = program.run(feeds).outputs.values()
        assert_same_outputs(outputs, run_onnxruntime(onnx.load(path), feeds))


def test_silero_vad_follows_onnxruntime_from_frame_to_frame():
    path, shapes = shared("data/models/silero_vad.onnx"), {"input": (1, 576), "state": (2, 1, 128)}
    # Its branch for 8 kHz makes no sense for a frame of this length.
    with pytest.raises(rivloom.Error, match="fix 'sr' with --const"):
        rivloom.compile(path, shapes=shapes)
    program = rivloom.compile(path, shapes=shapes, consts={"sr": 16000})
    state = np.zeros((2, 1, 128), np.float32)
    for seed in range(3):
        feeds = {"input": weights(1, 576, seed=seed) / 4, "state": state}
        expected = run_onnxruntime(onnx.load(path), feeds | {"sr": np.array(16000)})
        assert_same_outputs(program.run(feeds).outputs.values(), expected, 1e-4)
        state = expected[1]
