"""Expressions as C for the simulator. A float is held as its raw bits."""

from __future__ import annotations

import numpy as np

from rivloom.expr import DType, Expr, const
from rivloom.expr.dots import expand_dots
from rivloom.expr.dtypes import BF16, BOOL, F16, F32, F64
from rivloom.isa.behaviour import BIT_COUNTS, ESTIMATES

_INTEGER_OPERATORS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "({unsigned}){0} << ({1} & {last_bit})",
    "shr": "{0} >> ({1} & {last_bit})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "abs": "{0} < 0 ? -{0} : {0}",
    # The host traps where RISC-V does not: on zero, and on the most negative number over -1.
    "div": "{1} == 0 ? ({type})-1 : {signed} && {1} == ({type})-1 ? -{0} : {0} / {1}",
    "rem": "{1} == 0 ? {0} : {signed} && {1} == ({type})-1 ? 0 : {0} % {1}",
}
_SIGN_OPERATORS = {
    "neg": "{0} ^ {sign}",
    "abs": "{0} & ~{sign}",
    "copysign": "({0} & ~{sign}) | ({1} & {sign})",
}
_STATUS = "&hart->r.status"


def c_type(dtype: DType) -> str:
    if dtype is BOOL:
        return "bool"
    if dtype.bits == 128:
        return "__int128" if dtype.is_signed else "unsigned __int128"
    return f"{'' if dtype.is_signed else 'u'}int{dtype.bits}_t"


def _float_bits(value: float, dtype: DType) -> str:
    return f"{np.array(value, dtype.numpy).view(f'u{dtype.bits // 8}').item():#x}u"


def canonical_nan(dtype: DType) -> str:
    return _float_bits(float("nan"), dtype)


def _format(dtype: DType) -> str:
    return f"FORMAT_{dtype.name.upper()}"


class CExpressions:
    """Translates operators. A subclass says what variables, loads and calls stand for."""

    def __init__(self, host_floats: bool) -> None:
        self._host_floats = host_floats

    def leaf(self, found: Expr) -> str:
        raise NotImplementedError

    def text(self, found: Expr) -> str:
        """`found` as a C expression of exactly its type, safe to use as an operand."""
        return f"(({c_type(found.dtype)})({self._untyped(found)}))"

    def _untyped(self, found: Expr) -> str:
        op, dtype = found.op, found.dtype
        if op in ("var", "vector", "load", "call", "number"):
            return self.leaf(found)
        if op == "dot":
            return self.text(expand_dots(found))
        if op == "const":
            return _float_bits(found.value, dtype) if dtype.is_float else _integer(found.value)
        args = [self.text(arg) for arg in found.args]
        source = found.args[0].dtype
        if op == "select":
            return "{} ? {} : {}".format(*args)
        if op == "sum":
            coefficients, constant = found.value
            terms = (f"{c} * {a}" for c, a in zip(coefficients, args, strict=True))
            return " + ".join([*terms, str(constant)])
        if op == "product":
            return " * ".join(args)
        if op in ("cast", "rint"):
            return self._conversion(op, dtype, source, args[0])
        if op == "bitcast":
            return args[0]
        if op == "saturate":
            low, high = map(const, _shared_limits(dtype, source), (source, source))
            return f"SATURATE({args[0]}, {self.text(low)}, {self.text(high)})"
        if op == "round_to_odd":
            return f"convert_to_odd({_STATUS}, {_format(dtype)}, {_format(source)}, {args[0]})"
        if op in BIT_COUNTS:
            return f"{op}((uint{source.bits}_t){args[0]}, {source.bits})"
        if source.is_float:
            return self._float_operator(op, source, args)
        return _INTEGER_OPERATORS[op].format(
            *args,
            type=c_type(source),
            unsigned="unsigned __int128" if source.bits == 128 else "uint64_t",
            signed=int(source.is_signed),
            last_bit=source.bits - 1,
        )

    def _float_operator(self, op: str, dtype: DType, args: list[str]) -> str:
        if op in _SIGN_OPERATORS:
            return _SIGN_OPERATORS[op].format(*args, sign=f"{1 << dtype.bits - 1:#x}ull")
        if op == "ne":
            return "!" + self._float_operator("eq", dtype, args)
        if op == "classify":
            return f"soft_classify({_format(dtype)}, {args[0]})"
        if self._host_floats and dtype in (F16, F32, F64) and op not in ESTIMATES:
            return f"host_{op}_{dtype}({', '.join(args)})"
        return f"soft_{op}({_STATUS}, {_format(dtype)}, {', '.join(args)})"

    def _conversion(self, op: str, to: DType, source: DType, value: str) -> str:
        # Halves are rounded from a single, which must therefore be exact or overflow them anyway.
        rounds_twice = (to is F16 and source is F64) or (to is BF16 and source is not F32)
        if to.is_float and self._host_floats and not rounds_twice:
            return f"bits_{to}({f'{source}({value})' if source.is_float else value})"
        if source.is_float and not to.is_float and self._host_floats:
            number = f"{source}({value})"
            number = f"NEAREST({number})" if op == "rint" else number
            return f"TO_INTEGER({c_type(to)}, {number}, {', '.join(map(_integer, to.limits))})"
        if to.is_float and source.is_float:
            return f"soft_convert({_STATUS}, {_format(to)}, {_format(source)}, {value})"
        if to.is_float:
            return f"soft_from_int({_STATUS}, {_format(to)}, {value}, {int(source.is_signed)})"
        if source.is_float:
            function = "soft_to_int" if op == "rint" else "truncate_to_int"
            return (
                f"{function}({_STATUS}, {_format(source)}, {value}, {to.bits}, {int(to.is_signed)})"
            )
        return value


def _shared_limits(one: DType, other: DType) -> tuple[int, int]:
    return max(one.limits[0], other.limits[0]), min(one.limits[1], other.limits[1])


def _integer(value: int) -> str:
    if -(1 << 63) <= value < 1 << 64:
        return f"(int64_t){value % (1 << 64):#x}ull" if value < 0 else f"{value:#x}ull"
    return f"(unsigned __int128){_integer(value >> 64)} << 64 | {_integer(value % (1 << 64))}"
