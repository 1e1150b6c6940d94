"""One step of gradient descent, from ONNX's preview of training operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Expr, const, fma, select, unary
from rivloom.frontends.formulas import power
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.frontends.onnx.registry import operator
from rivloom.graph.ir import Value

_DOMAIN = "ai.onnx.preview.training"


def _updated(
    builder: Builder,
    rule: Callable[..., Sequence[Expr]],
    rate: Value,
    count: Value,
    tensors: Sequence[Value],
    kinds: int,
) -> list[Value]:
    """`tensors` lists all parameters, then all gradients, and so on. So do the results, which
    have no gradients. `rule` takes the rate, the count and one tensor of each kind."""
    if len(tensors) % kinds:
        raise Error(f"it needs {kinds} inputs for each tensor that it updates")
    each = len(tensors) // kinds

    def result(kind: int, group: Sequence[Value]) -> Value:
        scalars = (convert(builder, value, group[0].dtype) for value in (rate, count))
        return builder.elementwise(lambda *elements: rule(*elements)[kind], *scalars, *group)

    return [result(kind, tensors[at::each]) for kind in range(kinds - 1) for at in range(each)]


@operator("Momentum", domain=_DOMAIN)
def momentum(
    builder: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> list[Value]:
    def rule(r: Expr, t: Expr, x: Expr, gradient: Expr, velocity: Expr) -> tuple[Expr, Expr]:
        gradient = fma(x, norm_coefficient, gradient)
        velocity = fma(velocity, alpha, select(t > 0, gradient * beta, gradient))
        step = fma(velocity, alpha, gradient) if mode == "nesterov" else velocity
        return x - r * step, velocity

    return _updated(builder, rule, rate, count, tensors, 3)


@operator("Adagrad", domain=_DOMAIN)
def adagrad(
    builder: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def rule(r: Expr, t: Expr, x: Expr, gradient: Expr, squares: Expr) -> tuple[Expr, Expr]:
        gradient = fma(x, norm_coefficient, gradient)
        squares = fma(gradient, gradient, squares)
        step = gradient / (unary("sqrt", squares) + epsilon)
        return x - r / fma(t, decay_factor, 1) * step, squares

    return _updated(builder, rule, rate, count, tensors, 3)


@operator("Adam", domain=_DOMAIN)
def adam(
    builder: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def rule(r: Expr, t: Expr, x: Expr, gradient: Expr, mean: Expr, squares: Expr) -> list[Expr]:
        gradient = fma(x, norm_coefficient, gradient)
        mean = fma(mean, alpha, gradient * (1 - alpha))
        squares = fma(squares, beta, gradient * gradient * (1 - beta))
        first, second = (1 - power(const(decay, t.dtype), t) for decay in (alpha, beta))
        r = select(t > 0, r * unary("sqrt", second) / first, r)
        moved = x - r * mean / (unary("sqrt", squares) + epsilon)
        return [moved * (1 - norm_coefficient_post), mean, squares]

    return _updated(builder, rule, rate, count, tensors, 4)
