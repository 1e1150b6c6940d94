"""Limits on a model, far above real use, so that a damaged one is refused and exhausts nothing.

`docs/models.md` states them.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

import numpy as np

from rivloom.errors import Error
from rivloom.expr import greatest
from rivloom.graph.interpreter import compact
from rivloom.graph.ir import TensorType, Value

_MOST_ELEMENTS = 1 << 40
"""Far more than any memory holds, and few enough that index arithmetic cannot overflow."""
MOST_AXES = 32
MOST_WINDOW_AXES = 5
MOST_SHAPE_VALUES = 1 << 16
"""In an input that is read as a list, such as a shape or the sizes of a split."""
_MOST_NODES = 1_000_000
_DEEPEST_NESTING = 24
"""Of bodies and function calls together."""
_MOST_UNROLLED = 4096
"""Rounds of loops, over the whole model."""
MOST_FOLDED_BYTES = 1 << 31
"""Beyond what the size of the model's own constants allows."""
_FOLDED_PER_STORED_BYTE = 32
"""Enough to turn 4-bit weights into f32 in a few steps."""


def require_nodes(count: int) -> None:
    if count > _MOST_NODES:
        raise Error(
            f"with its functions inlined it has more than the limit of {_MOST_NODES:,} "
            "nodes. Split it, or state what repeats as a Loop."
        )


def require_nesting(depth: int) -> None:
    if depth > _DEEPEST_NESTING:
        raise Error(
            f"its bodies and function calls nest deeper than the limit of {_DEEPEST_NESTING}, "
            "or a function calls itself"
        )


def require_size(type: TensorType, subject: str) -> None:
    if type.rank > MOST_AXES:
        raise Error(f"{subject} has {type.rank} axes, more than the limit of {MOST_AXES}")
    extents = [greatest(extent) for extent in type.shape]
    if min(extents, default=0) < 0:
        raise Error(f"{subject} {type} has a negative size")
    if prod(extents) > _MOST_ELEMENTS:
        raise Error(f"{subject} {type} has more than the limit of 2**40 elements")


class Budget:
    """What a whole model has left of its limits. The builders of its bodies share one."""

    def __init__(self) -> None:
        self._bytes_left = MOST_FOLDED_BYTES
        """Folded constants stay in memory until the model is read, so their total is bounded."""
        self._nodes = self._rounds = 0

    def count_node(self) -> None:
        self._nodes += 1
        require_nodes(self._nodes)

    def count_unrolled_round(self) -> None:
        self._rounds += 1
        if self._rounds > _MOST_UNROLLED:
            raise Error(f"it must be unrolled, and passes the limit of {_MOST_UNROLLED:,} rounds")

    def credit(self, stored: Value) -> None:
        assert stored.data is not None
        self._bytes_left += _FOLDED_PER_STORED_BYTE * compact(stored.data).nbytes

    def charge(self, results: Iterable[Value], inputs: Iterable[Value]) -> None:
        """Views of the inputs, and broadcasts, cost nothing."""
        given = [value.data for value in inputs if value.data is not None]
        for data in (value.data for value in results if value.data is not None):
            if not any(np.may_share_memory(data, array) for array in given):
                self._bytes_left -= compact(data).nbytes
        if self._bytes_left < 0:
            raise Error(
                "the constants that the model computes exceed the limit of 2 GiB. "
                "Store them in the model, or make them inputs."
            )
