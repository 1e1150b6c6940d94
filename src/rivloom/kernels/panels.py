"""Where a GEMM's tiles find their right operand: packed at compile time, copied a block at a time
as the kernel runs, or in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from rivloom.expr import (
    LANE,
    Array,
    Dim,
    Expr,
    as_dim,
    as_index,
    ceildiv,
    greatest,
    linear_in,
    loads_in,
    product,
    substitute,
)
from rivloom.expr.index import dot
from rivloom.graph.ir import Shape
from rivloom.graph.views import strides_of
from rivloom.kernels.caches import most_in_one_set
from rivloom.kernels.contraction import Contraction, Point, Weights
from rivloom.kernels.gemm_schedule import GemmSchedule
from rivloom.kernels.kernel import KernelBuilder, Packed
from rivloom.kernels.prefetch import line_bytes, prefetch
from rivloom.kernels.tiles import panel_count
from rivloom.loops.ir import Buffer

_FEW_TILES, _MANY_TILES = 3, 24
_VECTORS_AHEAD = 3


@dataclass(frozen=True)
class Block:
    """The weights of one panel of columns, for one block of the depth."""

    vector: Callable[[Point, Dim, Dim], Expr]
    """At some taps of the lines, a depth inside the block, and a tap of the width."""
    may_read_ahead: bool = False
    """Whether the step after the last can be read too."""
    following: Callable[[Dim], Expr] | None = None
    """An element of the block that is needed next, if that lies in one piece."""
    source: Callable[[Expr], list[Expr]] | None = None
    """Otherwise: its vector at some depth, where that lies in the operand."""


def block_shape(contraction: Contraction, schedule: GemmSchedule) -> tuple[int, ...]:
    line_taps = (line.window.size for line in contraction.lines)
    return *line_taps, schedule.depth_block, contraction.width.window.size, schedule.lanes


def block_in_place(contraction: Contraction, schedule: GemmSchedule, point: Point) -> Block:
    column, depth = contraction.columns.variable, contraction.depth.variable

    def vector(start: Point, taps: Point, k: Dim, tap: Dim) -> Expr:
        assert contraction.right is not None
        where = {column: start[column] + LANE, depth: start[depth] + k, contraction.width.tap: tap}
        return substitute(contraction.right, {**start, **taps, **where})

    def source(k: Expr) -> list[Expr]:
        return [vector(_next_block(contraction, schedule, point), {}, k, 0)]

    return Block(partial(vector, point), source=source if contraction.taps == 1 else None)


def is_worth_copying(
    builder: KernelBuilder, contraction: Contraction, schedule: GemmSchedule, tiles: int
) -> bool:
    """For that many tiles. One that is dense and stays in the first cache hardly gains by it."""
    caches = builder.caches()
    if not caches or tiles < _FEW_TILES:
        return False
    assert contraction.right is not None
    found = loads_in(contraction.right)[0]
    along, down = (
        linear_in(found.args[0], a.variable) for a in (contraction.columns, contraction.depth)
    )
    if (
        tiles >= _MANY_TILES
        or not along
        or not down
        or as_dim(along[0]) != 1
        or contraction.taps > 1
    ):
        return True
    pitch, size = (count * found.dtype.bits // 8 for count in (greatest(down[0]), schedule.lanes))
    return (
        most_in_one_set(caches[0], schedule.depth_block, pitch, size) > (caches[0].ways or 1) // 2
    )


def packed_block(
    builder: KernelBuilder, contraction: Contraction, schedule: GemmSchedule, index: Shape
) -> Block:
    """`index` has the groups, the panel and the block."""
    weights, shape = contraction.weights, block_shape(contraction, schedule)
    assert weights is not None
    assert contraction.right is not None
    counts = (
        *(group.stop for group in contraction.groups),
        panel_count(contraction, schedule.lanes),
        ceildiv(contraction.depth.stop, schedule.depth_block),
    )
    size = product(counts) * prod(shape) + prod(shape[-2:])
    pack = Packed(weights.position, partial(_pack, weights, shape))
    packed = builder.packed(contraction.right.dtype, size, pack)
    base = dot(index, strides_of(counts)) * prod(shape)
    vector = partial(_vector_in, packed, base, contraction, shape)
    return Block(vector, True, lambda offset: packed[base + prod(shape) + offset])


def copied_block(
    builder: KernelBuilder,
    contraction: Contraction,
    schedule: GemmSchedule,
    point: Point,
    depth: Dim,
) -> Block:
    """Emits the copying."""
    assert contraction.right is not None
    shape, source = block_shape(contraction, schedule), block_in_place(contraction, schedule, point)
    copy = builder.scratch("panel", contraction.right.dtype, prod(shape) + prod(shape[-2:]))
    vector = partial(_vector_in, copy, as_index(0), contraction, shape)
    with builder.loops("pack", (*shape[:-3], depth, shape[-2])) as (*line_taps, k, tap):
        taps = {line.tap: value for line, value in zip(contraction.lines, line_taps, strict=True)}
        if line_bytes(builder):  # the tiles before have brought it as far as the second cache
            prefetch(
                builder, source.vector(taps, k + _VECTORS_AHEAD, tap), shape[-1], to_the_end=True
            )
        builder.assign(vector(taps, k, tap), source.vector(taps, k, tap))
    return Block(vector, True, source=source.source)


def _next_block(contraction: Contraction, schedule: GemmSchedule, point: Point) -> Point:
    """Where the loops around a block go next: on through the depth, the columns and the groups."""
    steps = [(contraction.depth, schedule.depth_block), (contraction.columns, schedule.lanes)]
    following, carry = dict(point), as_index(1)
    for axis, step in [*steps, *((group, 1) for group in reversed(contraction.groups))]:
        count = max(greatest(ceildiv(axis.stop, step)), 1)
        number = as_index(point[axis.variable] // step + carry)
        following[axis.variable], carry = number % count * step, number // count
    return following


def _vector_in(
    buffer: Buffer,
    base: Expr,
    contraction: Contraction,
    shape: Shape,
    taps: Point,
    k: Dim,
    tap: Dim,
) -> Expr:
    index = [*(taps[line.tap] for line in contraction.lines), k, tap, LANE]
    return buffer[base + dot(index, strides_of(shape))]


def _pack(weights: Weights, block: tuple[int, ...], data: Array) -> Array:
    """Into (groups, panels, blocks, *block), and one step of zeros to be read ahead."""
    *line_taps, depth_block, taps, lanes = block
    dense = weights.dense(data)
    padding = [(0, 0)] * (dense.ndim - 2)
    padding += [(0, -dense.shape[-2] % depth_block), (0, -dense.shape[-1] % lanes)]
    if any(after for _, after in padding):
        dense = np.pad(dense, padding)
    blocks, panels = dense.shape[-2] // depth_block, dense.shape[-1] // lanes
    split = dense.reshape(-1, prod(line_taps), taps, blocks, depth_block, panels, lanes)
    ordered = split.transpose(0, 5, 3, 1, 4, 2, 6)
    packed = np.zeros(ordered.size + taps * lanes, ordered.dtype)
    packed[: ordered.size].reshape(ordered.shape)[...] = ordered
    return packed
