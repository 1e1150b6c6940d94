"""Each operator against LiteRT's reference kernel. Integers must be equal."""

from dataclasses import replace

import numpy as np
import pytest

from rivloom.errors import Error
from rivloom.frontends.tflite import import_model
from rivloom.frontends.tflite.reference import run_litert
from rivloom.graph.interpreter import interpret
from rivloom.graph.verify import verify_graph
from rivloom.options import Bindings
from support.onnx_models import assert_same_outputs
from support.tflite_models import Tensor, int8, int16, ints, options, seeded, single, weights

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


def case_id(*parts):
    return " ".join(np.dtype(p.dtype).name if isinstance(p, Tensor) else str(p) for p in parts)


def like(x):
    """A result of `x`'s type and scale."""
    return replace(x, shape=())


def indices(shape, count):
    return Tensor(shape, np.int32, values=(0, count - 1))


W, Z = int16(SHAPE, 1.7e-4), int16((), 2.9e-4)
MASK, TRUTH = Tensor(SHAPE, np.bool_), Tensor((), np.bool_)
N, WHOLE = Tensor(SHAPE, np.int32), Tensor((), np.int32)
POSITIVE = replace(Q, values=(-7, 127))
FRACTIONS = int16((), 2**-15)
WIDE_BIAS, FLOAT_BIAS = weights((12,), np.int64, SCALES * 1.7e-4), weights((12,))
FINE = np.geomspace(2e-5, 0.02, 12)
TRANSPOSED = {
    "3x3 by 2": ((3, 3), (2, 2), SAME, (18, 16)),
    "odd result": ((4, 5), (2, 3), SAME, (17, 23)),
    "valid": ((5, 2), (2, 3), VALID, (22, 23)),
    "by 1": ((3, 2), (1, 1), SAME, (9, 8)),
}
CORNERS = [{}, {"alignCorners": True}, {"halfPixelCenters": True}]


def transposed(x, y, kernel, strides, padding, size, *parameters):
    dtype, scales, bias = parameters or (np.float32, None, FLOAT_BIAS)
    settings = options("TransposeConv", padding=padding, strideH=strides[0], strideW=strides[1])
    filters = weights((12, *kernel, 6), dtype, scales, 90 * (dtype is np.uint8))
    return "TRANSPOSE_CONV", [ints([2, *size, 12]), filters, x, bias], y, settings


