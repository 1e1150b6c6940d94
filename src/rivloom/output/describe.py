"""Writes down a compiled model as a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rivloom import compiled as compilation
from rivloom.compiled import Compiled, Entry
from rivloom.expr import Expr, greatest, least
from rivloom.expr.evaluate import evaluate_dim
from rivloom.graph.ir import Shape
from rivloom.isa.assembler import Line
from rivloom.loops.ir import ON_CHIP
from rivloom.output import report
from rivloom.output.chip import Chip
from rivloom.output.formulas import Formula, Symbols, formula, symbols_for
from rivloom.output.image import Image
from rivloom.output.names import Names
from rivloom.quant.rounding import Rounding


def describe(
    compiled: Compiled, names: Names, image: Image, sources: Mapping[str, report.Source]
) -> report.Report:
    """`sources` has each model's, by the name of its entry point."""
    target, nameless = compiled.target, report.Source(None, "")
    entries = {
        entry.name: _entry(entry, compiled, names, sources.get(entry.name, nameless))
        for entry in compiled.entries
    }
    own = entries.pop("", report.Entry(source=nameless))
    items = (item for code in (*image.start_ups, compiled.assembly) for item in code.items)
    mnemonics = Counter(item.instruction.mnemonic for item in items if isinstance(item, Line))
    return report.Report(
        format_version=report.FORMAT_VERSION,
        name=names.stem,
        target=target.name,
        isa=target.isa,
        abi=target.abi,
        vlen=target.vlen if target.instruction_set.elen else 0,
        notices=compiled.notices,
        code_bytes=len(compiled.assembly.code),
        weight_bytes=compiled.weights.nbytes,
        arena_bytes=compiled.arena_bytes,
        peak_live_bytes=compiled.peak_live_bytes,
        stack_bytes=compiled.stack_bytes,
        state_bytes=compiled.state_bytes,
        memories={
            name: report.MemoryUse(image.used[name], target.memory[name].size)
            for name in target.address_map
        }
        | _on_chip(compiled),
        mnemonics=dict(sorted(mnemonics.items())),
        custom_instructions=compiled.custom_instructions,
        chip=Chip.of(target),
        entries=tuple(entries.values()),
        **vars(own),
    )


def _on_chip(compiled: Compiled) -> dict[str, report.MemoryUse]:
    sizes = ((x, getattr(compiled.target.engine, x.value, 0)) for x in ON_CHIP)
    return {x.value: report.MemoryUse(compiled.bytes_in(x), size) for x, size in sizes if size}


def _entry(entry: Entry, compiled: Compiled, names: Names, source: report.Source) -> report.Entry:
    symbols, labels = symbols_for(entry.dims + entry.computed_dims), compiled.assembly.labels

    def layers_of(layers: Sequence[compilation.Layer]) -> tuple[report.Layer, ...]:
        start = labels[entry.label("run")]
        return tuple(_layer(at, labels[at.done] - start, entry, names, symbols) for at in layers)

    def input(port: compilation.Port) -> report.Input:
        limit = entry.index_limits.get(port.name)
        return report.Input(*_tensor(port, symbols), limit, **_meaning(port))

    def carried(each: compilation.Carried) -> report.Carried:
        place = each.is_cache, each.span.start, len(each.span)
        return report.Carried(*_tensor(each.input, symbols), each.output, *place)

    layers = layers_of(entry.layers)
    return report.Entry(
        entry=entry.name,
        source=source,
        inputs=tuple(map(input, entry.inputs)),
        outputs=tuple(
            report.Port(*_tensor(port, symbols), **_rounding(entry, port.name) | _meaning(port))
            for port in entry.outputs
        ),
        dims=_dimensions(entry.dims, symbols),
        computed_dims=_dimensions(entry.computed_dims, symbols),
        state=tuple(map(carried, entry.state)),
        caches=tuple(
            report.Cache(key, symbols[held], formula(total, symbols))
            for key, (held, total) in entry.caches.items()
        ),
        macs=sum(layer.macs for layer in layers),
        arena_formula=formula(entry.arena, symbols),
        layers=layers,
        versions=tuple(
            report.Version({symbols[d]: n for d, n in each.sizes.items()}, layers_of(each.layers))
            for each in entry.versions
        ),
    )


def _dimensions(dims: Sequence[Expr], symbols: Symbols) -> tuple[report.Dimension, ...]:
    return tuple(
        report.Dimension(dim.value, symbols[dim], least(dim), greatest(dim)) for dim in dims
    )


def _formulas(shape: Shape, symbols: Symbols) -> tuple[Formula, ...]:
    return tuple(formula(extent, symbols) for extent in shape)


def _tensor(port: compilation.Port, symbols: Symbols) -> tuple[str, str, tuple[Formula, ...]]:
    return port.name, port.type.dtype.name, _formulas(port.type.shape, symbols)


def _meaning(port: compilation.Port) -> dict[str, Any]:
    return {"scale": port.scale, "zero_point": port.zero_point}


def _rounding(entry: Entry, tensor: str) -> dict[str, Any]:
    return asdict(entry.roundings.get(tensor, Rounding()))


def _layer(
    layer: compilation.Layer, done: int, entry: Entry, names: Names, symbols: Symbols
) -> report.Layer:
    result = layer.result
    return report.Layer(
        name=layer.nodes[0] if layer.nodes else f"({layer.kind})",
        nodes=layer.nodes,
        kind=layer.kind,
        schedule=layer.schedule,
        kernels=tuple(map(names.symbol, layer.kernels)),
        macs=evaluate_dim(layer.macs, {dim: greatest(dim) for dim in symbols}),
        macs_formula=formula(layer.macs, symbols),
        done=done,
        result=report.Location(
            *_tensor(compilation.Port(result.tensor, result.type), symbols),
            _formulas(result.strides, symbols),
            result.output,
            formula(result.offset, symbols),
            result.is_state,
            result.is_on_chip,
            **_rounding(entry, result.tensor),
        ),
        calls=tuple(_call(call, names, symbols) for call in layer.calls),
        engine=layer.engine,
        reason=layer.reason,
        graph=layer.graph,
        peak_macs=layer.peak_macs,
    )


def _call(call: compilation.Call, names: Names, symbols: Symbols) -> report.Call:
    def argument(at: compilation.Argument) -> report.Argument:
        offset, size = _formulas((at.offset, at.bytes), symbols)
        return report.Argument(at.space, at.port, offset, size, at.writable, at.buffer)

    return report.Call(names.symbol(call.kernel), tuple(map(argument, call.arguments)))
