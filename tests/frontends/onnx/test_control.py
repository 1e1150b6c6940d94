"""Branches, loops and model-local functions."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

from support.importing import check, imported, primitives, run
from support.onnx_models import OPSET, Input, graph, model, node, weights

FLAG, COUNT = Input((), bool), Input((), np.int64)


def branch(op, inputs, output, **tensors):
    return graph([node(op, inputs, output)], tensors, output)


def test_a_constant_condition_keeps_one_branch_whatever_the_other_does():
    then, otherwise = branch("Relu", "x", "a"), branch("Reshape", "x odd", "b", odd=[5])
    nodes = [
        node("Size", "x", "size"),
        node("Greater", "size zero", "some"),
        node("If", "some", "y", then_branch=then, else_branch=otherwise),
    ]
    (only,) = check(model(nodes, {"x": ("n", 3), "zero": 0}), n=(1, 2)).graph.nodes
    assert only.output.name == "y"


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_branches_receive_what_they_capture(outer, inner):
    left, right = branch("Add", "x bias", "a"), branch("Expand", "z shape", "b")
    nested = graph([node("If", "q", "c", then_branch=left, else_branch=right)], {}, "c")
    nodes = [
        node("Shape", "x", "shape"),
        node("If", "p", "y", then_branch=nested, else_branch=branch("Identity", "x", "d")),
    ]
    tensors = {"p": FLAG, "q": FLAG, "x": ("n", 3), "z": (3,), "bias": weights(3)}
    feeds = {"p": np.array(outer), "q": np.array(inner)}
    assert primitives(check(model(nodes, tensors), feeds, n=(1, 2)).graph) == ["If"]


def counting_loop(inputs):
    """Adds `step` and the round's number to a total, and asks to go on while it is below 20."""
    nodes = [
        node("Add", "total step", "stepped"),
        node("Add", "stepped round", "next"),
        node("Less", "next twenty", "again"),
    ]
    body = graph(nodes, {"round": COUNT, "go": FLAG, "total": COUNT}, "again next")
    tensors = {"trips": COUNT, "start": FLAG, "step": COUNT, "zero": 0, "twenty": 20}
    return model([node("Loop", f"{inputs} zero", "y", body=body)], tensors)


@pytest.mark.parametrize("inputs", ["trips start", "_ start"])
@pytest.mark.parametrize(("trips", "start"), [(0, True), (3, True), (50, True), (3, False)])
def test_a_loop_ends_by_its_count_or_its_condition(inputs, trips, start):
    feeds = {"trips": np.array(trips), "start": np.array(start), "step": np.array(2)}
    check(counting_loop(inputs), feeds)


def test_a_loop_without_a_condition_ignores_the_bodys():
    feeds = {"trips": np.array(10), "start": np.array(True), "step": np.array(2)}
    assert run(imported(counting_loop("trips _")), feeds) == [10 * 2 + sum(range(10))]


def test_nested_functions_pass_attributes_down():
    def function(name, inner, attribute, refers_to):
        reference = helper.make_attribute_ref(attribute, AttributeProto.INTS)
        reference.ref_attr_name = refers_to
        inner.attribute.append(reference)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("local", 1)]
        return helper.make_function("local", name, ["a", "w"], ["b"], [inner], opsets, [refers_to])

    functions = [
        function("Layer", node("Conv", "a w", "b"), "strides", "step"),
        function("Block", node("Layer", "a w", "b", domain="local"), "step", "by"),
    ]
    nodes = [
        node("Block", "x w", "half", domain="local", by=[2]),
        node("Block", "half w", "y", domain="local", by=[3]),
    ]
    result = check(model(nodes, {"x": (1, 2, 20), "w": weights(2, 2, 3)}, functions=functions))
    assert [conv.output.name for conv in result.graph.nodes] == ["half", "y"]
