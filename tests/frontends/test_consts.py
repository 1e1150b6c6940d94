"""Inputs that are fixed at compile time."""

import json

import numpy as np
import pytest

import rivloom
from rivloom.cli.flags import parse_consts
from rivloom.frontends.onnx import import_model
from rivloom.options import Bindings, Range
from support import onnx_models as om

RESHAPE = om.single("Reshape", (2, 6), om.Input((2,), np.int64))
ADD = om.single("Add", ("batch", "length"), ("batch", "length"))


def test_a_fixed_input_decides_a_shape_and_a_saved_folder_verifies_with_it(tmp_path):
    path = tmp_path / "model.onnxtxt"
    path.write_text(
        '<ir_version: 10, opset_import: ["": 21]> g (float[2,3] x, int64[2] to, float[3] mask)'
        " => (float[?,?] y) { masked = Max(x, mask) y = Reshape(masked, to) }"
    )
    np.save(tmp_path / "mask.npy", [0, -np.inf, 0.1])
    rivloom.compile(path, consts={"to": [3, 2], "mask": tmp_path / "mask.npy"}).save(tmp_path / "o")
    json.loads((tmp_path / "o/report.json").read_text(), parse_constant=pytest.fail)
    program, x = rivloom.load(tmp_path / "o"), -np.ones((2, 3), np.float32)
    assert [port["name"] for port in program.report["inputs"]] == ["x"]
    assert program.verify().ok
    y = program.run({"x": x, "to": [3, 2]}).outputs["y"]
    np.testing.assert_array_equal(y, np.float32([[0, -1], [0.1, 0], [-1, 0.1]]))
    with pytest.raises(rivloom.Error, match="'to' was fixed with --const"):
        program.run({"x": x, "to": [2, 3]})


def test_an_array_settles_the_dimensions_that_it_shares():
    model = import_model(ADD, Bindings(consts={"x1": np.ones((2, 5))}))
    assert [value.shape for value in model.graph.inputs] == [(2, 5)]


def test_one_number_fills_the_shape():
    model = import_model(ADD, Bindings(dims={"length": 3}, consts={"x1": 2}))
    np.testing.assert_array_equal(model.consts["x1"], np.float32([[2, 2, 2]]), strict=True)


@pytest.mark.parametrize(
    ("model", "bindings", "message"),
    [
        (RESHAPE, Bindings(consts={"x2": 1}), "there is no input 'x2'"),
        (RESHAPE, Bindings(consts={"x1": [1.5, 8]}), "1.5, which int64 cannot hold"),
        (RESHAPE, Bindings(consts={"x0": 1e300}), "which float32 cannot hold"),
        (RESHAPE, Bindings(consts={"x1": [[3, 4]]}), r"\[1, 2\], but it is \[2\]"),
        (RESHAPE, Bindings(consts={"x1": [2, 2, 3]}), "contradicts the model"),
        (RESHAPE, Bindings(consts={"x1": [[1], 2]}), "a rectangular list"),
        (RESHAPE, Bindings(consts={"x1": "absent.npy"}), "cannot read absent.npy"),
        (ADD, Bindings(dims={"length": Range(1, 4)}, consts={"x1": 0}), "needs a fixed shape"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(model, bindings, message):
    with pytest.raises(rivloom.Error, match=message):
        import_model(model, bindings)


def test_the_flag_takes_numbers_lists_and_files():
    entries = ["a=16000", "b=1,-2.5", "c=[[1],[2]]", "d=True", "e=-inf", "f=my data.npy", "g=[7]"]
    expected = [16000, [1, -2.5], [[1], [2]], True, -np.inf, "my data.npy", [7]]
    assert list(parse_consts(entries).values()) == expected
    with pytest.raises(rivloom.Error, match="write it as in --const"):
        parse_consts(["a=many"])
