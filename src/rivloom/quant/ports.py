"""What the stored values of a model's quantized tensors mean, for its users and for `verify`."""

from __future__ import annotations

import math

from rivloom.graph.ir import Model, Node, Value
from rivloom.graph.ops import Concat, View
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
    agreed = {name: only for name, all in found.items() if len(all) == 1 and (only := all.pop())}
    return agreed | dict(model.scales)


def _parameters(node: Node) -> tuple[float, int] | None:
    scale, zero_point = (smallest_form(value).data for value in node.inputs[1:])
    if scale is None or zero_point is None or scale.ndim or zero_point.ndim:
        return None
    is_usable = math.isfinite(scale) and node.inputs[2].dtype.is_integer
    return (float(scale), int(zero_point)) if is_usable else None


def rounding_steps(model: Model) -> dict[str, float]:
    """By name, the size of one quantization step of each tensor that a `Quantize` has rounded."""
    steps: dict[Value, float] = {}
    for node in model.graph.nodes:
        if isinstance(node.op, Quantize) and node.output.dtype.is_integer:
            steps[node.output] = 1.0
        elif isinstance(node.op, View | Concat) and not steps.keys().isdisjoint(node.inputs):
            steps[node.output] = max(steps.get(value, 0) for value in node.inputs)
        elif isinstance(node.op, Dequantize) and node.inputs[0] in steps:
            scale = smallest_form(node.inputs[1]).data
            if scale is not None and math.isfinite(step := float(abs(scale).max(initial=0))):
                steps[node.output] = step
    outputs = zip(model.output_names, model.graph.outputs, strict=True)
    named = [*((value.name, value) for value in steps), *outputs]
    return {name: steps[value] for name, value in named if name and value in steps}
