"""The norms, whole and as exporters spell them, become one kernel each."""

import pytest

from rivloom import Range
from support import onnx_models as om
from support.compiling import check, layers
from support.onnx_models import node, single, weights

TENSORS = {"x": (3, "n", 45), "gain": weights(45), "bias": weights(45, seed=1), "last": [-1]}
TENSORS |= {"two": 2.0, "epsilon": 1e-5}
SIZES = {"dims": {"n": Range(1, 9)}, "sizes": [{"n": 1}, {"n": 7}]}


def spread_of(x):
    return [
        node("Pow", f"{x} two", "squares"),
        node("ReduceMean", "squares last", "variance"),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "spread"),
    ]


LAYER_NORM = [
    node("ReduceMean", "x last", "mean"),
    node("Sub", "x mean", "centred"),
    *spread_of("centred"),
    node("Div", "centred spread", "standard"),
    node("Mul", "standard gain", "scaled"),
    node("Add", "scaled bias", "y"),
]
RMS_NORM = [
    *spread_of("x"),
    node("Reciprocal", "spread", "inverse"),
    node("Mul", "x inverse", "standard"),
    node("Mul", "gain standard", "y"),
]


@pytest.mark.parametrize("target", ["spacemit-k1", "asic61", "mcu-scalar"])
@pytest.mark.parametrize(("kind", "nodes"), [("layer_norm", LAYER_NORM), ("rms_norm", RMS_NORM)])
def test_a_norm_is_recovered_from_its_parts(kind, nodes, target):
    assert layers(check(om.model(nodes, TENSORS), target=target, **SIZES)) == [kind]


def test_the_operator_itself_is_one_kernel_too():
    model = single("LayerNormalization", (5, 70), weights(70), weights(70, seed=1))
    assert layers(check(model)) == ["layer_norm"]


def test_a_residual_stays_with_the_product_before_the_norm():
    nodes = [node("MatMul", "input w", "product"), node("Add", "product input", "x"), *LAYER_NORM]
    tensors = {k: v for k, v in TENSORS.items() if k != "x"} | {
        "input": (6, 45),
        "w": weights(45, 45),
    }
    program = check(om.model(nodes, tensors))
    assert layers(program) == ["matmul", "layer_norm"]
    assert layers(program, "nodes")[0] == ["product", "x"]


@pytest.mark.parametrize("exposed", ["mean", "centred", "spread"])
def test_a_part_that_is_used_elsewhere_is_still_computed(exposed):
    check(om.model(LAYER_NORM, TENSORS, f"y {exposed}"), **SIZES)
