"""Operators that sample images at positions from the data."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support import compiling
from support.importing import check, imported, run
from support.onnx_models import Input, assert_same_outputs, random_inputs, single, weights

REGIONS = np.float32([[0, 0, 9, 7], [2.5, 1.2, 3, 6.5], [-6, -5, 4, 20], [4, 4, 4, 4]])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_a_grid_samples_inside_and_outside_the_image(mode, padding_mode, align_corners):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check(single("GridSample", ("n", 3, 5, 4), ("n", 6, 7, 2), **options), n=(1, 2))


def test_a_grid_of_nans_and_infinities_reads_nothing_outside_the_image():
    proto = single("GridSample", (1, 2, 3, 3), (1, 1, 4, 2), mode="bilinear", opset=16)
    program = compiling.check(proto)
    grid = np.float32([np.nan, 0, np.inf, 0, 0, -np.inf, 1e30, 1e30]).reshape(1, 1, 4, 2)
    y = program.run({"x0": weights(1, 2, 3, 3), "x1": grid}, check=True).outputs["y"]
    assert not y[..., 1:].any()


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_regions_are_aligned_with_as_many_samples_as_each_needs(mode, sampling_ratio, opset):
    options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.75, "mode": mode}
    tensors = (2, 3, 6, 8), (4, 4), [1, 0, 0, 1]
    proto = single("RoiAlign", *tensors, sampling_ratio=sampling_ratio, opset=opset, **options)
    check(proto, {"x1": REGIONS})


def test_regions_are_pooled_over_whole_pixels():
    proto = single("MaxRoiPool", (2, 3, 6, 8), (4, 5), pooled_shape=[2, 3], spatial_scale=0.75)
    compiling.check(proto, inputs={"x1": np.c_[np.float32([1, 0, 0, 1]), REGIONS]})


@pytest.mark.parametrize("optional", [(), (None, (2, 12, 3, 3)), (weights(6),)])
def test_a_deformable_convolution_has_groups_of_weights_and_of_offsets(optional):
    options = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2]}
    tensors = (2, 4, 5, 6), weights(6, 2, 2, 3), (2, 24, 3, 3), *optional
    proto = single("DeformConv", *tensors, pads=[1, 0, 0, 1], opset=22, **options)
    feeds = random_inputs(proto)
    assert_same_outputs(run(imported(proto), feeds), ReferenceEvaluator(proto).run(None, feeds))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_crop_takes_its_region_at_run_time(mode):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    proto = single(
        "Resize", (1, 2, 6, 7), Input((4,)), None, [5, 4], axes=[2, 3], mode=mode, **options
    )
    feeds = random_inputs(proto) | {"x1": np.float32([0.13, -0.2, 0.9, 0.7])}
    assert_same_outputs(run(imported(proto), feeds), ReferenceEvaluator(proto).run(None, feeds))