CASES |= {
    # Activations
    **{k: (k, [X], Y) for k in ("ELU", "RELU_0_TO_1", "LOG_SOFTMAX", "RSQRT")},
    **{
        case_id(k, x): (k, [x], y)
        for k in ("ABS", "EXP", "LOG", "RELU6", "GELU")
        for x, y in ((Q, R), (W, Z))
        if x is W or k != "RELU6"
    },
    "elu int8": ("ELU", [Q], int8((), 0.02, -70)),
    **{case_id("gelu", t): ("GELU", [X], Y, options("Gelu", approximate=t)) for t in (False, True)},
    "gelu by tanh int8": ("GELU", [Q], R, options("Gelu", approximate=True)),
    **{
        case_id("hard swish", x, x.scale): ("HARD_SWISH", [x], y)
        for x, y in (
            (Q, R),
            (U, V),
            (int8(SHAPE, 0.004, 3), int8((), 0.002, -40)),
            (int8(SHAPE, 1.9, 20), int8((), 0.8, -128)),
        )
    },
    **{
        case_id("leaky", x, alpha): ("LEAKY_RELU", [x], y, options("LeakyRelu", alpha=alpha))
        for x, y, alpha in ((Q, R, 0.2), (Q, R, -1.5), (U, V, 0.3), (W, Z, 0.1))
    },
    "prelu": ("PRELU", [X, weights((1, 1, 6))], Y),
    "prelu int8": ("PRELU", [Q, weights((1, 1, 6), np.int8, 0.004, 9)], R),
    "prelu uint8": ("PRELU", [U, weights((8, 6), np.uint8, 0.01, 99)], V),
    **{f"{k} int8": (k, [POSITIVE], int8((), 0.017, -128)) for k in ("SQRT", "RSQRT")},
    "rsqrt int16": ("RSQRT", [replace(W, values=(0, 32767))], Z),
    **{
        case_id(k, scale): (k, [int16(SHAPE, scale)], FRACTIONS)
        for k in ("LOGISTIC", "TANH")
        for scale in (4e-4, 2**-12)
    },
    "softmax int16": ("SOFTMAX", [W], FRACTIONS, options("Softmax", beta=1)),
    **{
        case_id("l2", x): ("L2_NORMALIZATION", [x], y, options("L2Norm"))
        for x, y in ((X, Y), (Q, int8((), 1 / 128)), (U, Tensor((), np.uint8, 1 / 128, 128)))
    },
    **{
        f"{k} of many int16": (k, [int16((50000,), 1.7e-4)] * count, Z, settings)
        for k, count, settings in (
            ("ABS", 1, None),
            ("RELU", 1, None),
            ("LEAKY_RELU", 1, options("LeakyRelu", alpha=0.3)),
            ("MUL", 2, options("Mul")),
        )
    },
    # Arithmetic and logic
    **{k: (k, [X], Y) for k in ("CEIL", "COS", "FLOOR", "ROUND", "SIGN", "SIN", "ZEROS_LIKE")},
    **{k: (k, [X, Tensor((6,))], Y) for k in ("POW", "FLOOR_DIV")},
    **{
        f"{k} int32": (k, [N, ints([3, -3, 7, -50, 1, 9])], WHOLE)
        for k in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR")
    },
    "add n": ("ADD_N", [X, X, X], Y),
    **{
        f"{k} int16": (k.upper(), [W, int16((6,), 3e-5)], Z, options(k))
        for k in ("Add", "Sub", "Mul")
    },
    "squared difference int8": ("SQUARED_DIFFERENCE", [Q, OTHER], int8((), 0.2, -128)),
    **{
        case_id(k, a): (k, [a, b], TRUTH)
        for k in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
        for a, b in ((indices(SHAPE, 4), indices((6,), 4)), (int8(SHAPE, 2e-4), int8((6,), 3e-4)))
    },
    **{k: (k, [MASK, Tensor((8, 6), np.bool_)], TRUTH) for k in ("LOGICAL_AND", "LOGICAL_OR")},
    "not": ("LOGICAL_NOT", [MASK], TRUTH),
    "select rows": ("SELECT", [Tensor((9,), np.bool_), Tensor((9, 9)), Tensor((9, 9))], Y),
    "select int8": ("SELECT_V2", [Tensor((8, 1), np.bool_), Q, like(Q)], like(Q)),
    **{
        case_id("cast", x, y): ("CAST", [x], y)
        for x, y in ((X, WHOLE), (N, Y), (MASK, Y), (X, TRUTH), (N, Tensor((), np.uint8)))
    },
    **{
        case_id("quantize", x, y): ("QUANTIZE", [x], y) for x, y in ((X, Z), (W, Z), (W, R), (Q, Z))
    },
    "dequantize int16": ("DEQUANTIZE", [W], Y),
    "dequantize halves": (
        "DEQUANTIZE",
        [Tensor((5,), np.float16, data=np.linspace(-3, 7, 5, dtype=np.float16))],
        Y,
    ),
    # Products
    **{f"transposed {name}": transposed(X, Y, *form) for name, form in TRANSPOSED.items()},
    **{
        case_id("transposed", x): transposed(x, y, *TRANSPOSED["odd result"], *parameters)
        for x, y, *parameters in (
            (Q, R, np.int8, FINE, BIAS),
            (U, V, np.uint8, 0.01, weights((12,), np.int32, 0.00043)),
            (W, Z, np.int8, FINE, WIDE_BIAS),
            (X, Y, np.int8, FINE, FLOAT_BIAS),
        )
    },
    "conv 3d": (
        "CONV_3D",
        [Tensor((1, 4, 5, 6, 2)), weights((2, 3, 2, 2, 12)), FLOAT_BIAS],
        Y,
        options("Conv3D", strideD=2, dilationHFactor=2, strideH=1, strideW=2),
    ),
    **{
        case_id("batch", a, adjoint): (
            "BATCH_MATMUL",
            [a, replace(a, shape=(9, 5, 8) if adjoint else (9, 6, 5))],
            y,
            options("BatchMatMul", adjX=adjoint, adjY=adjoint),
        )
        for a, y in ((X, Y), (Q, int8((), 0.4, 5)), (W, int16((), 2e-3)))
        for adjoint in (False, True)
    },
    **{
        case_id("dynamic", kind, asymmetric, np.size(scales)): (
            kind,
            [Tensor((3, 8, 6)), weights(shape, np.int8, scales, axis=axis), *bias],
            Y,
            options(name, asymmetricQuantizeInputs=asymmetric),
        )
        for kind, name, shape, axis, bias in (
            ("FULLY_CONNECTED", "FullyConnected", (12, 6), 0, [FLOAT_BIAS]),
            ("BATCH_MATMUL", "BatchMatMul", (6, 12), 1, []),
        )
        for asymmetric, scales in ((False, 0.01), (True, 0.01), (True, FINE))
    },
    **{
        case_id("conv", x, np.size(scales)): (
            "CONV_2D",
            [x, weights((12, 3, 3, 6), np.int8, scales), bias],
            y,
            CONV,
        )
        for x, y, scales, bias in (
            (X, Y, 0.01, FLOAT_BIAS),
            (X, Y, FINE, FLOAT_BIAS),
            (W, Z, FINE, WIDE_BIAS),
        )
    },
    "conv int16 in 32 bits": (
        "CONV_2D",
        [W, weights((12, 1, 1, 6), np.int8, FINE), BIAS],
        Z,
        options("Conv2D", quantizedBiasType=2, **STRIDES),
    ),
    **{
        case_id("depthwise by int8", x): (
            "DEPTHWISE_CONV_2D",
            [x, weights((1, 3, 3, 12), np.int8, FINE, axis=3), bias],
            y,
            DEPTHWISE,
        )
        for x, y, bias in ((X, Y, FLOAT_BIAS), (W, Z, WIDE_BIAS))
    },
    **{
        f"dense int16 of {depth}": (
            "FULLY_CONNECTED",
            [int16((40, depth), 1.7e-4), weights((12, depth), np.int8, FINE), WIDE_BIAS],
            Z,
            DENSE,
        )
        for depth in (6, 2000)
    },
    **{
        f"dense int16 ties in {parts}ths": (
            "FULLY_CONNECTED",
            [replace(int16((300, 1), 0.5), values=(-999, 999)), weights((40, 1), np.int8, 0.25)],
            int16((), parts / 8),
            DENSE,
        )
        for parts in (6, 10, 98)
    },
    # Pools and reductions
    **{f"{k} int16": (k, [W], like(W), POOL) for k in ("MAX_POOL_2D", "AVERAGE_POOL_2D")},
    "l2 pool": ("L2_POOL_2D", [X], Y, POOL),
    "mean int16": ("MEAN", [W, ints([1, 2])], int16((), 7e-5), options("Reducer")),
    "sum int16": ("SUM", [W, ints([3])], int16((), 7e-4), options("Reducer")),
    "mean int32": ("MEAN", [N, ints([1])], WHOLE, options("Reducer")),
    "product": ("REDUCE_PROD", [X, ints([3])], Y, options("Reducer")),
    **{k: (k, [MASK, ints([0])], TRUTH, options("Reducer")) for k in ("REDUCE_ALL", "REDUCE_ANY")},
    "arg max": ("ARG_MAX", [X, ints(-1)], Tensor((), np.int64), options("ArgMax", outputType=4)),
    "arg min": (
        "ARG_MIN",
        [replace(Q, values=(0, 3)), ints(1)],
        WHOLE,
        options("ArgMin", outputType=2),
    ),
    "top": ("TOPK_V2", [replace(Q, values=(0, 5)), ints(3)], [like(Q), WHOLE]),
    "running sum": ("CUMSUM", [X, ints(1)], Y, options("Cumsum", exclusive=True, reverse=True)),
    # Resizing
    **{
        case_id(kind, x, *size, *corners): (
            kind,
            [x, ints(size)],
            like(x),
            options(name, **corners),
        )
        for kind, name, images in (
            ("RESIZE_BILINEAR", "ResizeBilinear", (X, Q, U, W)),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", (Q,)),
        )
        for x in images
        for size in ((18, 4), (7, 19))
        for corners in CORNERS
    },
    "to space": (
        "DEPTH_TO_SPACE",
        [Tensor((2, 3, 4, 12))],
        Y,
        options("DepthToSpace", blockSize=2),
    ),
    "to depth": ("SPACE_TO_DEPTH", [Tensor((2, 6, 4, 3))], Y, options("SpaceToDepth", blockSize=2)),
    "to batch": ("SPACE_TO_BATCH_ND", [Q, ints([2, 3]), ints([[1, 0], [2, 2]])], like(Q)),
    "from batch": (
        "BATCH_TO_SPACE_ND",
        [Tensor((12, 3, 2, 2)), ints([2, 3]), ints([[1, 0], [2, 1]])],
        Y,
    ),
    "from batch 1d": ("BATCH_TO_SPACE_ND", [Tensor((4, 3, 2)), ints([2]), ints([[0, 1]])], Y),
    # Movement
    **{
        f"gather {axis} {shared}": (
            "GATHER",
            [Q, indices((2, 3), 6)],
            like(Q),
            options("Gather", axis=axis, batchDims=shared),
        )
        for axis, shared in ((1, 0), (-1, 0), (1, 1), (2, 1))
    },
    "gather nd": ("GATHER_ND", [X, indices((4, 3, 2), 2)], Y),
    "scatter nd": ("SCATTER_ND", [indices((7, 2), 3), Tensor((7, 5)), ints([3, 4, 5])], Y),
    "embedding": ("EMBEDDING_LOOKUP", [indices((5,), 12), weights((12, 4), np.int8, FINE)], Y),
    "slice by sizes": ("SLICE", [X, ints([0, 2, 1, 3]), ints([1, -1, 4, 2])], Y),
    "slice at run time": ("SLICE", [Tensor((9, 8)), indices((2,), 4), ints([3, 4])], Y),
    "slice with ellipsis": (
        "STRIDED_SLICE",
        [X, ints([1, 0, 0, -3]), ints([2, 0, 0, 99]), ints([1, 1, 1, 2])],
        Y,
        options("StridedSlice", ellipsisMask=2, newAxisMask=4),
    ),
    "update": ("DYNAMIC_UPDATE_SLICE", [X, Tensor((2, 3, 8, 2)), indices((4,), 9)], Y),
    "split by sizes": (
        "SPLIT_V",
        [X, ints([2, -1, 3]), ints(1)],
        [Y] * 3,
        options("SplitV", numSplits=3),
    ),
    **{
        f"mirror {mode}": (
            "MIRROR_PAD",
            [X, ints([[0, 0], [2, 3], [7 + mode, 0], [0, 5 + mode]])],
            Y,
            options("MirrorPad", mode=mode),
        )
        for mode in (0, 1)
    },
    "tile": ("TILE", [Q, ints([1, 2, 1, 3])], like(Q)),
    "broadcast": ("BROADCAST_TO", [Tensor((3, 1)), ints([2, 3, 4])], Y),
    "common shape": ("BROADCAST_ARGS", [ints([3, 1]), ints([2, 1, 4])], WHOLE),
    "reverse": ("REVERSE_V2", [X, ints([1, 2])], Y),
    "concat uint8": ("CONCATENATION", [U, replace(V, shape=SHAPE)], V, options("Concatenation")),
    "fill": ("FILL", [ints([2, 3]), Y], Y),
    "rank": ("RANK", [X], WHOLE),
    "range": ("RANGE", [ints(9), ints(-2), ints(-3)], WHOLE),
    "range of floats": ("RANGE", [Tensor(data=np.array(n, np.float32)) for n in (1, 3, 0.3)], Y),
    "one hot": ("ONE_HOT", [indices((3, 4), 7), ints(5), Y, Y], Y, options("OneHot", axis=1)),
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


def test_local_response_reads_the_whole_window_that_the_reference_kernel_cuts_short(tmp_path):
    settings = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.75)
    _, model = imported(tmp_path, "LOCAL_RESPONSE_NORMALIZATION", [X], Y, settings)
    x = seeded(X)
    sums = np.stack([(x[..., max(c - 2, 0) : c + 3] ** 2).sum(-1) for c in range(6)], -1)
    assert_same_outputs(interpret(model.graph, [x]), [x * (1.5 + 0.3 * sums) ** -0.75])
    assert "verify" in model.notices[0]


