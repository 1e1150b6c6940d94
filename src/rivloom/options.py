"""What users say about a model's inputs when they compile it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from rivloom.errors import Error

DEFAULT_TARGET, DEFAULT_EXPLORED_TARGET = "spacemit-k1", "npu32"


@dataclass(frozen=True)
class Range:
    """The values that a dimension may take at run time, both ends included. Only the length of a
    cache starts at 0."""

    low: int
    high: int

    def __post_init__(self) -> None:
        if not (0 <= self.low <= self.high < 1 << 31 and self.high):
            raise Error(f"{self} is not a range of sizes: it needs 0 <= low <= high < 2**31")

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


@dataclass(frozen=True)
class Bindings:
    """Sizes for whatever the model leaves open, and values for inputs that are to be fixed."""

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Whole shapes, by the input's name."""
    dims: Mapping[str, int | Range | str] = field(default_factory=dict)
    """Dimensions by their own name, or as `INPUT:AXIS`. Text is a sum of others: `past + seq`."""
    consts: Mapping[str, object] = field(default_factory=dict)
    """By the input's name: a number, an array or nested list, or the path of an `.npy` file."""
    settled: Mapping[str, Any] = field(default_factory=dict)
    """Sizes or variables that the compiler itself gives to dimensions, over what `dims` say."""
    suggested: Mapping[str, Any] = field(default_factory=dict)
    """Likewise, or ranges, for the dimensions of which `dims` say nothing."""
    offered: Bindings | None = None
    """More of them, meant for whichever of several models has such names."""
    claimed: set[str] = field(default_factory=set, compare=False)
    """The names among these that a model has turned out to have."""

    def __post_init__(self) -> None:
        for name, size in self.dims.items():
            if not isinstance(size, Integral | Range | str):
                raise Error(f"dimension {name!r} takes an int or a rivloom.Range, not {size!r}")
        for name, shape in self.shapes.items():
            if not isinstance(shape, Iterable) or not all(isinstance(n, Integral) for n in shape):
                raise Error(f"the shape of {name!r} must be a sequence of ints, not {shape!r}")
