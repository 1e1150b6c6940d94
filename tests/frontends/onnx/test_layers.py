"""Convolution, pooling, matrix products, normalization and reductions, against onnxruntime."""

from itertools import product

import numpy as np
import pytest

from support.importing import check, imported, primitives, run
from support.onnx_models import Input, single, weights


def random_window(rng):
    """A spatial shape in one to three dimensions, and attributes of a window that fits it."""
    count = int(rng.integers(1, 4))
    kernel = rng.integers(1, 4, count)
    attributes = {
        "kernel_shape": kernel.tolist(),
        "strides": rng.integers(1, 4, count).tolist(),
        "dilations": rng.integers(1, 3, count).tolist(),
        "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
    }
    return rng.integers(5, 9, count).tolist(), attributes


@pytest.mark.parametrize("seed", range(25))
def test_conv_with_any_window_and_groups(seed):
    spatial, window = random_window(np.random.default_rng(seed))
    groups, bias = seed % 3 + 1, weights(6) if seed % 2 else None
    filters = weights(6, 2, *window["kernel_shape"])
    check(single("Conv", (2, 2 * groups, *spatial), filters, bias, group=groups, **window))


@pytest.mark.parametrize("seed", range(40))
def test_conv_transpose_with_any_window_and_groups(seed):
    rng = np.random.default_rng(seed)
    spatial, window = random_window(rng)
    window["output_padding"] = rng.integers(0, window["strides"]).tolist()
    groups, filters = seed % 3 + 1, weights(6, 2, *window["kernel_shape"])
    x, bias = (2, 6, *spatial), weights(2 * groups)
    check(single("ConvTranspose", x, filters, bias, group=groups, **window))


def test_conv_transpose_of_one_pixel_in_two_groups():
    check(single("ConvTranspose", (1, 2, 1, 1), (2, 1, 1, 1), group=2))


@pytest.mark.parametrize("size", [[8, 10], [9, 11], [7, 9]])
def test_conv_transpose_to_a_given_shape(size):
    filters = weights(2, 3, 3, 3)
    check(single("ConvTranspose", (1, 2, 4, 5), filters, strides=[2, 2], output_shape=size))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_automatic_padding(op, strides, auto_pad):
    tensors = [(1, 2, 8, 7), weights(2, 2, 3, 4)][: 2 if "Conv" in op else 1]
    check(single(op, *tensors, kernel_shape=[3, 4], strides=strides, auto_pad=auto_pad))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_pools_with_any_window(seed, ceil_mode):
    spatial, window = random_window(np.random.default_rng(seed))
    x, window["ceil_mode"] = (2, 3, *spatial), ceil_mode
    check(single("MaxPool", x, **window))
    check(single("AveragePool", x, count_include_pad=0, **window))
    check(single("AveragePool", x, count_include_pad=1, **window))


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_windows_slide_over_a_symbolic_length(count_include_pad):
    x, window = ("batch", 2, "n"), {"kernel_shape": [3], "strides": [2], "pads": [1, 1]}
    pool = single("AveragePool", x, ceil_mode=1, count_include_pad=count_include_pad, **window)
    check(pool, n=(3, 8))
    check(single("Conv", x, weights(4, 2, 3), weights(4), **window), batch=(1, 2), n=(3, 6))
    check(single("Conv", x, weights(4, 2, 4), auto_pad="SAME_UPPER"), n=(3, 6))
    check(single("ConvTranspose", x, weights(2, 4, 3), **window), n=(2, 5))
    check(single("GlobalAveragePool", x), n=(1, 4))


@pytest.mark.parametrize("addend", [None, (), (1,), (5,), (1, 5), (3, 1), (3, 5)])
def test_gemm_with_every_addend_transpose_and_factor(addend):
    for trans_a, trans_b, (alpha, beta) in product((0, 1), (0, 1), ((1.0, 1.0), (0.5, -2.0))):
        a, b = (4, 3) if trans_a else (3, 4), weights(5, 4) if trans_b else weights(4, 5)
        check(single("Gemm", a, b, addend, transA=trans_a, transB=trans_b, alpha=alpha, beta=beta))


@pytest.mark.parametrize("a", [(4,), (3, 4), (1, 3, 4), (2, 3, 4), (5, 1, 3, 4)])
@pytest.mark.parametrize("b", [(4,), (4, 6), (1, 1, 4, 6), (2, 4, 6)])
def test_matmul_broadcasts_and_takes_vectors(a, b):
    check(single("MatMul", a, b))


def test_a_batch_shares_one_weight_matrix():
    graph = check(single("MatMul", ("n", 3, 4), weights(4, 6)), n=(1, 3)).graph
    assert primitives(graph) == ["View", "MatMul", "View"]
    assert graph.nodes[1].inputs[1].data.shape == (4, 6)


@pytest.mark.parametrize("opset", [7, 9, 15])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4, 5)])
def test_batch_normalization(shape, opset):
    scale, bias, mean, deviation = weights(4, 3)
    check(single("BatchNormalization", shape, scale, bias, mean, deviation**2, opset=opset))


def test_other_normalizations():
    x, (scale, bias) = (2, 6, 4, 5), weights(2, 6)
    check(single("InstanceNormalization", x, scale, bias, epsilon=0.1))
    check(single("GroupNormalization", x, scale, bias, num_groups=2))
    check(single("LayerNormalization", x, weights(5)))
    check(single("LayerNormalization", x, *weights(2, 4, 5), axis=2, outputs="y mean factor"))
    check(single("LayerNormalization", x, weights(5), outputs="y _ factor"))
    check(single("LpNormalization", x, axis=1, p=1))
    check(single("LpNormalization", x))
    check(single("LRN", x, size=3, alpha=0.5, beta=0.6, bias=2.0))


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": 2}, {"axis": -1}])
def test_softmax_means_what_its_opset_says(op, opset, attributes):
    check(single(op, (2, 10, 4, 5), opset=opset, **attributes))


@pytest.mark.parametrize(
    "kind", ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
)
def test_reductions_take_axes_as_an_attribute_or_an_input(kind):
    op, x = f"Reduce{kind}", (2, 3, 4)
    feeds = {"x0": np.abs(weights(*x))} if kind == "LogSum" else None
    check(single(op, x, opset=11, axes=[-1, 0], keepdims=0), feeds)
    check(single(op, x, [1]), feeds)
    check(single(op, x, keepdims=0), feeds)


def test_a_reduction_over_no_axes_may_do_nothing():
    assert not check(single("ReduceSum", (2, 3), noop_with_empty_axes=1)).graph.nodes


def test_a_mean_of_f16_survives_a_sum_that_f16_cannot_hold():
    model = imported(single("GlobalAveragePool", Input((1, 1, 1000), np.float16)))
    (actual,) = run(model, {"x0": np.full((1, 1, 1000), 100, np.float16)})
    assert (actual.dtype, actual.item()) == (np.float16, 100)


def test_global_pools():
    check(single("GlobalAveragePool", (2, 3, 4, 5)))
    check(single("GlobalMaxPool", (2, 3, 4, 5, 2)))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_go_to_the_first_or_last_position(op, last):
    check(single(op, Input((3, 20, 4), np.int32), axis=-2, keepdims=last, select_last_index=last))
