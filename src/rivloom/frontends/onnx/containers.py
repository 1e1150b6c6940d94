"""ONNX's sequences and optionals. They exist only at compile time: a sequence is a tuple of
tensors, and an optional that holds something is that thing itself."""

from __future__ import annotations

from dataclasses import dataclass

from rivloom.errors import Error
from rivloom.graph.ir import Value


@dataclass(frozen=True)
class Tensors:
    """A sequence."""

    items: tuple[Value, ...]


@dataclass(frozen=True)
class Nothing:
    """An empty optional."""


Operand = Value | Tensors | Nothing


def as_tensor(operand: Operand, role: str) -> Value:
    if not isinstance(operand, Value):
        raise Error(f"{role} is a sequence or an empty optional. Only tensors are supported there.")
    return operand
