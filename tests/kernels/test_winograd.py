"""Winograd's method: its matrices against plain correlation, and its kernel against onnxruntime."""

import numpy as np
import pytest

import rivloom
from rivloom.expr import var
from rivloom.expr.dtypes import F64
from rivloom.expr.evaluate import evaluate
from rivloom.kernels.winograd_matrices import FORMS
from support import onnx_models as om
from support.compiling import check, layers
from support.onnx_models import node, weights


def along_both_axes(transform, tile):
    for _ in range(2):
        names = [var(f"x{at}", F64) for at in range(len(tile))]
        rows = transform(names, lambda value: value)
        tile = np.array([evaluate(row, dict(zip(names, tile, strict=True))) for row in rows]).T
    return tile


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.outputs} outputs")
def test_the_transforms_give_a_correlation(form):
    tile, taps = weights(form.size, form.size).astype(float), weights(3, 3).astype(float)
    points = form.weights(taps[..., None, None]).reshape(tile.shape)
    result = along_both_axes(form.results, along_both_axes(form.inputs, tile) * points)
    windows = np.lib.stride_tricks.sliding_window_view(tile, (3, 3))
    np.testing.assert_allclose(result, np.einsum("yxij,ij->yx", windows, taps), atol=1e-12)


def layer(x, filters, pads):
    """Channels-last on both sides, with a bias, a residual and an activation."""
    batch, channels, height, width = x
    sizes = height + pads[0] + pads[2] - 2, width + pads[1] + pads[3] - 2
    nodes = [
        node("Conv", "x w b", "a", pads=pads),
        node("Add", "a skip", "c"),
        node("Relu", "c", "d"),
        node("MaxPool", "d", "y", kernel_shape=[1, 1]),
    ]
    tensors = {"w": weights(filters, channels, 3, 3), "b": weights(filters)}
    return om.model(nodes, {"x": x, "skip": (batch, filters, *sizes)} | tensors)


@pytest.mark.parametrize(
    ("x", "filters", "pads"),
    [((2, 50, 15, 19), 61, [1, 1, 1, 1]), ((1, 48, 45, 26), 48, [0, 2, 1, 0])],
)
def test_ragged_tiles_and_channels_stay_inside_their_buffers(x, filters, pads):
    model = layer(x, filters, pads)
    program = check(model)
    assert any("Winograd" in schedule for schedule in layers(program, "schedule"))
    program.run(om.random_inputs(model), check=True)


def test_the_smaller_form_serves_a_small_image():
    program = check(layer((1, 192, 10, 10), 192, [1, 1, 1, 1]))
    assert any("Winograd 2x2" in schedule for schedule in layers(program, "schedule"))


@pytest.mark.parametrize("options", [{"target": "asic61"}, {"max_ram": "260KiB"}])
def test_it_is_left_alone_where_memory_is_short(options):
    program = rivloom.compile(layer((1, 48, 16, 16), 48, [1, 1, 1, 1]), **options)
    assert not any("Winograd" in schedule for schedule in layers(program, "schedule"))
