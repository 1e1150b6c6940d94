"""Remainders, bits, sums, linear algebra and signals, against NumPy and onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto

import rivloom
from support import compiling
from support.importing import check, imported, run
from support.onnx_models import Input, model, node, random_inputs, single, weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FUNCTIONS = ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]


def over(op, *arrays, **attributes):
    """A model of one node, and feeds that bring it these arrays at run time."""
    proto = single(op, *(Input(x.shape, x.dtype) for x in arrays), **attributes)
    return proto, {f"x{at}": x for at, x in enumerate(arrays)}


def interpreted(op, *arrays, **attributes):
    proto, feeds = over(op, *arrays, **attributes)
    return run(imported(proto), feeds)[0]


def compiled(op, *arrays, target="spacemit-k1", **attributes):
    proto, feeds = over(op, *arrays, **attributes)
    return rivloom.compile(proto, target).run(feeds).outputs["y"]


def any_floats(dtype, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(2000), dtype)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_trigonometric_and_hyperbolic_operators(op):
    check(single(op, (3, 50)))


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("spacemit-k1", "f4"), ("spacemit-k1", "f8"), ("mcu-scalar", "f4")],
)
def test_machine_code_takes_the_sine_of_any_number(target, dtype):
    x = any_floats(dtype, 0)
    actual = compiled("Sin", x, target=target)
    np.testing.assert_allclose(actual, np.sin(x), 5 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(("fmod", "reference"), [(0, np.mod), (1, np.fmod)])
def test_the_remainder_of_any_two_floats_is_exact(dtype, fmod, reference):
    a, b = any_floats(dtype, 1), any_floats(dtype, 2)
    np.testing.assert_array_equal(compiled("Mod", a, b, fmod=fmod, opset=28), reference(a, b))


def test_the_remainder_of_constants_is_folded():
    (result,) = imported(single("Mod", [7.5, -7.5, 1.0], [2.0, 2.0, 0.0], fmod=1)).graph.outputs
    np.testing.assert_array_equal(result.data, [1.5, -1.5, np.nan])


def test_a_shift_out_of_range_leaves_only_the_sign():
    x, amounts = np.int8([-100, -100, -100, 100, 100]), np.int8([2, 8, -1, 1, 9])
    right = interpreted("BitShift", x, amounts, direction="RIGHT", opset=28)
    left = interpreted("BitShift", x, amounts, direction="LEFT", opset=28)
    assert (right.tolist(), left.tolist()) == ([-25, -1, -1, 50, 0], [112, 0, 0, -56, 0])


def test_bit_cast_keeps_the_bits():
    assert interpreted("BitCast", np.float32([1]), to=TensorProto.INT32, opset=26) == 0x3F800000


@pytest.mark.parametrize(("op", "reference"), [("Max", np.maximum), ("Min", np.minimum)])
@pytest.mark.parametrize("target", ["spacemit-k1", "asic61"])
def test_nan_spreads_between_tensors_but_not_through_a_clamp(op, reference, target):
    a, b = np.float32([np.nan, 1, np.inf]), np.float32([0, np.nan, -np.inf])
    np.testing.assert_array_equal(compiled(op, a, b, target=target), reference(a, b))
    assert run(imported(single(op, (3,), 5.0)), {"x0": a})[0][0] == 5


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumulative_sums(exclusive, reverse):
    check(single("CumSum", (2, "n", 3), -2, exclusive=exclusive, reverse=reverse), n=(1, 4))


def test_an_exclusive_product_starts_at_one():
    proto = single("CumProd", (4,), 0, exclusive=1, opset=26)
    assert run(imported(proto), {"x0": np.float32([2, 3, 4, 5])})[0].tolist() == [1, 2, 6, 24]


def test_products_of_f16_are_summed_in_f32():
    ones = np.ones((1, 4096), np.float16)
    assert compiled("MatMul", ones, ones.T.copy()) == 4096
    assert compiled("Conv", ones.reshape(1, 64, 64), ones.reshape(1, 64, 64)) == 4096


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("...ii->i...", [(2, 3, 3)]),
        ("i,j->ji", [(2,), (3,)]),
        ("bhqd, bhkd -> bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk->...ik", [(5, 1, 2, 3), (4, 3, 2)]),
        ("ij,jk,kl,j->l", [(2, 3), (3, 4), (4, 5), (3,)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        (",i->", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    arrays = [np.asarray(weights(*shape, seed=at)) for at, shape in enumerate(shapes)]
    actual = interpreted("Einsum", *arrays, equation=equation)
    np.testing.assert_allclose(actual, np.einsum(equation, *arrays), atol=1e-5, strict=True)


@pytest.mark.parametrize("equation", ["i", "ijk", "ij,jk", "ij->k", "ij->ii", "i.j", "ii"])
def test_an_equation_that_does_not_fit_is_refused(equation):
    with pytest.raises(rivloom.Error, match="Einsum") as refusal:
        imported(single("Einsum", (2, 3), equation=equation))
    assert "valid ONNX" not in str(refusal.value)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_determinants_with_pivoting_and_of_singular_matrices(size):
    x = np.stack([weights(size, size), np.eye(size)[::-1], np.ones((size, size))]).astype("f4")
    np.testing.assert_allclose(compiled("Det", x), np.linalg.det(x), 1e-4)


@pytest.mark.parametrize("length", [5, 8, 11])
def test_fourier_transforms_pad_or_cut_the_signal(length):
    x = weights(2, 8, 3, 2)
    numbers = x[..., 0] + 1j * x[..., 1]
    for signal, inverse, onesided, expected in [
        (x, 0, 0, np.fft.fft(numbers, length, 1)),
        (x, 1, 0, np.fft.ifft(numbers, length, 1)),
        (x[..., :1], 0, 1, np.fft.rfft(numbers.real, length, 1)),
        (x, 1, 1, np.fft.irfft(numbers, length, 1)),
    ]:
        proto = single("DFT", signal.shape, length, 1, inverse=inverse, onesided=onesided)
        (actual,) = run(imported(proto), {"x0": signal})
        np.testing.assert_allclose(actual @ [1, 1j][: actual.shape[-1]], expected, atol=1e-5)


@pytest.mark.parametrize("window", [None, (16,), weights(16)])
def test_short_time_transform_of_a_signal_of_any_length(window):
    check(single("STFT", (2, "n", 1), 5, window, 16), n=(19, 22))


def test_a_mel_filter_bank():
    check(single("MelWeightMatrix", 40, 512, 16000, 20.0, 7600.0))


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize("spatial", [(9,), (6, 7), (4, 5, 6)])
def test_max_pool_gives_the_first_position_of_each_peak(spatial, storage_order):
    count = len(spatial)
    window = {"kernel_shape": [3] * count, "strides": [2] * count, "pads": [1, 1] * count}
    x = Input((2, 3, *spatial), np.int8)
    check(single("MaxPool", x, outputs="y at", ceil_mode=1, storage_order=storage_order, **window))


def test_unpooling_puts_the_peaks_back():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        node("MaxPool", "x", "peaks at", **window),
        node("MaxUnpool", "peaks at", "y", **window),
    ]
    compiling.check(model(nodes, {"x": (2, 3, 4, 6)}))


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_pools(p):
    check(single("LpPool", (2, 3, 7), kernel_shape=[3], strides=[2], pads=[1, 0], p=p))
    check(single("GlobalLpPool", (2, 3, 4, 5), p=p))


def test_the_remaining_normalizations():
    x, (scale, bias, mean, deviation) = (2, 6, 4, 5), weights(4, 6)
    check(single("RMSNormalization", x, weights(4, 5), axis=2, opset=23))
    check(single("MeanVarianceNormalization", x, axes=[1, 3]))
    check(single("GroupNormalization", x, scale[:3], bias[:3], num_groups=3, opset=18))
    statistics = scale, bias, mean, deviation**2
    check(single("BatchNormalization", x, *statistics, training_mode=1, outputs="y mean variance"))


def spelt_out_log_softmax(peak_axis, sum_axis):
    nodes = [
        node("ReduceMax", "x peak_axes", "peak"),
        node("Sub", "x peak", "shifted"),
        node("Exp", "shifted", "powers"),
        node("ReduceSum", "powers sum_axes", "total"),
        node("Log", "total", "logarithm"),
        node("Sub", "shifted logarithm", "y"),
    ]
    return model(nodes, {"x": (2, 2), "peak_axes": [peak_axis], "sum_axes": [sum_axis]})


@pytest.mark.parametrize("proto", [single("LogSoftmax", (2, 2)), spelt_out_log_softmax(1, 1)])
def test_a_probability_near_one_keeps_its_logarithm(proto):
    (name,) = random_inputs(proto)
    (actual,) = run(imported(proto), {name: np.float32([[0, -30], [3, 3]])})
    np.testing.assert_allclose(actual, [[-np.exp(-30), -30], [-np.log(2)] * 2], 1e-6)


def test_parts_that_only_resemble_log_softmax_keep_their_meaning():
    check(spelt_out_log_softmax(0, 1))
