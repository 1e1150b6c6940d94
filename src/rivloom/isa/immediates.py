"""Building a constant that is too wide for one instruction."""

from __future__ import annotations

from rivloom.expr.dtypes import integer


def split_immediate(value: int) -> tuple[int, int]:
    """An upper part and a signed 12-bit lower part, with `value = (upper << 12) + lower`."""
    upper = value + 0x800 >> 12
    return upper, value - (upper << 12)


def immediate_steps(value: int, xlen: int) -> list[tuple[str, int]]:
    """The instructions, each with its immediate, that build `value` in a register.

    The first starts from nothing, and each later one works on the result of the one before.
    """
    value = integer(xlen).wrap(value)
    upper, lower = split_immediate(value)
    if upper == 0:
        return [("addi", lower)]
    last = [("addi", lower)] if lower else []
    if xlen == 32 or -(1 << 19) <= upper < 1 << 19:
        return [("lui", upper & 0xFFFFF), *last]
    zeros = (upper & -upper).bit_length() - 1
    return [*immediate_steps(upper >> zeros, xlen), ("slli", 12 + zeros), *last]
