"""What an instruction does, as typed statements: the simulator's source and the selector's.

An operand is a variable of its own name. Scalar registers are read before the first statement and
written after the last. Inside `Lanes`, a vector operand stands for its element at `lane`.
"""

from __future__ import annotations

from dataclasses import dataclass

from rivloom.expr import Expr, var

MEMORY = "memory"
"""The source of loads from memory. Any other load is an element of the vector operand it names."""

VL = var("vl", interval=(0, 65536))

BIT_COUNTS = ("leading_zeros", "trailing_zeros", "count_ones")
ESTIMATES = ("reciprocal_estimate", "root_reciprocal_estimate")
"""With `classify`, `round_to_odd` and `saturate`, the operators that only behaviours have."""


@dataclass(frozen=True)
class Set:
    """Assigns to an operand, one element of a vector operand, a local, or memory."""

    target: Expr
    value: Expr


@dataclass(frozen=True)
class Jump:
    address: Expr


@dataclass(frozen=True)
class Do:
    """Calls one of the simulator core's functions for its effect."""

    call: Expr


@dataclass(frozen=True)
class When:
    condition: Expr
    then: Behaviour
    otherwise: Behaviour


@dataclass(frozen=True)
class Lanes:
    """Runs its body for lanes 0 to `count - 1` in order. If `count` is `vl`, it skips the lanes
    that the instruction's mask turns off."""

    count: Expr
    body: Behaviour


Statement = Set | Jump | Do | When | Lanes
Behaviour = tuple[Statement, ...]
