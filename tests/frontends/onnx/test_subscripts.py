"""Operators that read and write at subscripts from the data, or mask by position."""

import numpy as np
import pytest

import rivloom
from rivloom.errors import CheckError
from support import compiling
from support.importing import check, imported, run
from support.onnx_models import Input, single, weights


def indices(*shape):
    return Input(shape, np.int64)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements_are_gathered_and_scattered_along_any_axis(axis):
    check(single("GatherElements", (5, 6, "n"), indices(4, 3, 5), axis=axis), n=(5, 6))
    for reduction in ("add", "mul", "max", "min"):
        tensors = (5, 6, 5), indices(4, 3, 5), (4, 3, 5)
        check(single("ScatterElements", *tensors, axis=axis, reduction=reduction))


@pytest.mark.parametrize(("shape", "batch_dims"), [((3, 2), 0), ((3,), 0), ((5, 2, 1), 1)])
def test_tuples_of_subscripts_gather_slices(shape, batch_dims):
    check(single("GatherND", (5, 6, 7), indices(*shape), batch_dims=batch_dims))


def test_a_scattered_mean_of_integers_rounds_down_and_cannot_overflow():
    big = 2**63 - 1
    proto = single("ScatterND", indices(3), [[0], [0], [1]], indices(3), opset=29, reduction="mean")
    (y,) = run(imported(proto), {"x0": np.int64([big, -4, 7]), "x2": np.int64([big, big - 1, 1])})
    assert y.tolist() == [(3 * big - 1) // 3, -2, 7]


def test_negative_64_bit_subscripts_work_on_a_32_bit_machine():
    inputs = {"x1": np.random.default_rng(0).integers(-10, 10, (35, 1))}
    compiling.check(single("Gather", (10, 200), indices(35, 1)), inputs=inputs, target="mcu-scalar")
    proto = single("ScatterND", (5, 6, 2), indices(7, 2), (7, 2), reduction="add")
    assert compiling.check(proto, target="mcu-scalar").verify().ok


@pytest.mark.parametrize("target", ["spacemit-k1", "mcu-scalar"])
def test_a_subscript_outside_its_own_axis_gives_an_error_code(target):
    program = rivloom.compile(single("GatherND", (4, 3), indices(2)), target=target)
    for subscripts in ([0, 3], [1, -4], [4, -1], [2**32, 0], [0, -(2**63)]):
        with pytest.raises(CheckError, match="MODEL_ERR_INDEX"):
            program.run({"x0": weights(4, 3), "x1": np.int64(subscripts)})


def test_a_cache_is_not_written_before_its_start_or_past_its_end():
    model = imported(single("TensorScatter", (1, 4, 2), (1, 2, 2), indices(1), opset=24))
    for start in (-1, 3):
        with pytest.raises(rivloom.Error, match="outside"):
            run(model, {"x0": weights(1, 4, 2), "x1": weights(1, 2, 2), "x2": np.int64([start])})


@pytest.mark.parametrize(
    "proto",
    [
        single("Trilu", (2, "n", 4), indices(), upper=0),
        single("Trilu", ("n", 4)),
        single("EyeLike", ("n", 4), k=-1, dtype=7),
        single("OneHot", indices("n", 3), 3, (2,), axis=1),
        single("Hardmax", (2, "n", 4), axis=1),
        single("Hardmax", (2, "n", 4), opset=11),
        single("TopK", ("n", 9), [4], largest=0, outputs="y at"),
        single("TopK", (9, "n"), k=2, axis=0, opset=9, outputs="y at"),
        single("ReverseSequence", (3, 4, "n"), [3, 1, 2, 0]),
        single("CenterCropPad", ("n", 5, 4), [2, 7], axes=[1, -1]),
        single("Col2Im", ("n", 12, 16), [5, 5], [2, 3], pads=[1, 0, 2, 1], strides=[2, 1]),
    ],
    ids=lambda proto: proto.graph.node[0].op_type,
)
def test_an_operator_matches_onnxruntime_at_every_size(proto):
    check(proto, n=(1, 3))


def test_equal_elements_keep_their_order_in_a_top_k():
    proto = single("TopK", indices(3, 20), [7], outputs="y at")
    compiling.check(proto, target="mcu-scalar")
