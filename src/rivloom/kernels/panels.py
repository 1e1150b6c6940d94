"""Where a GEMM's tiles find their right operand: packed at compile time, copied a block at a time
as the kernel runs, or in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from rivloom.expr import LANE, Array, Dim, Expr, as_index, ceildiv, product, substitute
from rivloom.expr.index import dot
from rivloom.graph.ir import Shape
from rivloom.graph.views import strides_of
from rivloom.kernels.contraction import Contraction, Point, Weights
from rivloom.kernels.gemm_schedule import GemmSchedule
from rivloom.kernels.kernel import KernelBuilder, Packed
from rivloom.kernels.tiles import panel_count
from rivloom.loops.ir import Buffer


@dataclass(frozen=True)
class Block:
    """The weights of one panel of columns, for one block of the depth."""

    vector: Callable[[Point, Dim, Dim], Expr]
    """At some taps of the lines, a depth inside the block, and a tap of the width."""
    may_read_ahead: bool = False
    """Whether the step after the last can be read too."""
    following: Callable[[Dim], Expr] | None = None
    """An element of the block that is needed next, if that lies in one piece."""


def block_shape(contraction: Contraction, schedule: GemmSchedule) -> tuple[int, ...]:
    line_taps = (line.window.size for line in contraction.lines)
    return *line_taps, schedule.depth_block, contraction.width.window.size, schedule.lanes


def block_in_place(
    contraction: Contraction, schedule: GemmSchedule, point: Point, block: Expr
) -> Block:
    column, depth = contraction.columns.variable, contraction.depth.variable

    def vector(taps: Point, k: Dim, tap: Dim) -> Expr:
        assert contraction.right is not None
        where = {column: point[column] + LANE, depth: block * schedule.depth_block + k}
        return substitute(contraction.right, {**point, **taps, **where, contraction.width.tap: tap})

    return Block(vector)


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
    source: Block,
    depth: Dim,
) -> Block:
    """Emits the copying."""
    assert contraction.right is not None
    shape = block_shape(contraction, schedule)
    copy = builder.scratch("panel", contraction.right.dtype, prod(shape) + prod(shape[-2:]))
    vector = partial(_vector_in, copy, as_index(0), contraction, shape)
    with builder.loops("pack", (*shape[:-3], depth, shape[-2])) as (*line_taps, k, tap):
        taps = {line.tap: value for line, value in zip(contraction.lines, line_taps, strict=True)}
        builder.assign(vector(taps, k, tap), source.vector(taps, k, tap))
    return Block(vector, True)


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
