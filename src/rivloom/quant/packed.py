"""Weights of fewer than 8 bits, which stay packed in the program and are unpacked as it runs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Value
from rivloom.graph.ops import Composite


@dataclass(frozen=True)
class Unpack(Composite):
    """`fields_of` a tensor of bytes."""

    @property
    def folds(self) -> bool:
        """Folding would store each field as a byte, and then as a float."""
        return False


def fields_of(builder: GraphBuilder, packed: Value, bits: int) -> Value:
    """Bytes shaped (..., columns) as their fields, lowest first, shaped (..., fields, columns)."""
    apart = builder.reshape(packed, (*packed.shape[:-1], 1, packed.shape[-1]))
    shifts = constant(np.arange(0, 8, bits, dtype=np.uint8)[:, None])
    return builder.elementwise(lambda byte, shift: byte >> shift & (1 << bits) - 1, apart, shifts)


def unpack(builder: GraphBuilder, packed: Value, bits: int) -> Value:
    body = GraphBuilder()
    fields = fields_of(body, body.input("", packed.type), bits)
    return builder.apply(Unpack("unpack", (), body.finish([fields])), packed)
