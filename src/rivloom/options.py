"""What users say about a model's inputs when they compile it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from rivloom.errors import Error


@dataclass(frozen=True)
class Range:
    """The values that a dimension may take at run time, both ends included."""

    low: int
    high: int

    def __post_init__(self) -> None:
        if not 1 <= self.low <= self.high < 1 << 31:
            raise Error(f"{self} is not a range of sizes: it needs 1 <= low <= high < 2**31")

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


@dataclass(frozen=True)
class Bindings:
    """Sizes for whatever the model leaves open, and values for inputs that are to be fixed."""

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Whole shapes, by the input's name."""
    dims: Mapping[str, int | Range] = field(default_factory=dict)
    """Dimensions by their own name, or as `INPUT:AXIS`."""
    consts: Mapping[str, object] = field(default_factory=dict)
    """By the input's name: a number, an array or nested list, or the path of an `.npy` file."""

    def __post_init__(self) -> None:
        for name, size in self.dims.items():
            if not isinstance(size, Integral | Range):
                raise Error(f"dimension {name!r} takes an int or a rivloom.Range, not {size!r}")
        for name, shape in self.shapes.items():
            if not isinstance(shape, Iterable) or not all(isinstance(n, Integral) for n in shape):
                raise Error(f"the shape of {name!r} must be a sequence of ints, not {shape!r}")
