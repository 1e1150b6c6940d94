"""Published models with trees, branches and shape arithmetic, against onnxruntime."""

import onnx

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
