"""The C for each operator: an infix form where C means the same, and else a small function.

The functions give integers the wrapping, shifts and division of `rivloom.expr`, none of which C
defines. A half is held in a `float`, and rounded again after each operator.
"""

from __future__ import annotations

from math import copysign, isinf, isnan

from rivloom.errors import Error
from rivloom.expr import DType
from rivloom.expr.dtypes import BF16, BOOL, F16, F32, F64, INDEX

HALVES = (F16, BF16)
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
BITWISE = {"and": "&", "or": "|", "xor": "^"}
ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/"}

_NAMED = {BOOL: "uint8_t", INDEX: "ptrdiff_t", F64: "double"}
_NAMED |= dict.fromkeys((*HALVES, F32), "float")
_ON_ANY = {"select": "a ? b : c"}
_ON_INTEGERS = {
    "add": "({wide})a + ({wide})b",
    "sub": "({wide})a - ({wide})b",
    "mul": "({wide})a * ({wide})b",
    "shl": "({wide})a << (b & {last_bit})",
    "shr": "a >> (b & {last_bit})",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "abs": "a",
    "count_ones": "count_ones((uint{bits}_t)a)",
    "mulh": "(uint64_t)a * b >> {bits}",
    "div": "b == 0 ? ({type})-1 : a / b",
    "rem": "b == 0 ? a : a % b",
}
_ON_SIGNED = _ON_INTEGERS | {
    "abs": "a < 0 ? 0 - ({wide})a : ({wide})a",
    "mulh": "(int64_t)a * b >> {bits}",
    "div": "b == 0 ? -1 : b == -1 ? ({type})(0 - ({wide})a) : a / b",
    "rem": "b == 0 ? a : b == -1 ? 0 : a % b",
    "floordiv": "a / b - (a % b < 0)",
    "mod": "a % b + (a % b < 0 ? b : 0)",
}
_ON_FLOATS = {
    # A number beats a NaN, and -0 is less than +0.
    "min": "a == b ? {t}_of(bits_{t}(a) | bits_{t}(b)) : a < b || b != b ? a : b",
    "max": "a == b ? {t}_of(bits_{t}(a) & bits_{t}(b)) : a > b || b != b ? a : b",
    "abs": "{t}_of(bits_{t}(a) & ~{sign})",
    "copysign": "{t}_of((bits_{t}(a) & ~{sign}) | (bits_{t}(b) & {sign}))",
    "sqrt": "MATH(sqrt{f})(a)",
    "fma": "MATH(fma{f})(a, b, c)",
    "odd_fma": "sum_to_odd(a * b, c)",
    # From this size on every number is whole, so adding it rounds to nearest, ties to even.
    "nearest": "a >= 0 ? (a < {whole} ? ({type})(a + {whole}) - {whole} : a)"
    " : a > -{whole} ? ({type})(a - {whole}) + {whole} : a",
}
_UPPER_HALF = """\
    uint64_t a0 = (uint32_t)a, a1 = (uint64_t)a >> 32, b0 = (uint32_t)b, b1 = (uint64_t)b >> 32;
    uint64_t middle = a1 * b0 + (a0 * b0 >> 32);
    uint64_t upper = a1 * b1 + (middle >> 32) + ((a0 * b1 + (uint32_t)middle) >> 32);
"""
_SIGNED_UPPER_HALF = "upper - (a < 0 ? (uint64_t)b : 0) - (b < 0 ? (uint64_t)a : 0)"


def c_type(dtype: DType) -> str:
    """Of a value. In memory a half is its bits."""
    if dtype in _NAMED:
        return _NAMED[dtype]
    if dtype.is_float or dtype.bits not in (8, 16, 32, 64):
        raise Error(f"--emit c: there is no C for elements of type {dtype}")
    return f"{'' if dtype.is_signed else 'u'}int{dtype.bits}_t"


def literal(value: int | float, dtype: DType) -> str:
    if not dtype.is_float:
        if value == -(1 << 63):
            return "INT64_MIN"
        return f"{value}{'u' * (value >= 1 << 31 and not dtype.is_signed)}"
    if isnan(value) or isinf(value):
        name = "NOT_A_NUMBER" if isnan(value) else "INFINITE"
        return f"{'-' * (copysign(1, value) < 0)}{name}"
    return repr(float(value)) if dtype is F64 else f"{F32.numpy.type(value)!s}f"


def signature(name: str, result: DType, *parameters: DType) -> str:
    listed = ", ".join(
        f"{c_type(t)} {letter}" for t, letter in zip(parameters, "abc", strict=False)
    )
    return f"static inline {c_type(result)} {name}({listed})"


def definition(op: str, dtype: DType, *parameters: DType) -> str:
    """The function `{op}_{dtype}`."""
    table = _ON_FLOATS if dtype.is_float else _ON_SIGNED if dtype.is_signed else _ON_INTEGERS
    template, before = (table | _ON_ANY).get(op), ""
    if template is None:
        raise Error(f"--emit c: there is no C for {op} of {dtype}")
    if op == "mulh" and dtype.bits == 64:
        template, before = _SIGNED_UPPER_HALF if dtype.is_signed else "upper", _UPPER_HALF
    value = template.format(
        t=dtype,
        type=c_type(dtype),
        wide=f"uint{max(dtype.bits, 32)}_t",
        bits=dtype.bits,
        last_bit=dtype.bits - 1,
        sign=f"{1 << dtype.bits - 1:#x}u",
        f="f" * (dtype is F32),
        whole="0x1p23f" if dtype is F32 else "0x1p52",
    )
    result = value if dtype.is_float else f"({c_type(dtype)})({value})"
    return f"{signature(f'{op}_{dtype}', dtype, *parameters)} {{\n{before}    return {result};\n}}"


def saturating_cast(name: str, to: DType, source: DType) -> str:
    """Towards zero. A NaN becomes the greatest value."""
    if to is INDEX:
        above, below = (f"{sign}({c_type(source)})PTRDIFF_MIN" for sign in ("-", ""))
        ends = ["PTRDIFF_MAX", "PTRDIFF_MIN"]
    else:
        low, high = to.limits
        above, below = literal(float(high + 1), source), literal(float(low), source)
        ends = [literal(high, to), literal(low, to)]
    value = f"a < {above} ? (a > {below} ? ({c_type(to)})a : {ends[1]}) : {ends[0]}"
    return f"{signature(name, to, source)} {{\n    return {value};\n}}"
