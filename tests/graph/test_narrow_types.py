"""Types that the target lacks, against ml_dtypes on every code."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.numpy_helper import to_float8e8m0

import rivloom
from rivloom.expr import var
from rivloom.expr.dtypes import F8E8M0, F32, I2, I4, U2, U4
from rivloom.expr.evaluate import evaluate
from rivloom.expr.formats import FORMATS, code_type, decode, encode, power_of_two_code
from support import onnx_models as om
from support.onnx_models import Input, node, single, weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = var("x", F32)


def every_number(dtype):
    return np.arange(1 << dtype.bits).astype(code_type(dtype).numpy).view(dtype.numpy)


def awkward_floats(dtype):
    """Every number of the type, each tie between two of them, and the neighbours of both."""
    exact = np.unique(every_number(dtype).astype(np.float64))
    ties = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.25]).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
    return np.concatenate([ties, *beside, np.float32([np.inf, -np.inf, 3e38, -0.0, 1e-45])])


def assert_same_numbers(actual, expected):
    actual, expected = (np.asarray(each).astype(np.float64) for each in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(a[expected == 0]) for a in (actual, expected)))


@pytest.mark.parametrize("dtype", [*FORMATS, F8E8M0, I2, U2, I4, U4], ids=str)
def test_every_code_decodes_to_its_number(dtype):
    numbers, code = every_number(dtype), var("code", code_type(dtype))
    assert_same_numbers(
        evaluate(decode(code, dtype), {code: numbers.view(code.dtype.numpy)}), numbers
    )


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_encoding_rounds_to_nearest_even(dtype):
    x = awkward_floats(dtype)
    x = x[~np.isnan(x)] if dtype.bits == 4 else x  # it has no NaN
    assert_same_numbers(evaluate(encode(X, dtype), {X: x}).view(dtype.numpy), x.astype(dtype.numpy))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("rounding", ["up", "down", "nearest"])
def test_a_scale_rounds_to_a_power_of_two_as_onnx_says(rounding, saturate):
    x = np.abs(awkward_floats(F8E8M0))
    actual = evaluate(power_of_two_code(X, rounding, saturate), {X: x})
    np.testing.assert_array_equal(actual, to_float8e8m0(x, saturate, rounding).view(np.uint8))


def cast_model(shape, source, to):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(to))
    return single("Cast", Input(shape, source), to=to, saturate=0, opset=25)


@pytest.mark.parametrize("target", ["spacemit-k1", "mcu-scalar"])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float4_e2m1fn", "int2", "uint4", "bfloat16"])
def test_machine_code_converts_packed_inputs_and_outputs_of_an_odd_size(name, target):
    narrow = np.dtype(getattr(ml_dtypes, name))
    x = np.arange(-17, 18, dtype=np.float32).reshape(5, 7) / (1 if "int" in name else 3)
    expected = x.astype(np.int32).astype(narrow) if "int" in name else x.astype(narrow)
    there = rivloom.compile(cast_model(x.shape, np.float32, narrow), target).run({"x0": x})
    assert there.outputs["y"].dtype == narrow
    assert_same_numbers(there.outputs["y"], expected)
    back = rivloom.compile(cast_model(x.shape, narrow, np.float32), target).run({"x0": expected})
    assert_same_numbers(back.outputs["y"], expected)


@pytest.mark.parametrize(
    ("dtype", "target"), [(ml_dtypes.bfloat16, "spacemit-k1"), (np.float16, "mcu-scalar")]
)
def test_a_layer_in_a_type_that_the_target_lacks_is_computed_in_f32(dtype, target):
    x, w = weights(5, 19).astype(dtype), weights(19, 7).astype(dtype)
    nodes = [node("MatMul", "x w", "p"), node("Relu", "p", "y")]
    model = om.model(nodes, {"x": Input(x.shape, dtype), "w": w})
    expected = np.maximum(x.astype(np.float64) @ w.astype(np.float64), 0)
    actual = rivloom.compile(model, target).run({"x": x}).outputs["y"].astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=float(ml_dtypes.finfo(dtype).eps))
