"""The architecture's names for registers, CSRs and rounding modes, and the `vtype` register."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache


def _numbered(prefix: str, first: int, last: int) -> list[str]:
    return [f"{prefix}{number}" for number in range(first, last + 1)]


REGISTER_NAMES = {
    "x": [
        *("zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1"),
        *_numbered("a", 0, 7),
        *_numbered("s", 2, 11),
        *_numbered("t", 3, 6),
    ],
    "f": [
        *_numbered("ft", 0, 7),
        *_numbered("fs", 0, 1),
        *_numbered("fa", 0, 7),
        *_numbered("fs", 2, 11),
        *_numbered("ft", 8, 11),
    ],
    "v": _numbered("v", 0, 31),
}
REGISTER_NUMBERS = {
    spelling: (file, number)
    for file, names in REGISTER_NAMES.items()
    for number, name in enumerate(names)
    for spelling in (name, f"{file}{number}")
} | {"fp": ("x", 8)}

CSRS = {
    "fflags": 0x001,
    "frm": 0x002,
    "fcsr": 0x003,
    "vstart": 0x008,
    "vxsat": 0x009,
    "vxrm": 0x00A,
    "vcsr": 0x00F,
    "mstatus": 0x300,
    "mcycle": 0xB00,
    "minstret": 0xB02,
    "cycle": 0xC00,
    "time": 0xC01,
    "instret": 0xC02,
    "vl": 0xC20,
    "vtype": 0xC21,
    "vlenb": 0xC22,
    "cycleh": 0xC80,
    "timeh": 0xC81,
    "instreth": 0xC82,
    "mhartid": 0xF14,
}
ROUNDING_MODES = {"rne": 0, "rtz": 1, "rdn": 2, "rup": 3, "rmm": 4, "dyn": 7}
LMUL_NAMES = {-3: "mf8", -2: "mf4", -1: "mf2", 0: "m1", 1: "m2", 2: "m4", 3: "m8"}


@dataclass(frozen=True)
class VType:
    """The element width and register grouping that `vsetvli` selects (RVV 1.0, section 3.4)."""

    sew: int
    lmul_log2: int
    tail_agnostic: bool = True
    mask_agnostic: bool = True

    def __str__(self) -> str:
        tail, mask = "ua"[self.tail_agnostic], "ua"[self.mask_agnostic]
        return f"e{self.sew}, {LMUL_NAMES[self.lmul_log2]}, t{tail}, m{mask}"

    @property
    def lmul(self) -> float:
        return 2.0**self.lmul_log2

    def lanes(self, vlen: int) -> int:
        """VLMAX."""
        return int(vlen * self.lmul) // self.sew

    def is_supported(self, elen: int) -> bool:
        return self.sew <= elen * min(self.lmul, 1)

    def encode(self) -> int:
        policies = self.mask_agnostic << 7 | self.tail_agnostic << 6
        return policies | self.sew.bit_length() - 4 << 3 | self.lmul_log2 & 7

    @staticmethod
    @cache
    def decode(bits: int) -> VType | None:
        """None for a reserved encoding."""
        lmul_log2, sew = (bits & 7 ^ 4) - 4, 8 << (bits >> 3 & 7)
        if bits >> 8 or sew > 64 or lmul_log2 not in LMUL_NAMES:
            return None
        return VType(sew, lmul_log2, bool(bits & 0x40), bool(bits & 0x80))
