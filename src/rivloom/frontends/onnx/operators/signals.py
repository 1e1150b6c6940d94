"""Fourier transforms and the mel filter bank."""

from __future__ import annotations

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Expr, cast, equal, least, select, unary
from rivloom.expr.dtypes import F32, F64, I32
from rivloom.frontends.axes import fixed, one_each, resolve_axis, slice_axis
from rivloom.frontends.fourier import fourier
from rivloom.frontends.lookup import move_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.reader import element_type
from rivloom.frontends.onnx.registry import Ints, operator
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value


def _one(role: str, values: Ints) -> int:
    return one_each(role, values, 1)[0]


def _transform(
    builder: Builder, x: Value, length: int, inverse: int, onesided: int, window: Value | None
) -> Value:
    """Along the last axis but one. The last holds the real part, or both parts."""
    if x.shape[-1] not in ((2 if inverse else 1,) if onesided else (1, 2)):
        raise Error(f"the last axis of {x.type} does not fit a transform of this kind")
    dtype, last, half = x.dtype, x.rank - 1, length // 2 + 1
    x = move_axis(builder, widened(builder, x), last, last - 1)
    if window is not None:
        x = builder.elementwise(lambda a, w: a * w, x, widened(builder, window))
    if inverse and onesided:  # each bin stands for its conjugate too, unless it is its own
        bins = np.arange(min(fixed(x.shape[-1], "the transformed axis"), half))
        counts = constant(np.where(2 * bins % max(length, 1), 2, 1).astype(x.dtype.numpy))
        x = builder.elementwise(
            lambda a, n: a * n, slice_axis(builder, x, last, len(bins), 0), counts
        )
    y = fourier(builder, x, length, half if onesided and not inverse else length, bool(inverse))
    if inverse and onesided:
        y = slice_axis(builder, y, last - 1, 1, 0)
    return convert(builder, move_axis(builder, y, last - 1, last), dtype)


@operator("DFT", since=20)
def dft(
    builder: Builder,
    x: Value,
    dft_length: Ints | None = None,
    axis: Ints | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along, last = resolve_axis(_one("axis", axis or (-2,)), x.rank), x.rank - 1
    if along == last:
        raise Error("the last axis holds the parts of a number, and cannot be transformed")
    extent = fixed(x.shape[along], "the transformed axis")
    length = _one(
        "dft_length", dft_length or (2 * (extent - 1) if inverse and onesided else extent,)
    )
    order = [*(at for at in range(last) if at != along), along, last]
    result = _transform(builder, builder.transpose(x, order), length, inverse, onesided, None)
    return builder.transpose(result, [order.index(at) for at in range(x.rank)])


@operator("DFT")
def dft_with_axis_attribute(
    builder: Builder,
    x: Value,
    dft_length: Ints | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    return dft(builder, x, dft_length, (axis,), inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    builder: Builder,
    signal: Value,
    frame_step: Ints,
    window: Value | None = None,
    frame_length: Ints | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.rank == 2:  # as PyTorch exports a real signal
        signal = builder.reshape(signal, (*signal.shape, 1))
    if signal.rank != 3:
        raise Error(f"the signal must have the axes (batch, time, parts), unlike {signal.type}")
    batch, extent, parts = signal.shape
    step = _one("frame_step", frame_step)
    implied = extent if window is None else window.type.size
    length = _one("frame_length", frame_length or (fixed(implied, "a frame"),))
    if window is not None and window.shape != (length,):
        raise Error(f"the window {window.type} does not fit frames of {length} samples")
    if step < 1 or not 1 <= length <= least(extent):
        raise Error(f"{signal.type} cannot be cut into frames of {length} samples, {step} apart")
    frames = builder.gather_by(
        signal,
        lambda item, frame, sample, part: (item, frame * step + sample, part),
        (batch, (extent - length) // step + 1, length, parts),
    )
    return _transform(builder, frames, length, 0, onesided, window)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    builder: Builder,
    num_mel_bins: Ints,
    dft_length: Ints,
    sample_rate: Value,
    lower_edge: Value,
    upper_edge: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners are evenly spaced in mel, then rounded down to whole bins."""
    count, length = _one("num_mel_bins", num_mel_bins), _one("dft_length", dft_length)
    scalars = [builder.reshape(x, ()) for x in (sample_rate, lower_edge, upper_edge)]
    wide = F64 if all(x.data is not None for x in scalars) else F32

    def corner(number: Expr, *given: Expr) -> Expr:
        rate, *edges = (cast(x, wide) for x in given)
        low, high = (unary("log1p", edge / 700) for edge in edges)
        hertz = unary("expm1", low + number * (high - low) / (count + 2)) * 700
        return cast(cast(hertz * (length + 1) / rate, I32), wide)

    def weight(at: Expr, left: Expr, centre: Expr, right: Expr) -> Expr:
        slope = select(at < centre, (at - left) / (centre - left), (right - at) / (right - centre))
        return select(equal(at, centre), 1, select((left < at) & (at < right), slope, 0))

    corners = builder.elementwise(
        corner, builder.generate(lambda at: cast(at, wide), [count + 2]), *scalars
    )
    bins = builder.generate(lambda at, _: cast(at, wide), (length // 2 + 1, 1))
    sides = [slice_axis(builder, corners, 0, count, start) for start in range(3)]
    return convert(
        builder, builder.elementwise(weight, bins, *sides), element_type(output_datatype)
    )
