"""Where a GEMM's tiles find their right operand: packed at compile time, copied a block at a time
as the kernel runs, or in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
    maximum,
    minimum,
    substitute,
)
from rivloom.expr.index import dot
from rivloom.graph.ir import Shape
from rivloom.graph.views import strides_of
from rivloom.kernels.axes import new_axis
from rivloom.kernels.blocks import Blocks, blocks_of
from rivloom.kernels.caches import most_in_one_set
from rivloom.kernels.constants import Weights
from rivloom.kernels.contraction import Contraction, Point
from rivloom.kernels.gemm_blocks import GemmSchedule
from rivloom.kernels.kernel import KernelBuilder, Packed
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.prefetch import line_bytes, prefetch
from rivloom.kernels.unpacking import Unpacker
from rivloom.loops.ir import Buffer

_FEW_TILES, _MANY_TILES = 3, 24
_VECTORS_AHEAD = 5
_SAMPLED_LANES = 8
"""Of a vector that lies in pieces, one element in so many is prefetched."""


@dataclass(frozen=True)
class Block:
    """The weights of one panel of columns, for one block of the depth."""

    vector: Callable[[Point, Dim, Dim], Expr]
    """At some taps of the lines, a depth inside the block, and a tap of the width."""
    may_read_ahead: bool = False
    """Whether the step after the last can be read too."""
    stored: Stored | None = None
    """For constant weights, whose next block lies in one piece."""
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
        whole = vector(_next_block(contraction, schedule, point), {}, k, 0)
        last = schedule.lanes - 1
        samples = (*range(0, last, _SAMPLED_LANES), last) if contraction.piece else (LANE,)
        return [substitute(whole, {LANE: lane}) for lane in samples]

    return Block(partial(vector, point), source=source if contraction.taps == 1 else None)


def is_worth_copying(
    builder: KernelBuilder, contraction: Contraction, schedule: GemmSchedule, tiles: int
) -> bool:
    """For that many tiles. One that is dense and stays in the first cache hardly gains by it."""
    caches = builder.caches()
    if not caches or tiles < _FEW_TILES or contraction.piece:
        return bool(contraction.piece)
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


@dataclass(frozen=True)
class Stored:
    """A block of constant weights, as `Blocks` orders them."""

    buffer: Buffer
    start: Dim
    following: Callable[[Dim], Expr]
    """An element of what the next block is made from."""
    following_size: int


def stored_block(
    builder: KernelBuilder, contraction: Contraction, blocks: Blocks, index: Shape, ahead: Dim = 1
) -> Stored:
    """`index` has the groups, the panel and the block, and the one that is used next lies `ahead`
    blocks further on. Coded weights are decoded here."""
    weights = contraction.weights
    assert weights is not None
    if weights.encoding is None:
        size = blocks.count * blocks.size + blocks.width_taps * blocks.row
        pack = Packed(weights.position, partial(_pack, weights, blocks))
        packed = builder.packed(weights.dtype, size, pack)
        start = blocks.number(index) * blocks.size
        return Stored(
            packed, start, lambda offset: packed[start + ahead * blocks.size + offset], blocks.size
        )
    unpacker = Unpacker(builder, weights, weights.encoding, blocks)
    decoded = builder.scratch("panel", weights.dtype, unpacker.scratch_size)
    size = unpacker.packed_size
    unpacker.emit(index, decoded)
    return Stored(decoded, 0, lambda offset: unpacker.packed(index)(ahead * size + offset), size)


def packed_block(
    builder: KernelBuilder,
    contraction: Contraction,
    schedule: GemmSchedule,
    index: Shape,
    ahead: Dim,
) -> Block:
    blocks = blocks_of(contraction, schedule.lanes, schedule.depth_block, contraction.bundle)
    stored = stored_block(builder, contraction, blocks, index, ahead)
    assert contraction.right is not None
    buffer = stored.buffer.viewed_as(contraction.right.dtype)
    start, shape = as_index(stored.start // contraction.bundle), block_shape(contraction, schedule)
    return Block(partial(_vector_in, buffer, start, contraction, shape), True, stored)


def copied_block(
    lanes: Lanes, contraction: Contraction, schedule: GemmSchedule, point: Point, depth: Dim
) -> Block:
    """Emits the copying."""
    builder, shape = lanes.builder, block_shape(contraction, schedule)
    assert contraction.right is not None
    copy = builder.scratch("panel", contraction.right.dtype, prod(shape) + prod(shape[-2:]))
    for right, start, count in _pieces(lanes, contraction, point):
        source = block_in_place(replace(contraction, right=right), schedule, point)
        with builder.loops("pack", (*shape[:-3], depth, shape[-2])) as (*line_taps, k, tap):
            taps = dict(zip((line.tap for line in contraction.lines), line_taps, strict=True))
            if line_bytes(builder):  # the tiles before have brought it as far as the second cache
                ahead = source.vector(taps, k + _VECTORS_AHEAD, tap)
                prefetch(builder, ahead, count, to_the_end=True)
            place = _vector_in(copy, start, contraction, shape, taps, k, tap)
            builder.assign(place, source.vector(taps, k, tap))
    vector = partial(_vector_in, copy, as_index(0), contraction, shape)
    return Block(vector, True, source=block_in_place(contraction, schedule, point).source)


def _pieces(
    lanes: Lanes, contraction: Contraction, point: Point
) -> Iterator[tuple[Expr, Expr, int]]:
    """Opens a vector for each evenly spaced part of a panel. Gives the operand there, the part's
    place in the panel, and the most columns that it can have."""
    builder, right, size = lanes.builder, contraction.right, contraction.piece
    assert right is not None
    first = as_index(point[contraction.columns.variable])
    stop = minimum(first + lanes.count, contraction.columns.stop)
    if size is None or not lanes.in_vectors:
        with lanes.region(stop - first):
            yield right, as_index(0), lanes.count
        return
    widths = builder.vector_widths(right.dtype.bits)
    count = min(width for width in (*widths, lanes.count) if width >= min(size, lanes.count))
    with builder.loop("piece", ceildiv(stop, size), first // size) as piece:
        start, within = maximum(first - piece * size, 0), new_axis("within", size).variable
        right = substitute(right, {contraction.columns.variable: piece * size + within})
        with builder.vector(minimum(stop - piece * size, size) - start, count):
            place = piece * size + start - first
            yield substitute(right, {within: start + LANE}), place, min(size, count)


def _next_block(contraction: Contraction, schedule: GemmSchedule, point: Point) -> Point:
    """Where the loops around a block go next: on through the depth, the columns and the groups."""
    steps = [(contraction.depth, schedule.depth_block), (contraction.columns, schedule.lanes)]
    steps = steps[::-1] if schedule.panel_block > 1 else steps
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


def _pack(weights: Weights, blocks: Blocks, data: Array) -> Array:
    """With one step of zeros at the end, to be read ahead."""
    ordered = blocks.arranged(weights.dense(data))
    packed = np.zeros(ordered.size + blocks.width_taps * blocks.row, ordered.dtype)
    packed[: ordered.size].reshape(ordered.shape)[...] = ordered
    return packed
