"""64-bit indices on 32-bit machines, and shapes that a model works out for itself."""

import numpy as np
import pytest

import rivloom
from rivloom import Range
from rivloom.errors import CheckError
from support.compiling import layers
from support.onnx_models import Input, model, node, random_inputs, single
from support.specification import check


def indices(*shape):
    return Input(shape, np.int64)


LOOKUPS = {
    "Gather": single("Gather", (10, 200), indices(35, 1)),
    "Gather along the last axis": single("Gather", (3, 10), indices(35), axis=-1),
    "GatherElements": single("GatherElements", (3, 10), indices(3, 12), axis=1),
    "GatherND": single("GatherND", (10, 10, 2), indices(17, 2)),
    "ScatterElements": single("ScatterElements", (10,), indices(35), (35,), reduction="add"),
    "ScatterND": single("ScatterND", (10, 10), indices(17, 2), (17,), reduction="max"),
}


@pytest.mark.parametrize(
    ("name", "target"), [("Gather", "asic61"), *((name, "mcu-scalar") for name in LOOKUPS)]
)
def test_all_64_bits_of_an_index_count_on_a_32_bit_machine(name, target):
    proto = LOOKUPS[name]
    feeds = random_inputs(proto)
    feeds["x1"].flat = np.arange(feeds["x1"].size) * 7 % 20 - 10
    program = check(proto, inputs=feeds, target=target)
    # The low half of each but the first two is a good index.
    for outside in (10, -11, 1 << 32, (1 << 32) - 1, 3 - (1 << 32), -(1 << 63)):
        feeds["x1"].flat[-1] = outside
        with pytest.raises(CheckError, match="ERR_INDEX"):
            program.run(feeds, check=True)


def test_arithmetic_before_a_lookup_keeps_64_bits_on_a_32_bit_machine():
    nodes = [
        node("Mul", "ids prime", "mixed"),
        node("Mod", "mixed rows", "row"),
        node("Gather", "x row", "y"),
    ]
    tensors = {"x": (11, 2), "ids": indices(4), "prime": 2_654_435_761, "rows": 11}
    ids = np.int64([3, -5, 1 << 31, -123_456_789])
    check(model(nodes, tensors), inputs={"ids": ids}, target="mcu-scalar")


def doubling(shape):
    nodes = [
        node("Shape", "x", "shape"),
        node("Slice", "shape zero two", "leading"),
        node("Slice", "shape two four", "spatial"),
        node("Mul", "spatial two", "doubled"),
        node("Concat", "leading doubled", "sizes", axis=0),
        node("Resize", "x _ _ sizes", "y"),
    ]
    return model(nodes, {"x": shape, "zero": [0], "two": [2], "four": [4]})


def doubled(x):
    return x.repeat(2, 2).repeat(2, 3)


def test_sizes_from_shape_slice_and_concat_cost_no_code():
    assert len(layers(check(doubling((1, 256, 13, 13)), doubled))) == 1


def test_those_sizes_follow_a_dimension_that_is_chosen_at_run_time():
    sizes = [{"h": 1}, {"h": 6}, {"h": 13}]
    check(doubling((1, 3, "h", 5)), doubled, sizes=sizes, dims={"h": Range(1, 13)})


def test_sizes_may_pass_through_floats_as_pytorch_exports_them():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "real", to=1),
        node("Mul", "real scales", "scaled"),
        node("Floor", "scaled", "whole"),
        node("Cast", "whole", "sizes", to=7),
        node("Resize", "x _ _ sizes", "y", coordinate_transformation_mode="asymmetric"),
    ]
    check(model(nodes, {"x": (1, 2, 5, 7), "scales": [1.0, 1.0, 1.5, 0.5]}))


@pytest.mark.parametrize("dims", [{"n": 6}, {"n": Range(2, 7)}], ids=["fixed", "open"])
def test_one_computed_size_steers_slice_reshape_range_tile_and_fill(dims):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "n"),
        node("Div", "n two", "half"),
        node("Unsqueeze", "half first", "halves"),
        node("Slice", "x first halves", "front"),
        node("Concat", "rest halves", "turned", axis=0),
        node("Reshape", "front turned", "y"),
        node("Range", "zero n two", "even"),
        node("ConstantOfShape", "halves", "zeros"),
        node("Tile", "row halves", "rows"),
    ]
    tensors = {"x": ("n", 3), "row": (2,), "zero": 0, "two": 2, "first": [0], "rest": [-1]}
    sizes = [{"n": n} for n in ([6] if dims["n"] == 6 else [2, 5, 7])]
    check(model(nodes, tensors, "y even zeros rows"), sizes=sizes, dims=dims)


def test_a_shape_that_only_the_data_gives_is_refused_and_not_guessed():
    with pytest.raises(rivloom.Error, match="'sizes' is computed at run time"):
        rivloom.compile(single("Resize", (1, 2), None, None, indices(2)))
