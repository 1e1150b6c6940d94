"""Layout choice and fusion: what they group, and that the graph's meaning survives them."""

import pytest

from rivloom.backend.selector import Selector
from rivloom.frontends.onnx import import_model
from rivloom.graph.interpreter import interpret
from rivloom.graph.passes.layout import Layouts
from rivloom.graph.printer import format_graph
from rivloom.options import Bindings
from rivloom.pipeline import graph_passes
from rivloom.targets import load_target
from support import onnx_models as om
from support.onnx_models import node, weights
from support.random_graphs import RandomGraph


def optimised(model):
    graph, layouts = import_model(model, Bindings()).graph, Layouts()
    for rewrite in graph_passes(layouts, Selector(load_target())).values():
        graph = rewrite(graph)
    return graph, layouts


def groups(nodes, tensors, outputs="y"):
    return [list(each.sources) for each in optimised(om.model(nodes, tensors, outputs))[0].nodes]


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_the_passes_keep_a_random_graphs_results(seed):
    model = RandomGraph(seed).build()
    inputs = om.random_inputs(model, seed=seed)
    actual = interpret(optimised(model)[0], list(inputs.values()))
    om.assert_same_outputs(actual, om.run_onnxruntime(model, inputs), 1e-4)


def test_a_value_with_two_readers_fuses_once_they_are_one_kernel():
    nodes = [node("MatMul", "x w", "p"), node("Sigmoid", "p", "s"), node("Mul", "p s", "y")]
    assert groups(nodes, {"x": (4, 6), "w": weights(6, 5)}) == [["p", "s", "y"]]


def test_a_value_that_is_broadcast_is_computed_once():
    nodes = [node("Exp", "row", "e"), node("Add", "e x", "y")]
    assert groups(nodes, {"row": (1, 5), "x": (4, 5)}) == [["e"], ["y"]]


def test_an_output_is_never_fused_away():
    nodes = [node("Relu", "x", "r"), node("Neg", "r", "y")]
    assert groups(nodes, {"x": (4,)}, "r y") == [["r"], ["y"]]


def test_a_reduction_takes_the_work_before_and_after_it():
    nodes = [node("Abs", "x", "a"), node("ReduceSum", "a axes", "s"), node("Sqrt", "s", "y")]
    assert groups(nodes, {"x": (4, 9), "axes": [1]}) == [["s", "y", "a"]]


def test_activations_are_channels_last_between_convolutions():
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("Conv", "r w", "y")]
    text = format_graph(*optimised(om.model(nodes, {"x": (1, 4, 3, 5), "w": weights(4, 4, 1, 1)})))
    assert "%r: f32[1, 4, 3, 5] stored [0, 2, 3, 1]" in text
    assert "%y: f32[1, 4, 3, 5] = " in text


def test_an_input_that_is_channels_last_already_is_not_copied():
    nodes = [node("Transpose", "x", "t", perm=[0, 3, 1, 2]), node("Conv", "t w", "y")]
    assert groups(nodes, {"x": (1, 6, 5, 4), "w": weights(8, 4, 3, 3)}) == [["y", "t"]]
