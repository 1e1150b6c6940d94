"""The expansions of the elementary functions, against float64."""

import math

import numpy as np
import pytest

from rivloom.expr import unary, var, walk
from rivloom.expr.dtypes import BF16, F16, F32, F64
from rivloom.expr.evaluate import evaluate
from rivloom.expr.math import FUNCTIONS, expand_functions

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    **{name: getattr(np, name) for name in ("expm1", "log1p", "sin", "cos", "tan", "sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"a{name}h": getattr(np, f"arc{name}h") for name in ("sin", "cos", "tan")},
}
GELUS = {
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
RELATIVE = [name for name in FUNCTIONS if name not in GELUS]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def expanded(name, values, dtype=F32):
    x = var("x", dtype)
    return evaluate(expand_functions(unary(name, x)), {x: values})


def samples():
    """Floats of every magnitude, more of ordinary size, and all those around the range's ends."""
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 1 << 32, 200_000, np.uint32).view(np.float32)
    ordinary = [rng.uniform(-bound, bound, 100_000).astype(np.float32) for bound in (1, 5, 100)]
    edges = np.float32([128 * math.log(2), -126 * math.log(2), 2.0**-126, 1, 4, 10])
    around = edges.view(np.int32)[:, None] + np.arange(-500, 500, dtype=np.int32)
    return np.concatenate([anywhere, *ordinary, around.ravel().view(np.float32)])


@pytest.mark.parametrize("name", RELATIVE)
def test_an_expansion_is_within_four_ulp(name):
    x = samples()
    exact = EXACT[name](x.astype(np.float64))
    rounded, actual = exact.astype(np.float32), expanded(name, x)
    finite = np.isfinite(rounded)
    normal = finite & (np.abs(rounded) >= 2.0**-126)
    assert (np.abs(actual - exact) / np.spacing(np.abs(rounded)))[normal].max() <= 4
    assert (np.abs(actual - exact)[finite & ~normal] <= 2.0**-126).all()
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])


@pytest.mark.parametrize("name", RELATIVE)
def test_zeros_infinities_and_nan_give_exact_results(name):
    x = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan])
    exact, actual = EXACT[name](x.astype(np.float64)).astype(np.float32), expanded(name, x)
    np.testing.assert_array_equal(actual, exact)
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid"])
def test_a_bounded_function_never_passes_one(name):
    assert np.nanmax(np.abs(expanded(name, samples()))) == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reference_is_the_function_itself(name):
    x, values = var("x", F64), np.linspace(0.01, 6, 50)
    exact = (EXACT | GELUS)[name](values)
    np.testing.assert_allclose(evaluate(unary(name, x), {x: values}), exact, 1e-14)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("name", GELUS)
def test_gelu_is_within_four_ulp_of_its_argument(name, dtype):
    x = np.concatenate([samples()[::4], [0, np.inf, -np.inf, np.nan]]).astype(dtype.numpy)
    exact, actual = GELUS[name](x.astype(np.float64)), expanded(name, x, dtype)
    finite = np.isfinite(exact)
    assert (np.abs(actual - exact) / np.spacing(np.abs(x)))[finite].max() <= 4
    np.testing.assert_array_equal(actual[~finite], exact[~finite])


@pytest.mark.parametrize("name", GELUS)
def test_gelu_errs_less_than_its_parts_and_vanishes_on_the_left(name):
    x, values = var("x", F32), np.linspace(-8, 8, 100_001, dtype=np.float32)
    curve = unary("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    parts = x * 0.5 * ((unary("erf", x / math.sqrt(2)) if name == "gelu" else curve) + 1)
    exact = GELUS[name](values.astype(np.float64))
    by_parts = evaluate(parts, {x: values})  # with a correctly rounded erf or tanh
    assert np.abs(expanded(name, values) - exact).max() <= np.abs(by_parts - exact).max()
    assert np.abs(expanded(name, np.float32([-9, -1e3, -3e38]))).max() < 1e-15


@pytest.mark.parametrize(("dtype", "epsilon"), [(F16, 2.0**-10), (BF16, 2.0**-7)])
def test_narrow_floats_keep_their_type(dtype, epsilon):
    x = np.linspace(-8, 8, 999).astype(dtype.numpy)
    actual = expanded("exp", x, dtype)
    assert actual.dtype == dtype.numpy
    np.testing.assert_allclose(actual.astype(np.float64), np.exp(x.astype(np.float64)), epsilon)


def test_nested_functions_all_expand():
    x = var("x", F32)
    result = expand_functions(unary("tanh", unary("log", unary("exp", x) + 1)))
    assert not {found.op for found in walk(result)} & {*FUNCTIONS, "div"}
    assert evaluate(result, {x: np.float32(0)}) == pytest.approx(0.6)


@pytest.mark.parametrize("name", RELATIVE)
def test_double_precision_is_within_four_ulp(name):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 1 << 64, 10_000, np.uint64).view(np.float64)
    ordinary = [rng.uniform(-bound, bound, 10_000) for bound in (1, 5, 750)]
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 709.7, 710.4, 5e-324]
    x = np.concatenate([anywhere, *ordinary, special, np.arange(1000) * math.pi / 2])
    exact = EXACT[name](x.astype(np.longdouble))
    rounded, actual = exact.astype(np.float64), expanded(name, x, F64)
    finite = np.isfinite(rounded)
    assert (np.abs(actual - exact) / np.spacing(np.abs(rounded)))[finite].max() <= 4
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])


def test_the_sine_is_accurate_beside_its_zeros():
    x = np.float32(np.arange(1, 200_000) * math.pi)
    np.testing.assert_allclose(expanded("sin", x), np.sin(x.astype(np.float64)), 2.0**-22)
