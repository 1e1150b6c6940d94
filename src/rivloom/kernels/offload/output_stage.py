"""Recognises the part of an epilogue that an accelerator's output stage computes, bit for bit.

It takes apart the expressions that `quant/` writes. Whatever depends only on constants and on the
column counts as a parameter, and is worked out at compile time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import frexp
from typing import NamedTuple

from rivloom.expr import DType, Expr, const
from rivloom.expr.build import COMMUTATIVE
from rivloom.expr.dtypes import F32, I8, I32, U8
from rivloom.isa.npu_modes import Scaling

ZERO = const(0, I32)


class Centred(NamedTuple):
    """Elements in memory, less their zero point."""

    element: Expr
    zero: int = 0


@dataclass(frozen=True)
class OutputStage:
    source: Expr
    """What it takes for the sums."""
    dtype: DType
    bias: Expr = ZERO
    scaling: Scaling = Scaling.NONE
    factors: tuple[Expr, ...] = ()
    """The parameters of its scaling, in the order that `docs/npu.md` gives."""
    zero: int = 0
    limits: tuple[int, int] = (0, 0)
    residual: Centred | None = None
    residual_scale: float = 1.0

    @property
    def parameters(self) -> tuple[Expr, ...]:
        return () if self.bias is ZERO and not self.factors else (self.bias, *self.factors)


def centred_bytes(value: Expr) -> Centred | None:
    """None unless the value is a byte from memory, perhaps widened and less a constant."""
    zero = 0
    if value.op == "sub" and value.args[1].op == "const" and value.dtype.bits > 8:
        value, zero = value.args[0], value.args[1].value
    while value.op == "cast" and value.dtype.is_integer and value.dtype.bits > 8:
        value = value.args[0]
    is_byte = value.op == "load" and value.dtype in (I8, U8)
    return Centred(value, zero) if is_byte and value.dtype.wrap(zero) == zero else None


@dataclass(frozen=True)
class Matcher:
    is_parameter: Callable[[Expr], bool]

    def stage(self, value: Expr) -> OutputStage | None:
        if value.dtype is F32:
            return self._in_floats(value)
        if value.dtype is I32:
            return self._in_integers(value)
        return self._in_bytes(value) if value.dtype in (I8, U8) else None

    def _split(self, value: Expr, op: str, neutral: float) -> tuple[Expr, Expr]:
        """`value` as something combined with a parameter, which may have been folded away."""
        if value.op == op:
            for rest, parameter in (value.args, value.args[::-1])[: 1 + (op in COMMUTATIVE)]:
                if self.is_parameter(parameter):
                    return rest, parameter
        return value, const(neutral, value.dtype)

    def _in_bytes(self, value: Expr) -> OutputStage | None:
        dtype = value.dtype
        if value.op != "cast" or value.args[0].dtype is not I32:
            source, (low, high) = _clamped(value, dtype.limits)
            return OutputStage(source, dtype, limits=(int(low), int(high)))
        steps, (low, high) = _clamped(value.args[0], I32.limits)
        zero = 0
        if steps.op == "add" and steps.args[1].op == "const":
            steps, zero = steps.args[0], steps.args[1].value
        if steps.op == "rint" and (low, high) == I32.limits:
            real, (low, high) = _clamped(steps.args[0], I32.limits)
            stage, low, high = self._in_floats(real), low + zero, high + zero
        else:
            stage = self._in_integers(steps)
        if not dtype.limits[0] <= low <= high <= dtype.limits[1] or low % 1 or high % 1:
            return None
        return stage and replace(stage, dtype=dtype, zero=zero, limits=(int(low), int(high)))

    def _in_floats(self, value: Expr) -> OutputStage | None:
        if value.dtype is not F32:
            return None
        for product, residual, scale in _ways_to_add(value):
            if (stage := self._scaled(product)) is not None:
                return replace(stage, residual=residual, residual_scale=scale)
        return self._scaled(value)

    def _scaled(self, value: Expr) -> OutputStage | None:
        exact = 1.0  # a power of two can join the scale, and change no rounding
        while value.op in ("mul", "div") and _is_power_of_two(value.args[1]):
            exact *= value.args[1].value ** (1 if value.op == "mul" else -1)
            value = value.args[0]
        converted, scale = self._split(value, "mul", 1)
        is_stored = converted.op == "load"
        if not is_stored and (converted.op != "cast" or converted.args[0].dtype is not I32):
            return None
        if exact != 1:
            scale = const(scale.value * exact, F32) if scale.op == "const" else scale * exact
        if is_stored:
            return OutputStage(converted, F32, ZERO, Scaling.FLOAT, (scale,))
        return self._biased(converted.args[0], F32, Scaling.FLOAT, (scale,))

    def _in_integers(self, value: Expr) -> OutputStage:
        stage = self._rounding_twice(value) or self._rounding_once(value)
        return stage or self._biased(value, I32, Scaling.NONE, ())

    def _rounding_twice(self, value: Expr) -> OutputStage | None:
        moved, down = self._split(value, "shr", 0)
        doubled, halves = self._split(moved, "add", 0)
        tie = ZERO
        if doubled.op == "add":
            doubled, correction = doubled.args
            sign, tie = self._split(correction, "and", -1)
            if sign is not doubled >> 31:
                return None
        if (product := self._upper_half(doubled)) is None:
            return None
        return self._biased(product[0], I32, Scaling.TWICE, (*product[1:], down, halves, tie))

    def _rounding_once(self, value: Expr) -> OutputStage | None:
        if value.op != "sub" or value.args[0].op != "xor" or value.args[1].op != "shr":
            return None
        nearest, sums = value.args[0].args[0], value.args[1].args[0]
        halves = self._split(self._split(nearest, "shr", 0)[0], "add", 0)[0]
        upper, down = self._split(halves, "shr", 0)
        if (product := self._upper_half(upper)) is None:
            return None
        magnitude, limit = self._split(product[0], "min", I32.limits[1])
        sign = sums >> 31
        if magnitude is not (sums ^ sign) - sign or value is not ((halves + 1 >> 1) ^ sign) - sign:
            return None
        return self._biased(sums, I32, Scaling.ONCE, (*product[1:], down, limit))

    def _upper_half(self, value: Expr) -> tuple[Expr, Expr, Expr] | None:
        """`x`, `by` and `up` of `mulh(x << up, by)`."""
        raised, by = self._split(value, "mulh", 0)
        x, up = self._split(raised, "shl", 0)
        return None if raised is value else (x, by, up)

    def _biased(
        self, sums: Expr, dtype: DType, scaling: Scaling, factors: tuple[Expr, ...]
    ) -> OutputStage:
        bias = ZERO
        while sums.op in ("add", "sub"):
            rest, term = self._split(sums, sums.op, 0)
            if rest is sums:
                break
            sums, bias = rest, bias + term if sums.op == "add" else bias - term
        is_widened = sums.op == "cast" and sums.args[0].dtype in (I8, U8)
        return OutputStage(sums.args[0] if is_widened else sums, dtype, bias, scaling, factors)


def _clamped(value: Expr, limits: tuple[float, float]) -> tuple[Expr, tuple[float, float]]:
    """What is held between two constants, and those."""
    low, high = limits
    if value.op == "min" and value.args[1].op == "const":
        value, high = value.args[0], value.args[1].value
    if value.op == "max" and value.args[1].op == "const":
        value, low = value.args[0], value.args[1].value
    return value, (low, high)


def _is_power_of_two(value: Expr) -> bool:
    return value.op == "const" and frexp(value.value)[0] == 0.5 and 2**-16 <= value.value <= 2**16


def _ways_to_add(value: Expr) -> list[tuple[Expr, Centred, float]]:
    """`value` as something plus a residual, with the residual's scale."""
    if value.op == "add":
        pairs = value.args, value.args[::-1]
        return [(rest, Centred(added), 1.0) for rest, added in pairs if added.op == "load"]
    if value.op == "fma" and value.args[0].op in ("cast", "load") and value.args[1].op == "const":
        added = value.args[0]
        residual = Centred(added) if added.op == "load" else centred_bytes(added.args[0])
        return [(value.args[2], residual, value.args[1].value)] if residual else []
    return []


def as_addends(sums: Expr, matcher: Matcher) -> list[tuple[Expr, float]] | None:
    """Signed bytes that are added up, each with a scale that it is first rounded through."""
    if sums.op == "add" and sums.dtype is I32:
        left, right = (as_addends(each, matcher) for each in sums.args)
        return left and right and left + right
    if sums.dtype is I32 and sums.op == "cast":
        sums = sums.args[0]
    if sums.dtype is not I8 or (stage := matcher.stage(sums)) is None:
        return None
    source, scale = stage.source, one_scale_of(stage)
    is_plain = source.op == "load" and source.dtype is I8 and stage.bias is ZERO
    return [(source, scale)] if is_plain and scale and stage.limits == I8.limits else None


def one_scale_of(stage: OutputStage) -> float | None:
    """None unless it gives signed bytes about zero, by one scale and at most a ReLU."""
    if stage.dtype is not I8 or stage.zero or stage.residual:
        return None
    if stage.limits not in (I8.limits, (0, I8.limits[1])):
        return None
    if stage.scaling is Scaling.FLOAT and stage.factors[0].op == "const":
        return float(stage.factors[0].value)
    return 1.0 if stage.scaling is Scaling.NONE else None
