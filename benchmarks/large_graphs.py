"""Models of any number of nodes, in the shapes that tend to make a compiler's passes quadratic."""

import itertools
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support import tflite_models

_WIDTH = 16
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid")


class _Network:
    """An ONNX graph whose input is `x`, a matrix."""

    def __init__(self) -> None:
        self.nodes, self._constants = [], []
        self.random = np.random.default_rng(0)

    def apply(self, operator: str, *inputs: str, **attributes: int) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weights(self, *shape: int) -> str:
        name = f"w{len(self._constants)}"
        values = self.random.standard_normal(shape, np.float32)
        self._constants.append(numpy_helper.from_array(values, name))
        return name

    def serialized(self, output: str) -> bytes:
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [4, _WIDTH])]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "graph", inputs, outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
        return model.SerializeToString()


def mixed_layers(nodes: int) -> bytes:
    """Dense layers of seeded widths and activations, so that few of them share a kernel."""
    network, value, width = _Network(), "x", _WIDTH
    while len(network.nodes) < nodes:
        previous, width = width, int(network.random.integers(4, 64))
        value = network.apply("MatMul", value, network.weights(previous, width))
        value = network.apply("Add", value, network.weights(width))
        value = network.apply("Mul", value, network.weights(width))
        value = network.apply(str(network.random.choice(_ACTIVATIONS)), value)
    return network.serialized(value)


def residual_stack(nodes: int) -> bytes:
    network, value = _Network(), "x"
    while len(network.nodes) < nodes:
        inner = network.apply("LayerNormalization", value, network.weights(_WIDTH))
        inner = network.apply("MatMul", inner, network.weights(_WIDTH, _WIDTH))
        value = network.apply("Add", value, network.apply("Relu", inner))
    return network.serialized(value)


def _branches(network: _Network, nodes: int) -> list[str]:
    return [
        network.apply("Relu", network.apply("MatMul", "x", network.weights(_WIDTH, _WIDTH)))
        for _ in range(nodes // 2)
    ]


def wide_sum(nodes: int) -> bytes:
    """Branches that are all alive until one node adds them up."""
    network = _Network()
    return network.serialized(network.apply("Sum", *_branches(network, nodes)))


def wide_concat(nodes: int) -> bytes:
    network = _Network()
    return network.serialized(network.apply("Concat", *_branches(network, nodes), axis=1))


def elementwise_chain(nodes: int) -> bytes:
    network, value = _Network(), "x"
    while len(network.nodes) < nodes:
        value = network.apply("Mul", value, network.weights(_WIDTH))
        value = network.apply("Abs", network.apply("Add", value, network.weights(_WIDTH)))
    return network.serialized(value)


def quantized_stack(nodes: int) -> bytes:
    """TFLite's int8 residual blocks."""
    values = [tflite_models.int8((4, _WIDTH), 0.05) for _ in range(nodes // 2 + 1)]
    operations = []
    for before, after in itertools.pairwise(values):
        inner = tflite_models.int8((4, _WIDTH), 0.1)
        weights = tflite_models.weights((_WIDTH, _WIDTH), np.int8, 0.01)
        dense, add = tflite_models.options("FullyConnected"), tflite_models.options("Add")
        operations.append(("FULLY_CONNECTED", [before, weights], [inner], dense))
        operations.append(("ADD", [before, inner], [after], add))
    return tflite_models.model_of(tflite_models.Graph(values[:1], operations, values[-1:]))


GRAPHS: dict[str, Callable[[int], bytes]] = {
    "mixed_layers.onnx": mixed_layers,
    "residual_stack.onnx": residual_stack,
    "wide_sum.onnx": wide_sum,
    "wide_concat.onnx": wide_concat,
    "elementwise_chain.onnx": elementwise_chain,
    "quantized_stack.tflite": quantized_stack,
}
