"""f32 on a core without an FPU, against the host's own arithmetic."""

import numpy as np
import pytest

from rivloom.backend.soft_floats import on_integers
from rivloom.expr import binary, cast, rint, unary, var
from rivloom.expr.dtypes import F32, I8, I32, U8, U32
from rivloom.expr.evaluate import evaluate
from support import onnx_models as om
from support.compiling import check
from support.onnx_models import node, weights

X, Y, WHOLE = var("x", F32), var("y", F32), var("whole", I32)
COUNT = 20_000


def awkward(random):
    """Subnormals, short fractions that make ties, close exponents, and the special values."""
    bits = random.integers(0, 1 << 32, COUNT, dtype=np.uint32)
    kinds = [bits, bits & 0x807FFFFF, bits & 0xFFF00001, bits & 0x83FFFFFF | 0x3C000000]
    special = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, 2**31, -(2**31), 2**32, 0.5, 2.5])
    kinds += [bits & 0x8FF80000 | 0x40000000, random.choice(special, COUNT).view(np.uint32)]
    return np.choose(random.integers(len(kinds), size=COUNT), kinds).view(np.float32)


@pytest.mark.parametrize(
    "value",
    [
        *(binary(op, X, Y) for op in ("add", "sub", "mul", "div", "lt", "le", "eq", "ne")),
        *(binary(op, X, Y) for op in ("min", "max", "copysign")),
        *(unary(op, X) for op in ("sqrt", "neg", "abs")),
        *(cast(cast(WHOLE, dtype), F32) for dtype in (I32, U32)),
        *(convert(X, dtype) for convert in (cast, rint) for dtype in (I32, U32, I8, U8)),
    ],
    ids=str,
)
def test_each_operation_gives_the_hosts_bits(value):
    random = np.random.default_rng(0)
    x, y = awkward(random), awkward(random)
    y[::7] = -(x[::7].view(np.int32) + np.int32(2)).view(np.float32)  # sums that nearly cancel
    given = {X: x, Y: y, WHOLE: x.view(np.int32) >> random.integers(32, size=COUNT, dtype=np.int32)}
    expected = evaluate(value, given)
    bits = {on_integers(X): x.view(np.int32), on_integers(Y): y.view(np.int32)}
    actual = evaluate(on_integers(value), given | bits).view(expected.dtype)
    np.testing.assert_array_equal(actual, expected)
    if value.op not in ("min", "max"):  # NumPy leaves the order of the two zeros open
        np.testing.assert_array_equal(*(np.signbit(a[expected == 0]) for a in (actual, expected)))


@pytest.mark.parametrize("march", ["rv32imac", "rv64im"])
def test_a_float_model_runs_without_a_float_instruction(march):
    nodes = [
        node("Conv", "x w b", "c", pads=[1, 1, 1, 1]),
        node("Relu", "c", "r"),
        node("GlobalAveragePool", "r", "p"),
        node("Softmax", "p", "y", axis=1),
    ]
    tensors = {"x": (1, 2, 5, 4), "w": weights(9, 2, 3, 3), "b": weights(9)}
    program = check(om.model(nodes, tensors), march=march)
    assert not [mnemonic for mnemonic in program.report["mnemonics"] if mnemonic[0] in "fv"]
