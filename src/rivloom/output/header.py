"""The C header."""

from __future__ import annotations

from dataclasses import dataclass

from rivloom.compiled import ALIGNMENT, Compiled, Port
from rivloom.expr import DType, greatest
from rivloom.expr.dtypes import BOOL, F32, F64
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


def header_text(compiled: Compiled, names: Names) -> str:
    symbols = symbols_for(compiled.dims + compiled.computed_dims)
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
        symbols=symbols,
        parameters={
            "INPUT": _parameters([symbols[dim] for dim in compiled.dims]),
            "OUTPUT": _parameters([*symbols.values()]),
        },
        tensors={
            "INPUT": [_tensor(port, symbols) for port in compiled.inputs],
            "OUTPUT": [_tensor(port, symbols) for port in compiled.outputs],
        },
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
    return {F32: "float", F64: "double"}.get(dtype, f"uint{max(dtype.bits, BOOL.bits)}_t")
