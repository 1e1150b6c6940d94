"""The remainder of a division, of integers and of floats."""

from __future__ import annotations

import math

from rivloom.expr import Expr, binary, const, equal, fma, select, unary
from rivloom.expr.dtypes import I32
from rivloom.expr.series import EXPONENT_BIAS
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.formulas import floored, round_to_even
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.registry import operator
from rivloom.graph.ir import Value

_MOST_ROUNDS = 64
"""Two f64 are at most 2,098 binades apart, and a round closes 52 of those."""


@operator("Mod")
def mod(builder: Builder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    dtype, a, b = a.dtype, widened(builder, a), widened(builder, b)
    if dtype.is_float:
        rest = _float_remainder(builder, a, b)
    else:
        rest = builder.elementwise(lambda x, y: binary("rem", x, y), a, b)
    return convert(builder, rest if fmod else builder.elementwise(floored, rest, b), dtype)


def _float_remainder(builder: Builder, a: Value, b: Value) -> Value:
    """Exact, with the dividend's sign. A second round is needed only where the quotient has more
    bits than a float holds."""
    if a.data is not None and b.data is not None:
        return builder.elementwise(
            lambda x, y: select(equal(y, 0), math.nan, binary("rem", x, y)), a, b
        )
    size = builder.elementwise(lambda y: unary("abs", y), b)
    start = builder.elementwise(
        lambda x, y: select((unary("abs", x) < math.inf) & (y > 0), unary("abs", x), math.nan),
        a,
        size,
    )
    loop = CountedLoop(
        builder, builder.scalar(_MOST_ROUNDS, I32), _is_unfinished(builder, start, size)
    )
    rest = loop.body.elementwise(_reduced, loop.carry(start), size)
    _, rest = loop.finish([rest], _is_unfinished(loop.body, rest, size))
    return builder.elementwise(
        lambda r, y, x: binary("copysign", select(r < 0, r + y, r), x), rest, size, a
    )


def _is_unfinished(builder: Builder, rest: Value, divisor: Value) -> Value:
    large = builder.elementwise(lambda r, y: unary("abs", r) >= y, rest, divisor)
    return builder.reshape(builder.reduce("or", large, range(large.rank)), ())


def _reduced(rest: Expr, divisor: Expr) -> Expr:
    """`rest` less a multiple of the divisor. The fused subtraction leaves nothing to round."""
    size, step = unary("abs", rest), divisor
    scale = const(2.0 ** (EXPONENT_BIAS[rest.dtype] * 4 // 5), rest.dtype)
    for _ in range(2):  # which keeps the quotient of any two floats finite
        step = select(step * scale < size, step * scale, step)
    return select(size >= divisor, fma(-round_to_even(rest / step), step, rest), rest)
