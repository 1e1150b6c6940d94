"""Defaults and meanings that changed between opsets, and optional inputs and outputs left out."""

import inspect
import re

import numpy as np
import onnx
import pytest

from rivloom.frontends.onnx.registry import OPERATORS
from support.onnx_models import Input, single, weights
from support.specification import check

f32, i64 = np.float32, np.int64


def translations():
    """Each version of an operator's schema from opset 7 on, with the function that reads it."""
    for schema in onnx.defs.get_all_schemas_with_history():
        opset = max(schema.since_version, 1 if schema.domain else 7)
        in_force = onnx.defs.get_schema(schema.name, opset, schema.domain).since_version
        found = [v for v in OPERATORS.get((schema.domain, schema.name), []) if v.since <= opset]
        if found and in_force == schema.since_version:
            yield schema, max(found, key=lambda version: version.since)


def test_every_default_in_every_opset_is_the_specifications():
    different, count = set(), 0
    for schema, version in translations():
        parameters = inspect.signature(version.function).parameters
        for name, formal in schema.attributes.items():
            parameter = parameters.get(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
            if parameter and formal.default_value.type:
                theirs, ours = (
                    onnx.helper.get_attribute_value(formal.default_value),
                    parameter.default,
                )
                theirs = theirs.decode() if isinstance(theirs, bytes) else theirs
                ours, count = f32(ours) if isinstance(ours, float) else ours, count + 1
                if not np.array_equal(ours, theirs):
                    different.add(f"{schema.name}.{name}")
    assert count > 500
    # These functions work their default out, or have no use for it. Cases below cover them.
    assert different == {
        *("Clip.min", "Clip.max", "Dropout.ratio", "RNN.activations"),
        "RoiAlign.coordinate_transformation_mode",
    }


def softmax(x, axes):
    powers = np.exp(x - x.max(axes, keepdims=True))
    return powers / powers.sum(axes, keepdims=True)


def hardmax(x, axes):
    return f32(x == x.max(axes, keepdims=True))


def test_softmax_of_opset_11_spans_all_but_the_first_axis():
    check(single("Softmax", (1, 1000, 4, 5), opset=11), lambda x: softmax(x, (1, 2, 3)))


def group_norm(x, scale, bias):
    groups = x.reshape(len(x), 2, -1)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    parts = normal.reshape(len(x), len(scale), -1) * scale[:, None] + bias[:, None]
    return parts.reshape(x.shape)


def spectrum(x, axis):
    found = np.fft.fft(x[..., 0], axis=axis)
    return f32(np.stack([found.real, found.imag], -1))


X = (2, 3, 4)
REGION = (1, 1, 4, 4), f32([[1, 1, 2, 2]]), i64([0])
CHANGES = {
    "Softmax 13": (single("Softmax", X, opset=13), lambda x: softmax(x, 2)),
    "Softmax 7": (single("Softmax", X, opset=7, axis=0), lambda x: softmax(x, (0, 1, 2))),
    "LogSoftmax 11": (single("LogSoftmax", X, opset=11), lambda x: np.log(softmax(x, (1, 2)))),
    "LogSoftmax 13": (single("LogSoftmax", X, opset=13, axis=1), lambda x: np.log(softmax(x, 1))),
    "Hardmax 11": (single("Hardmax", X, opset=11), lambda x: hardmax(x, (1, 2))),
    "Hardmax 13": (single("Hardmax", X, opset=13), lambda x: hardmax(x, 2)),
    "Clip 7": (single("Clip", X, opset=7, max=0.5), lambda x: np.minimum(x, 0.5)),
    "Pad 7": (
        single("Pad", (3,), opset=7, pads=[1, 2], value=7.0),
        lambda x: np.pad(x, (1, 2), constant_values=7),
    ),
    "Slice 9": (single("Slice", X, opset=9, starts=[1], ends=[9], axes=[2]), lambda x: x[..., 1:]),
    "Split 11": (
        single("Split", (5,), opset=11, split=[1, 4], outputs="y z"),
        lambda x: [x[:1], x[1:]],
    ),
    "Split 18": (
        single("Split", (5,), opset=18, num_outputs=2, outputs="y z"),
        lambda x: [x[:3], x[3:]],
    ),
    "Unsqueeze 11": (single("Unsqueeze", (3,), opset=11, axes=[-1]), lambda x: x[:, None]),
    "ReduceSum 11": (single("ReduceSum", X, opset=11, axes=[1], keepdims=0), lambda x: x.sum(1)),
    "ReduceSum 13": (single("ReduceSum", X, [1], opset=13, keepdims=0), lambda x: x.sum(1)),
    "ReduceMax 17": (single("ReduceMax", X, opset=17, axes=[1], keepdims=0), lambda x: x.max(1)),
    "TopK 9": (
        single("TopK", (5,), opset=9, k=2, outputs="y at"),
        lambda x: [-np.sort(-x)[:2], np.argsort(-x)[:2]],
    ),
    "Dropout 7": (single("Dropout", X, opset=7, ratio=0.9), lambda x: x),
    "Upsample 7": (
        single("Upsample", (2, 3), opset=7, scales=[1.0, 2.0]),
        lambda x: x.repeat(2, 1),
    ),
    # Until opset 11 an element lay at its corner, and since then it lies at its centre.
    "Resize 10": (
        single("Resize", (3,), [2.0], opset=10, mode="linear"),
        lambda x: f32(np.interp(np.arange(6) / 2, range(3), x)),
    ),
    "Resize 13": (
        single("Resize", (3,), None, [2.0], opset=13, mode="linear"),
        lambda x: f32(np.interp(np.arange(6) / 2 - 0.25, range(3), x)),
    ),
    # One sample, in the middle of the region. Opset 16 moved that by half a pixel.
    "RoiAlign 10": (
        single("RoiAlign", *REGION, opset=10, sampling_ratio=1),
        lambda x: x[..., 1:3, 1:3].mean((2, 3), keepdims=True),
    ),
    "RoiAlign 16": (
        single("RoiAlign", *REGION, opset=16, sampling_ratio=1),
        lambda x: x[..., 1:2, 1:2],
    ),
    # Its scale and bias were one for each group, and became one for each channel.
    "GroupNormalization 18": (
        single("GroupNormalization", (2, 4, 3), (2,), (2,), opset=18, num_groups=2),
        group_norm,
    ),
    "GroupNormalization 21": (
        single("GroupNormalization", (2, 4, 3), (4,), (4,), opset=21, num_groups=2),
        group_norm,
    ),
    "DFT 17": (single("DFT", (1, 3, 4, 1), opset=17), lambda x: spectrum(x, 1)),
    "DFT 20": (single("DFT", (1, 3, 4, 1), opset=20), lambda x: spectrum(x, 2)),
    "RNN 7": (
        single("RNN", (1, 1, 2), (1, 3, 2), weights(1, 3, 3), opset=7, hidden_size=3),
        lambda x, w: np.tanh(x @ w[0].T)[None],
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_operator_means_what_its_opset_says(name):
    check(*CHANGES[name], target="mcu-scalar")


def test_every_optional_input_can_be_left_out():
    for schema, version in translations():
        parameters = inspect.signature(version.function).parameters
        for formal, name in zip(schema.inputs, version.named_inputs, strict=False):
            can_be_last = version.named_inputs.index(name) >= schema.min_input
            if formal.option == formal.option.Optional and can_be_last:
                assert parameters[name].default in (None, ()), f"{schema.name}: {formal.name}"


def lstm(outputs, *optional):
    tensors = (2, 1, 3), weights(1, 8, 3), weights(1, 8, 2), *optional
    return single("LSTM", *tensors, hidden_size=2, outputs=outputs)


BYTES = Input((2, 3), np.int8)
HEADS = (1, 1, 2, 4)
SKIPPING = {
    "Pad's value": single("Pad", X, [1, 2], None, [1]),
    "Pad's value, last": single("Pad", (3,), [1, 2], None, opset=13),
    "Clip's minimum": single("Clip", X, None, ()),
    "Slice's axes": single("Slice", X, [0, 2], [2, 0], None, [1, -1]),
    "Resize's region and scales": single("Resize", (2, 3), None, None, [2, 6]),
    "Conv's bias": single("Conv", (1, 2, 5), weights(3, 2, 2), None),
    "ReduceSum's axes": single("ReduceSum", X, None),
    "Dropout's ratio and mask": single("Dropout", X, None, np.False_, outputs="y _"),
    "DFT's length": single("DFT", (1, 3, 4, 1), None, 1),
    "MatMulInteger's first zero": single(
        "MatMulInteger", BYTES, np.eye(3, dtype=np.int8), None, np.int8(2)
    ),
    "LSTM's bias and lengths": lstm("y", None, None, (1, 1, 2)),
    "LSTM's first output": lstm("_ h", None, None, None, (1, 1, 2)),
    "LayerNormalization's mean": single("LayerNormalization", X, (4,), None, outputs="y _ inverse"),
    "MaxPool's indices": single("MaxPool", X, kernel_shape=[2], outputs="y _"),
    "Attention's mask": single(
        "Attention", HEADS, HEADS, HEADS, None, HEADS, HEADS, opset=23, outputs="y k v"
    ),
}


@pytest.mark.parametrize("name", SKIPPING)
def test_an_empty_name_skips_an_input_or_output_and_moves_no_other(name):
    check(SKIPPING[name], target="mcu-scalar")


def test_stft_skips_its_window():
    def expected(x):
        return spectrum(np.stack([x[:, :4], x[:, 2:]], 1), 2)

    check(single("STFT", (1, 6, 1), 2, None, 4, onesided=0), expected, target="mcu-scalar")
