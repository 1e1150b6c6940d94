"""Runs many expressions as one kernel over a grid of edge values, and judges the results."""

from fractions import Fraction
from functools import cache, reduce

import numpy as np

from rivloom.expr import LANE, binary, const, load, loads_in, substitute, var, walk
from rivloom.expr.dtypes import BOOL, F32, F64
from rivloom.expr.evaluate import evaluate
from rivloom.expr.math import FUNCTIONS
from rivloom.loops import ir
from support.loop_programs import run_kernel

SIDE = 16
ROW, COLUMN = (var(name, interval=(0, SIDE - 1)) for name in ("row", "column"))
_CELL = ROW * SIDE + COLUMN
_GRID = {ROW: np.arange(SIDE)[:, None], COLUMN: np.arange(SIDE), LANE: np.arange(SIDE)}


def edge_values(dtype):
    """`SIDE` values, of which every pair gets tried."""
    if dtype.is_float:
        info = np.finfo(dtype.numpy)
        limits = [np.inf, -np.inf, np.nan, info.max, -info.tiny, info.smallest_subnormal]
        return np.array(
            [0, -0.0, 1, -1, 2.5, -3.5, 0.1, 1 + info.eps, 300, -7, *limits], dtype.numpy
        )
    (low, high), bits = dtype.limits, dtype.bits
    values = [0, 1, -1, 2, 3, -7, low, low + 1, high, high - 1, high // 2 + 1, bits - 1, bits, 17]
    return _integers([*values, 0x5A5A5A5A5A5A5A5A, 0x1234567880008080], dtype)


def many_values(dtype):
    """`SIDE * SIDE` values, around the limits of every type and the ties of every rounding."""
    rng, powers = np.random.default_rng(0), (7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
    # Just off a tie of f16, f32 and f64, by so little that rounding twice would land on it.
    ties = [
        (1 << 60) + (odd << 60 - p) + d for p in (11, 24, 53) for odd in (1, 3) for d in (-1, 1)
    ]
    if dtype.is_float:
        values = [2.0**power + step for power in powers for step in (-1, -0.5, 0, 1)]
        values += [
            1 + odd * 2.0**-p + d * 2.0**-45 for p in (11, 24) for odd in (1, 3) for d in (-1, 1)
        ]
        values += [0.5, 1.5, 0.49999997, 65519.999999, 65520, 2.0**-25 + 2.0**-60, 1e300, 1e-300]
        with np.errstate(over="ignore"):
            chosen = np.array([*values, *(-value for value in values)]).astype(dtype.numpy)
        rest = (rng.standard_normal(SIDE * SIDE) * 10).astype(dtype.numpy)
    else:
        values = [(1 << power) + step for power in powers for step in (-1, 0, 1)] + ties
        chosen = _integers([*values, *(-value for value in values)], dtype)
        rest = _integers(rng.integers(-(1 << 63), 1 << 63, SIDE * SIDE).tolist(), dtype)
    return np.concatenate([edge_values(dtype), chosen, rest])[: SIDE * SIDE]


def _integers(values, dtype):
    return np.array([dtype.wrap(value) for value in values], dtype.numpy)


@cache
def _source(dtype):
    edges = edge_values(dtype)
    shuffled = np.random.default_rng(1).choice(edges, SIDE * SIDE)
    parts = np.tile(edges, SIDE), np.repeat(edges, SIDE), shuffled, many_values(dtype)
    return ir.Buffer(f"in_{dtype}", dtype, 4 * SIDE * SIDE), np.concatenate(parts)


def operands(dtype):
    """Loads. The first two meet in every pair of edge values, and the last has `many_values`."""
    return [_source(dtype)[0][_CELL + part * SIDE * SIDE] for part in range(4)]


def uniform(dtype):
    """The second operand again, in a form that vector code sees as a scalar."""
    return _source(dtype)[0][ROW]


def in_lanes(value, lanes):
    return substitute(value, {COLUMN: LANE}) if lanes else value


def result_place(value, lanes, position=0, count=1):
    buffer = ir.Buffer(f"out_{value.dtype}", value.dtype, count * SIDE * SIDE, writable=True)
    cell = ROW * SIDE if value.op == "fold" else in_lanes(_CELL, lanes)
    return buffer[cell + position * SIDE * SIDE]


def grid_body(stores, lanes):
    inner = ir.Vector(const(SIDE), lanes, stores) if lanes else _loop(COLUMN, stores)
    return (_loop(ROW, (inner,)),)


def _loop(variable, body):
    return ir.For(variable, const(0), const(SIDE), body)


def wrong_results(values, target, lanes, selector=None):
    """A line for each of `values` whose machine code disagrees with `evaluate`."""
    places = [result_place(value, lanes, at, len(values)) for at, value in enumerate(values)]
    wrong = []
    # A kernel takes a limited number of buffers.
    for dtype in dict.fromkeys(value.dtype for value in values):
        cases = [(at, value) for at, value in enumerate(values) if value.dtype is dtype]
        stores = tuple(ir.Store(places[at], in_lanes(value, lanes)) for at, value in cases)
        inputs = dict(_source(found.dtype) for found in loads_in(*values))
        call = run_kernel(grid_body(stores, lanes), target, inputs, selector=selector)
        for at, value in cases:
            actual = call[places[at].value].reshape(-1, SIDE, SIDE)[at]
            actual, expected = np.broadcast_arrays(
                actual[:, :1] if value.op == "fold" else actual, expected_of(value)
            )
            if not (agrees := _agree(value, actual, expected)).all():
                cell = tuple(np.argwhere(~agrees)[0].tolist())
                wrong.append(f"{value} at {cell} is {actual[cell]!r}, not {expected[cell]!r}")
    return wrong


def expected_of(value):
    if value.op == "fold":
        initial, lanes = (np.broadcast_to(expected_of(arg), (SIDE, SIDE)) for arg in value.args)
        a, b = (load(position, value.dtype) for position in (0, 1))
        step = binary(value.value, a, b)
        total = reduce(lambda *pair: evaluate(step, {}, pair), lanes.T, initial[:, 0])
        return total[:, None]
    if value.op == "fma" and value.dtype is F64:
        return _exact_fma(*map(expected_of, value.args))
    known = {f: _source(f.dtype)[1][evaluate(f.args[0], _GRID)] for f in loads_in(value)}
    return evaluate(value, _GRID | known)


@np.vectorize(otypes=[np.float64])
def _exact_fma(a, b, c):
    """`evaluate` has no wider type in which to keep the product of two f64."""
    if not (np.isfinite(a) and np.isfinite(b)) or not (a and b):
        return float(a) * float(b) + float(c)
    if not np.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return float(exact) if abs(exact) < 2**1024 - 2**970 else np.inf if exact > 0 else -np.inf


def _agree(value, actual, expected):
    if not value.dtype.is_float:
        stored = np.uint8 if value.dtype is BOOL else actual.dtype
        return actual.view(stored) == expected
    both_nan = np.isnan(actual) & np.isnan(expected)
    if value.op in FUNCTIONS:  # what `rivloom.expr.math` promises
        with np.errstate(all="ignore"):
            error = np.abs(actual.astype(np.float64) - expected)
            ulp = np.spacing(np.abs(expected))
        if value.op.startswith("gelu"):  # it cancels, so below 1/2 its error is an absolute one
            ulp = np.maximum(ulp, 2.0**-53 if value.dtype.bits == 64 else 2.0**-24)
        flushed = (np.abs(expected) < np.finfo(F32.numpy).tiny) & (actual == 0)
        return both_nan | (actual == expected) | (error <= 4 * ulp) | flushed
    # NumPy leaves open which of two zeros is the lesser.
    any_sign = any(
        part.op in ("min", "max") or part.value in ("min", "max") for part in walk(value)
    )
    return both_nan | (actual == expected) & (
        any_sign | (np.signbit(actual) == np.signbit(expected))
    )
