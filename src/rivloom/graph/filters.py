"""Tells the convolutions that are filters of one signal or one image from a network's layers."""

from __future__ import annotations

from rivloom.expr.dtypes import F32
from rivloom.graph import ops
from rivloom.graph.ir import Op, TensorType


def is_filter(op: Op | None, weights: TensorType) -> bool:
    """Its kernel reads each element of the input once, so that may be any formula."""
    if not isinstance(op, ops.Conv) or weights.shape[:2] != (1, 1) or op.groups != 1:
        return False
    is_plain = weights.dtype is op.accumulator is F32 and op.dot is None and not op.is_pointwise
    return is_plain and len(op.windows) <= 2 and all(window.stride == 1 for window in op.windows)
