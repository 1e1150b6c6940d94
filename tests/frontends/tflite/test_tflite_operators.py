"""Each operator against LiteRT's reference kernel. Integers must be equal."""

import numpy as np
import pytest

from rivloom.errors import Error
from rivloom.frontends.tflite import import_model
from rivloom.frontends.tflite.reference import run_litert
from rivloom.graph.interpreter import interpret
from rivloom.graph.verify import verify_graph
from rivloom.options import Bindings
from support.onnx_models import assert_same_outputs
from support.tflite_models import Tensor, int8, ints, options, seeded, single, weights

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3
SHAPE = (2, 9, 8, 6)
X, Y = Tensor(SHAPE), Tensor()
Q, R = int8(SHAPE, 0.043, -7), int8((), 0.071, 11)
SAME_SCALE, OTHER = int8((), 0.043, -7), int8((8, 6), 0.019, 30)
U, V = Tensor(SHAPE, np.uint8, 0.043, 120), Tensor((), np.uint8, 0.4, 99)
SCALES = np.geomspace(2e-4, 3, 12)
SHARES = int8((), 1 / 256, -128)
STRIDES = {"strideH": 2, "strideW": 1}
CONV = options("Conv2D", padding=SAME, dilationWFactor=2, **STRIDES)
DEPTHWISE = options(
    "DepthwiseConv2D", padding=VALID, depthMultiplier=2, fusedActivationFunction=RELU6, **STRIDES
)
POOL = options("Pool2D", padding=SAME, filterHeight=3, filterWidth=2, **STRIDES)
DENSE = options("FullyConnected", keepNumDims=True)
BIAS = weights((12,), np.int32, SCALES * 0.043)
SLICE = options("StridedSlice", beginMask=1, endMask=4, shrinkAxisMask=2)

