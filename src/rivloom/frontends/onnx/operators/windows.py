"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Dim, DType, Expr, as_dim, binary, cast, const, equal, product, select
from rivloom.expr.dtypes import I32, I64
from rivloom.frontends.axes import fixed, one_each, per_channel, same_padding
from rivloom.frontends.limits import MOST_WINDOW_AXES
from rivloom.frontends.lookup import filled, number, positions
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, partial_sum_type, sum_type, widened
from rivloom.frontends.onnx.operators.indexing import pad
from rivloom.frontends.onnx.operators.reductions import lp_norm
from rivloom.frontends.onnx.registry import Dims, Ints, operator
from rivloom.graph import ops
from rivloom.graph.ir import Value

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def declared_windows(
    sizes: Sequence[int], strides: Ints, dilations: Ints, pads: Ints
) -> tuple[ops.Window, ...]:
    """An attribute that is empty has its default."""
    count = len(sizes)
    steps = one_each("strides", strides or (1,) * count, count)
    gaps = one_each("dilations", dilations or (1,) * count, count)
    margins = one_each("pads", pads or (0,) * 2 * count, 2 * count)
    return tuple(map(ops.Window, sizes, steps, gaps, margins[:count], margins[count:]))


def _windows(
    x: Value, sizes: Ints, strides: Ints, dilations: Ints, pads: Ints
) -> tuple[ops.Window, ...]:
    count = len(sizes)
    if not count or x.rank != count + 2:
        raise Error(f"a kernel of shape {list(sizes)} does not fit {x.type}")
    if count > MOST_WINDOW_AXES:
        raise Error(f"its window has {count} axes, more than the limit of {MOST_WINDOW_AXES}")
    windows = declared_windows(sizes, strides, dilations, pads)
    if any(min(w.size, w.stride, w.dilation) < 1 or min(w.before, w.after) < 0 for w in windows):
        raise Error("kernel sizes, strides and dilations must be positive, and pads not negative")
    return windows


def _share(window: ops.Window, total: int, auto_pad: AutoPad) -> ops.Window:
    """Divide padding between the two ends. Only SAME_UPPER puts the odd element last."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def _padded(x: Value, windows: Sequence[ops.Window], auto_pad: AutoPad) -> tuple[ops.Window, ...]:
    if auto_pad == "NOTSET":
        return tuple(windows)
    result = []
    for window, extent in zip(windows, x.shape[2:], strict=True):
        total = 0 if auto_pad == "VALID" else same_padding(window, extent)
        result.append(_share(window, fixed(total, f"{auto_pad} padding"), auto_pad))
    return tuple(result)


def _rounded_up(window: ops.Window, extent: Dim) -> ops.Window:
    """Adds the padding that lets a last, partial window count, unless it starts past the input."""
    after = max(window.after, min(window.after + window.stride - 1, window.span - 1))
    if isinstance(extent, int):
        unused = (window.before + extent + after - window.span) % window.stride
        after = max(window.after, after - unused)
    return replace(window, after=after)


def _pool_windows(
    x: Value, windows: tuple[ops.Window, ...], auto_pad: AutoPad, ceil_mode: int
) -> tuple[ops.Window, ...]:
    """With `auto_pad`, the specification's two formulas for the size come to the same."""
    rounds_up = ceil_mode and auto_pad == "NOTSET"
    return tuple(map(_rounded_up, windows, x.shape[2:])) if rounds_up else windows


def _kernel_shape(weights: Value, declared: Ints) -> Ints:
    shape = tuple(fixed(extent, "a kernel") for extent in weights.shape[2:])
    if declared and declared != shape:
        raise Error(
            f"attribute 'kernel_shape' is {list(declared)}, but the weights are {weights.type}"
        )
    return shape


def _biased(builder: Builder, x: Value, bias: Value | None, dtype: DType) -> Value:
    if bias is None:
        return convert(builder, x, dtype)
    addend = per_channel(builder, widened(builder, bias), x)
    return builder.elementwise(lambda a, b: cast(a + b, dtype), x, addend)


def conv_windows(
    x: Value,
    weights: Value,
    auto_pad: AutoPad,
    dilations: Ints,
    shape: Ints,
    pads: Ints,
    strides: Ints,
) -> tuple[ops.Window, ...]:
    windows = _windows(x, _kernel_shape(weights, shape), strides, dilations, pads)
    return _padded(x, windows, auto_pad)