def test_dynamic_quantization_settles_ties_as_the_reference_does(tmp_path):
    """Rows from a quantized table lie on a lattice, so many of their elements meet a tie."""
    x = np.random.default_rng(0).integers(-120, 128, (2000, 24)).astype(np.float32) * 0.00039
    x[:, 0], x[7] = 127 * 0.00039, 0
    identity = Tensor((24, 24), np.int8, 1.0, data=np.eye(24, dtype=np.int8))
    settings = options("FullyConnected", asymmetricQuantizeInputs=True)
    path, model = imported(tmp_path, "FULLY_CONNECTED", [Tensor(x.shape), identity], Y, settings)
    assert_same_outputs(interpret(model.graph, [x]), list(run_litert(path, {"t0": x}).values()))


@pytest.mark.parametrize(
    ("regular", "threshold", "quantized"),
    [(False, 0.0, False), (False, 1.2, True), (True, 0.0, True), (True, 2.2, False)],
)
def test_a_detector_keeps_the_boxes_that_the_reference_does(
    regular, threshold, quantized, tmp_path
):
    settings = {
        "max_detections": 9,
        "max_classes_per_detection": 1,
        "detections_per_class": 4,
        "num_classes": 3,
        "nms_score_threshold": threshold,
        "nms_iou_threshold": 0.2,
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        "use_regular_nms": regular,
    }
    priors = np.random.default_rng(0).integers(40, 200, (40, 4), np.uint8)
    inputs = [Tensor((1, 40, 4), np.uint8, 0.01, 128) for _ in range(2)]
    anchors = Tensor((40, 4), np.uint8, 0.004, data=priors)
    if not quantized:
        inputs, anchors = [Tensor((1, 40, 4))] * 2, Tensor((40, 4), data=priors / np.float32(250))
    case = "TFLite_Detection_PostProcess", [*inputs, anchors], [Y] * 4, settings
    path, model = imported(tmp_path, *case)
    feeds = {f"t{at}": seeded(x, at) for at, x in enumerate(inputs)}
    *expected, count = run_litert(path, feeds).values()
    assert count[0] > 0 and (count[0] < 9) == (threshold > 0)
    for each in expected:  # the reference may leave these places unwritten
        each[:, int(count[0]) :] = 0
    assert_same_outputs(interpret(model.graph, list(feeds.values())), [*expected, count])


