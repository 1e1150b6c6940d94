"""Slice and TopK with bounds that are data, against NumPy."""

from itertools import product

import numpy as np
import pytest

import rivloom
from rivloom import onnx_backend
from rivloom.errors import CheckError
from support.importing import imported, run
from support.onnx_models import Input, model, node, single, weights

BOUND = Input((1,), np.int64)
EXTREMES = (-(1 << 63), -(1 << 32), -8, -7, -3, -1, 0, 1, 4, 6, 7, 1 << 32, (1 << 63) - 1)


def sliced(x, start, end, step):
    """Going backwards, ONNX holds a start before the axis to the first element. NumPy does not."""
    return x[:, max(start, -x.shape[1]) : end : step]


@pytest.mark.parametrize("step", [1, -2, 1 << 40])
def test_run_time_bounds_are_clamped_at_every_length(step):
    graph = imported(single("Slice", (2, "n"), BOUND, BOUND, [1], [step]), n=rivloom.Range(1, 7))
    for size, start, end in product((1, 7), EXTREMES, EXTREMES):
        feeds = {"x0": weights(2, size), "x1": np.int64([start]), "x2": np.int64([end])}
        (y,) = run(graph, feeds, {"n": size})
        np.testing.assert_array_equal(y, sliced(feeds["x0"], start, end, step), strict=True)


@pytest.mark.parametrize(("target", "step"), [("mcu-scalar", -2), ("spacemit-k1", 1)])
def test_machine_code_slices_two_axes(target, step):
    pair, x = Input((2,), np.int64), weights(3, 7)
    program = rivloom.compile(single("Slice", (3, 7), pair, pair, None, [1, step]), target)
    for start, end in zip(EXTREMES, (*EXTREMES[5:], *EXTREMES[:5]), strict=True):
        y = program.run({"x0": x, "x1": [1, start], "x2": [9, end]}, check=True).outputs["y"]
        np.testing.assert_array_equal(y, sliced(x[1:], start, end, step), strict=True)


def heads(other):
    nodes = [
        node("Slice", "x zero n", "a"),
        node("Slice", "w zero n", "b"),
        node("Add", f"a {other}", "y"),
    ]
    return model(nodes, {"x": (5,), "n": BOUND, "w": weights(5), "zero": [0], "three": weights(3)})


def test_tensors_cut_by_the_same_bounds_can_be_combined():
    program, x = rivloom.compile(heads("b")), weights(5, seed=1)
    for n in (0, 2, 9):
        y = program.run({"x": x, "n": [n]}).outputs["y"]
        np.testing.assert_array_equal(y, (x + weights(5))[:n])


def test_where_the_size_must_be_fixed_the_refusal_names_the_slice_and_the_backend_fixes_it():
    with pytest.raises(rivloom.Error, match=r"node 'a' is given at run time.*--const"):
        rivloom.compile(heads("three"))
    prepared, x = onnx_backend.prepare(heads("three")), weights(5, seed=1)
    np.testing.assert_array_equal(prepared.run([x, np.int64([3])])[0], x[:3] + weights(3))
    assert prepared.fixed_inputs == ["n"]


def test_top_k_takes_any_count_that_the_axis_has_and_no_other():
    program = rivloom.compile(single("TopK", (2, 5), BOUND, outputs="y at"), "mcu-scalar")
    x = weights(2, 5)
    for k in (0, 2, 5):
        y, at = program.run({"x0": x, "x1": [k]}, check=True).outputs.values()
        np.testing.assert_array_equal(y, -np.sort(-x)[:, :k])
        np.testing.assert_array_equal(at, np.argsort(-x)[:, :k])
    for k in (-1, 6, (1 << 32) + 2):
        with pytest.raises(CheckError, match="ERR_INDEX"):
            program.run({"x0": x, "x1": [k]})
