"""Several models as one graph, in which the passes do not see where each ends.

Its tensors and nodes are named as in `camera.frame`. Each model is still held to its own runtime.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rivloom.expr import Array
from rivloom.expr.dtypes import F32
from rivloom.frontends.formats import format_of
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Graph, Model, Value
from rivloom.graph.wiring import End, Seam, Wires, joined, output_at
from rivloom.quant.ops import dequantize, quantize
from rivloom.quant.ports import port_scales

if TYPE_CHECKING:
    from rivloom.frontends.formats import SourceModel


@dataclass(frozen=True)
class Chain:
    models: Mapping[str, SourceModel]
    seams: Mapping[str, Seam]
    """By input."""

    def run(self, inputs: Mapping[str, Array], tensors: Collection[str]) -> dict[str, Array]:
        known = dict(inputs)
        for name, model in self.models.items():
            for end, seam in self.seams.items():
                if end.startswith(f"{name}."):
                    known[end] = seam.crossed(known[seam.output])
            given = {port: known[f"{name}.{port}"] for port in _own(name, known)}
            results = format_of(model).run(model, given, _own(name, tensors))
            known |= {f"{name}.{port}": array for port, array in results.items()}
        return known


def _own(model: str, names: Collection[str]) -> list[str]:
    return [name.removeprefix(f"{model}.") for name in names if name.startswith(f"{model}.")]


def chained(models: Mapping[str, Model], wires: Wires) -> tuple[Model, dict[str, Seam]]:
    scales = {
        End(name, port): scale
        for name, model in models.items()
        for port, scale in port_scales(model).items()
    }
    seams, adapted = dict[str, Seam](), {name: _prefixed(name, x) for name, x in models.items()}
    for end, source in wires.items():
        given, model = output_at(source, models[source.model]), adapted[end.model]
        if (taken := next((x for x in model.inputs if x.name == end.port), None)) is None:
            continue  # to be refused by name
        seam = Seam(str(source), taken.dtype.name)
        quantized = {(True, False): end, (False, True): source}.get(
            (given.dtype is F32, taken.dtype is F32)
        )
        if quantized is not None and quantized in scales:
            seam = replace(seam, scale=scales[quantized][0], zero_point=scales[quantized][1])
            adapted[end.model] = _converting(model, taken, given, seam, str(end))
        seams[str(end)] = seam
    whole = joined(adapted, wires)
    ports = {*whole.output_names, *(value.name for value in whole.inputs)}
    return replace(
        whole,
        notices=tuple(f"{name}: {text}" for name, x in models.items() for text in x.notices),
        consts={
            f"{name}.{port}": value
            for name, x in models.items()
            for port, value in x.consts.items()
        },
        scales={str(end): scale for end, scale in scales.items() if str(end) in ports},
    ), seams


def _prefixed(prefix: str, model: Model) -> Model:
    """But for its ports, which joining names."""

    def graph_of(graph: Graph) -> Graph:
        values = {x: replace(x, name=f"{prefix}.{x.name}") for x in graph.producers if x.name}

        def new(old: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(values.get(value, value) for value in old)

        nodes = (
            replace(
                node,
                op=node.op.with_bodies(*map(graph_of, node.op.bodies)),
                inputs=new(node.inputs),
                outputs=new(node.outputs),
                sources=tuple(f"{prefix}.{source}" for source in node.sources),
            )
            for node in graph.nodes
        )
        return Graph(graph.inputs, tuple(nodes), new(graph.outputs))

    return replace(model, graph=graph_of(model.graph))


def _converting(model: Model, taken: Value, given: Value, seam: Seam, name: str) -> Model:
    """With an input of the type that is `given` in place of the one that it has `taken`."""
    builder, stored = GraphBuilder(), taken.dtype if given.dtype is F32 else given.dtype
    builder.source = name
    x = builder.input(taken.name, replace(taken.type, dtype=given.dtype))
    parameters = builder.scalar(seam.scale or 1, F32), builder.scalar(seam.zero_point, stored)
    converted = builder.name(
        (quantize if given.dtype is F32 else dequantize)(builder, x, *parameters), name
    )

    def swapped(values: tuple[Value, ...], new: Value) -> tuple[Value, ...]:
        return tuple(new if value is taken else value for value in values)

    graph = model.graph
    nodes = (replace(node, inputs=swapped(node.inputs, converted)) for node in graph.nodes)
    graph = Graph(
        swapped(graph.inputs, x),
        (*builder.finish([]).nodes, *nodes),
        swapped(graph.outputs, converted),
    )
    return replace(model, graph=graph)
