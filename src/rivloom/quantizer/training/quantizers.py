"""The learned state of one weight tensor or one activation site, from and back to a plan's."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from rivloom.expr import Array
from rivloom.quantizer.layers import Layer, along
from rivloom.quantizer.plan import Activation, Weights
from rivloom.quantizer.training.fake_quantize import Grid, counts_of, fake_quantize

_LEAST_SCALE = 2.0**-6
"""Of the calibrated one."""


def _floats(values: Array | float | tuple[float, ...]) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32, order="C"))


def size_of(values: Array, axes: tuple[int, ...] | None = None) -> Array:
    """The root mean square, along `axes` or of all."""
    squares = np.square(values, dtype=np.float64)
    return np.asarray(np.sqrt(squares.mean(axes, keepdims=axes is not None)))


class Learned(nn.Module):
    """A tensor whose parameter counts in a unit of about the tensor's own size. One learning rate
    then suits every layer of every model, though folding a batch norm rescales each filter."""

    def __init__(self, start: Array | float, unit: Array | float, is_learned: bool = True) -> None:
        super().__init__()
        self.register_buffer("unit", _floats(np.where(np.asarray(unit) > 0, unit, 1)))
        self.relative = nn.Parameter(_floats(start) / self.unit, is_learned)

    def forward(self) -> Tensor:
        return self.relative * self.unit

    def array(self) -> Array:
        return np.asarray(self().detach().numpy())


class Quantizer(nn.Module):
    """A scale and a zero point."""

    def __init__(
        self, grid: Grid, scale: Array | float, zero_point: Array | float, keeps_zero: bool = False
    ) -> None:
        super().__init__()
        self.grid = grid
        self.scale = Learned(scale, scale, grid.format.kind != "cast")
        # A zero point of 0 saves the kernel work, and after a ReLU there is no better one.
        span = grid.largest - grid.lowest if grid.format.kind == "integer" else 1
        self.zero_point = Learned(zero_point, span, bool(np.any(zero_point)) and not keeps_zero)

    def limited(self) -> tuple[Tensor, Tensor]:
        """The scale, positive, and the zero point, a code. Gradients ignore both limits."""
        scale, zero = self.scale(), self.zero_point()
        positive = scale.detach().maximum(self.scale.unit * _LEAST_SCALE)
        whole = zero.detach().clamp(self.grid.lowest, self.grid.largest).round()
        return positive + (scale - scale.detach()), whole + (zero - zero.detach())


class ActivationQuantizer(Quantizer):
    """`layer` is a reader of the tensor. It gives a sign's threshold its channels."""

    def __init__(self, start: Activation, layer: Layer | None, holds_codes: bool) -> None:
        format, is_sign = start.format, start.format.kind == "sign"
        is_unsigned = format.kind == "integer"
        low, high = (0, format.steps) if is_unsigned else (format.lowest, format.largest)
        # No sign depends on the scale, so for signs that derivative is the exact one.
        grid = Grid(format, low, high, clips_gradient=True, holds_codes=holds_codes or is_sign)
        super().__init__(grid, start.scale, start.zero_point, keeps_zero=start.is_signed)
        self.start, self.threshold = start, None
        if is_sign:
            levels = np.asarray(start.threshold)
            if levels.ndim and layer is not None:
                levels = layer.along_input(levels)
            self.threshold = Learned(levels, start.scale)

    def forward(self, x: Tensor) -> Tensor:
        centred = x if self.threshold is None else x - self.threshold()
        return fake_quantize(centred, *self.limited(), self.grid)

    def planned(self) -> Activation:
        scale, zero_point = (each.item() for each in self.limited())
        result = replace(self.start, scale=scale, zero_point=int(zero_point))
        if self.threshold is None:
            return result
        levels = self.threshold.array()
        threshold = tuple(levels.ravel().tolist()) if levels.ndim else float(levels)
        return replace(result, threshold=threshold)


class WeightQuantizer(Quantizer):
    """Float weights that round to the codes. Groups keep the multipliers that they start with."""

    def __init__(self, start: Weights, layer: Layer, holds_codes: bool) -> None:
        format, weights = start.format, layer.weights
        holds_codes = holds_codes or format.kind == "sign"
        grid = Grid(
            format, format.lowest, format.largest, clips_gradient=False, holds_codes=holds_codes
        )
        scale, zero_point = (
            along(np.asarray(each, np.float32), layer.channel_axis, weights.ndim)
            for each in (_or(start.scale, 1), _or(start.zero_point, 0))
        )
        super().__init__(grid, scale, zero_point)
        self.start = start
        self.register_buffer("multipliers", _floats(start.multiplier_of_each(layer)))
        within = tuple(axis for axis in range(weights.ndim) if axis != layer.channel_axis)
        latent = self._nearest_with_codes(_floats(weights), _floats(start.values(layer))).numpy()
        unit = size_of(latent, within)
        self.weights = Learned(latent, np.where(unit > 0, unit, size_of(latent)))

    def forward(self) -> Tensor:
        scale, zero_point = self.limited()
        return fake_quantize(self.weights(), scale * self.multipliers, zero_point, self.grid)

    @torch.no_grad()
    def planned(self) -> Weights:
        start, (scale, zero_point) = self.start, self.limited()
        codes = (self._counts(self.weights()) + zero_point).numpy()
        scale, zero_point = (
            None if old is None else new.numpy().reshape(np.shape(old))
            for old, new in ((start.scale, scale), (start.zero_point, zero_point))
        )
        return replace(start, codes=codes, scale=scale, zero_point=zero_point)

    def _counts(self, weights: Tensor) -> Tensor:
        scale, zero_point = self.limited()
        return counts_of(weights, scale * self.multipliers, zero_point, self.grid)

    @torch.no_grad()
    def _nearest_with_codes(self, weights: Tensor, rounded: Tensor) -> Tensor:
        """Calibration may have rounded a weight to a farther code, to make up for others. Moving
        it just enough to round that way lets training start from calibration's result."""
        wanted, latent = self._counts(rounded), rounded
        for share in (1 / 16, 1 / 4, 1 / 2, 3 / 4, 1):
            candidate = rounded.lerp(weights, share)
            latent = candidate.where(self._counts(candidate) == wanted, latent)
        return latent


class WholeBias(nn.Module):
    """A bias that is added to an integer sum, and so counts in that sum's steps."""

    def __init__(self, bias: Learned, weights: Quantizer, input: Quantizer) -> None:
        super().__init__()
        self.bias, self.weights, self.input = bias, weights, input

    def forward(self) -> Tensor:
        bias, step = self.bias(), (self.weights.limited()[0] * self.input.limited()[0]).flatten()
        return bias + ((bias / step).round() * step - bias).detach()


def _or(values: Array | None, default: float) -> Array:
    return np.asarray(default) if values is None else values
