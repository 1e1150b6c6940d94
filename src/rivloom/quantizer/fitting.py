"""Fits each layer's weights and bias to the inputs that it sees on the calibration samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rivloom.expr import Array
from rivloom.progress import task
from rivloom.quantizer.choices import Choice
from rivloom.quantizer.layers import Layer, name_of
from rivloom.quantizer.matrices import as_matrices, has_rows, sample_rows
from rivloom.quantizer.plan import Activation, QuantizedLayer, Weights
from rivloom.quantizer.probing import tensors_of
from rivloom.quantizer.rounding import Inputs, round_weights
from rivloom.quantizer.spool import Spool
from rivloom.quantizer.statistics import Moments

_COVARIANCE_BYTES = 1 << 30
"""Of the layers that one pass over the samples serves."""
_DEEPEST = 8192
"""A deeper layer is rounded to nearest, for factoring its covariance would take minutes."""
_ROWS = 16384
"""That a layer is to see over all samples, where they have that many positions."""
_BIAS_STEPS = 1 << 28


@dataclass(frozen=True)
class Techniques:
    """All are on for users. Tests and benchmarks turn one off to see what it is worth."""

    equalization: bool = True
    smoothing: bool = True
    compensation: bool = True
    bias_correction: bool = True


@dataclass(frozen=True)
class Job:
    layer: Layer
    choice: Choice
    input: Activation | None

    @property
    def depth(self) -> int:
        return self.layer.weights.size // self.layer.channels

    @property
    def learns(self) -> bool:
        """Whether its errors are large enough for the samples to be of use."""
        return has_rows(self.layer) and any(format.kind != "cast" for format in self.choice.formats)

    @property
    def compensates(self) -> bool:
        has_scale = self.choice.weights is not None and self.choice.weights.kind != "cast"
        return (
            self.learns and has_scale and self.depth <= _DEEPEST and not self.layer.shares_weights
        )


@dataclass(frozen=True)
class _Seen:
    exact: Moments
    rounded: Moments


def fit_layers(
    model: ir.Model, jobs: Sequence[Job], samples: Spool | None, techniques: Techniques
) -> dict[str, QuantizedLayer]:
    fitted: dict[str, QuantizedLayer] = {}
    shared: dict[object, Weights] = {}
    for batch in _batches(jobs):
        seen = _observe(model, batch, samples, techniques) if samples else {}
        with task("Rounding weights", sum(job.layer.weights.size for job in batch)) as advance:
            for job in batch:
                layer, own = job.layer, seen.pop(job.layer.name, None)
                corrects = techniques.bias_correction and layer.bias_at is not None
                key = layer.weight_value, layer.channel_axis, _rounding_of(job.choice)
                if job.choice.weights is not None and key not in shared:
                    shared[key] = _weights(job, own, corrects)
                weights = shared.get(key)
                bias = _corrected_bias(layer, weights, own) if own and corrects else None
                fitted[layer.name] = QuantizedLayer(weights, job.input, bias)
                advance(layer.weights.size)
    return fitted


def _rounding_of(choice: Choice) -> Choice:
    """The activations have a say only in the multipliers of groups."""
    return choice if isinstance(choice.group_size, int) else replace(choice, activations=None)


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    batch: list[Job] = []
    held = 0
    for job in jobs:
        size = 4 * job.layer.groups * job.depth**2 if job.compensates else 0
        if batch and held + size > _COVARIANCE_BYTES:
            yield batch
            batch, held = [], 0
        batch.append(job)
        held += size
    yield batch


def _observe(
    model: ir.Model, jobs: Sequence[Job], samples: Spool, techniques: Techniques
) -> dict[str, _Seen]:
    jobs, random = [job for job in jobs if job.learns], np.random.default_rng(0)
    seen = {
        job.layer.name: _Seen(Moments(job.compensates and techniques.compensation), Moments(False))
        for job in jobs
    }
    names, most = [name_of(job.layer.input) for job in jobs], -(-_ROWS // len(samples))
    for sample in tensors_of(model, names, samples, "Measuring the layers' inputs"):
        for job, name in zip(jobs, names, strict=True):
            rows, rounded = paired_rows(job.layer, sample.arrays[name], job.input, most, random)
            seen[job.layer.name].exact.add(rows)
            seen[job.layer.name].rounded.add(_unclipped(rows, rounded, job.input))
    return seen


def _unclipped(rows: Array, rounded: Array, activation: Activation | None) -> Array:
    """Eight bits clip only rare outliers. A bias that made up for those would be wrong for every
    other position."""
    if activation is None or activation.format.bits < 8 or activation.format.kind != "integer":
        return rounded
    return np.where(np.abs(rows - rounded) > activation.scale, rows, rounded)


def paired_rows(
    layer: Layer,
    input: Array,
    activation: Activation | None,
    most: int,
    random: np.random.Generator,
) -> tuple[Array, Array]:
    """Rows of the input as it is, and the same rows once it is rounded."""
    state = random.bit_generator.state
    rows = sample_rows(layer, input, most, random)
    if activation is None:
        return rows, rows
    if activation.format.kind != "sign":
        return rows, activation.rounded(rows)
    random.bit_generator.state = state  # padding stays zero, which is not a sign
    return rows, sample_rows(layer, activation.rounded(input, layer.input_axis), most, random)


def _weights(job: Job, seen: _Seen | None, corrects: bool) -> Weights:
    # What the bias is going to make up for need not burden the weights.
    products = seen.exact.products(centred=corrects) if seen else None
    inputs = None if seen is None or products is None else Inputs(products, seen.exact.count)
    bias, least_scale = job.layer.bias, np.zeros(())
    if bias is not None and job.input is not None and job.input.format.kind == "integer":
        least_scale = np.abs(bias) / (job.input.scale * _BIAS_STEPS)  # so that it fits 32 bits
    return round_weights(job.layer, job.choice, inputs, least_scale)


def _corrected_bias(layer: Layer, weights: Weights | None, seen: _Seen) -> Array | None:
    """The bias with which each channel has the mean that it has in the float model."""
    if not seen.exact.count:
        return None
    rounded = layer.weights if weights is None else weights.values(layer)
    exact = multiply(layer, layer.weights, seen.exact.mean[:, np.newaxis])
    shift = (exact - multiply(layer, rounded, seen.rounded.mean[:, np.newaxis]))[0]
    return np.asarray(shift if layer.bias is None else layer.bias + shift, np.float32)


def multiply(layer: Layer, weights: Array, rows: Array) -> Array:
    """The layer's results for these rows, without the bias: `[positions, output channels]`."""
    matrices = as_matrices(layer, weights)
    products = rows @ matrices.reshape(*matrices.shape[:2], -1).transpose(0, 2, 1)
    return np.asarray(products.transpose(1, 0, 2).reshape(rows.shape[1], layer.channels))
