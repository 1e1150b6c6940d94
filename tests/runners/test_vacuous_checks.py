"""A verification or a figure that says nothing must not look as if it did."""

import numpy as np

import rivloom
from support import onnx_models as om
from support.onnx_models import Input, node, weights
from support.sample_programs import cnn


def test_a_reference_without_a_finite_number_verifies_nothing():
    nodes = [node("Log", "x", "l"), node("MatMul", "l w", "y")]
    program = rivloom.compile(om.model(nodes, {"x": (2, 30), "w": weights(30, 4)}))
    assert "no finite number" in program.verify().problems[0]
    assert program.verify({"x": np.full((2, 30), 2)}).ok


def test_an_object_file_that_is_not_the_code_that_ran_fails(tmp_path):
    rivloom.compile(cnn()).save(tmp_path)
    content = bytearray((tmp_path / "model.o").read_bytes())
    content[500] ^= 1
    (tmp_path / "model.o").write_bytes(content)
    assert "model.o differs" in rivloom.load(tmp_path).verify(model=cnn()).problems[0]


def test_a_branch_that_is_not_taken_adds_no_work():
    branches = {
        f"{side}_branch": om.graph([node("MatMul", "x w", side)], {}, side)
        for side in ("then", "else")
    }
    tensors = {"x": (2, 3), "w": weights(3, 4), "flag": Input((), np.bool_)}
    result = rivloom.compile(om.model([node("If", "flag", "y", **branches)], tensors)).run()
    assert sorted(layer.macs for layer in result.layers) == [0, 2 * 3 * 4]
