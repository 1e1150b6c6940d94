"""From samples to spectra: frames, windows, the FFT, mel bands and cepstra."""

from __future__ import annotations

from typing import Literal

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array, Expr, fma, least, unary
from rivloom.expr.dtypes import F32
from rivloom.frontends.axes import fixed, times
from rivloom.frontends.fourier import fourier
from rivloom.frontends.lookup import component, move_axis, with_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.frontends.onnx.operators.indexing import pad
from rivloom.frontends.onnx.registry import own_operator
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value

SIGNAL = "rivloom.signal"

Kind = Literal["hann", "hamming", "blackman", "rectangular"]
Filters = Literal["tensorflow", "htk", "slaney"]

MOST_BANDS = 1024
_LONGEST_WINDOW, _LONGEST_FRAME = 1 << 24, 1 << 15
_COSINES: dict[Kind, tuple[float, ...]] = {
    "hann": (0.5, -0.5),
    "hamming": (0.54, -0.46),
    "blackman": (0.42, -0.5, 0.08),
    "rectangular": (1,),
}


def as_signal(builder: Builder, x: Value) -> Value:
    if x.rank == 0 or 0 in x.shape:
        raise Error(f"a signal has samples along its last axis, unlike {x.type}")
    return convert(builder, x, F32)


@own_operator(SIGNAL, "Frame")
def frame(builder: Builder, x: Value, *, length: int, step: int) -> Value:
    x = as_signal(builder, x)
    if step < 1 or not 1 <= length <= least(x.shape[-1]):
        raise Error(f"{x.type} cannot be cut into frames of {length} samples, {step} apart")
    shape = (*x.shape[:-1], (x.shape[-1] - length) // step + 1, length)
    return builder.gather_by(x, lambda *at: (*at[:-2], at[-2] * step + at[-1]), shape)


@own_operator(SIGNAL, "Window")
def window(builder: Builder, x: Value, *, kind: Kind = "hann", periodic: bool = True) -> Value:
    x = as_signal(builder, x)
    if (length := fixed(x.shape[-1], "a window")) > _LONGEST_WINDOW:
        raise Error(f"a window has at most {_LONGEST_WINDOW:,} samples, not {length:,}")
    if length == 1 or kind == "rectangular":
        return x
    phase = 2 * np.pi * np.arange(length) / (length if periodic else length - 1)
    weights = np.sum([a * np.cos(n * phase) for n, a in enumerate(_COSINES[kind])], 0)
    return builder.elementwise(lambda a, w: a * w, x, constant(weights.astype(np.float32)))


@own_operator(SIGNAL, "FFT")
def fft(
    builder: Builder,
    x: Value,
    *,
    length: int | None = None,
    complex: bool = False,
    inverse: bool = False,
) -> Value:
    x = as_signal(builder, x)
    if complex and (x.rank < 2 or x.shape[-1] != 2):
        raise Error(f"a complex signal has its two parts along the last axis, unlike {x.type}")
    if inverse and not complex:
        raise Error("the inverse takes a complex signal. Give complex = 1 too.")
    parts = (
        move_axis(builder, x, x.rank - 1, x.rank - 2)
        if complex
        else with_axis(builder, x, x.rank - 1)
    )
    length = fixed(parts.shape[-1], "the transformed axis") if length is None else length
    y = fourier(builder, parts, length, length if complex else length // 2 + 1, inverse)
    return move_axis(builder, y, y.rank - 2, y.rank - 1)


@own_operator(SIGNAL, "MelSpectrogram")
def mel_spectrogram(
    builder: Builder,
    x: Value,
    *,
    sample_rate: float,
    frame_length: int,
    frame_step: int,
    bands: int,
    fft_length: int | None = None,
    low: float = 0,
    high: float | None = None,
    power: Literal[1, 2] = 2,
    kind: Kind = "hann",
    filters: Filters = "htk",
    center: bool = False,
) -> Value:
    """Bins above the highest band are never computed."""
    length, high = frame_length if fft_length is None else fft_length, high or sample_rate / 2
    if not 1 <= frame_length <= length <= _LONGEST_FRAME:
        raise Error(
            f"it needs 1 <= frame_length <= fft_length <= {_LONGEST_FRAME:,}, "
            f"and they are {frame_length} and {length}"
        )
    if not (0 <= low < high <= sample_rate / 2 and 1 <= bands <= MOST_BANDS):
        raise Error(
            f"it needs 1 to {MOST_BANDS:,} bands within half the sample rate, "
            f"not {bands} from {low:g} to {high:g} Hz at {sample_rate:g} Hz"
        )
    x = as_signal(builder, x)
    if center:  # as if each frame had `length` samples, with the window in their middle
        before = length // 2 - (length - frame_length) // 2
        after = length // 2 - (length - frame_length + 1) // 2
        x = pad(builder, x, (before, after), axes=(-1,), mode="reflect")
    frames = window(builder, frame(builder, x, length=frame_length, step=frame_step), kind=kind)
    weights = _mel_weights(np.fft.rfftfreq(length, 1 / sample_rate), bands, low, high, filters)
    bins = int(np.flatnonzero(weights.any(1)).max(initial=0)) + 1
    spectrum = fourier(builder, with_axis(builder, frames, frames.rank - 1), length, bins, False)

    def strength(real: Expr, imaginary: Expr) -> Expr:
        squared = fma(real, real, imaginary * imaginary)
        return squared if power == 2 else unary("sqrt", squared)

    parts = (component(builder, spectrum, spectrum.rank - 2, part) for part in range(2))
    return times(builder, builder.elementwise(strength, *parts), weights[:bins])


def _mel_weights(hertz: Array, bands: int, low: float, high: float, filters: Filters) -> Array:
    """Triangles whose corners are evenly spaced in mel, shaped (bins, bands)."""
    knee, per_mel, per_log = (
        1000,
        200 / 3,
        27 / np.log(6.4),
    )  # Slaney's scale is linear up to a knee

    def mel_of(f: Array) -> Array:
        if filters != "slaney":
            return np.log1p(f / 700)
        return np.asarray(np.minimum(f, knee) / per_mel + np.log(np.maximum(f / knee, 1)) * per_log)

    def hertz_of(mel: Array) -> Array:
        if filters != "slaney":
            return np.expm1(mel) * 700
        return np.asarray(
            np.minimum(mel * per_mel, knee) * np.exp(np.maximum(mel - knee / per_mel, 0) / per_log)
        )

    first, last = mel_of(np.array([low, high]))
    corners = np.linspace(first, last, bands + 2)
    at, corners = (
        (mel_of(hertz), corners) if filters == "tensorflow" else (hertz, hertz_of(corners))
    )
    weights = np.stack([np.interp(at, corners[n : n + 3], [0, 1, 0]) for n in range(bands)], 1)
    return weights * 2 / (corners[2:] - corners[:-2]) if filters == "slaney" else weights


@own_operator(SIGNAL, "MFCC")
def mfcc(
    builder: Builder,
    mel: Value,
    *,
    coefficients: int,
    offset: float = 1e-6,
    norm: Literal["ortho", "htk"] = "ortho",
) -> Value:
    mel = as_signal(builder, mel)
    if not 1 <= coefficients <= (bands := fixed(mel.shape[-1], "the bands")) <= MOST_BANDS:
        raise Error(
            f"it needs 1 <= coefficients <= bands <= {MOST_BANDS:,}, "
            f"and they are {coefficients} and {bands}"
        )
    phase = np.outer(np.arange(bands) + 0.5, np.arange(coefficients)) * np.pi / bands
    basis = np.cos(phase) * np.sqrt(2 / bands)
    basis[:, 0] /= np.sqrt(2) if norm == "ortho" else 1
    return times(builder, builder.elementwise(lambda a: unary("log", a + offset), mel), basis)
