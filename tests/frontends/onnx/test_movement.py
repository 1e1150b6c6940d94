"""Operators that move elements, and the shape arithmetic that steers them, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from support.importing import check, imported, primitives, run
from support.onnx_models import Input, model, node, single, weights

END = 2**63 - 1
X = (2, 3, 4)
CASES = {
    "reshape": single("Reshape", X, [0, -1, 2]),
    "reshape to nothing": single("Reshape", (0, 3), [3, 0], allowzero=1),
    "flatten": single("Flatten", X, axis=-1),
    "flatten everything": single("Flatten", X, axis=3),
    "squeeze all": single("Squeeze", (1, 3, 1)),
    "squeeze by input": single("Squeeze", (1, 3, 1), [-1]),
    "squeeze by attribute": single("Squeeze", (1, 3, 1), axes=[0], opset=11),
    "unsqueeze by input": single("Unsqueeze", X, [-1, 1]),
    "unsqueeze by attribute": single("Unsqueeze", X, axes=[0, 3], opset=9),
    "transpose": single("Transpose", X, perm=[1, 2, 0]),
    "transpose reverses": single("Transpose", X),
    "expand": single("Expand", (3, 1), [2, 1, 4]),
    "tile": single("Tile", X, [2, 1, 3]),
    "concat": single("Concat", X, weights(2, 1, 4), (2, 0, 4), X, axis=-2),
    "split evenly": single("Split", X, axis=2, outputs="a b", opset=13),
    "split unevenly": single("Split", (7,), num_outputs=3, outputs="a b c"),
    "split by input": single("Split", X, [1, 3], axis=-1, outputs="a b"),
    "split by attribute": single("Split", X, split=[2, 1], axis=1, outputs="a b", opset=11),
    "slice by attributes": single("Slice", X, starts=[1, -3], ends=[9, -1], axes=[0, 2], opset=9),
    "slice skips axes": single("Slice", X, [0, 2], [END, -END], None, [1, -1]),
    "gather a scalar": single("Gather", X, -1, axis=1),
    "gather constants": single("Gather", X, [[0, -1], [2, 2]], axis=2),
    "gather at run time": single("Gather", (10, 200), Input((35, 1), np.int64)),
    "pad by attributes": single("Pad", X, pads=[0, 1, 2, 1, 0, 1], value=1.5, opset=7),
    "pad skips the value": single("Pad", X, [1, 2], None, [-1]),
    "pad with an input": single("Pad", X, [0, 1, 2, 1, 0, 1], ()),
    "pad crops": single("Pad", X, [0, -1, 2, 1, 0, -2], 3.0),
    "depth to space": single("DepthToSpace", (1, 8, 2, 3), blocksize=2),
    "depth to space, CRD": single("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode="CRD"),
    "space to depth": single("SpaceToDepth", (1, 2, 4, 6), blocksize=2),
    "shape": single("Shape", X, start=-2),
    "size": single("Size", X),
    "constant": single("Constant", value_floats=[1.0, 2.0]),
    "constant integer": single("Constant", value_int=0),
    "zeros": single("ConstantOfShape", [2, 3]),
    "sevens": single("ConstantOfShape", [2], value=numpy_helper.from_array(np.int32([7]))),
    "range": single("Range", 10, 3, -3),
    "range of floats": single("Range", 0.5, 2.1, 0.25),
    "upsample": single("Upsample", (1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 3.0], opset=7),
    "upsample linearly": single("Upsample", (3, 4), [2.0, 1.5], mode="linear", opset=9),
    "resize in opset 10": single("Resize", (1, 1, 10, 4), [1.0, 1.0, 0.7, 1.5], opset=10),
}


@pytest.mark.parametrize("name", CASES)
def test_elements_land_where_onnxruntime_puts_them(name):
    check(CASES[name])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize("start", [0, 2, -1, -4, 9, -9])
@pytest.mark.parametrize("end", [0, 3, -2, 100, -END])
def test_slices_clamp_at_every_length(start, end, step):
    check(single("Slice", (5,), [start], [end], [0], [step]))
    check(single("Slice", ("n",), [start], [end], [0], [step]), n=(1, 6))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("widths", [(1, 2), (0, 3), (9, 7)])
def test_repeating_pads_are_views_that_stay_in_bounds(mode, widths):
    padded = imported(single("Pad", (2, 4), list(widths), None, [1], mode=mode))
    x = weights(2, 4)
    np.testing.assert_array_equal(run(padded, {"x0": x})[0], np.pad(x, [(0, 0), widths], mode))
    (view,) = padded.graph.nodes
    low, high = view.op.index[1].interval
    assert 0 <= low <= high < 4


def test_cropping_more_than_there_is_leaves_the_fill():
    (actual,) = run(imported(single("Pad", (3,), [-4, 3], 7.0)), {"x0": weights(3)})
    assert actual.tolist() == [7, 7]


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize(
    "method",
    [
        {},
        {"nearest_mode": "floor"},
        {"nearest_mode": "ceil"},
        {"nearest_mode": "round_prefer_ceil"},
        {"mode": "linear"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    ],
)
def test_resize(coordinates, method):
    x, attributes = (1, 2, 4, 8), {"coordinate_transformation_mode": coordinates, **method}
    check(single("Resize", x, None, [1.0, 1.0, 2.0, 0.5], **attributes))
    check(single("Resize", x, None, None, [1, 2, 7, 5], **attributes))


@pytest.mark.parametrize("scale", [0.6, 1.1, 1.2, 1.6, 2.4])
@pytest.mark.parametrize(
    ("coordinates", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil")]
)
def test_the_rounding_of_a_scale_moves_no_nearest_neighbour(scale, coordinates, rounding):
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    check(single("Resize", (33,), None, [scale], **attributes))


def test_a_range_of_floats_can_end_at_a_dimension():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "real", to=TensorProto.FLOAT),
        node("Squeeze", "real", "n"),
        node("Range", "zero n one", "positions"),
        node("Add", "x positions", "y"),
    ]
    check(model(nodes, {"x": ("n",), "zero": 0.0, "one": 1.0}), n=(1, 4))


def test_sizes_built_from_the_shape_leave_only_views():
    nodes = [
        node("Shape", "x", "shape"),
        node("Slice", "shape zero two", "leading"),
        node("Slice", "shape two four", "spatial"),
        node("Mul", "spatial two", "doubled"),
        node("Concat", "leading doubled", "sizes", axis=0),
        node("Resize", "x _ _ sizes", "y"),
    ]
    tensors = {"x": ("n", 3, "h", 13), "zero": [0], "two": [2], "four": [4]}
    assert set(primitives(check(model(nodes, tensors), n=(1, 2), h=(2, 4)).graph)) == {"View"}


def test_a_reshape_steered_by_symbolic_arithmetic_is_one_view():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "narrow", to=TensorProto.INT32),
        node("Gather", "narrow one", "length"),
        node("Cast", "length", "wide", to=TensorProto.INT64),
        node("ReduceProd", "shape", "size", keepdims=0),
        node("Div", "size wide", "rest"),
        node("Div", "rest two", "half"),
        node("Unsqueeze", "half axis", "first"),
        node("Concat", "first tail", "target", axis=0),
        node("Reshape", "x target", "y"),
    ]
    tensors = {"x": ("b", "n", 6), "one": 1, "two": 2, "axis": [0], "tail": [-1, 2]}
    graph = check(model(nodes, tensors), b=(1, 2), n=(1, 3)).graph
    assert primitives(graph) == ["View"]
    assert str(graph.outputs[0].type) == "f32[3*b, n, 2]"


def test_expand_as_pytorch_exports_it_folds():
    nodes = [
        node("Shape", "x", "shape"),
        node("Concat", "shape keep", "wanted", axis=0),
        node("Equal", "wanted keep", "kept"),
        node("Where", "kept one wanted", "target"),
        node("Expand", "row target", "y"),
    ]
    tensors = {"x": ("n",), "row": (1, 4), "keep": [-1], "one": [1]}
    assert primitives(check(model(nodes, tensors), n=(1, 3)).graph) == ["View"]


def test_a_dimension_can_also_be_used_as_data():
    nodes = [
        node("Size", "x", "n"),
        node("Range", "zero n one", "positions"),
        node("Sub", "n one", "last"),
        node("Gather", "x last", "final"),
        node("Cast", "n", "count", to=TensorProto.FLOAT),
        node("Div", "x count", "y"),
        node("Shape", "positions", "shape"),
        node("ConstantOfShape", "shape", "zeros"),
    ]
    tensors = {"x": ("n",), "zero": 0, "one": 1}
    check(model(nodes, tensors, "y positions final shape zeros"), n=(1, 4))


def test_a_padded_symbolic_length_cancels_in_a_reshape():
    nodes = [node("Pad", "x pads", "padded"), node("Reshape", "padded target", "y")]
    check(model(nodes, {"x": ("n", 4, 3), "pads": [1, 0, 0, 1, 0, 0], "target": [0, -1]}), n=(1, 3))
