"""Estimates what a lane-wise expression asks of the vector registers."""

from __future__ import annotations

from collections import Counter

from rivloom.backend.selector import Selector
from rivloom.expr import Expr, walk
from rivloom.expr.dtypes import INDEX
from rivloom.expr.math import expand_functions

VECTOR_REGISTERS = 32


def vector_values(value: Expr) -> list[Expr]:
    """The parts of `value` that take a vector register, in the order of their evaluation."""
    parts: dict[Expr, None] = {}
    for part in walk(root := expand_functions(value)):
        if part.op != "load" or part is root:  # a load waits until something needs it
            parts |= dict.fromkeys([*(arg for arg in part.args if arg.op == "load"), part])
    return [part for part in parts if part.varying and part.dtype is not INDEX]


def widest_bits(*values: Expr) -> int:
    return max((part.dtype.bits for value in values for part in vector_values(value)), default=8)


def registers_needed(value: Expr, lanes: int, selector: Selector) -> int:
    """The most registers that its temporaries hold at once. Variables are not counted."""
    parts = vector_values(value)
    sizes = {p: selector.group_size(p.dtype, lanes) for p in parts if p.op != "vector"}
    largest = (
        selector.group_size(max((p.dtype for p in parts), key=lambda t: t.bits), lanes)
        if parts
        else 0
    )
    uses = Counter(arg for part in sizes for arg in part.args)
    live = peak = 0
    for part, size in sizes.items():
        # A uniform addend has to be spread over a register of its own.
        spread = size if part.op == "fma" and not part.args[2].varying else 0
        peak = max(peak, live + spread)
        for arg in part.args:
            uses[arg] -= 1
            live -= 0 if uses[arg] else sizes.get(arg, 0)
        live += size
        peak = max(peak, live)
    # A mask in v0 puts the whole group around it out of use.
    return peak + (largest if any(part.op == "select" for part in sizes) else 0)
