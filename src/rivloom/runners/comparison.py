"""Compares one tensor with its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array

DEFAULT_RTOL = 1e-4


@dataclass(frozen=True)
class Tolerance:
    """A float may differ by `atol` plus `rtol` of the largest finite magnitude in the reference
    tensor; an integer by `atol` alone."""

    rtol: float = DEFAULT_RTOL
    atol: float = 0

    def __post_init__(self) -> None:
        for flag, value in (("--rtol", self.rtol), ("--atol", self.atol)):
            if not 0 <= value < math.inf:
                raise Error(f"{flag} must be a finite number, zero or more, not {value}")

    def with_step(self, step: float) -> Tolerance:
        """For a tensor that may also differ by one quantization step."""
        return replace(self, atol=self.atol + step)


@dataclass(frozen=True)
class Comparison:
    tensor: str
    ok: bool
    error: float | None
    """The largest difference. None where there is no such number, as between NaN and 1."""
    allowed: float
    largest: float
    """The reference's largest finite magnitude."""
    problem: str = ""
    """Where and how they differ, if they do."""


def compare(name: str, actual: Array, expected: Array, tolerance: Tolerance) -> Comparison:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        ours, theirs = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Comparison(name, False, None, 0, 0, f"it is {ours}, but should be {theirs}")
    is_exact = expected.dtype.kind in "biu"
    wide = expected.astype(np.float64)
    largest = float(np.abs(wide[np.isfinite(wide)]).max(initial=0))
    allowed = tolerance.atol + (0 if is_exact else tolerance.rtol * largest)
    differences = _differences(actual, expected, is_exact)
    error = float(differences.max(initial=0))
    if error <= allowed:
        return Comparison(name, True, error, allowed, largest)
    worst = np.unravel_index(differences.argmax(), differences.shape)
    problem = (
        f"{np.count_nonzero(differences > allowed):,} of {actual.size:,} elements differ; "
        f"{list(map(int, worst))} is {actual[worst]!s}, but should be {expected[worst]!s}"
    )
    return Comparison(name, False, error if error < math.inf else None, allowed, largest, problem)


def _differences(actual: Array, expected: Array, is_exact: bool) -> Array:
    """A NaN or an infinity is no distance from its like, and infinitely far from anything else."""
    with np.errstate(all="ignore"):
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        distance = np.abs(ours - theirs)
    if is_exact:  # two 64-bit integers may round to one float
        return np.where(actual == expected, 0, np.maximum(distance, 1))
    alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.where(alike, 0, np.where(np.isnan(distance), np.inf, distance))