CASES = {
    "conv": ("CONV_2D", [X, weights((4, 3, 3, 3)), weights((4,))], Y, CONV),
    "conv int8": ("CONV_2D", [Q, weights((12, 3, 3, 6), np.int8, SCALES), BIAS], R, CONV),
    **{
        f"conv int8 {name}": (
            "CONV_2D",
            [Q, weights((12, 1, 1, 6), np.int8, scales), BIAS],
            R,
            CONV,
        )
        for name, scales in {
            "tiny": SCALES * 1e-7,
            "huge": SCALES * 999,
            "ties": 0.071 / 0.043 / 256,
        }.items()
    },
    "conv uint8": (
        "CONV_2D",
        [U, weights((4, 3, 3, 6), np.uint8, 0.01, 90), weights((4,), np.int32, 0.00043)],
        V,
        CONV,
    ),
    "depthwise": ("DEPTHWISE_CONV_2D", [X, weights((1, 3, 3, 12)), weights((12,))], Y, DEPTHWISE),
    "depthwise int8": (
        "DEPTHWISE_CONV_2D",
        [Q, weights((1, 3, 3, 12), np.int8, SCALES, axis=3), BIAS],
        R,
        DEPTHWISE,
    ),
    "dense": ("FULLY_CONNECTED", [X, weights((5, 6))], Y, DENSE),
    "dense int8": ("FULLY_CONNECTED", [Q, weights((40, 6), np.int8, 0.011)], R, DENSE),
    "dense per channel": (
        "FULLY_CONNECTED",
        [Q, weights((12, 6), np.int8, SCALES), BIAS],
        R,
        DENSE,
    ),
    "dense uint8": ("FULLY_CONNECTED", [U, weights((40, 6), np.uint8, 0.11, 90)], V, DENSE),
    "dense ties": (
        "FULLY_CONNECTED",
        [int8((300, 1), 0.5), weights((40, 1), np.int8, 0.25)],
        int8((), 4.0),
        DENSE,
    ),
    **{f"{k} float": (k, [X], Y, POOL) for k in ("MAX_POOL_2D", "AVERAGE_POOL_2D")},
    **{f"{k} int8": (k, [Q], SAME_SCALE, POOL) for k in ("MAX_POOL_2D", "AVERAGE_POOL_2D")},
    **{k: (k, [X, ints([1, -1])], Y, options("Reducer")) for k in ("MEAN", "SUM", "REDUCE_MAX")},
    **{
        f"{k} int8 {axes} {y.scale}": (k, [Q, ints(axes)], y, options("Reducer", keepDims=True))
        for k in ("MEAN", "SUM")
        for axes in ([1, 2], [3])
        for y in (R, SAME_SCALE)
    },
    "min int8": ("REDUCE_MIN", [Q, ints([1])], SAME_SCALE, options("Reducer")),
    **{
        k: (k.upper(), [X, Tensor((8, 1))], Y, options(k, fusedActivationFunction=RELU))
        for k in ("Add", "Sub", "Mul", "Div")
    },
    **{f"{k} int8": (k.upper(), [Q, OTHER], R, options(k)) for k in ("Add", "Sub", "Mul")},
    **{k: (k, [X, Tensor((6,))], Y) for k in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")},
    **{k: (k, [X], Y) for k in ("ABS", "EXP", "HARD_SWISH", "LOG", "LOGISTIC", "NEG", "RELU")},
    **{k: (k, [X], Y) for k in ("RELU6", "RELU_N1_TO_1", "SQRT", "SQUARE", "TANH")},
    **{f"{k} int8": (k, [Q], R) for k in ("RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE")},
    "leaky": ("LEAKY_RELU", [X], Y, options("LeakyRelu", alpha=0.2)),
    "logistic int8": ("LOGISTIC", [Q], SHARES),
    "tanh int8": ("TANH", [Q], int8((), 1 / 128)),
    "softmax": ("SOFTMAX", [X], Y, options("Softmax", beta=0.7)),
    **{
        f"softmax {scale}": ("SOFTMAX", [int8((99, n), scale)], SHARES, options("Softmax", beta=1))
        for n, scale in ((2, 0.004), (12, 0.06), (200, 0.3), (5, 40.0))
    },
    "quantize": ("QUANTIZE", [X], int8((), 0.01, 5)),
    "to uint8": ("QUANTIZE", [Q], V),
    "dequantize": ("DEQUANTIZE", [Q], Y),
    "reshape": ("RESHAPE", [X, ints([3, -1])], Y),
    "squeeze": ("SQUEEZE", [Tensor((1, 3, 1))], Y, options("Squeeze", squeezeDims=[-1])),
    "expand": ("EXPAND_DIMS", [X, ints(-2)], Y),
    "transpose": ("TRANSPOSE", [X, ints([2, 0, 3, 1])], Y),
    "shape": ("SHAPE", [X], Tensor((), np.int32), options("Shape", outType=2)),
    "pad int8": ("PAD", [Q, ints([[0, 0], [1, 2], [0, 3], [0, 0]])], SAME_SCALE),
    "pad": ("PADV2", [X, ints([[1, 0], [1, 2], [0, 3], [0, 2]]), weights(())], Y),
    "concat": ("CONCATENATION", [X, Tensor((2, 9, 3, 6))], Y, options("Concatenation", axis=-2)),
    "pack": ("PACK", [X, X], Y, options("Pack", valuesCount=2, axis=1)),
    "split": ("SPLIT", [ints(3), X], [Y, Y], options("Split", numSplits=2)),
    "unpack": ("UNPACK", [X], [Y, Y], options("Unpack", num=2)),
    "slice": ("STRIDED_SLICE", [X, ints([1, -2, 6]), ints([2, 0, 0]), ints([1, 1, -2])], Y, SLICE),
}


def imported(folder, *case):
    path = folder / "model.tflite"
    path.write_bytes(single(*case))
    return path, import_model(path, Bindings())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_operator_gives_what_the_reference_kernel_does(case, tmp_path):
    path, model = imported(tmp_path, *case)
    verify_graph(model.graph)
    feeds = {f"t{at}": seeded(x, at) for at, x in enumerate(case[1]) if x.data is None}
    expected = run_litert(path, feeds)
    assert_same_outputs(interpret(model.graph, list(feeds.values())), list(expected.values()))


def test_a_dense_layer_is_exact_where_a_31_bit_factor_would_cross_a_threshold(tmp_path):
    """Each channel's sum is its bias, chosen to lie as close to a tie as an integer can."""
    scales = np.random.default_rng(0).uniform(1e-5, 1e-4, 4000).astype(np.float32)
    factors = scales.astype(np.float64) * np.float32(0.043) / np.float32(0.071)
    sums = (np.arange(100) + 0.5) / factors[:, None]
    closest = (np.abs(sums - np.rint(sums)) / sums).argmin(1)
    bias = np.rint(sums[np.arange(4000), closest]).astype(np.int32)
    matrix = Tensor((4000, 1), np.int8, scales, data=np.zeros((4000, 1), np.int8))
    inputs = [int8((1, 1), 0.043), matrix, Tensor((4000,), np.int32, scales * 0.043, data=bias)]
    path, model = imported(tmp_path, "FULLY_CONNECTED", inputs, R, DENSE)
    x = np.zeros((1, 1), np.int8)
    assert_same_outputs(interpret(model.graph, [x]), list(run_litert(path, {"t0": x}).values()))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (("CUMSUM", [X, ints(0)], Y), "unsupported operators: 'CUMSUM'"),
        (("FULLY_CONNECTED", [X, weights((5, 6), np.int8, 0.1)], Y, DENSE), "mixes f32 and i8"),
        (("HARD_SWISH", [Q], R), "not for i8"),
        (("RELU", [Tensor((4,), np.int16, 0.1)], Tensor((), np.int16, 0.1)), "quantized i16"),
        (("RESHAPE", [X, Tensor((2,), np.int32)], Y), "known at compile time"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(case, message, tmp_path):
    with pytest.raises(Error, match=message):
        imported(tmp_path, *case)


def test_a_damaged_file_gives_a_model_or_a_refusal(tmp_path):
    content, rng = single(*CASES["depthwise int8"]), np.random.default_rng(0)
    path, refusals = tmp_path / "damaged.tflite", 0
    for _ in range(150):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(8, len(content), 2)] = rng.integers(0, 256, 2)
        path.write_bytes(damaged.tobytes())
        try:
            import_model(path, Bindings())
        except Error:
            refusals += 1
    assert 0 < refusals < 150
