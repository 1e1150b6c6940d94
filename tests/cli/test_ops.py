"""`rivloom ops`."""

import json

import numpy as np
import onnx
import pytest

from rivloom.cli import main
from support import onnx_models as om
from support import tflite_models
from support.onnx_models import Input, node


@pytest.fixture
def ops(tmp_path, capfd):
    def invoke(model, *options):
        if model is not None:
            onnx.save(model, tmp_path / "m.onnx")
            options = (str(tmp_path / "m.onnx"), *options)
        with pytest.raises(SystemExit) as exit:
            main(["ops", *options])
        out = capfd.readouterr().out
        return exit.value.code, json.loads(out) if "--json" in options else out

    return invoke


def found(report):
    return [(obstacle["kind"], sorted(obstacle["nodes"])) for obstacle in report["obstacles"]]


def test_the_list_has_the_operators_of_the_table(ops):
    assert {"domain": "ai.onnx", "name": "Conv"} in ops(None, "--json")[1]["operators"]
    status, out = ops(None)
    assert status == 0 and "Conv" in out.split() and "StringSplit" not in out


def test_a_model_without_obstacles_is_said_to_compile(ops):
    status, out = ops(om.single("Relu", (2, "n")), "--dim", "n=1..9", "-t", "mcu-scalar")
    assert status == 0 and out.endswith("compiles for mcu-scalar.\n")


def test_obstacles_of_every_kind_are_found_past_the_first(ops):
    nodes = [
        node("Mystery", "x", "a", domain="mine"),
        node("Mystery", "a", "b", domain="mine"),
        node("Gelu", "b", "c", approximate="guess"),
        node("Relu", "c", "unknown"),
        node("Gelu", "x", "d", approximate="guess"),
        node("Add", "d count", "mixed"),
        node("Cast", "d", "wide", to=onnx.TensorProto.DOUBLE),
        node("Mul", "wide wide", "square"),
    ]
    tensors = {"x": (2, "n"), "count": Input((1,), np.int32), "z": Input((2,), np.complex64)}
    model = om.model(nodes, tensors, "unknown mixed square")
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    status, report = ops(model, "--json", "-t", "mcu-scalar")
    assert (status, report["ok"]) == (1, False)
    assert found(report) == [
        ("dimension", []),
        ("input", []),
        ("operator", ["a", "b"]),
        ("node", ["c", "d"]),
        ("node", ["mixed"]),
        ("target", ["square", "wide"]),
    ]
    assert "--dim n=N" in report["obstacles"][0]["problem"]
    assert "of 1 node(s)" in report["notices"][-1]
    assert "mine.Mystery is not supported (at 'a', 'b')" in ops(model)[1]


def test_all_that_a_target_lacks_is_listed(ops):
    nodes = [node("Sqrt", "x", "root"), node("Add", "n n", "twice"), node("Mul", "z z", "square")]
    tensors = {
        "x": Input((4,), np.float64),
        "n": Input((4,), np.int32),
        "z": Input((9,), np.float64),
    }
    model = om.model(nodes, tensors, "root twice square")
    _, report = ops(model, "--json", "-t", "mcu-scalar")
    assert sorted(name for _, names in found(report) for name in names) == ["root", "square"]


def test_a_memory_that_is_too_small_is_an_obstacle(ops):
    status, out = ops(om.single("Relu", (1000, 1000)), "-t", "mcu-scalar")
    assert status == 1 and "of mcu-scalar has 524,288" in out


def test_a_tflite_model_is_surveyed_too(ops, tmp_path):
    x = tflite_models.Tensor((4, 6))
    (tmp_path / "m.tflite").write_bytes(
        tflite_models.single("MATRIX_SET_DIAG", [x, tflite_models.ints(0)], x)
    )
    status, report = ops(None, str(tmp_path / "m.tflite"), "--json")
    assert (status, found(report)) == (1, [("operator", ["t2"])])
    assert {"domain": "tflite", "name": "CONV_2D"} in ops(None, "--json")[1]["operators"]


def test_the_shape_of_an_unknown_tensor_is_not_taken_for_data(ops):
    nodes = [
        node("StringNormalizer", "x", "a"),
        node("Shape", "a", "shape", start=0, end=1),
        node("Mul", "shape two", "sizes"),
        node("ConstantOfShape", "sizes", "y"),
    ]
    model = om.model(nodes, {"x": (3,), "two": [2]})
    assert found(ops(model, "--json")[1]) == [("operator", ["a"])]
