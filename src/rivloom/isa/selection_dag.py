"""Writes an expression as a pattern over LLVM's SelectionDAG nodes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from rivloom.expr import DType, Expr
from rivloom.expr.dtypes import BOOL, integer
from rivloom.isa.behaviour import BIT_COUNTS

# For signed integers, unsigned integers and floats.
_NODES = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("sdiv", "udiv", "fdiv"),
    "rem": ("srem", "urem", None),
    "and": ("and", "and", None),
    "or": ("or", "or", None),
    "xor": ("xor", "xor", None),
    "shl": ("shl", "shl", None),
    "shr": ("sra", "srl", None),
    "min": ("smin", "umin", "fminnum"),
    "max": ("smax", "umax", "fmaxnum"),
    "abs": ("abs", None, "fabs"),
    "neg": (None, None, "fneg"),
    "sqrt": (None, None, "fsqrt"),
    "fma": (None, None, "fma"),
    "copysign": (None, None, "fcopysign"),
    "leading_zeros": ("ctlz", "ctlz", None),
    "trailing_zeros": ("cttz", "cttz", None),
    "count_ones": ("ctpop", "ctpop", None),
    "eq": ("seteq", "seteq", "setoeq"),
    "ne": ("setne", "setne", "setune"),
    "lt": ("setlt", "setult", "setolt"),
    "le": ("setle", "setule", "setole"),
}
_BLIND_TO_UPPER_BITS = ("add", "sub", "mul", "and", "or", "xor", "shl")


class NoPatternError(Exception):
    """Part of an expression has no translation. The message says which."""


def _vector_type(dtype: DType, lanes: int) -> str:
    """`lanes` is how many there are for each 64 bits of VLEN."""
    return f"nxv{lanes}{'i1' if dtype is BOOL else dtype.name.replace('u', 'i')}"


@dataclass
class DagWriter:
    """LLVM keeps an integer narrower than XLEN in a whole register, with any upper bits. Where
    those matter, the pattern must therefore show the extension."""

    xlen: int
    lanes: int
    leaves: Mapping[Expr, str]
    immediates: Collection[Expr]
    """The leaves that are constants, and so need no extension."""
    constants: dict[str, str]
    """Gains the definition of each float constant, by its name."""

    def result(self, tree: Expr, is_vector: bool) -> str:
        if tree.op == "store":
            return self._store(tree)
        return self._vector(tree) if is_vector else self._extended(tree)

    def _scalar_type(self, dtype: DType) -> str:
        if not dtype.is_float and dtype.bits > self.xlen:
            raise NoPatternError(f"a scalar {dtype}")
        return dtype.name if dtype.is_float else "XLenVT"

    def _is_narrow(self, dtype: DType) -> bool:
        return dtype.is_integer and dtype.bits < self.xlen

    def _extended(self, value: Expr) -> str:
        """With the upper bits that its signedness gives."""
        dtype, text = value.dtype, self._scalar(value)
        if not self._is_narrow(dtype) or value.op in ("const", "load") or value in self.immediates:
            return text
        if dtype.is_signed:
            return f"(XLenVT (sext_inreg {text}, i{dtype.bits}))"
        return f"(XLenVT (and {text}, {dtype.limits[1]:#x}))"

    def _scalar(self, value: Expr) -> str:
        op, dtype, args = value.op, value.dtype, value.args
        llvm_type = self._scalar_type(dtype)
        if value in self.leaves:
            return f"({llvm_type} {self.leaves[value]})"
        if op == "const":
            return f"({llvm_type} {self._constant(value)})"
        if op == "cast" and not (dtype.is_float or args[0].dtype.is_float):
            widens = dtype.bits > args[0].dtype.bits
            return self._extended(args[0]) if widens else self._scalar(args[0])
        if op in ("cast", "bitcast"):
            if self._is_narrow(dtype) or (op == "bitcast" and self._is_narrow(args[0].dtype)):
                raise NoPatternError(f"a conversion between {args[0].dtype} and {dtype}")
            name, operands = _conversion(value), [self._extended(args[0])]
        elif op == "load":
            extension = f"{'s' if dtype.is_signed else 'z'}extloadi{dtype.bits}"
            name = extension if self._is_narrow(dtype) else "load"
            operands = [self._scalar(args[0])]
        elif op in BIT_COUNTS and self._is_narrow(dtype):
            raise NoPatternError(f"`{op}` of {dtype}")
        elif op == "select":
            name, operands = "select", list(map(self._scalar, args))
        else:
            write = self._scalar if op in _BLIND_TO_UPPER_BITS else self._extended
            name, operands = _node(value), list(map(write, args))
            if op in ("shl", "shr") and self._is_narrow(dtype):
                operands[1] = self._shift_amount(args[1])
        return f"({llvm_type} ({name} {', '.join(operands)}))"

    def _shift_amount(self, amount: Expr) -> str:
        if amount.op == "const":
            return f"(XLenVT {amount.value % amount.dtype.bits})"
        return f"(XLenVT (and {self._scalar(amount)}, {amount.dtype.bits - 1}))"

    def _store(self, tree: Expr) -> str:
        address, value = tree.args
        if tree.varying or value.dtype is BOOL:
            raise NoPatternError("a store of vectors or booleans")
        name = f"truncstorei{value.dtype.bits}" if self._is_narrow(value.dtype) else "store"
        return f"({name} {self._scalar(value)}, {self._scalar(address)})"

    def _vector(self, value: Expr) -> str:
        op, dtype, args = value.op, value.dtype, value.args
        llvm_type = _vector_type(dtype, self.lanes)
        if dtype.bits * self.lanes > 8 * 64 or dtype.bits > 64:
            raise NoPatternError(f"a group of more than 8 registers, or a vector of {dtype}")
        if value.varying and value in self.leaves:
            return f"({llvm_type} {self.leaves[value]})"
        if not value.varying:
            name, operands = "splat_vector", [self._scalar(value)]
        elif op == "cast" and _changes_no_bit(value):
            return self._vector(args[0])
        elif op in ("cast", "bitcast"):
            name, operands = _conversion(value), [self._vector(args[0])]
        else:
            name = "vselect" if op == "select" else _node(value)
            operands = list(map(self._vector, args))
        return f"({llvm_type} ({name} {', '.join(operands)}))"

    def _constant(self, value: Expr) -> str:
        dtype = value.dtype
        if not dtype.is_float:
            return str(integer(self.xlen).wrap(value.value))
        bits = int(np.array(value.value, dtype.numpy).view(f"u{dtype.bits // 8}"))
        name = f"{dtype}_{bits:x}"
        test = f"return Imm.bitcastToAPInt() == {bits:#x}ULL;"
        self.constants[name] = f"def {name} : FPImmLeaf<{dtype}, [{{ {test} }}]>;  // {value}"
        return name


def _changes_no_bit(cast: Expr) -> bool:
    source, result = cast.args[0].dtype, cast.dtype
    return source.is_integer and result.is_integer and source.bits == result.bits


def _node(value: Expr) -> str:
    if value.op in _NODES:
        dtype = value.args[0].dtype
        if name := _NODES[value.op][2 if dtype.is_float else 0 if dtype.is_signed else 1]:
            return name
    raise NoPatternError(f"`{value.op if value.args else value.value}`")


def _conversion(value: Expr) -> str:
    source, result = value.args[0].dtype, value.dtype
    if value.op == "bitcast":
        return "bitconvert"
    if source.is_float and result.is_float:
        return "fpextend" if result.bits > source.bits else "fpround"
    if source.is_float:
        return "fp_to_sint" if result.is_signed else "fp_to_uint"
    if result.is_float:
        return "sint_to_fp" if source.is_signed else "uint_to_fp"
    if result.bits < source.bits:
        return "trunc"
    return "sext" if source.is_signed else "zext"
