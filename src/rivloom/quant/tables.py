"""Functions of quantized tensors as tables that are computed at compile time.

An 8-bit tensor has an entry for each value. A 16-bit one interpolates between fewer, and each
entry is moved so that its chord errs equally to both sides. All of it rounds as TFLite does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rivloom.expr import Array, DType, Expr, cast, minimum, select
from rivloom.expr.dtypes import I16, I32
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Value

Curve = Callable[[Array], Array]

_CHORDS, _CHORD_BITS = 512, 7


def away_from_zero(x: Array) -> Array:
    """The nearest whole numbers, in the same type."""
    return np.asarray(np.trunc(x.astype(np.float64) + np.copysign(0.5, x)), x.dtype)


def tabulated(builder: GraphBuilder, function: Callable[[Value], Value], x: Value) -> Value:
    """`function` of an 8-bit tensor, looked up among its results for all 256 values."""
    return entries_at(builder, function(every_byte(x.dtype)), x)


def every_byte(dtype: DType) -> Value:
    return constant(np.arange(256).astype(dtype.numpy))


def entries_at(builder: GraphBuilder, results: Value, x: Value) -> Value:
    """What an 8-bit tensor selects from `results`, which are in the order of `every_byte`."""
    # A negative index counts from the end, which is where its byte's entry is.
    return builder.apply(ops.Gather(0), results, x)


def chords(curve: Curve, scale: np.floating[Any], zero_point: int, result_scale: float) -> Array:
    """The ends of the chords of `curve`, as steps of an i16. It computes in the type of `scale`."""
    real, (low, high) = type(scale), I16.limits
    first, last = scale * real(low - zero_point), scale * real(high - zero_point)
    width = (last - first) / _CHORDS
    steps_per_unit = 65536 / (real(result_scale) * high - real(result_scale) * low)
    places = first + np.arange(_CHORDS + 1).astype(real) * width
    ends = curve(places) * steps_per_unit
    starts = away_from_zero(ends[:-1])
    middles = away_from_zero(curve(places[:-1] + width / 2) * steps_per_unit)
    errors = away_from_zero((ends[1:] + starts) / 2) - middles
    final = away_from_zero(curve(np.array([last])) * steps_per_unit)
    entries = np.append(starts - away_from_zero(errors / 2), final)
    return np.asarray(np.clip(np.nan_to_num(entries, nan=high), low, high), np.int32)


def interpolated(builder: GraphBuilder, ends: Array, x: Value) -> Value:
    """The i32 that lies on the `chords` at each of `x`, whose values fit an i16."""
    chord = builder.elementwise(lambda a: (cast(a, I32) >> _CHORD_BITS) + _CHORDS // 2, x)

    def on_chord(a: Expr, start: Expr, rise: Expr) -> Expr:
        offset = cast(a, I32) & (1 << _CHORD_BITS) - 1
        return start + (rise * offset + (1 << _CHORD_BITS - 1) >> _CHORD_BITS)

    rises = np.diff(ends).astype(np.int16)
    return builder.elementwise(on_chord, x, *_looked_up(builder, ends[:-1], rises, chord))


def _looked_up(builder: GraphBuilder, starts: Array, rises: Array, chord: Value) -> list[Value]:
    tables = (constant(each.astype(np.int32)) for each in (starts, rises))
    return [builder.apply(ops.Gather(0), each, chord) for each in tables]


def sigmoid(builder: GraphBuilder, x: Value, scale: float, *, as_tanh: bool) -> Value:
    """The logistic function or tanh of an i16 tensor, in 32768ths. Both read one table of the
    former, which has 24 chords to the unit."""
    factor, shift = _argument_scaling(scale, as_tanh)
    bits, ends = 8 if as_tanh else 9, _sigmoid_chords()
    argument = builder.elementwise(lambda a: cast(a, I32) * factor + (1 << shift >> 1) >> shift, x)
    chord = builder.elementwise(lambda a: minimum(select(a < 0, -a, a) >> bits, 255), argument)

    def element(a: Expr, start: Expr, rise: Expr) -> Expr:
        level = start + (select(a < 0, -a, a) & (1 << bits) - 1) * rise
        if as_tanh:
            return cast(select(a < 0, (1 << 23) - level + 127, level - (1 << 23) + 128) >> 8, I16)
        return cast(select(a < 0, (1 << 25) - level + 511, level + 512) >> 10, I16)

    starts = np.append(ends[:-1] << bits, 0xFFFF << 8 if as_tanh else 0x7FFF << 10)
    found = _looked_up(builder, starts, np.append(np.diff(ends), 0), chord)
    return builder.elementwise(element, argument, *found)


def _argument_scaling(scale: float, as_tanh: bool) -> tuple[int, int]:
    """A factor of 15 bits and a right shift that turn steps into 12288ths."""
    exponent = np.log2(scale) + 12
    for power in (0, 1) if as_tanh else (0,):
        if abs(exponent - power) < 1e-3:
            return 3 << power, 0
    factor, shift = scale * 12288, 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    return int(factor), shift


def _sigmoid_chords() -> Array:
    levels = 65536 / (1 + np.exp(-np.arange(511) / 48))
    ends, middles = levels[::2], levels[1::2]
    sag = middles - (ends[:-1] + ends[1:]) / 2
    return np.append(np.rint(ends[:-1] + sag / 2), 0xFFFF).astype(np.int32)
