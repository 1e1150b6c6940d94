"""What the stored values of a model's quantized tensors mean, for its users."""

from __future__ import annotations

import math

from rivloom.graph.ir import Model, Node
from rivloom.quant.integer import smallest_form
from rivloom.quant.ops import Dequantize, Quantize


def port_scales(model: Model) -> dict[str, tuple[float, int]]:
    """The scale and zero point, by name, of each port that has just one of each."""
    graph = model.graph
    readers = [node for node in graph.nodes if isinstance(node.op, Dequantize)]
    uses = {x.name: [node for node in readers if node.inputs[0] is x] for x in graph.inputs}
    for name, value in zip(model.output_names, graph.outputs, strict=True):
        if (writer := graph.producers.get(value)) and isinstance(writer.op, Quantize):
            uses[name] = [writer]
    found = {name: set(map(_parameters, nodes)) for name, nodes in uses.items()}
    agreed = {name: only for name, ways in found.items() if len(ways) == 1 and (only := ways.pop())}
    return agreed | dict(model.scales)


def _parameters(node: Node) -> tuple[float, int] | None:
    scale, zero_point = (smallest_form(value).data for value in node.inputs[1:])
    if scale is None or zero_point is None or scale.ndim or zero_point.ndim:
        return None
    is_usable = math.isfinite(scale) and node.inputs[2].dtype.is_integer
    return (float(scale), int(zero_point)) if is_usable else None
