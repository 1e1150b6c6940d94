"""How each weight and activation of a prepared model is quantized, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rivloom.expr import Array
from rivloom.quantizer.formats import NumberFormat
from rivloom.quantizer.layers import Layer, along


@dataclass(frozen=True, eq=False)
class Weights:
    """They stand for `(codes - zero_point) * multipliers * scale`."""

    format: NumberFormat
    codes: Array
    """Values of the format, in the shape of the layer's weights and in any NumPy type."""
    scale: Array | None = None
    """A scalar, or one for each output channel. A `cast` format has none."""
    zero_point: Array | None = None
    """In the shape of `scale`. Weights in groups have none."""
    multipliers: Array | None = None
    """From 1 to 255, in the shape of `codes` but with one for each group along the depth axis."""
    group_size: int = 0

    def values(self, layer: Layer) -> Array:
        """What the model computes with, in f32."""
        values = self.codes.astype(np.float32)
        if self.scale is None:
            return values
        scale = along(np.asarray(self.scale, np.float32), layer.channel_axis, values.ndim)
        if self.zero_point is not None:
            values -= np.asarray(self.zero_point, np.float32).reshape(scale.shape)
        return np.asarray(values * (scale * self.multiplier_of_each(layer)))

    def multiplier_of_each(self, layer: Layer) -> Array:
        """In f32, and shaped to broadcast to the codes."""
        if self.multipliers is None:
            return np.ones((), np.float32)
        groups = np.arange(self.codes.shape[layer.depth_axis]) // self.group_size
        return self.multipliers.take(groups, layer.depth_axis).astype(np.float32)

    @property
    def packed_bytes(self) -> int:
        """At the format's true width, with the scales."""
        scales = 0 if self.scale is None else 4 * np.size(self.scale)
        small = sum(np.size(a) for a in (self.zero_point, self.multipliers) if a is not None)
        return -(-self.codes.size * self.format.bits // 8) + scales + small


@dataclass(frozen=True)
class Activation:
    """A tensor is rounded to `(code - zero_point) * scale`. Integer codes are unsigned."""

    format: NumberFormat
    scale: float = 1.0
    zero_point: int = 0
    threshold: float | tuple[float, ...] = 0.0
    """A sign is +1 from here upwards. One for the tensor, or one for each channel."""
    is_signed: bool = False
    """Whether the model holds its bytes as int8, and so 128 less than these codes."""

    def rounded(self, values: Array, channel_axis: int = -1) -> Array:
        """What the model makes of these f32 values."""
        format, scale = self.format, np.float32(self.scale)
        if format.kind == "sign":
            values = values - along(
                np.asarray(self.threshold, np.float32), channel_axis, values.ndim
            )
        if format.kind != "integer":
            return np.asarray(format.round(values / scale) * scale)
        codes = np.clip(np.rint(values / scale), -self.zero_point, format.steps - self.zero_point)
        return np.asarray(codes * scale)


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    weights: Weights | None
    """None leaves them in f32."""
    input: Activation | None = None
    """Rounds what this layer reads. Other readers of that tensor are not affected."""
    bias: Array | None = None
    """An f32 vector to take the place of the model's own. It needs `Layer.bias_at`."""
    half_sums: bool = False
    """Whether a product of two fp16 operands may keep its partial sums in f16."""


@dataclass(frozen=True)
class Plan:
    layers: Mapping[str, QuantizedLayer]
    """By `Layer.name`. The others stay as they are."""
    tensors: Mapping[str, Activation] = field(default_factory=dict)
    """By name: tensors that are rounded where they are made, for all of their readers."""
