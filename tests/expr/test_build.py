"""Constant folding and evaluation, against Python's integers and the documented rules."""

import math
import operator
import random

import numpy as np
import pytest

from rivloom.errors import MalformedError
from rivloom.expr import binary, bitcast, cast, const, minimum, rint, select, var
from rivloom.expr.dtypes import F32, I8, I32, I64, U8, U32, U64
from rivloom.expr.evaluate import evaluate


def exact(op, a, b, dtype):
    """The result in unbounded integers, then wrapped."""
    if op in ("shl", "shr"):
        result = a << b % dtype.bits if op == "shl" else a >> b % dtype.bits
    elif op in ("div", "rem"):
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1
        result = quotient if op == "div" else a - quotient * b
    else:
        result = ({"min": min, "max": max}.get(op) or getattr(operator, f"__{op}__"))(a, b)
    bits = (result % (1 << dtype.bits)).to_bytes(dtype.bits // 8)
    return int.from_bytes(bits, signed=dtype.is_signed)


@pytest.mark.parametrize("dtype", [I8, U8, I32, U32, I64, U64])
@pytest.mark.parametrize(
    "op", ["add", "sub", "mul", "div", "rem", "and", "or", "xor", "shl", "shr", "min", "max", "lt"]
)
def test_integer_results_are_the_same_folded_or_not(op, dtype):
    rng, (low, high) = random.Random(0), dtype.limits
    numbers = [low, high, 0, 1, max(low, -1), *(rng.randint(low, high) for _ in range(3))]
    x, y = var("x", dtype), var("y", dtype)
    for a in numbers:
        for b in numbers:
            known = {x: np.array(a, dtype.numpy), y: np.array(b, dtype.numpy)}
            for operands in [(x, y), (x, b), (a, y), (const(a, dtype), b)]:
                assert evaluate(binary(op, *operands), known).item() == exact(op, a, b, dtype)


def test_floats_saturate_on_the_way_to_integers():
    x = var("x", F32)
    known = {x: np.float32([-1.5, 2.5, 3.5, 1e9, -math.inf, math.nan])}
    assert evaluate(cast(x, I8), known).tolist() == [-1, 2, 3, 127, -128, 127]
    assert evaluate(rint(x, U8), known).tolist() == [0, 2, 4, 255, 0, 255]


def test_floats_keep_signed_zeros_and_minimum_prefers_a_number():
    x = var("x", F32)
    assert const(0.0, F32) is not const(-0.0, F32)
    assert not np.signbit(evaluate(x + 0.0, {x: np.float32(-0.0)}))
    assert evaluate(minimum(x, 2), {x: np.float32(math.nan)}) == 2
    assert evaluate(~(x < 2), {x: np.float32(math.nan)})
    assert bitcast(const(-2.0, F32), U32).value == 0xC0000000


def test_types_are_checked():
    with pytest.raises(MalformedError, match="different types"):
        binary("add", var("x", F32), var("y", I32))
    with pytest.raises(MalformedError, match="must be a bool"):
        select(var("y", I32), 1, 2)
    with pytest.raises(MalformedError, match="differ in width"):
        bitcast(var("x", F32), I64)
