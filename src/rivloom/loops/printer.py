"""The loop IR as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rivloom.expr.printer import one_line
from rivloom.loops import ir


def format_module(module: ir.Module) -> str:
    functions = [
        format_function(module.entry, module.places),
        *map(format_function, module.kernels),
    ]
    return "\n".join(functions)


def format_function(
    function: ir.Function, places: Mapping[ir.Buffer, ir.Place] | None = None
) -> str:
    lines = [
        f"function {function.name}({', '.join(map(str, function.dims + function.constants))}):"
    ]
    for buffer in function.buffers:
        where = ""
        if place := (places or {}).get(buffer):
            port = f" {place.port}" if place.space in (ir.Space.INPUT, ir.Space.OUTPUT) else ""
            where = f" at {place.space.value}{port} + {place.offset}"
        access = "writes" if buffer.writable else "reads"
        lines.append(f"    {access} {buffer}: {buffer.dtype}[{buffer.size}]{where}")
    return "\n".join([*lines, *_block(function.body), ""])


def _block(block: ir.Block) -> Iterator[str]:
    for statement in block:
        yield f"    {_heading(statement)}"
        for position, inner in enumerate(ir.blocks_of(statement)):
            if position and inner:
                yield "    else:"
            yield from (f"    {line}" for line in _block(inner))


def _heading(statement: ir.Statement) -> str:
    match statement:
        case ir.Let(variable, value):
            return f"let {variable} = {value}"
        case ir.Assign(place, value) | ir.Store(place, value):
            return f"{place} = {value}"
        case ir.Prefetch(element):
            return f"prefetch {element}"
        case ir.For(variable, start, stop):
            return f"for {variable} in {start}..{stop}:"
        case ir.Vector(length, lanes):
            return f"vector {length} of {lanes} lanes:"
        case ir.Strips(variable, extent, lanes):
            return f"strips {variable} over {extent} by {lanes} lanes:"
        case ir.If(condition):
            return f"if {condition}:"
        case ir.While(condition):
            return f"while {condition}:"
        case ir.Fail(status):
            return f"fail {status.name}"
        case ir.Call(function, buffers, layer):
            arguments = map(str, (*buffers, *statement.constants))
            return f"{function.name}({', '.join(arguments)})  # {one_line(layer)}"
        case ir.Mark(name):
            return f"mark {name}"
