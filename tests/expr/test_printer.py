"""Printed expressions read as Python, and mean what Python makes of them."""

import operator
import random

import pytest

from rivloom.expr import cast, const, fma, format_expr, load, var
from rivloom.expr.dtypes import F32, I64
from rivloom.expr.evaluate import evaluate

A, B = var("a", interval=(0, 99)), var("b", interval=(1, 99))
X = var("x", F32)


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (A * 4 + B - 1, "4*a + b - 1"),
        (7 - A, "7 - a"),
        ((A + 1) // B, "(a + 1) // b"),
        (X - (X - 0.1), "x - (x - 0.1)"),
        (fma(X, 2, cast(A, F32)), "fma(x, 2.0, f32(a))"),
        (load(0, F32, A, 2) < X, "in0[a, 2] < x"),
    ],
)
def test_text(expression, text):
    assert format_expr(expression) == text


@pytest.mark.parametrize("indices", [False, True])
def test_python_reads_the_same_value_back(indices):
    rng = random.Random(0)
    a, b = (A, B) if indices else (var("a", I64), var("b", I64))
    operators = [operator.add, operator.sub, operator.mul]
    if indices:
        operators += [lambda p, _: p // 3, lambda p, _: p % b, lambda p, _: p // (b * b)]
    else:
        operators += [operator.and_, operator.or_, operator.xor, lambda p, _: p >> 1]
    for _ in range(300):
        parts = [a, b, const(-3, a.dtype)]
        for _ in range(5):
            parts.append(rng.choice(operators)(parts[-1], rng.choice(parts[:4])))
        for expression in (parts[-1], parts[-1] - parts[-2] * 2, -parts[-1]):
            text = format_expr(expression)
            assert eval(text, {"a": 7, "b": 2}) == evaluate(expression, {a: 7, b: 2}), text


def test_shared_parts_keep_the_text_short():
    expression = X
    for _ in range(40):
        expression = expression * expression + 1
    assert len(format_expr(expression)) < 2000
