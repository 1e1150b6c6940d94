"""64-bit integers on a 32-bit machine: each is exactly a pair of 32-bit halves.

In memory the halves are neighbouring elements, so vector code reaches them by strided accesses.
"""

from __future__ import annotations

from dataclasses import replace

from rivloom.expr import DType, Expr, binary, cast, const, equal, fma, select, unary, walk
from rivloom.expr.build import COMPARISONS, rebuild
from rivloom.expr.dtypes import F32, F64, I32, I64, U32, U64
from rivloom.expr.node import node
from rivloom.isa.instruction_set import MissingInstructionError
from rivloom.loops.ir import Buffer

_Pair = tuple[Expr, Expr]
"""The low half and the high one, both i32."""

_ZERO = const(0, I32)
_STEP = 5
"""A number shifted by this until it fits 31 bits keeps the 26 that rounding to f32 needs."""


def is_wide(dtype: DType) -> bool:
    return dtype is I64 or dtype is U64


def is_long_division(value: Expr) -> bool:
    return value.op in ("div", "rem") and is_wide(value.dtype) and not value.varying


def halved_buffer(buffer: Buffer) -> Buffer:
    return replace(buffer, dtype=I32, size=buffer.size * 2) if is_wide(buffer.dtype) else buffer


def in_halves(root: Expr) -> tuple[Expr, ...]:
    """`root` without 64-bit integers: its two halves if it is one, or else itself, rewritten."""
    parts: dict[Expr, tuple[Expr, ...]] = {}
    for value in walk(root):
        args = [parts[arg] for arg in value.args]
        if is_wide(value.dtype):
            parts[value] = _wide_result(value, args)
        elif any(len(arg) == 2 for arg in args):
            parts[value] = (_narrow_result(value, [(arg[0], arg[-1]) for arg in args]),)
        else:
            parts[value] = (rebuild(value, tuple(arg[0] for arg in args)),)
    return parts[root]


def _unsigned(half: Expr) -> Expr:
    return cast(half, U32)


def _choose(condition: Expr, chosen: _Pair, other: _Pair) -> _Pair:
    return select(condition, chosen[0], other[0]), select(condition, chosen[1], other[1])


def _less(a: _Pair, b: _Pair, signed: bool) -> Expr:
    high = a[1] < b[1] if signed else _unsigned(a[1]) < _unsigned(b[1])
    return high | equal(a[1], b[1]) & (_unsigned(a[0]) < _unsigned(b[0]))


def _subtract(a: _Pair, b: _Pair) -> _Pair:
    return a[0] - b[0], a[1] - b[1] - cast(_unsigned(a[0]) < _unsigned(b[0]), I32)


def _wide_result(value: Expr, args: list[tuple[Expr, ...]]) -> _Pair:
    op, signed = value.op, value.dtype.is_signed
    if op == "const":
        return const(value.value, I32), const(value.value >> 32, I32)
    if op in ("var", "vector"):
        return node(op, I32, value=f"{value.value}.low"), node(op, I32, value=f"{value.value}.high")
    if op == "load":
        buffer, first = halved_buffer(value.value), args[0][0] * 2
        return buffer[first], buffer[first + 1]
    a, b = (args[0][0], args[0][-1]), (args[-1][0], args[-1][-1])
    match op:
        case "cast" | "rint" if value.args[0].dtype.is_float:
            return _from_float(op, a[0], signed)
        case "cast":
            source, low = value.args[0].dtype, cast(a[0], I32)
            return a if is_wide(source) else (low, low >> 31 if source.is_signed else _ZERO)
        case "select":
            return _choose(a[0], (args[1][0], args[1][1]), b)
        case "and" | "or" | "xor":
            return binary(op, a[0], b[0]), binary(op, a[1], b[1])
        case "add":
            low = a[0] + b[0]
            return low, a[1] + b[1] + cast(_unsigned(low) < _unsigned(a[0]), I32)
        case "sub":
            return _subtract(a, b)
        case "mul":
            carried = cast(binary("mulh", _unsigned(a[0]), _unsigned(b[0])), I32)
            return a[0] * b[0], carried + a[0] * b[1] + a[1] * b[0]
        case "min" | "max":
            return _choose(_less(a, b, signed), *((a, b) if op == "min" else (b, a)))
        case "abs":
            return _choose(a[1] < 0, _subtract((_ZERO, _ZERO), a), a) if signed else a
        case "shl" | "shr":
            return _shifted(op, a, b[0] & 63, signed)
    raise MissingInstructionError(f"the target has no instruction for {op} of {value.dtype}")


