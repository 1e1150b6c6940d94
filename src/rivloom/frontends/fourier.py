"""The fast Fourier transform, as a few small matrix products.

After the stages for `done` of the `length` frequencies, the tensor is shaped (rows, length / done,
2, done): a transform of each subsequence, its real parts before its imaginary ones. Frequencies lie
side by side throughout, so they fill the vector lanes and end up in order. The first stage puts the
subsequences in digit-reversed order, so that each later one joins neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array, const, fma, product
from rivloom.frontends.axes import fixed, remap_axis, slice_axis
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Value

LONGEST_TRANSFORM, LARGEST_FACTOR = 1 << 20, 4096
"""A prime factor takes a matrix of its own size squared."""
_ONE_STAGE, _FIRST_RADIX, _LATER_RADIX = 64, 32, 8


def fourier(builder: GraphBuilder, x: Value, length: int, bins: int, inverse: bool) -> Value:
    """From (*batch, 1 or 2 parts, samples) to the first `bins`, shaped (*batch, 2, bins). The
    samples are cut off at `length`, or zeros follow them."""
    first, *later = _radices(length)
    *batch, parts, extent = x.shape
    samples = min(fixed(extent, "the transformed axis"), length)
    x = slice_axis(builder, x, x.rank - 1, samples, 0)
    x = builder.reshape(x, (product(batch), parts, samples))
    sign, scale = (1, 1 / length) if inverse else (-1, 1)
    y = _first_stage(builder, x, (first, *later), first if later else bins, sign, scale)
    for stage, radix in enumerate(later, 1):
        kept = radix if stage < len(later) else -(-bins // fixed(y.shape[3], "a stage"))
        y = _later_stage(builder, y, radix, kept, sign)
    return builder.reshape(slice_axis(builder, y, 3, bins, 0), (*batch, 2, bins))


def _radices(length: int) -> list[int]:
    """The first is as large as it can be, since it is all the lanes that the second stage has."""
    if not 1 <= length <= LONGEST_TRANSFORM:
        raise Error(f"the length of a transform must be from 1 to {LONGEST_TRANSFORM:,}: {length}")
    radices, rest, most = list[int](), length, length if length <= _ONE_STAGE else _FIRST_RADIX
    while rest > 1 or not radices:
        tried = (*range(most, 1, -1), *range(most + 1, LARGEST_FACTOR + 1))
        if (radix := next((n for n in tried if rest % n == 0), rest)) > LARGEST_FACTOR:
            raise Error(
                f"the length {length:,} has a prime factor above {LARGEST_FACTOR:,}. "
                "Pad the signal to a power of two."
            )
        radices.append(radix)
        rest, most = rest // radix, _LATER_RADIX
    return radices


def _rotations(rows: int, columns: int, period: int, sign: int) -> Array:
    """Multiplication by each root of unity, indexed by part taken, row, part given and column."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % period / period
    cos, sin = np.cos(2 * np.pi * turns), sign * np.sin(2 * np.pi * turns)
    matrix = np.stack([np.stack([cos, sin], 1), np.stack([-sin, cos], 1)])
    return np.where(np.abs(matrix) < 1e-15, 0, matrix)  # so that real bins come out real


def _first_stage(
    builder: GraphBuilder, x: Value, radices: Sequence[int], kept: int, sign: int, scale: float
) -> Value:
    rows, parts, samples = x.shape[0], *(fixed(size, "a frame") for size in x.shape[1:])
    radix, *later = radices
    apart = prod(later)
    terms = -(-samples // apart)
    if missing := terms * apart - samples:
        x = builder.apply(ops.Pad((0, 0, 0), (0, 0, missing), const(0, x.dtype)), x)
    digits = builder.reshape(x, (rows, parts * terms, *later))
    left = builder.transpose(digits, (0, *range(digits.rank - 1, 0, -1)))
    matrix = scale * _rotations(terms, kept, radix, sign)[:parts].reshape(parts * terms, 2 * kept)
    right = builder.broadcast(
        constant(matrix.astype(x.dtype.numpy)), left.shape[:-2] + matrix.shape
    )
    return builder.reshape(builder.apply(ops.MatMul(x.dtype), left, right), (rows, apart, 2, kept))


def _later_stage(builder: GraphBuilder, x: Value, radix: int, kept: int, sign: int) -> Value:
    """Joins `radix` transforms into one, of which it gives the first `kept` parts."""
    rows, count, done = x.shape[0], *(fixed(x.shape[axis], "a stage") for axis in (1, 3))
    x = builder.reshape(x, (rows, count // radix, radix, 2, done))
    cos, sin = np.moveaxis(_rotations(radix, done, radix * done, sign)[0], 1, 0)
    straight, crossed = (
        np.stack(pair, 1).astype(x.dtype.numpy) for pair in ((cos, cos), (-sin, sin))
    )
    other_part = remap_axis(builder, x, 3, 2, lambda part: 1 - part)
    turned = builder.elementwise(
        lambda a, c, b, s: fma(a, c, b * s), x, constant(straight), other_part, constant(crossed)
    )
    right = builder.reshape(turned, (rows, count // radix, 2 * radix, done))
    matrix = _rotations(radix, kept, radix, sign).transpose(2, 3, 1, 0).reshape(2 * kept, -1)
    left = builder.broadcast(constant(matrix.astype(x.dtype.numpy)), right.shape[:2] + matrix.shape)
    joined = builder.apply(ops.MatMul(x.dtype), left, right)
    return builder.reshape(joined, (rows, count // radix, 2, kept * done))
