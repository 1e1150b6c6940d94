"""Quantized layers that differ only in their zero points share one kernel, and stay exact."""

import numpy as np
import pytest

import rivloom
from support import onnx_models as om
from support.compiling import layers


def chain():
    zeros = (-7, 33, 90, -100, 12)
    tensors = {"a0": om.Input((1, 8, 5, 6), np.int8), "s": 0.05, "ws": 0.01, "wz": np.int8(0)}
    tensors |= {f"z{at}": np.int8(zero) for at, zero in enumerate(zeros)}
    nodes = []
    for at in range(len(zeros) - 1):
        tensors[f"w{at}"] = (om.weights(8, 1, 3, 3, seed=at) * 20).astype(np.int8)
        inputs = f"a{at} s z{at} w{at} ws wz s z{at + 1}"
        nodes.append(om.node("QLinearConv", inputs, f"a{at + 1}", group=8, pads=[1] * 4))
    return om.model(nodes, tensors, f"a{len(nodes)}")


@pytest.mark.parametrize("runner", ["sim", "c"])
def test_layers_of_other_zero_points_share_a_kernel(runner):
    program = rivloom.compile(model := chain(), "mcu-vector")
    kinds = zip(layers(program), layers(program, "kernels"), strict=True)
    _, second, third, _ = (kernels for kind, kernels in kinds if kind == "depthwise")
    assert second == third
    feeds = om.random_inputs(model)
    outputs = list(program.run(feeds, runner).outputs.values())
    om.assert_same_outputs(outputs, om.run_onnxruntime(model, feeds))
