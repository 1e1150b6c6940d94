"""What users say about a model's inputs when they compile it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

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
    """Sizes for whatever the model leaves open."""

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Whole shapes, by the input's name."""
    dims: Mapping[str, int | Range] = field(default_factory=dict)
    """Dimensions by their own name, or as `INPUT:AXIS`."""
