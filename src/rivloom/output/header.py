"""The C header."""

from __future__ import annotations

from dataclasses import dataclass

from rivloom.compiled import ALIGNMENT, Compiled, Entry, Port
from rivloom.expr import DType, Expr, greatest
from rivloom.expr.dtypes import F32, F64
from rivloom.output.formulas import Symbols, c_formula, formula, symbols_for
from rivloom.output.image import units_to_enable
from rivloom.output.names import Names
from rivloom.output.status import MEANINGS
from rivloom.output.templating import render


@dataclass(frozen=True)
class _Tensor:
    name: str
    summary: str
    type: str
    shape: list[str]
    elements: str
    bytes: str
    max_bytes: int
    scale: float
    zero_point: int


@dataclass(frozen=True)
class _EntryPoint:
    entry: Entry
    prefix: str
    """Of its function, and in capitals of its macros."""
    symbols: Symbols
    parameters: dict[str, str]
    """Of the macros that give the sizes of an `INPUT` and of an `OUTPUT`."""
    tensors: dict[str, list[_Tensor]]
    arena: str
    caches: dict[Expr, str]
    """By the dimension that counts its entries before a call: their number after it."""


def header_text(compiled: Compiled, names: Names) -> str:
    isa = compiled.target.instruction_set
    return render(
        "model.h",
        name=names.stem,
        NAME=names.stem.upper(),
        compiled=compiled,
        target=compiled.target,
        isa=isa,
        mstatus=units_to_enable(isa),
        alignment=ALIGNMENT,
        errors=MEANINGS,
        points=[_entry_point(entry, names) for entry in compiled.entries],
    )


def _entry_point(entry: Entry, names: Names) -> _EntryPoint:
    symbols = symbols_for(entry.dims + entry.computed_dims)
    given, ports = [symbols[dim] for dim in entry.dims], (entry.inputs, entry.outputs)
    inputs, outputs = ([_tensor(port, symbols) for port in each] for each in ports)
    return _EntryPoint(
        entry,
        names.symbol(entry.name) if entry.name else names.stem,
        symbols,
        {"INPUT": _parameters(given), "OUTPUT": _parameters([*symbols.values()])},
        {"INPUT": inputs, "OUTPUT": outputs},
        c_formula(entry.arena, symbols),
        {held: c_formula(total, symbols) for held, total in entry.caches.values()},
    )


def _parameters(symbols: list[str]) -> str:
    return f"({', '.join(symbols)})" if symbols else ""


def _tensor(port: Port, symbols: Symbols) -> _Tensor:
    type = port.type
    return _Tensor(
        port.name,
        f"{type.dtype}[{', '.join(str(formula(extent, symbols)) for extent in type.shape)}]",
        _c_type(type.dtype),
        [c_formula(extent, symbols) for extent in type.shape],
        c_formula(type.size, symbols),
        c_formula(type.bytes, symbols),
        greatest(type.bytes),
        port.scale,
        port.zero_point,
    )


def _c_type(dtype: DType) -> str:
    """A type that C lacks is an unsigned integer that holds its bits."""
    if dtype.is_signed and dtype.bits >= 8:
        return f"int{dtype.bits}_t"
    return {F32: "float", F64: "double"}.get(dtype, f"uint{max(dtype.bits, 8)}_t")
