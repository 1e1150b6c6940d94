"""Attention as exporters spell it: recovered, computed a block at a time, held to onnxruntime."""

import numpy as np
import pytest

import rivloom
from support import onnx_models as om
from support.compiling import check, layers
from support.onnx_models import node, weights


def heads_of(name, order):
    return [
        node("Reshape", f"{name} split", f"{name}4"),
        node("Transpose", f"{name}4", f"{name}h", perm=order),
    ]


def attention(between, tensors, tokens=13, heads=2, size=8, outputs="y"):
    """`between` leads from the scores `s` to the weights `p`."""
    nodes = [
        *heads_of("q", [0, 2, 1, 3]),
        *heads_of("k", [0, 2, 3, 1]),
        *heads_of("v", [0, 2, 1, 3]),
        node("MatMul", "qh kh", "s"),
        *between,
        node("MatMul", "p vh", "c"),
        node("Transpose", "c", "ct", perm=[0, 2, 1, 3]),
        node("Reshape", "ct joined", "o"),
        node("MatMul", "o w", "y"),
    ]
    shapes = {"split": [0, 0, heads, size], "joined": [0, 0, heads * size]}
    inputs = dict.fromkeys("qkv", (2, tokens, heads * size))
    return om.model(nodes, inputs | shapes | tensors | {"w": weights(heads * size, 8)}, outputs)


SOFTMAX = node("Softmax", "s", "p")
CAUSAL = np.tril(np.ones((13, 13), bool))
SPELLINGS = {
    "bare": ([SOFTMAX], {}),
    "divided, with a mask added": (
        [node("Div", "s root", "a"), node("Add", "a mask", "b"), node("Softmax", "b", "p")],
        {"root": 8**0.5, "mask": (2, 1, 1, 13)},
    ),
    "causal, with empty rows set to zero": (
        [
            node("Where", "keep s never", "a"),
            node("Softmax", "a", "b"),
            node("IsNaN", "b", "empty"),
            node("Where", "empty zero b", "p"),
        ],
        {"keep": np.tril(CAUSAL, -1), "never": -np.inf, "zero": 0.0},
    ),
    "with the heads in the batch": (
        [node("Reshape", "s flat", "a"), node("Softmax", "a", "b"), node("Reshape", "b back", "p")],
        {"flat": [4, 13, 13], "back": [2, 2, 13, 13]},
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_one_kernel_and_no_head_is_copied(spelling):
    program = check(attention(*SPELLINGS[spelling]))
    assert layers(program)[:2] == ["attention", "matmul"]
    assert layers(program, "macs")[0] == 2 * (2 * 2 * 13 * 13 * 8)


@pytest.mark.parametrize("target", ["asic61", "mcu-scalar"])
def test_attention_runs_without_caches_and_without_vectors(target):
    program = check(attention(*SPELLINGS["divided, with a mask added"], size=8), target=target)
    assert "attention" in layers(program)


def test_the_scores_of_a_long_sequence_are_never_whole():
    tokens = 331
    program = check(attention([SOFTMAX], {}, tokens=tokens, heads=1))
    assert program.report["arena_bytes"] < tokens * tokens * 4 / 2


def test_attention_serves_a_range_of_lengths():
    model, dims = attention([SOFTMAX], {}, tokens="n"), {"n": rivloom.Range(1, 300)}
    program = check(model, dims=dims, sizes=[{"n": 1}, {"n": 37}, {"n": 211}])
    assert "attention" in layers(program)


def test_the_attention_operator_is_recovered_as_well():
    model = om.single("Attention", *[(1, 2, 9, 8)] * 3, opset=23, is_causal=1)
    assert "attention" in layers(check(model))


NEAR_MISSES = {
    "the weights are wanted too": attention([SOFTMAX], {}, outputs="y p"),
    "the softmax is of columns": attention([node("Softmax", "s", "p", axis=2)], {}),
    "the scores are read after it": attention(
        [node("Softmax", "s", "a"), node("Mul", "a s", "p")], {}
    ),
    "the weights are transposed": attention(
        [node("Softmax", "s", "a"), node("Transpose", "a", "p", perm=[0, 1, 3, 2])], {}
    ),
    "the heads change places": attention(
        [node("Softmax", "s", "a"), node("Transpose", "a", "p", perm=[1, 0, 2, 3])], {}
    ),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_what_only_resembles_attention_keeps_its_meaning(case):
    assert "attention" not in layers(check(NEAR_MISSES[case]))


def test_a_scale_after_the_split_joins_the_projection():
    nodes = [
        node("MatMul", "x w", "q"),
        *heads_of("q", [0, 2, 1, 3]),
        node("Mul", "qh scale", "a"),
        node("MatMul", "a k", "y"),
    ]
    tensors = {"x": (1, 5, 16), "w": weights(16, 16), "split": [0, 0, 2, 8], "scale": 0.3}
    assert layers(check(om.model(nodes, tensors | {"k": (1, 2, 8, 7)}))) == ["matmul", "matmul"]


def test_a_quotient_in_a_mask_stays_exact():
    """In f32, 41 times the reciprocal of 41 is less than 1."""
    between = [
        node("Div", "position length", "ratio"),
        node("Floor", "ratio", "chunk"),
        node("Add", "s chunk", "a"),
        node("Softmax", "a", "p"),
    ]
    model = attention(between, {"position": (2, 2, 13, 13), "length": 41.0})
    positions = np.resize(np.float32([0, 41, 82]), (2, 2, 13, 13))
    assert "attention" in layers(check(model, inputs={"position": positions}))
