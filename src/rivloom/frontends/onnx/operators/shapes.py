"""Operators that rearrange a whole tensor. All but `Concat` are views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Dim, as_dim, least, product
from rivloom.frontends.axes import one_each, resolve_axes, resolve_axis, without
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.registry import Dims, Ints, operator
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes


@operator("Reshape")
def reshape(builder: Builder, x: Value, shape: Dims, *, allowzero: int = 0) -> Value:
    target = list(shape)
    for axis, extent in enumerate(shape):
        if extent == 0 and not allowzero:
            target[axis] = x.shape[resolve_axis(axis, x.rank)]
    if -1 in target:
        axis = target.index(-1)
        target[axis] = _missing_extent(x.shape, target[:axis] + target[axis + 1 :])
    if any(least(extent) < 0 for extent in target) or product(target) != x.type.size:
        raise Error(f"cannot reshape {list(x.shape)} to {list(shape)}")
    return builder.reshape(x, target)


def _missing_extent(source: Sequence[Dim], others: Sequence[Dim]) -> Dim:
    """Equal extents cancel first, because a sum such as `n + 2` does not divide as a polynomial."""
    dividend, divisor = list(source), []
    for extent in others:
        if extent in dividend:
            dividend.remove(extent)
        else:
            divisor.append(extent)
    return as_dim(product(dividend) // product(divisor)) if least(product(divisor)) > 0 else -1


@operator("Flatten")
def flatten(builder: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else resolve_axis(axis, x.rank)
    return builder.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(builder: Builder, x: Value, axes: Ints | None = None) -> Value:
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    dropped = resolve_axes(axes, x.rank) if axes else ones
    if not set(dropped) <= set(ones):
        raise Error(f"the axes {dropped} of {x.type} are not all of size 1")
    return builder.reshape(x, without(x.shape, dropped))


@operator("Unsqueeze")
def unsqueeze(builder: Builder, x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(resolve_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return builder.reshape(x, shape)


@operator("Transpose")
def transpose(builder: Builder, x: Value, *, perm: Ints | None = None) -> Value:
    return builder.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(builder: Builder, x: Value, shape: Dims) -> Value:
    return builder.broadcast(x, broadcast_shapes(x.shape, shape))


@operator("Tile", since=6)
def tile(builder: Builder, x: Value, repeats: Dims) -> Value:
    counts = one_each("repeats", repeats, x.rank)
    return builder.gather_by(
        x,
        lambda *at: [
            i % (extent if extent != 0 else 1) for i, extent in zip(at, x.shape, strict=True)
        ],
        [extent * count for extent, count in zip(x.shape, counts, strict=True)],
    )


@operator("Concat", since=4)
def concat(builder: Builder, *inputs: Value, axis: int) -> Value:
    axis = resolve_axis(axis, inputs[0].rank)
    parts = [x for x in inputs if x.shape[axis : axis + 1] != (0,)] or [inputs[0]]
    return builder.apply(ops.Concat(axis), *parts) if len(parts) > 1 else parts[0]


def _image_shape(x: Value, blocksize: int) -> Sequence[Dim]:
    if x.rank != 4 or blocksize < 1:
        raise Error(f"it needs four axes and a positive block size, not {x.type} and {blocksize}")
    return x.shape


@operator("DepthToSpace")
def depth_to_space(
    builder: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Value:
    batch, channels, height, width = _image_shape(x, blocksize)
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    split = (*block, depth) if mode == "DCR" else (depth, *block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = builder.transpose(builder.reshape(x, (batch, *split, height, width)), order)
    return builder.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(
    builder: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Value:
    batch, channels, height, width = _image_shape(x, blocksize)
    rows, columns = height // blocksize, width // blocksize
    blocks = builder.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    moved = builder.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return builder.reshape(moved, (batch, channels * blocksize**2, rows, columns))
