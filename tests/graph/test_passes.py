"""The clean-up passes: what each changes, what it must leave, and that results stay the same."""

from dataclasses import replace

import numpy as np
import pytest

from rivloom.graph.builder import constant
from rivloom.graph.passes.common_subexpressions import merge_common_subexpressions
from rivloom.graph.passes.dead_code import remove_dead_code
from rivloom.graph.passes.fold_batch_norm import fold_batch_norm
from rivloom.graph.passes.fold_constants import fold_constants
from rivloom.graph.passes.fold_padding import fold_padding
from rivloom.graph.verify import verify_graph
from rivloom.options import Range
from support.importing import imported, primitives, run
from support.onnx_models import (
    assert_same_outputs,
    model,
    node,
    random_inputs,
    run_onnxruntime,
    weights,
)

LAYER = {"x": (1, 2, 5, 5), "w": weights(3, 2, 3, 3), "b": weights(3)}
STATISTICS = dict(zip(["scale", "shift", "mean", "variance"], weights(4, 3) ** 2, strict=True))


def after(transform, nodes, tensors, outputs="y", **dims):
    """The transformed graph, once it has been held to onnxruntime's results for the original."""
    proto = model(nodes, tensors, outputs)
    before = imported(proto, **dims)
    result = replace(before, graph=transform(before.graph))
    verify_graph(result.graph)
    sizes = dict.fromkeys(dims, 2)
    feeds = random_inputs(proto, sizes)
    assert_same_outputs(run(result, feeds, sizes), run_onnxruntime(proto, feeds))
    return result.graph


def test_constants_fold_through_a_chain_and_stop_at_inputs():
    nodes = [node("Neg", "a", "b"), node("Abs", "b", "c"), node("Add", "c x", "y")]
    graph = imported(model(nodes, {"a": (2,), "x": (2,)}, "y c")).graph
    first = replace(graph.nodes[0], inputs=(constant(np.float32([1, -2])),))
    folded = fold_constants(graph.with_nodes([first, *graph.nodes[1:]]))
    verify_graph(folded)
    assert [n.sources for n in folded.nodes] == [("y",)]
    assert (folded.outputs[1].name, folded.outputs[1].data.tolist()) == ("c", [1, 2])


def test_dead_nodes_go_and_inputs_stay():
    nodes = [node("Neg", "z", "a"), node("Relu", "x", "y"), node("Add", "a y", "b")]
    graph = imported(model(nodes, {"x": (2,), "z": (2,)}, "y b")).graph
    trimmed = remove_dead_code(replace(graph, outputs=graph.outputs[:1]))
    assert [n.sources for n in trimmed.nodes] == [("y",)]
    assert trimmed.inputs == graph.inputs


def test_equal_chains_merge_and_pool_their_sources():
    nodes = [
        node("Add", "x first", "a"),
        node("Add", "x second", "b"),
        node("Softmax", "a", "c"),
        node("Softmax", "b", "d"),
        node("Mul", "c d", "y"),
    ]
    tensors = {"x": (2, 3), "first": weights(3), "second": weights(3)}
    graph = after(merge_common_subexpressions, nodes, tensors, "y d")
    assert [n.sources for n in graph.nodes] == [("a", "b"), ("c", "d"), ("y",)]


def test_nodes_that_differ_in_anything_stay_apart():
    nodes = [
        node("Add", "x row", "a"),
        node("Add", "x column", "b"),
        node("Sub", "a b", "c"),
        node("Sub", "b a", "d"),
        node("Softmax", "x", "e", axis=0),
        node("Softmax", "x", "f", axis=1),
    ]
    tensors = {"x": (3, 3), "row": weights(3), "column": weights(3)[:, None]}
    assert len(after(merge_common_subexpressions, nodes, tensors, "c d e f").nodes) == 6


