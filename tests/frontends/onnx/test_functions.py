"""Operators that expand to ONNX's own function bodies, and the functions of a model."""

import pytest
from onnx import AttributeProto, helper

from rivloom import Range
from support import compiling
from support.importing import check
from support.onnx_models import OPSET, model, node, single, weights


@pytest.mark.parametrize("mask", [None, (3, 5)])
def test_attention_with_shared_heads_and_a_skipped_input(mask):
    past, new = (2, 2, 2, 8), (2, 2, 3, 8)
    check(single("Attention", (2, 4, 3, 8), new, new, mask, past, past, outputs="y k v", opset=23))


def test_causal_attention_over_any_length_as_machine_code():
    x = (1, "n", 16)
    proto = single("Attention", x, x, x, is_causal=1, q_num_heads=2, kv_num_heads=2, opset=23)
    program = compiling.check(proto, sizes=[{"n": 1}, {"n": 9}], dims={"n": Range(1, 12)})
    assert {name for names in compiling.layers(program, "nodes") for name in names} == {"it"}


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    table = (2, 3, 4)
    check(single("RotaryEmbedding", (2, 5, 3, 8), table, table, interleaved=interleaved, opset=23))


@pytest.mark.parametrize("attributes", [{}, {"periodic": 0}])
def test_a_body_takes_the_nodes_attributes_or_their_defaults(attributes):
    check(single("HannWindow", 12, **attributes))


def referring(inner, **references):
    for name, (outer, type) in references.items():
        inner.attribute.append(AttributeProto(name=name, ref_attr_name=outer, type=type))
    return inner


def function(name, inputs, nodes, attributes):
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, inputs.split(), ["out"], nodes, opsets, attributes)


def test_nested_functions_pass_attributes_down_to_conv_and_gemm():
    ints, real = AttributeProto.INTS, AttributeProto.FLOAT
    layers = [
        referring(node("Conv", "x w", "maps"), strides=("steps", ints)),
        node("Flatten", "maps", "flat"),
        referring(node("Gemm", "flat m", "out", transB=1), alpha=("gain", real)),
    ]
    call = referring(node("Inner", "x w m", "out", domain="own", steps=[2, 2]), gain=("by", real))
    functions = [
        function("Inner", "x w m", layers, ["steps", "gain"]),
        function("Outer", "x w m", [call], ["by"]),
    ]
    nodes = [
        node("Outer", "x w m", "y", domain="own", by=0.5),
        node("Outer", "x w m", "z", domain="own"),
    ]
    tensors = {"x": (1, 2, 5, 5), "w": weights(3, 2, 3, 3), "m": weights(4, 12)}
    compiling.check(model(nodes, tensors, "y z", functions=functions))