@operator("Conv")
def conv(
    builder: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows = conv_windows(x, weights, auto_pad, dilations, kernel_shape, pads, strides)
    op = ops.Conv(windows, group, sum_type(x.dtype), partial_sums=partial_sum_type(builder))
    return _biased(builder, builder.apply(op, x, weights), bias, x.dtype)


@operator("ConvTranspose")
def conv_transpose(
    builder: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """A convolution, with the kernel mirrored, over the input spread out by the strides."""
    windows = _windows(x, _kernel_shape(weights, kernel_shape), strides, dilations, pads)
    count = len(windows)
    extras = one_each("output_padding", output_padding or (0,) * count, count)
    before, after = [0, 0], [0, 0]
    for at, (window, extent, extra) in enumerate(zip(windows, x.shape[2:], extras, strict=True)):
        overhang = window.span - window.stride + extra  # of the full result, past extent * stride
        if output_shape:
            wanted = one_each("output_shape", output_shape[-count:], count)[at]
            total = (
                fixed(extent, "an input with 'output_shape'") * window.stride + overhang - wanted
            )
            window = (
                _share(window, total, auto_pad)
                if total > 0
                else replace(window, before=0, after=total)
            )
        elif auto_pad != "NOTSET":
            window = _share(window, 0 if auto_pad == "VALID" else max(overhang, 0), auto_pad)
        before.append(window.span - 1 - window.before)
        after.append(overhang - window.after)
    spread = pad(builder, _spread(builder, x, windows), (*before, *after))
    op = ops.Conv(
        tuple(ops.Window(w.size, 1, w.dilation) for w in windows), group, sum_type(x.dtype)
    )
    return _biased(
        builder, builder.apply(op, spread, _mirrored(builder, weights, group)), bias, x.dtype
    )


def _spread(builder: Builder, x: Value, windows: Sequence[ops.Window]) -> Value:
    """`x` with `stride - 1` zeros after each element."""
    strides = [1, 1, *(window.stride for window in windows)]
    if max(strides) == 1:
        return x
    shape = [extent * stride for extent, stride in zip(x.shape, strides, strict=True)]
    repeated = builder.gather_by(
        x, lambda *at: [i // stride for i, stride in zip(at, strides, strict=True)], shape
    )
    original = builder.generate(
        lambda *at: equal(sum(i % s for i, s in zip(at, strides[2:], strict=True)), 0), shape[2:]
    )
    return builder.elementwise(lambda keep, a: select(keep, a, 0), original, repeated)


def _mirrored(builder: Builder, weights: Value, groups: int) -> Value:
    """(channels, filters / groups, *taps) as (filters, channels / groups, *taps reversed)."""
    channels, filters, *taps = weights.shape
    if groups < 1 or as_dim(channels % groups) != 0:
        raise Error(f"the weights {weights.type} do not divide into {groups} group(s)")
    depth = channels // groups

    def source(filter: Expr, channel: Expr, *tap: Expr) -> list[Expr]:
        mirrored = (size - 1 - at for size, at in zip(taps, tap, strict=True))
        return [filter // filters * depth + channel, filter % filters, *mirrored]

    return builder.gather_by(weights, source, (filters * groups, depth, *taps))


@operator("MaxPool")
def max_pool(
    builder: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Value]:
    declared = _padded(x, _windows(x, kernel_shape, strides, dilations, pads), auto_pad)
    windows = _pool_windows(x, declared, auto_pad, ceil_mode)
    peaks = builder.apply(ops.Pool("max", windows), x)
    if not any(output.name for output in builder.node.outputs[1:]):
        return [peaks]
    found = _peak_positions(builder, x, peaks, windows)
    extents = x.shape[2:]
    if storage_order:
        found = builder.elementwise(lambda at: _column_major(at, extents), found)
    planes = builder.generate(
        lambda item, channel, *_: cast((item * x.shape[1] + channel) * product(extents), I64),
        (*x.shape[:2], *[1] * len(extents)),
    )
    return [peaks, builder.elementwise(lambda at, start: cast(at, I64) + start, found, planes)]


def _peak_positions(
    builder: Builder, x: Value, peaks: Value, windows: Sequence[ops.Window]
) -> Value:
    """Where in its own channel each window first meets its peak, counted in row-major order."""
    extents, nowhere = x.shape[2:], I32.limits[1]
    flat = positions(builder, product(extents))
    places = _taps(builder, builder.reshape(flat, (1, 1, *extents)), windows, nowhere)
    lowest = ops.identity_of("max", x.dtype)
    candidates = builder.elementwise(
        # A window of NaN alone has the lowest peak, and then any of its positions will do.
        lambda a, peak, at: select(equal(a, peak) | equal(peak, lowest), at, nowhere),
        _taps(builder, x, windows, 0),
        builder.reshape(peaks, (*peaks.shape, *[1] * len(windows))),
        places,
    )
    found = builder.reduce("min", candidates, range(x.rank, candidates.rank))
    return builder.reshape(found, peaks.shape)


def _taps(builder: Builder, x: Value, windows: Sequence[ops.Window], fill: int) -> Value:
    """A view with the axes (batch, channels, *outputs, *taps)."""
    before, after = (0, 0, *(w.before for w in windows)), (0, 0, *(w.after for w in windows))
    outputs = [w.outputs(extent) for w, extent in zip(windows, x.shape[2:], strict=True)]
    if any(before + after):
        x = builder.apply(ops.Pad(before, after, const(fill, x.dtype)), x)

    def source(item: Expr, channel: Expr, *at: Expr) -> list[Expr]:
        moves = zip(windows, at, at[len(windows) :], strict=False)
        return [item, channel, *(place * w.stride + tap * w.dilation for w, place, tap in moves)]

    return builder.gather_by(x, source, (*x.shape[:2], *outputs, *(w.size for w in windows)))


def _column_major(position: Expr, extents: Sequence[Dim]) -> Expr:
    result = const(0, I32)
    for extent in map(number, reversed(extents)):
        position, result = position / extent, result * extent + binary("rem", position, extent)
    return result


@operator("MaxUnpool")
def max_unpool(
    builder: Builder,
    x: Value,
    indices: Value,
    output_shape: Dims | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    if indices.shape != x.shape:
        raise Error(f"the indices {indices.type} do not fit {x.type}")
    sides = zip(_windows(x, kernel_shape, strides, (), pads), x.shape[2:], strict=True)
    extents = [(extent - 1) * w.stride + w.size - w.before - w.after for w, extent in sides]
    shape = one_each("output_shape", output_shape or (*x.shape[:2], *extents), x.rank)
    zeros = filled(builder, 0, x.dtype, [product(shape)])
    flat = (builder.reshape(value, [x.type.size]) for value in (indices, x))
    return builder.reshape(builder.apply(ops.Scatter(), zeros, *flat), shape)


@operator("LpPool", since=2)
def lp_pool(
    builder: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    declared = _padded(x, _windows(x, kernel_shape, strides, dilations, pads), auto_pad)
    pool = ops.Pool("add", _pool_windows(x, declared, auto_pad, ceil_mode))
    return lp_norm(builder, x, p, lambda powers: builder.apply(pool, powers))


@operator("AveragePool")
def average_pool(
    builder: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    declared = _padded(x, _windows(x, kernel_shape, strides, dilations, pads), auto_pad)
    windows = _pool_windows(x, declared, auto_pad, ceil_mode)
    total = builder.apply(ops.Pool("add", windows), widened(builder, x))
    extents = x.shape[2:]
    if count_include_pad:  # the declared padding counts then, but never what ceil_mode adds
        extents = tuple(w.before + e + w.after for w, e in zip(declared, extents, strict=True))
        pairs = zip(windows, declared, strict=True)
        windows = tuple(replace(w, before=0, after=w.after - own.after) for w, own in pairs)
    if not any(window.before or window.after for window in windows):
        return builder.elementwise(
            lambda a: cast(a * (1 / math.prod(kernel_shape)), x.dtype), total
        )
    ones = filled(builder, 1, total.dtype, (1, 1, *extents))
    shares = builder.elementwise(lambda n: 1 / n, builder.apply(ops.Pool("add", windows), ones))
    return builder.elementwise(lambda a, share: cast(a * share, x.dtype), total, shares)