@pytest.mark.parametrize(
    ("reader", "fill", "pads", "folds"),
    [
        ("Conv", 0.0, [0, 0, 1, 2, 0, 0, 0, 1], True),
        ("Conv", 1.0, [0, 0, 1, 2, 0, 0, 0, 1], False),
        ("Conv", 0.0, [1, 0, 1, 2, 0, 0, 0, 1], False),
        ("AveragePool", 0.0, [0, 0, 1, 2, 0, 0, 0, 1], True),
        ("MaxPool", -np.inf, [0, 0, 1, 1, 0, 0, 0, 1], True),
        ("MaxPool", 0.0, [0, 0, 1, 1, 0, 0, 0, 1], False),
    ],
)
def test_only_spatial_padding_without_effect_joins_the_window(reader, fill, pads, folds):
    inputs = "padded w" if reader == "Conv" else "padded"
    nodes = [
        node("Pad", "x pads fill", "padded"),
        node(reader, inputs, "y", kernel_shape=[3, 3], strides=[2, 1], pads=[1, 0, 1, 0]),
    ]
    graph = after(fold_padding, nodes, LAYER | {"pads": pads, "fill": fill})
    assert ("Pad" not in primitives(graph)) == folds
    assert graph.nodes[0].sources == (("padded", "y") if folds else ("padded",))


def test_padding_stays_for_its_other_readers():
    nodes = [node("Pad", "x pads", "padded"), node("Conv", "padded w", "y")]
    graph = after(fold_padding, nodes, LAYER | {"pads": [0, 0, 1, 1] * 2}, "y padded")
    assert primitives(graph) == ["Pad", "Conv"]
    assert graph.nodes[1].inputs[0] is graph.inputs[0]


@pytest.mark.parametrize("batch", [2, Range(1, 4)])
def test_batch_norm_becomes_weights_and_one_addition(batch):
    nodes = [
        node("Conv", "x w b", "features"),
        node("BatchNormalization", "features scale shift mean variance", "normal"),
        node("Relu", "normal", "y"),
    ]
    graph = after(fold_batch_norm, nodes, LAYER | STATISTICS | {"x": ("n", 2, 5, 5)}, n=batch)
    conv, addition, _ = (n for n in graph.nodes if type(n.op).__name__ != "View")
    assert (conv.output.name, conv.sources) == ("", ("features",))
    assert (addition.output.name, addition.sources) == ("normal", ("features", "normal"))
    assert str(addition.op.expr) == "$0 + $1"


def test_any_affine_chain_folds_into_a_matrix_product():
    nodes = [
        node("MatMul", "x w", "a"),
        node("Sub", "mean a", "b"),
        node("Div", "b variance", "c"),
        node("Add", "c c", "d"),
        node("Neg", "d", "e"),
        node("Mul", "half e", "f"),
        node("Sub", "f shift", "y"),
    ]
    tensors = {"x": (3, 4), "w": weights(4, 3), "half": 0.5} | STATISTICS
    graph = after(fold_batch_norm, nodes, tensors)
    assert primitives(graph) == ["MatMul", "Elementwise"]


def test_rescaled_weights_lose_their_results_name_and_spare_other_users():
    nodes = [node("Conv", "x w", "a"), node("Mul", "a k", "y"), node("Conv", "x w", "z")]
    graph = after(fold_batch_norm, nodes, LAYER | {"k": weights(3, 1, 1)}, "y z")
    assert [n.output.name for n in graph.nodes] == ["", "y", "z"]


@pytest.mark.parametrize(
    ("op", "inputs", "k", "outputs"),
    [
        ("Add", "a k", weights(3, 1, 1), "y"),
        ("Mul", "a k", weights(3), "y"),
        ("Mul", "a k", (3, 1, 1), "y"),
        ("Mul", "a k", 2.0, "y a"),
        ("Mul", "a a", 2.0, "y"),
        ("Div", "k a", 2.0, "y"),
        ("Div", "a k", 0.0, "y"),
    ],
    ids=["bias", "per column", "run time", "read twice", "square", "reciprocal", "infinite"],
)
def test_weights_are_left_alone_where_folding_is_idle_or_wrong(op, inputs, k, outputs):
    nodes = [node("Conv", "x w", "a"), node(op, inputs, "y")]
    conv = after(fold_batch_norm, nodes, LAYER | {"k": k}, outputs).nodes[0]
    assert (conv.inputs[1].name, conv.output.name) == ("w", "a")
