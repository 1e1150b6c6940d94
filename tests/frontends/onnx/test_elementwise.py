"""Arithmetic, logic and activations, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto

from support.importing import check, imported, run
from support.onnx_models import Input, single, weights

AWKWARD = np.float32([-100, -2.5, -1.5, -1, -0.5, -0.2, 0, 0.2, 0.5, 1, 1.5, 2.5, 3, 1e7 + 1])
INTEGERS = Input((3, 20), np.int32)


@pytest.mark.parametrize(
    "op",
    """Abs Neg Sign Reciprocal Sqrt Exp Log Erf Round Floor Ceil Relu LeakyRelu ThresholdedRelu
    Sigmoid Tanh HardSigmoid HardSwish Elu Celu Selu Gelu Softplus Mish Softsign Shrink
    Identity Dropout""".split(),  # noqa: SIM905
)
def test_unary_operators(op):
    check(single(op, (3, 50)))


@pytest.mark.parametrize("op", ["Round", "Floor", "Ceil"])
def test_rounding_is_exact_at_ties_and_for_large_numbers(op):
    (actual,) = run(imported(single(op, AWKWARD.shape)), {"x0": AWKWARD})
    np.testing.assert_array_equal(actual, getattr(np, op.lower())(AWKWARD))


def test_softplus_keeps_its_precision_far_from_zero():
    x = np.float32([-60, -20, -10, 0, 20, 200])
    (actual,) = run(imported(single("Softplus", x.shape)), {"x0": x})
    np.testing.assert_allclose(actual, np.logaddexp(0, x.astype(np.float64)), 1e-6)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LeakyRelu", {"alpha": 2.0}),
        ("LeakyRelu", {"alpha": -0.5}),
        ("Elu", {"alpha": 0.3}),
        ("Celu", {"alpha": 2.0}),
        ("Selu", {"alpha": 2.0, "gamma": 3.0}),
        ("HardSigmoid", {"alpha": 0.5, "beta": 0.6}),
        ("Gelu", {"approximate": "tanh"}),
        ("Shrink", {"bias": 0.2, "lambd": 1.0}),
        ("Clip", {"min": -0.5, "opset": 7}),
        ("Clip", {"min": -0.5, "max": 0.7, "opset": 10}),
    ],
)
def test_attributes_of_activations(op, attributes):
    check(single(op, (3, 50), **attributes))


@pytest.mark.parametrize("limits", [(), (0.0,), (None, 0.5), (-1.0, 0.5), (1.0, -1.0), ((), ())])
def test_clip_takes_either_limit_or_both(limits):
    check(single("Clip", (40,), *limits))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    "op",
    [
        "Add",
        "Sub",
        "Mul",
        "Max",
        "Min",
        "Equal",
        "Less",
        "LessOrEqual",
        "Greater",
        "GreaterOrEqual",
    ],
)
def test_binary_operators_broadcast_both_ways(op, dtype):
    check(single(op, Input((3, 1, 5), dtype), Input((4, 1), dtype)))


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min"])
@pytest.mark.parametrize("count", [1, 3])
def test_variadic_operators(op, count):
    check(single(op, *[(2, 3), weights(3), ()][:count]))


@pytest.mark.parametrize(("op", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_integer_division_follows_the_signs(op, attributes):
    check(single(op, INTEGERS, np.int32([[3], [-3], [2]]), **attributes))


@pytest.mark.parametrize("op", ["And", "Or", "Xor", "Not"])
def test_logic(op):
    operands = [Input((5, 8), bool), Input((8,), bool)][: 1 if op == "Not" else 2]
    check(single(op, *operands))
    check(single(f"Bitwise{op}", *[INTEGERS] * len(operands)))


def test_where_prelu_and_division_broadcast():
    check(single("Where", Input((4, 1), bool), (3, 1, 5), 2.0))
    check(single("PRelu", (2, 3, 4), weights(3, 1)))
    check(single("Div", 2.0, (3, 4)))


def test_infinities_and_nan_are_told_apart():
    feeds = {"x0": np.float32([1, np.inf, -np.inf, np.nan])}
    check(single("IsNaN", (4,)), feeds)
    check(single("IsInf", (4,)), feeds)
    check(single("IsInf", (4,), detect_negative=0), feeds)


@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, 3.0, -2.0, 0.5, -0.5, 1.7, 19.0, np.int64(3)])
def test_pow_with_a_constant_exponent(exponent):
    check(single("Pow", (40,), exponent))


def test_pow_handles_signs_and_zeros_at_run_time():
    bases, exponents = np.float32([[-2], [-1], [0], [1], [2.5]]), np.float32([-3, 0, 0.5, 2, 3])
    check(single("Pow", (5, 1), (5,)), {"x0": bases, "x1": exponents})
    check(single("Pow", (5, 1), (2,)), {"x0": bases, "x1": np.float32([np.inf, -np.inf])})


def test_reductions_of_large_integers_are_exact():
    check(single("ReduceMean", Input((3,), np.int32)), {"x0": np.int32([2**30] * 3)})
    check(single("ReduceL2", Input((2,), np.int64)), {"x0": np.int64([300000001, 400000001])})


def test_pow_of_integers_is_exact():
    feeds = {"x0": np.int64([3, -3, -1, -1, 0, 7]), "x1": np.int64([39, 3, 101, 100, 64, 0])}
    (actual,) = run(imported(single("Pow", *[Input((6,), np.int64)] * 2)), feeds)
    assert actual.tolist() == [3**39, -27, -1, 1, 0, 1]


@pytest.mark.parametrize("source", [np.float32, np.int64, np.uint8, bool])
@pytest.mark.parametrize("target", ["FLOAT", "FLOAT16", "DOUBLE", "INT8", "INT64", "BOOL"])
def test_cast(source, target):
    check(single("Cast", Input((30,), source), to=getattr(TensorProto, target)))