def _shifted(op: str, a: _Pair, amount: Expr, signed: bool) -> _Pair:
    """Each half's shift takes its amount modulo 32. The bits that cross move in two steps, since
    a single shift by 32 would do nothing."""

    def right(half: Expr, by: Expr | int) -> Expr:
        return cast(_unsigned(half) >> (by if isinstance(by, int) else _unsigned(by)), I32)

    within, rest = equal(amount & 32, 0), ~amount & 31
    if op == "shl":
        low = a[0] << (amount & 31)
        return _choose(
            within, (low, a[1] << (amount & 31) | right(right(a[0], 1), rest)), (_ZERO, low)
        )
    high = a[1] >> (amount & 31) if signed else right(a[1], amount & 31)
    low = right(a[0], amount & 31) | a[1] << 1 << rest
    return _choose(within, (low, high), (high, a[1] >> 31 if signed else _ZERO))


def _from_float(op: str, number: Expr, signed: bool) -> _Pair:
    number = cast(number, F64 if number.dtype is F64 else F32)
    magnitude = unary("abs", number)
    high = cast(magnitude * 2.0**-32, U32)
    rest = fma(cast(high, number.dtype), -(2.0**32), magnitude)
    low = node(op, U32, (rest,))
    carry = cast(rest >= 2.0**32 - 0.5, I32) if op == "rint" and number.dtype is F64 else _ZERO
    pair = cast(low, I32) + carry, cast(high, I32) + carry
    least = (_ZERO, const(1 << 31, I32)) if signed else (_ZERO, _ZERO)
    if signed:
        negative = _choose(magnitude < 2.0**63, _subtract((_ZERO, _ZERO), pair), least)
    positive = _choose(number < 2.0 ** (64 - signed), pair, (~least[0], ~least[1]))
    return _choose(number < 0, negative if signed else least, positive)


def _narrow_result(value: Expr, args: list[_Pair]) -> Expr:
    op, a, b, signed = value.op, args[0], args[-1], value.args[0].dtype.is_signed
    if op in ("eq", "ne"):
        same = equal(a[0], b[0]) & equal(a[1], b[1])
        return same if op == "eq" else ~same
    if op in COMPARISONS:
        return _less(a, b, signed) if op == "lt" else ~_less(b, a, signed)
    if op == "cast":
        return (
            _to_float(a, signed, value.dtype) if value.dtype.is_float else cast(a[0], value.dtype)
        )
    raise MissingInstructionError(
        f"the target has no instruction for {op} of {value.args[0].dtype}"
    )


def _to_float(a: _Pair, signed: bool, dtype: DType) -> Expr:
    """With one rounding. For f32, the bits that are shifted out leave their trace in the lowest."""
    if dtype is F64:
        high = cast(a[1] if signed else _unsigned(a[1]), F64)
        return fma(high, 2.0**32, cast(_unsigned(a[0]), F64))
    scale = const(1, F32)
    for step in range(-(-33 // _STEP)):
        is_signed = signed or step > 0
        fits = equal(a[1], a[0] >> 31) if is_signed else equal(a[1] | a[0] >> 31, 0)
        low, high = _shifted("shr", a, const(_STEP, I32), is_signed)
        low = select(equal(a[0] & (1 << _STEP) - 1, 0), low, low | 1)
        a, scale = _choose(fits, a, (low, high)), select(fits, scale, scale * 2.0**_STEP)
    return cast(cast(a[0], F32) * scale, dtype)
