"""A real tensor as integers with a scale and a zero point, and what can be told from those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rivloom.expr import Expr
from rivloom.expr.dtypes import I32
from rivloom.graph.ir import Value
from rivloom.quant.fixed_point import LARGEST


@dataclass(frozen=True)
class Scaled:
    """The real tensor `(stored - zero_point) * scale`. The last two broadcast to the first."""

    stored: Value
    scale: Value
    zero_point: Value
    bound: int
    """On the magnitude of `stored - zero_point`."""
    limits: tuple[float, float] = (-np.inf, np.inf)
    """What the real values have since been clamped to."""

    @property
    def is_narrow(self) -> bool:
        return self.stored.dtype.bits <= 8 and self.is_plain

    @property
    def is_plain(self) -> bool:
        return self.limits == (-np.inf, np.inf)

    def is_steady(self, axes: Sequence[int]) -> bool:
        """Whether the scale stays the same along them."""
        shape = (1,) * (self.stored.rank - self.scale.rank) + self.scale.shape
        return all(shape[axis] == 1 for axis in axes)

    @property
    def uniform(self) -> tuple[float, int] | None:
        """The scale and zero point, if they are two constants and order is preserved."""
        scale, zero = self.scale.data, self.zero_point.data
        if scale is None or zero is None or scale.ndim or zero.ndim or not 0 < scale < np.inf:
            return None
        return float(scale), int(zero)


def stored_limits(limits: tuple[float, float], step: float, zero_point: Value) -> tuple[int, int]:
    assert zero_point.data is not None
    ends = np.rint(np.array(limits, np.float32) / step) + int(zero_point.data)
    low, high = np.clip(ends, *zero_point.dtype.limits)
    return int(low), int(high)


def spread_of(x: Value) -> int:
    low, high = x.dtype.limits
    return min(high - low, LARGEST)


def alike(a: Scaled, b: Scaled) -> bool:
    same_type = a.zero_point.dtype is b.zero_point.dtype and a.limits == b.limits
    return same_type and a.uniform is not None and a.uniform == b.uniform


def is_bias_of(bias: Scaled, sums: Scaled) -> bool:
    """Whether both count in the same steps from zero, to within the rounding of an f32."""
    ours, theirs = bias.scale.data, sums.scale.data
    if ours is None or theirs is None or not bias.stored.dtype is sums.stored.dtype is I32:
        return False
    zeros = (x.zero_point.data for x in (bias, sums))
    from_zero = all(zero is not None and not zero.any() for zero in zeros)
    return from_zero and np.allclose(ours, theirs, rtol=2**-22, atol=0)


def clamp_limits(element: Expr, x: Expr, known: tuple[float, float]) -> tuple[float, float] | None:
    """The limits, if `element` is nothing but minima and maxima of `x` with constants."""
    if element is x:
        return known
    if element.op not in ("min", "max") or element.args[1].op != "const":
        return None
    inner, limit = clamp_limits(element.args[0], x, known), element.args[1].value
    if inner is None or np.isnan(limit):
        return None
    choose = min if element.op == "min" else max
    return choose(inner[0], limit), choose(inner[1], limit)
