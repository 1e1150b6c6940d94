"""Branches, loops and model-local functions."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper

import rivloom
from support import compiling
from support.importing import check, imported, primitives, run
from support.onnx_models import (
    OPSET,
    Input,
    assert_same_outputs,
    graph,
    model,
    node,
    run_onnxruntime,
    weights,
)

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


def test_branches_of_different_sizes_give_a_computed_one():
    then, otherwise = branch("Compress", "x mask", "a"), branch("Slice", "x one three", "b")
    nodes = [node("If", "p", "c", then_branch=then, else_branch=otherwise), node("Neg", "c", "y")]
    tensors = {"p": FLAG, "x": (5,), "mask": Input((5,), bool), "one": [1], "three": [3]}
    proto = model(nodes, tensors)
    program = rivloom.compile(proto)
    for p, mask in [(True, [1, 0, 1, 1, 0]), (False, [1] * 5), (True, [0] * 5), (True, [1] * 5)]:
        feeds = {"p": np.array(p), "x": weights(5), "mask": np.array(mask, bool)}
        outputs = program.run(feeds, check=True).outputs.values()
        assert_same_outputs(outputs, run_onnxruntime(proto, feeds))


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


def collecting_loop(trips):
    """Doubles x for as long as its sum is below 100, and collects each round's."""
    nodes = [
        node("Add", "state state", "next"),
        node("ReduceSum", "next", "sum", keepdims=0),
        node("Less", "sum limit", "again"),
        node("Identity", "next", "each"),
    ]
    body = graph(nodes, {"round": COUNT, "go": FLAG, "state": (3,)}, "again next each")
    tensors = {"trips": trips, "start": True, "x": (3,), "limit": 100.0}
    return model([node("Loop", "trips start x", "y all", body=body)], tensors, "y all")


def test_a_scan_output_is_as_long_as_the_loop_ran():
    proto = collecting_loop(6)
    program = rivloom.compile(proto, target="mcu-scalar")
    for size in (0.01, 5, 50):
        feeds = {"x": np.full(3, size, np.float32)}
        assert_same_outputs(program.run(feeds).outputs.values(), run_onnxruntime(proto, feeds))


@pytest.mark.parametrize("trips", [COUNT, 2**63 - 1])
def test_a_scan_output_without_a_bound_is_refused(trips):
    with pytest.raises(rivloom.Error, match=r"trip.count"):
        imported(collecting_loop(trips))


@pytest.mark.parametrize("backwards", [0, 1])
def test_a_scan_runs_either_way_along_any_axis(backwards):
    nodes = [node("Add", "state row", "next"), node("Mul", "next scale", "each")]
    body = graph(nodes, {"state": (3,), "row": (3,)}, "next each")
    axes = {"scan_input_axes": [1], "scan_output_axes": [-1]}
    ways = {"scan_input_directions": [backwards], "scan_output_directions": [1 - backwards]}
    scan = node("Scan", "start x", "y all", body=body, num_scan_inputs=1, **axes, **ways)
    proto = model([scan], {"start": (3,), "x": (3, "n"), "scale": (3,)}, "y all")
    compiling.check(proto, dims={"n": rivloom.Range(1, 5)}, sizes=[{"n": 1}, {"n": 4}])


def test_a_loop_that_builds_a_sequence_is_unrolled():
    nodes = [
        node("SequenceAt", "rows round", "row"),
        node("Add", "row total", "next"),
        node("SequenceInsert", "sums next", "longer"),
        node("Identity", "go", "again"),
    ]
    body = graph(nodes, {"round": COUNT, "go": FLAG, "total": (3,)}, "again next longer")
    body.input.append(helper.make_tensor_sequence_value_info("sums", TensorProto.FLOAT, None))
    nodes = [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("SequenceLength", "rows", "trips"),
        node("SequenceEmpty", "", "none"),
        node("Loop", "trips start first none", "last all", body=body),
        node("SequenceErase", "all zero", "rest"),
        node("ConcatFromSequence", "rest", "y", axis=-1, new_axis=1),
    ]
    check(model(nodes, {"x": (4, 3), "first": (3,), "start": True, "zero": 0}, "y last"))


def test_a_loop_whose_state_grows_is_unrolled_up_to_a_limit():
    def growing(trips):
        nodes = [node("Concat", "state x", "next", axis=0), node("Identity", "go", "again")]
        body = graph(nodes, {"round": COUNT, "go": FLAG, "state": ("k",)}, "again next")
        return model([node("Loop", "trips _ x", "y", body=body)], {"trips": trips, "x": (2,)})

    check(growing(3))
    with pytest.raises(rivloom.Error, match="limit of 4,096"):
        imported(growing(2**40))


def test_a_sequence_is_mapped_and_passed_through_an_optional():
    body = graph([node("Mul", "item factor", "scaled")], {"item": ("k",), "factor": (1,)}, "scaled")
    body.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    nodes = [
        node("SequenceConstruct", "a b", "items"),
        node("SequenceMap", "items c", "mapped", body=body),
        node("Optional", "mapped", "maybe"),
        node("OptionalHasElement", "maybe", "has"),
        node("OptionalGetElement", "maybe", "got"),
        node("ConcatFromSequence", "got", "y", axis=0),
    ]
    check(model(nodes, {"a": (2,), "b": (3,), "c": (1,)}, "y has"))


def test_a_sequence_cannot_be_an_output():
    with pytest.raises(rivloom.Error, match="output 'y' is a sequence"):
        imported(model([node("SequenceConstruct", "x", "y")], {"x": (2,)}))
