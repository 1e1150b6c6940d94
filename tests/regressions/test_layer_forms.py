"""Forms of Gemm and of convolutions that other compilers got wrong, as machine code."""

from itertools import product

import numpy as np
import pytest

from support.onnx_models import Input, model, node, single, weights
from support.specification import check

TARGETS = ("spacemit-k1", "mcu-scalar")


def test_gemm_adds_a_vector_to_one_row_times_a_transposed_matrix():
    b, c = weights(58, 96), weights(58)
    check(single("Gemm", (1, 96), b, c, transB=1), lambda a: a @ b.T + c)


@pytest.mark.parametrize("addend", [None, (), (1,), (3,), (1, 3), (3, 1), (3, 3)], ids=str)
def test_gemm_broadcasts_every_addend_under_each_transpose_and_factor(addend):
    """The result is square, so an addend along the wrong axis would still fit."""
    c = None if addend is None else weights(*addend, seed=1)
    b, factors = weights(4, 3), [(1.0, 1.0), (0.5, -2.0), (1.0, 0.0), (-3.0, 1.0)]
    tensors, nodes = {"a0": (3, 4), "a1": (4, 3), "b0": b, "b1": b.T}, []
    tensors |= {} if c is None else {"stored": c, "given": addend}
    forms = list(product((0, 1), (0, 1), enumerate(factors)))
    for at, (trans_a, trans_b, (turn, (alpha, beta))) in enumerate(forms):
        third = "" if c is None else ("stored", "given")[(turn + trans_a) % 2]
        attributes = {"transA": trans_a, "transB": trans_b, "alpha": alpha, "beta": beta}
        nodes.append(node("Gemm", f"a{trans_a} b{trans_b} {third}", f"y{at}", **attributes))

    def expected(a, transposed, given=0):
        return [
            alpha * ((transposed.T if trans_a else a) @ b) + beta * (0 if c is None else given)
            for trans_a, _, (_, (alpha, beta)) in forms
        ]

    proto = model(nodes, tensors, " ".join(f"y{at}" for at in range(len(forms))))
    check(proto, expected, inputs={} if c is None else {"given": c})


def transposed_convolution(x, w, group, strides, dilations, pads, output_padding):
    """By the definition: each element of the input adds a copy of the kernel to the result."""
    extents, taps, rank = np.array(x.shape[2:]), np.array(w.shape[2:]), x.ndim - 2
    full = (extents - 1) * strides + (taps - 1) * dilations + 1 + output_padding
    y = np.zeros((len(x), group, w.shape[1], *full), np.float32)
    for at, tap in product(np.ndindex(*extents), np.ndindex(*taps)):
        seen = x[:, :, *at].reshape(len(x), group, -1)
        filters = w[:, :, *tap].reshape(group, -1, w.shape[1])
        place = np.multiply(at, strides) + np.multiply(tap, dilations)
        y[..., *place] += np.einsum("ngc,gcf->ngf", seen, filters)
    kept = map(slice, pads[:rank], full - pads[rank:])
    return y.reshape(len(x), -1, *full)[..., *kept]


def test_conv_transpose_keeps_two_groups_of_one_pixel_apart():
    proto = single("ConvTranspose", (1, 2, 1, 1), (2, 1, 1, 1), group=2)
    check(proto, lambda x, w: x * w.reshape(x.shape))


@pytest.mark.parametrize(("rank", "group"), [(1, 1), (1, 4), (2, 2), (2, 4), (3, 1), (3, 2)])
def test_conv_transpose_with_groups_output_padding_and_dilation(rank, group):
    window = {
        "strides": [3, 2, 1][:rank],
        "dilations": [2, 1, 2][:rank],
        "pads": [1, 0, 1][:rank] + [2, 1, 0][:rank],
        "output_padding": [2, 1, 0][:rank],
    }
    x, w = (2, 4, *(3, 2, 2)[:rank]), weights(4, 1 if group == 4 else 3, *(2, 3, 2)[:rank])
    check(
        single("ConvTranspose", x, w, group=group, **window),
        lambda x: transposed_convolution(x, w, group, **window),
        target=TARGETS[(rank + group) % 2],
    )


@pytest.mark.parametrize(
    ("target", "channels", "height", "width", "stride"),
    [
        ("mcu-vector", 8, 48, 48, 1),
        ("mcu-vector", 17, 3, 257, 2),
        ("mcu-scalar", 3, 129, 5, 1),
        ("spacemit-k1", 515, 4, 4, 2),
    ],
)
def test_an_int8_depthwise_layer_is_exact_and_in_bounds_whichever_axis_is_long(
    target, channels, height, width, stride
):
    rng, shape = np.random.default_rng(0), (1, channels, height, width)
    x, w = (rng.integers(-128, 128, size, np.int8) for size in (shape, (channels, 1, 3, 3)))
    window = {"group": channels, "pads": [1] * 4, "strides": [stride] * 2}
    padded = np.pad(x.astype(np.int32) - 5, [(0, 0), (0, 0), (1, 1), (1, 1)])
    seen = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    sums = np.einsum("nchwij,cij->nchw", seen, w[:, 0])[..., ::stride, ::stride]
    proto = single("ConvInteger", Input(shape, np.int8), w, np.int8(5), **window)
    check(proto, lambda _: sums, inputs={"x0": x}, target=target)


@pytest.mark.parametrize("past", [-1, 1])
def test_scratch_for_a_packed_operand_holds_either_side_of_a_cache_block(past):
    """Small caches bring the size at which a product is cut into blocks within a test's reach."""
    rows, depth, columns = 9, 128 + past, 64 + past
    proto = single("MatMul", (rows, depth), (depth, columns))
    check(proto, np.matmul, settings={"memory.l1.size": "4 KiB", "memory.l2.size": "16 KiB"})


def test_antialiasing_may_blend_thousands_of_neighbours():
    check(single("Resize", (2, 1500, 3), None, None, [2, 2, 3], mode="linear", antialias=1))
