"""Small ONNX and TFLite files that between them use every part of the two readers."""

import numpy as np
import onnx

from support.onnx_models import weights
from support.tflite_models import Tensor, int8, ints, options, single
from support.tflite_models import weights as stored

_HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1, "ai.onnx.ml": 3]>'


def _onnx(text: str, **constants) -> bytes:
    model = onnx.parser.parse_model(f"{_HEADER} model {text}")
    for name, value in constants.items():
        array = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model.SerializeToString()


def _onnx_models() -> dict[str, bytes]:
    return {
        "convolution": _onnx(
            """(float[1,2,6,6] x) => (float[1,3] y) {
                a = Conv <pads=[0,0,1,0], strides=[1,1], dilations=[1,1], group=1> (x, w, b)
                n = BatchNormalization <epsilon=0.001> (a, b, b, b, v)
                p = MaxPool <kernel_shape=[2,2], strides=[2,2], ceil_mode=0> (n)
                f = Flatten <axis=1> (p)
                y = Gemm <transB=1, alpha=0.5> (f, m)
            }""",
            w=weights(2, 2, 2, 2), b=weights(2), v=np.float32([1, 2]), m=weights(3, 12),
        ),
        "upsampling": _onnx(
            """(float[1,2,3,3] x) => (float[1,2,?,?] y) {
                t = ConvTranspose <group=2, strides=[2,1], output_padding=[1,0]> (x, w)
                r = Resize <mode="linear"> (t, , scales)
                p = Pad <mode="reflect"> (r, pads)
                y = AveragePool <kernel_shape=[2,1], pads=[1,0,0,0]> (p)
            }""",
            w=weights(2, 1, 2, 1), scales=np.float32([1, 1, 1, 2]), pads=[0, 0, 1, 0, 0, 0, 0, 1],
        ),
        "attention": _onnx(
            """(int64[1,4] ids) => (float[1,2,4,4] y) {
                e = Gather <axis=0> (table, ids)
                n = LayerNormalization <axis=-1> (e, gain)
                h = Reshape (n, shape)
                q = Transpose <perm=[0,2,1,3]> (h)
                s = Einsum <equation="bhid,bhjd->bhij"> (q, q)
                y = Softmax <axis=-1> (s)
            }""",
            table=weights(5, 6), gain=weights(6), shape=[0, -1, 2, 3],
        ),
        "indexing": _onnx(
            """(float[4,6] x) => (float[?,?] y, int64[?,?] places) {
                s = Slice (x, starts, ends, axes, steps)
                l, r = Split <axis=1, num_outputs=2> (s)
                c = Concat <axis=0> (l, r)
                t = Tile (c, repeats)
                best, places = TopK <axis=0> (t, k)
                y = ReduceSum <keepdims=1> (best, last)
            }""",
            starts=[0, 1], ends=[4, 5], axes=[0, 1], steps=[2, 1], repeats=[1, 2], k=[2], last=[1],
        ),
        "shapes": _onnx(
            """(float[2,3] x) => (float[?,?,?] y) {
                shape = Shape (x)
                wide = Concat <axis=0> (two, shape)
                ones = ConstantOfShape <value=float[1] {1}> (wide)
                ramp = Range (start, stop, step)
                real = Cast <to=1> (ramp)
                grown = Expand (real, wide)
                sums = CumSum (grown, start)
                y = Sum (x, ones, sums)
            }""",
            two=[2], start=0, stop=3, step=1,
        ),
        "control": _onnx(
            """(float[3] x, bool c) => (float[3] y, float[?,3] all) {
                y, all = Loop (rounds, , x) <body = body (int64 i, bool go, float[3] v)
                    => (bool again, float[3] next, float[3] each) {
                    again = Identity (go)
                    next = If (c) <
                        then_branch = yes () => (float[3] a) { a = local.Leak <slope=0.1> (v) },
                        else_branch = no () => (float[3] b) { b = Add (v, x) }>
                    each = Neg (next)
                }>
            }
            <domain: "local", opset_import: ["": 21]>
            Leak <slope> (p) => (q) { q = LeakyRelu <alpha: float = @slope> (p) }""",
            rounds=3,
        ),
        "recurrent": _onnx(
            """(float[3,1,2] x) => (float[3,1,1,2] y) {
                y = GRU <hidden_size=2, direction="forward", linear_before_reset=1> (x, w, r)
            }""",
            w=weights(1, 6, 2), r=weights(1, 6, 2, seed=1),
        ),
        "quantized": _onnx(
            """(int8[2,4] x) => (int8[2,3] y) {
                a = DequantizeLinear (x, scale, zero)
                b = DequantizeLinear <axis=1> (w, scales)
                p = MatMul (a, b)
                y = QuantizeLinear (p, scale, zero)
            }""",
            scale=0.1, zero=np.int8(3), w=np.int8(weights(4, 3) * 30), scales=np.float32([1, 2, 3]),
        ),
        "tree": _onnx(
            """(float[2,3] x) => (float[2,1] y) {
                y = ai.onnx.ml.TreeEnsembleRegressor <n_targets=1, nodes_treeids=[0,0,0],
                    nodes_nodeids=[0,1,2], nodes_featureids=[2,0,0], nodes_values=[0.5,0.0,0.0],
                    nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0],
                    nodes_falsenodeids=[2,0,0], target_treeids=[0,0], target_nodeids=[1,2],
                    target_ids=[0,0], target_weights=[1.0,2.0]> (x)
            }"""
        ),
    }  # fmt: skip


def _tflite_models() -> dict[str, bytes]:
    image, steps = int8((1, 4, 4, 2), 0.05, -3), {"strideH": 1, "strideW": 1}
    bias = stored((2,), np.int32, [0.0005, 0.001])
    return {
        "convolution": single(
            "CONV_2D",
            [Tensor((1, 4, 4, 2)), stored((2, 2, 2, 2)), stored((2,))],
            Tensor((1, 3, 3, 2)),
            options("Conv2D", padding=1, fusedActivationFunction=1, **steps),
        ),
        "depthwise": single(
            "DEPTHWISE_CONV_2D",
            [image, stored((1, 2, 2, 2), np.int8, [0.01, 0.02], axis=3), bias],
            int8((1, 3, 3, 2), 0.1, 5),
            options("DepthwiseConv2D", padding=1, depthMultiplier=1, **steps),
        ),
        "dense": single(
            "FULLY_CONNECTED",
            [int8((1, 6), 0.05), stored((2, 6), np.int8, 0.01), stored((2,), np.int32, 0.0005)],
            int8((1, 2), 0.1),
            options("FullyConnected"),
        ),
        "pool": single(
            "AVERAGE_POOL_2D",
            [image],
            image,
            options("Pool2D", filterHeight=2, filterWidth=2, **steps),
        ),
        "add": single("ADD", [image, int8((2,), 0.1)], image, options("Add")),
        "softmax": single(
            "SOFTMAX", [int8((1, 5), 0.1)], int8((1, 5), 1 / 256, -128), options("Softmax", beta=1)
        ),
        "pad": single("PAD", [Tensor((2, 3)), ints([[1, 0], [0, 2]])], Tensor((3, 5))),
        "reshape": single("RESHAPE", [Tensor((2, 3)), ints([3, -1])], Tensor((3, 2))),
        "mean": single("MEAN", [image, ints([1, 2])], int8((1, 2), 0.04), options("Reducer")),
    }


def small_models() -> dict[str, bytes]:
    """The content of each file, by its name."""
    models = {".onnx": _onnx_models(), ".tflite": _tflite_models()}
    return {name + suffix: found[name] for suffix, found in models.items() for name in found}