def test_4_bit_weights_give_what_the_reference_kernel_does(tmp_path):
    pairs = seeded(Tensor((18,), np.uint8))
    matrix = Tensor((6, 6), "int4", 0.2, data=pairs)
    path, model = imported(tmp_path, "FULLY_CONNECTED", [Q, matrix], R, DENSE)
    x = seeded(Q)
    assert_same_outputs(interpret(model.graph, [x]), list(run_litert(path, {"t0": x}).values()))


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


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    "kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"]
)
def test_a_layer_is_exact_where_a_factor_in_f32_would_cross_a_threshold(kind, dtype, tmp_path):
    """Each channel's sum is its bias, which lies within a few counts of a tie."""
    scales = np.array([0.0431, 2.3e-6, 0.0713], np.float32).tolist()
    ties = (np.arange(20, 120) + 0.5) * scales[2] / (scales[0] * scales[1])
    sums = np.rint(ties[:, None] + np.arange(-3, 4)).astype(np.int32).ravel()
    shape, settings = {
        "CONV_2D": ((700, 1, 1, 1), CONV),
        "DEPTHWISE_CONV_2D": ((1, 1, 1, 700), options("DepthwiseConv2D", **STRIDES)),
        "TRANSPOSE_CONV": ((700, 1, 1, 1), options("TransposeConv", strideH=1, strideW=1)),
        "FULLY_CONNECTED": ((700, 1), DENSE),
    }[kind]
    x, kernel = Tensor((1, 1, 1, 1), dtype, scales[0]), weights(shape, dtype, scales[1])
    inputs = [ints([1, 1, 1, 700]), kernel, x] if kind == "TRANSPOSE_CONV" else [x, kernel]
    bias = Tensor((700,), np.int32, scales[0] * scales[1], data=sums)
    path, model = imported(tmp_path, kind, [*inputs, bias], Tensor((), dtype, scales[2]), settings)
    feeds = {model.graph.inputs[0].name: np.zeros(x.shape, dtype)}
    expected = list(run_litert(path, feeds).values())
    assert_same_outputs(interpret(model.graph, list(feeds.values())), expected)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (("UNIQUE", [X], [Y, WHOLE]), "unsupported operators: 'UNIQUE'"),
        (("FULLY_CONNECTED", [Q, weights((5, 6))], R, DENSE), "mixes i8 and f32"),
        (("SIN", [Q], R), "not for i8"),
        (("DIV", [Q, Q], R), "not supported for quantized i8"),
        (("HARD_SWISH", [W], Z), "quantized i16"),
        (("GATHER", [X, ints([-1])], Y, options("Gather")), "index -1 lies outside"),
        (("TILE", [X, ints([1 << 20] * 4)], Y), r"limit of 2\*\*40"),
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
