"""One binary for every size in a range."""

import pytest

from rivloom import Error, Range
from support import onnx_models as om
from support.compiling import check, layers
from support.onnx_models import node, single, weights

LENGTHS = [{"n": n} for n in (1, 2, 13, 32, 33, 97, 150)]
DIMS = {"n": Range(1, 150)}
SMALL_CACHES = {"memory.l1.size": "2 KiB", "memory.l2.size": "8 KiB"}


@pytest.mark.parametrize("settings", [{}, SMALL_CACHES, {"isa": "rv64imfd"}])
def test_attention_is_right_at_every_length(settings):
    nodes = [
        node("MatMul", "x w", "p"),
        node("Reshape", "p heads", "h"),
        node("Transpose", "h", "q", perm=[1, 0, 2]),
        node("Transpose", "h", "k", perm=[1, 2, 0]),
        node("MatMul", "q k", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares q", "mixed"),
        node("Transpose", "mixed", "t", perm=[1, 0, 2]),
        node("Reshape", "t joined", "y"),
    ]
    tensors = {"x": ("n", 20), "w": weights(20, 36) / 9, "heads": [-1, 3, 12], "joined": [-1, 36]}
    check(om.model(nodes, tensors), sizes=LENGTHS, dims=DIMS, settings=settings)


@pytest.mark.parametrize("shape", [("n", 4, 5, 6), (1, 4, "n", 6), (2, 4, 3, "n")], ids=str)
@pytest.mark.parametrize("group", [1, 4])
def test_a_padded_convolution_is_right_whichever_axis_is_open(shape, group):
    nodes = [
        node("Conv", "x w b", "c", pads=[1, 1, 1, 1], strides=[2, 2], group=group),
        node("MaxPool", "c", "y", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    ]
    tensors = {"x": shape, "w": weights(4, 4 // group, 3, 3), "b": weights(4)}
    check(om.model(nodes, tensors), sizes=LENGTHS, dims=DIMS)


@pytest.mark.parametrize("group", [1, 8])
@pytest.mark.parametrize(
    ("pads", "stride", "dilation"), [([0, 0], 2, 1), ([1, 1], 1, 1), ([4, 0], 1, 2), ([2, 5], 3, 2)]
)
def test_a_convolution_stays_tiled_along_an_open_width(pads, stride, dilation, group):
    attributes = {"pads": pads, "strides": [stride], "dilations": [dilation], "group": group}
    model = single("Conv", (1, 8, "n"), weights(8, 8 // group, 3), **attributes)
    shortest = 1 if any(pads) else 3
    sizes = [size for size in LENGTHS if size["n"] >= shortest]
    program = check(model, sizes=sizes, dims={"n": Range(shortest, 150)})
    assert "tile" in layers(program, "schedule")[-1]


def test_a_range_that_a_window_does_not_fit_is_refused_with_the_way_out():
    with pytest.raises(Error, match=r"every value of 'n': narrow or fix that with --dim"):
        check(single("Conv", (1, 8, "n"), weights(8, 8, 5)), dims=DIMS)


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_a_mean_divides_by_the_length_of_the_call(axes):
    check(single("ReduceMean", (3, "n", 5), axes), sizes=LENGTHS, dims=DIMS, tolerance=1e-4)


def test_two_open_dimensions_can_be_flattened_and_concatenated():
    nodes = [
        node("Transpose", "x", "t", perm=[1, 0, 2]),
        node("Reshape", "t rows", "flat"),
        node("Concat", "flat c flat", "y", axis=0),
    ]
    model = om.model(nodes, {"x": ("b", "n", 5), "rows": [-1, 5], "c": weights(2, 5)})
    sizes = [{"b": 1, "n": 1}, {"b": 3, "n": 7}, {"b": 4, "n": 150}]
    check(model, sizes=sizes, dims=DIMS | {"b": Range(1, 4)})
