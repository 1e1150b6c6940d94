"""Element types, from one bit to the 128 that a 64-bit multiplier produces."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes  # noqa: F401  (registers the narrow types' names with NumPy)
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Kind(Enum):
    BOOL = "bool"
    INT = "int"
    UINT = "uint"
    FLOAT = "float"


@dataclass(frozen=True, eq=False)
class DType:
    """One element type. There is a single instance of each, so types compare by identity."""

    name: str
    kind: Kind
    bits: int
    """The width in memory. A boolean takes a byte there, as it does in NumPy and C."""
    numpy_name: str | None

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.numpy_name or object)

    @cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.INT, Kind.UINT)

    @cached_property
    def is_signed(self) -> bool:
        return self.kind is Kind.INT

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or boolean type."""
        if self.kind is Kind.BOOL:
            return 0, 1
        if self.kind is Kind.UINT:
            return 0, (1 << self.bits) - 1
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    def wrap(self, value: int) -> int:
        """`value` modulo the range of this integer type."""
        least, greatest = self.limits
        return (value - least) % (greatest - least + 1) + least


BOOL = DType("bool", Kind.BOOL, 8, "bool")
U1 = DType("u1", Kind.UINT, 1, "uint8")
I2 = DType("i2", Kind.INT, 2, "int2")
U2 = DType("u2", Kind.UINT, 2, "uint2")
I4 = DType("i4", Kind.INT, 4, "int4")
U4 = DType("u4", Kind.UINT, 4, "uint4")
I8 = DType("i8", Kind.INT, 8, "int8")
U8 = DType("u8", Kind.UINT, 8, "uint8")
I16 = DType("i16", Kind.INT, 16, "int16")
U16 = DType("u16", Kind.UINT, 16, "uint16")
I32 = DType("i32", Kind.INT, 32, "int32")
U32 = DType("u32", Kind.UINT, 32, "uint32")
I64 = DType("i64", Kind.INT, 64, "int64")
U64 = DType("u64", Kind.UINT, 64, "uint64")
I128 = DType("i128", Kind.INT, 128, None)
U128 = DType("u128", Kind.UINT, 128, None)
F4E2M1 = DType("f4e2m1", Kind.FLOAT, 4, "float4_e2m1fn")
F8E4M3 = DType("f8e4m3", Kind.FLOAT, 8, "float8_e4m3fn")
F8E5M2 = DType("f8e5m2", Kind.FLOAT, 8, "float8_e5m2")
F8E4M3FNUZ = DType("f8e4m3fnuz", Kind.FLOAT, 8, "float8_e4m3fnuz")
F8E5M2FNUZ = DType("f8e5m2fnuz", Kind.FLOAT, 8, "float8_e5m2fnuz")
F8E8M0 = DType("f8e8m0", Kind.FLOAT, 8, "float8_e8m0fnu")
F16 = DType("f16", Kind.FLOAT, 16, "float16")
BF16 = DType("bf16", Kind.FLOAT, 16, "bfloat16")
F32 = DType("f32", Kind.FLOAT, 32, "float32")
F64 = DType("f64", Kind.FLOAT, 64, "float64")
INDEX = DType("index", Kind.INT, 64, "int64")
"""Dimensions, indices and offsets: integers that never wrap, held in one register."""

DTYPES = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
_BY_NUMPY = {
    dtype.numpy: dtype for dtype in DTYPES.values() if dtype.numpy_name and dtype not in (U1, INDEX)
}


def integer(bits: int, signed: bool = True) -> DType:
    return DTYPES[f"{'i' if signed else 'u'}{bits}"]


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    return _BY_NUMPY.get(dtype)
