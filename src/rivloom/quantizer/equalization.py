"""Evens out channels before anything is rounded. The model's result stays the same.

Cross-layer equalization (Nagel et al., 2019) balances the weights of neighbouring layers, for a
scale per tensor. Smoothing (as in SmoothQuant, Xiao et al., 2022) moves the range of activations'
outlying channels into the weights that read them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from rivloom.expr import Array
from rivloom.quantizer.choices import Choice
from rivloom.quantizer.editing import Editor, set_input
from rivloom.quantizer.layers import Layer, name_of
from rivloom.quantizer.matrices import as_matrices
from rivloom.quantizer.probing import tensors_of
from rivloom.quantizer.rounding import in_groups
from rivloom.quantizer.spool import Spool
from rivloom.quantizer.statistics import Channels
from rivloom.quantizer.streams import Stream, find_streams

_SWEEPS = 20
_SETTLED = 0.01
_QUIETEST = 1 / 32
"""Of the loudest channel. One that the samples left quiet may not be so on other data."""
_STRENGTHS = (0.25, 0.5, 0.75)
_WORTH_FOLDING = 0.9
_WORTH_A_NODE = 0.6
"""The share of the noise that may remain, if smoothing is to cost a multiplication."""


def equalize_weights(model: ir.Model, layers: Sequence[Layer]) -> None:
    """Gives each channel the same range in the layers that make it as in those that read it."""
    editor = Editor(model.graph)
    streams = [stream for stream in find_streams(layers) if stream.sources]
    for _ in range(_SWEEPS):
        change = 0.0
        for stream in streams:
            made = np.max([_peaks(layer).max(-1).reshape(-1) for layer in stream.sources], axis=0)
            read = np.max([_peaks(layer).max(1).reshape(-1) for layer in stream.readers], axis=0)
            is_live = (made > 1e-6 * made.max()) & (read > 1e-6 * read.max())
            factors = np.sqrt(np.divide(made, read, out=np.ones_like(made), where=is_live))
            stream.rescale(editor, factors)
            change = max(change, float(np.abs(np.log(factors)).max()))
        if change < _SETTLED:
            break


def smooth(
    model: ir.Model,
    layers: Sequence[Layer],
    choices: Mapping[str, Choice],
    samples: Spool,
    tabulated: Collection[ir.Value] = (),
) -> None:
    """The factors are folded into the constants before. Where that would disturb other readers,
    as after the norm of a BERT, a Mul goes before the rounding, unless that input is to be
    `tabulated`: one table cannot serve channels with different factors."""
    editor = Editor(model.graph)
    folded = find_streams(layers)
    others = [layer for layer in layers if layer.input not in tabulated]
    streams = [*folded, *_behind_a_node(others, folded, choices)]
    streams = [s for s in streams if any(_has_steps(choices[each.name]) for each in s.readers)]
    readers = [layer for stream in streams for layer in stream.readers]
    proposing, judging = _measure(model, readers, samples)
    for stream in streams:
        noises = [_Noise(r, choices[r.name], judging[name_of(r.input)]) for r in stream.readers]
        seen = [proposing[name_of(layer.input)] for layer in stream.readers]
        candidates = list(_candidates(seen, noises))
        totals = [sum(noise(factors) for noise in noises) for factors in candidates]
        is_free = bool(stream.sources or stream.constants)
        if min(totals) < totals[0] * (_WORTH_FOLDING if is_free else _WORTH_A_NODE):
            factors = candidates[int(np.argmin(totals))]
            stream.rescale(editor, factors)
            if not is_free:
                _divide_input(editor, stream.readers, factors)


def _measure(model: ir.Model, layers: Sequence[Layer], samples: Spool) -> list[dict[str, Channels]]:
    """The layers' inputs, over two halves of the samples. Factors come from one and are judged on
    the other, for those that fit each channel's peak too closely get new data clipped."""
    axes = {name_of(layer.input): layer.input_axis for layer in layers}
    halves = [{name: Channels(axis) for name, axis in axes.items()} for _ in range(2)]
    for at, sample in enumerate(tensors_of(model, axes, samples, "Measuring channels")):
        for name, channels in halves[at % 2].items():
            channels.add(sample.arrays[name])
    return halves if len(samples) > 1 else [halves[0]] * 2


