"""Layers between channels-first tensors, which keep that order, against onnxruntime."""

import pytest

from support import onnx_models as om
from support.compiling import check, layers
from support.onnx_models import single, weights

CASES = {
    "depthwise": single(
        "Conv", (2, 3, 150, 41), weights(3, 1, 3, 3), weights(3), group=3, pads=[1, 2, 3, 0]
    ),
    "strided and dilated": single(
        "Conv", (1, 2, 19, 70), weights(2, 1, 2, 5), group=2, strides=[3, 2], dilations=[2, 3]
    ),
    "one channel": single("Conv", (1, 1, 9, 33), (1, 1, 3, 3), pads=[1] * 4),
    "one axis": single("Conv", (3, 4, 50), weights(4, 1, 5), group=4, pads=[4, 0]),
    "maximum": single("MaxPool", (1, 3, 9, 61), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "average": single("AveragePool", (1, 2, 7, 30), kernel_shape=[3, 3], pads=[1] * 4),
    "pointwise": single("Conv", (2, 19, 7, 11), weights(13, 19, 1, 1), weights(13)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_lone_layer_is_never_turned_round(case):
    program = check(CASES[case])
    assert "copy" not in layers(program)
    assert (" at a time" in layers(program, "schedule")[0]) == (case != "pointwise")
    program.run(om.random_inputs(CASES[case]), check=True)


@pytest.mark.parametrize("target", ["spacemit-k1", "asic61", "mcu-scalar"])
@pytest.mark.parametrize("size", [(13, 15), (7, 90), (3, 9, 11)], ids=str)
def test_a_strided_pointwise_layer_gathers_its_positions_as_it_multiplies(size, target):
    strides = [2] * (len(size) - 1) + [3]
    model = single("Conv", (2, 9, *size), weights(7, 9, *[1] * len(size)), strides=strides)
    assert layers(check(model, target=target)) == ["conv"]
