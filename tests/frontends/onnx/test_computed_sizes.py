"""Sizes that the data decides, from the operators to the C interface and every runner."""

import shutil

import numpy as np
import pytest

import rivloom
from support import compiling
from support.importing import check, imported, run
from support.onnx_models import (
    Input,
    assert_same_outputs,
    model,
    node,
    run_onnxruntime,
    single,
    weights,
)


@pytest.mark.parametrize("fill", [None, 0, 1])
def test_the_positions_of_none_some_or_all_elements_are_found(fill):
    feeds = None if fill is None else {"x0": np.full((2, 3, 4), fill)}
    check(single("NonZero", Input((2, 3, 4), np.int64)), feeds)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("in_order", [0, 1])
def test_unique_slices_come_with_their_places_and_counts(axis, in_order):
    x = np.float32(np.random.default_rng(0).integers(0, 2, (3, 3)))[[0, 1, 0, 2, 1]][
        :, [2, 0, 2, 1]
    ]
    options = {"sorted": in_order} | ({} if axis is None else {"axis": axis})
    check(single("Unique", x.shape, outputs="y first inverse counts", **options), {"x0": x})


def test_an_output_may_be_skipped_between_two_others():
    x = np.float32([2, 1, 2, 5])
    (values, counts) = run(imported(single("Unique", (4,), outputs="y _ _ counts")), {"x0": x})
    assert (values.tolist(), counts.tolist()) == ([1, 2, 5], [1, 2, 1])


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("options", [([3], [0.3], [0.1]), ([2**63 - 1], [0.1]), ([4], None, [9.0])])
def test_overlapping_boxes_are_suppressed_in_every_class(options, centred):
    proto = single("NonMaxSuppression", (2, 30, 4), (2, 3, 30), *options, center_point_box=centred)
    check(proto, {"x0": np.abs(weights(2, 30, 4))})


def test_a_detector_goes_on_with_the_boxes_that_it_keeps():
    nodes = [
        node("NonMaxSuppression", "boxes scores most overlap floor", "kept"),
        node("Gather", "kept two", "chosen", axis=1),
        node("Gather", "boxes chosen", "y", axis=1),
    ]
    tensors = {"boxes": (1, 40, 4), "scores": (1, 2, 40), "most": [9], "overlap": [0.2]}
    proto = model(nodes, tensors | {"floor": [0.5], "two": 2}, "y kept")
    compiling.check(proto, target="mcu-vector")


@pytest.fixture(scope="module")
def filtering():
    """Keeps the rows whose sum is positive, and computes on with them."""
    nodes = [
        node("ReduceSum", "x one", "sums", keepdims=0),
        node("Greater", "sums zero", "wanted"),
        node("Compress", "x wanted", "rows", axis=0),
        node("MatMul", "rows w", "y"),
        node("Shape", "rows", "shape"),
        node("Greater", "x zero", "positive"),
        node("NonZero", "positive", "where"),
    ]
    tensors = {"x": ("n", 3), "one": [1], "zero": 0.0, "w": weights(3, 5)}
    proto = model(nodes, tensors, "y shape where")
    return proto, rivloom.compile(proto, dims={"n": rivloom.Range(1, 20)})


@pytest.mark.parametrize("options", [{}, {"check": True}, {"runner": "qemu", "repeat": 2}], ids=str)
def test_every_runner_sizes_the_outputs_by_the_data(filtering, options, tmp_path):
    if "runner" in options and not shutil.which("qemu-riscv64"):
        pytest.skip("qemu-riscv64 is not installed")
    proto, compiled = filtering
    compiled.save(tmp_path / "out", emit=["linux"] if "runner" in options else [])
    program = rivloom.load(tmp_path / "out")
    for x in (weights(13, 3), -np.ones((4, 3), np.float32), np.ones((20, 3), np.float32)):
        outputs = program.run({"x": x}, **options).outputs
        assert_same_outputs(outputs.values(), run_onnxruntime(proto, {"x": x}))


def test_the_report_and_the_header_state_the_computed_dimensions(filtering, tmp_path):
    _, program = filtering
    bounds = [(dim["low"], dim["high"]) for dim in program.report["computed_dims"]]
    assert bounds == [(0, 20), (0, 60)]
    program.save(tmp_path / "out")
    header = (tmp_path / "out" / "model.h").read_text()
    assert "#define MODEL_COMPUTED_DIM_COUNT 2" in header
    assert "#define MODEL_INPUT_0_BYTES(n) " in header
    assert "#define MODEL_OUTPUT_0_BYTES(n, count0, count1) " in header
    assert program.verify(per_layer=True).ok


def test_all_that_one_mask_selects_has_one_size():
    nodes = [
        node("Compress", "a mask", "c"),
        node("Compress", "b mask", "d"),
        node("Add", "c d", "y"),
    ]
    check(model(nodes, {"a": (9,), "b": (9,), "mask": Input((9,), bool)}))


USERS = {
    "Softmax": [node("Softmax", "rows", "y", axis=0)],
    "MatMul": [node("Transpose", "rows", "t"), node("MatMul", "t rows", "y")],
    "Concat": [node("Concat", "rows x rows", "y", axis=0)],
    "Flatten": [node("Transpose", "rows", "t"), node("Flatten", "t", "y", axis=0)],
    "TopK": [
        node("Shape", "rows", "size", end=1),
        node("Min", "size three", "k"),
        node("TopK", "rows k", "y at", axis=0),
    ],
}


@pytest.mark.parametrize(
    ("user", "most"), [("Softmax", 6), ("MatMul", 6), ("TopK", 6), ("Concat", 1), ("Flatten", 1)]
)
def test_later_nodes_work_on_a_computed_size_even_when_it_is_zero(user, most):
    tensors = {"x": (most, 4), "wanted": Input((most,), bool), "three": [3]}
    nodes = [node("Compress", "x wanted", "rows", axis=0), *USERS[user]]
    proto = model(nodes, tensors)
    program = rivloom.compile(proto)
    for wanted in (np.arange(most) % 3 != 1, np.zeros(most, bool)):
        feeds = {"x": weights(most, 4), "wanted": wanted}
        outputs = program.run(feeds, check=True).outputs.values()
        assert_same_outputs(outputs, run_onnxruntime(proto, feeds))