def _has_steps(choice: Choice) -> bool:
    return any(_steps(choice))


def _steps(choice: Choice) -> tuple[float, float]:
    """Of weights and activations, as shares of their largest magnitude. A float has none that
    rescaling could change, and a sign none that it could improve."""
    weights, activations = choice.weights, choice.activations
    is_even = weights is not None and (weights.kind == "integer" or weights.bits == 4)
    return (
        2 ** (1 - weights.bits) if weights and is_even else 0,
        1 / activations.steps if activations and activations.kind == "integer" else 0,
    )


def _behind_a_node(
    layers: Sequence[Layer], folded: Sequence[Stream], choices: Mapping[str, Choice]
) -> list[Stream]:
    taken = {layer for stream in folded for layer in stream.readers}
    streams: dict[ir.Value, Stream] = {}
    for layer in layers:
        is_plain = layer.kind == "dense" and layer.input_axis == -1 and not layer.shares_weights
        if is_plain and layer not in taken and _steps(choices[layer.name])[1]:
            streams.setdefault(layer.input, Stream()).readers.append(layer)
    return list(streams.values())


def _divide_input(editor: Editor, readers: Sequence[Layer], factors: Array) -> None:
    value = readers[0].input
    gains = editor.constant(f"{name_of(value)}_smoothing", 1 / factors)
    smoothed = editor.node(readers[0].node, "Mul", [value, gains], f"{name_of(value)}_smoothed")
    for layer in readers:
        set_input(layer.node, layer.input_slot, smoothed)


def _peaks(layer: Layer) -> Array:
    """`[groups, output channels, input channels]`."""
    return np.asarray(np.abs(as_matrices(layer, layer.weights)).max(axis=2))


class _Noise:
    """Estimates a layer's rounding noise over its signal, given the factors of its input."""

    def __init__(self, layer: Layer, choice: Choice, seen: Channels) -> None:
        matrices = as_matrices(layer, layer.weights)
        self.seen, self.peaks, self._taps = seen, _peaks(layer), matrices.shape[2]
        self._gains = np.square(matrices).sum((1, 2), dtype=np.float64).reshape(-1)
        self._weight_step, self._input_step = _steps(choice)
        size = choice.group_size
        self._size = size if isinstance(size, int) else matrices.shape[-1]

    def __call__(self, factors: Array) -> float:
        step = (self.seen.peak / factors).max() * self._input_step
        of_inputs = step**2 * (self._gains * factors**2).sum()
        shape = (len(self.peaks), 1, -1)
        steps = in_groups(self.peaks * factors.reshape(shape), self._size).max(-1)
        power = in_groups((self.seen.power / factors**2).reshape(shape), self._size).sum(-1)
        of_weights = (np.square(steps) * power).sum() * self._taps * self._weight_step**2
        return float((of_inputs + of_weights) / ((self._gains * self.seen.power).sum() + 1e-30))


def _candidates(seen: Sequence[Channels], noises: Sequence[_Noise]) -> Iterator[Array]:
    """The first changes nothing."""
    peak = _profile([channels.peak for channels in seen])
    typical = _profile([np.sqrt(channels.power) for channels in seen])
    weights = _profile([noise.peaks.max(1).reshape(-1) for noise in noises])
    yield np.ones_like(peak)
    for strength in _STRENGTHS:
        for factors in (peak**strength, typical**strength):
            yield factors
            yield factors / weights ** (1 - strength)


def _profile(levels: Sequence[Array]) -> Array:
    """Each channel's level against the loudest, where it is highest."""
    shares = [each / (each.max() or 1) for each in levels]
    return np.asarray(np.max(shares, axis=0).clip(min=_QUIETEST), np.float32)
