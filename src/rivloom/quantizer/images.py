"""Reads an image file as a model's input: turned upright, resized, cropped and normalized."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from numbers import Real
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.quantizer.options import Options
from rivloom.quantizer.ports import Port

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True, eq=False)
class ImageReader:
    port: Port
    channels_first: bool
    mode: str
    size: tuple[int, int]
    """Height and width, after the crop."""
    resize: tuple[int, ...]
    """Before the crop: the shorter side, both sides, or neither for just enough to cover."""
    mean: Array
    std: Array

    @property
    def white(self) -> int:
        """The brightest pixel, in the units of the mean and the deviation."""
        return 255 if max(self.mean.max(), self.std.max()) > 1 else 1

    def read(self, path: Path) -> Array:
        """Without the batch axis."""
        try:
            with Image.open(path) as file:
                image = self._cropped(self._decoded(file))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            raise Error("it cannot be read as an image. Replace it, or leave it out.") from None
        pixels = np.atleast_3d(np.asarray(image))
        if self.port.dtype != np.uint8:
            pixels = (pixels.astype(np.float32) / (255 // self.white) - self.mean) / self.std
        return pixels.transpose(2, 0, 1) if self.channels_first else pixels

    def _decoded(self, file: Image.Image) -> Image.Image:
        image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise Error("its pixels are floats, whose range is unknown. Give them as an .npy file.")
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip and not scale
            image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        return (image.convert("RGBA") if image.mode == "P" else image).convert(self.mode)

    def _cropped(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        if len(self.resize) == 2:
            wide, high = self.resize[1], self.resize[0]
        else:
            factors = [side / min(image.size) for side in self.resize]
            factor = max(height / image.height, width / image.width, *factors)
            wide, high = (round(side * factor) for side in image.size)
        left, top = (wide - width) // 2, (high - height) // 2
        resized = image.resize((wide, high), Image.Resampling.BICUBIC)
        return resized.crop((left, top, left + width, top + height))


def image_reader(ports: Sequence[Port], options: Options) -> ImageReader:
    port, *others = [port for port in ports if port.fixed is None] or ports
    axes = port.sizes[-3:]
    if others or len(port.sizes) not in (3, 4) or not {axes[0], axes[-1]} & set(_MODES):
        has = ", ".join(f"{port.name!r} {port}" for port in ports)
        raise Error(
            f"images need a model with one input of 1, 3 or 4 channels, and this one has {has}. "
            "Give the samples as .npz files."
        )
    if port.dtype != np.uint8 and port.dtype.kind != "f":
        raise Error(f"images are read as floats or uint8, but the model takes {port}")
    if port.dtype == np.uint8 and (options.mean is not None or options.std is not None):
        raise Error("the model takes pixels as uint8. Leave out --mean and --std.")
    channels_first = axes[0] in _MODES
    channels, height, width = axes if channels_first else (axes[2], axes[0], axes[1])
    assert channels is not None
    resize = _resize(options.resize)
    if not resize and not (height and width):
        raise Error(f"the model takes images of any size, {port}. Choose one with --resize.")
    size = height or resize[0], width or resize[-1]
    if resize and (min(resize) < min(size) or (len(resize) == 2 and np.less(resize, size).any())):
        raise Error(f"--resize is smaller than the model's input of {size[0]}x{size[1]}")
    mean = _per_channel("--mean", options.mean, 0, channels)
    std = _per_channel("--std", options.std, 1, channels)
    if (std <= 0).any():
        raise Error("--std must be above 0")
    return ImageReader(port, channels_first, _MODES[channels], size, resize, mean, std)


def _resize(given: int | Sequence[int] | None) -> tuple[int, ...]:
    if given is None:
        return ()
    sides = np.atleast_1d(given)
    if sides.dtype.kind not in "iu" or sides.shape not in ((1,), (2,)) or (sides < 1).any():
        raise Error(f"--resize takes the shorter side, or a height and a width, not {given!r}")
    return tuple(map(int, sides))


def _per_channel(flag: str, given: object, default: float, channels: int) -> Array:
    values = np.atleast_1d(np.asarray(default if given is None else given, object))
    is_numbers = all(isinstance(each, Real) and isfinite(each) for each in values.flat)
    if not is_numbers or values.shape not in ((1,), (channels,)):
        raise Error(f"{flag} takes one number, or one for each of {channels} channels: {given!r}")
    return values.astype(np.float32)
