"""A prepared model and its plan as a PyTorch module, which rounds wherever the writer would."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import onnx_ir as ir
from torch import Tensor, nn

from rivloom.quantizer.formats import FORMATS
from rivloom.quantizer.layers import Layer, constant_of, find_layers, name_of
from rivloom.quantizer.placement import find_sites
from rivloom.quantizer.plan import Activation, Plan, Weights
from rivloom.quantizer.training.interpreter import Interpreter
from rivloom.quantizer.training.marking import MarkedModel, is_parameter
from rivloom.quantizer.training.optimizer import Optimizer
from rivloom.quantizer.training.quantizers import (
    ActivationQuantizer,
    Learned,
    Quantizer,
    WeightQuantizer,
    WholeBias,
    size_of,
)
from rivloom.quantizer.writer import sum_step

_RATES = {1: (0.03, 10), 4: (0.003, 60), 8: (0.0005, 60)}
"""By the fewest bits in the plan: the weights' default learning rate, and how many times that the
scales and zero points take. Coarser steps call for larger moves."""
_FIXED_CODES_SHARE = 0.1
"""Of the scales' rate. With fixed codes a scale is a gain, and its gradient is far larger."""
_SHAPES_KEPT = 64


class Network(nn.Module):
    """With an empty plan, it is the float model."""

    def __init__(self, prepared: ir.Model, plan: Plan, scale_gradient: str = "lsq") -> None:
        super().__init__()
        self._prepared, self._plan, self._scale_gradient = prepared, plan, scale_gradient
        self._holds_codes = scale_gradient == "fixed-codes"
        self._marked = MarkedModel(prepared)
        self._interpreter = lru_cache(_SHAPES_KEPT)(self._interpreter_for)
        self.fed = nn.ModuleList()
        """Each gives one of the marked model's parameters."""
        self.hooks = nn.ModuleList()
        self._weights: dict[Weights, WeightQuantizer] = {}
        self._biases: dict[str, Learned] = {}
        self._floats: dict[str, Learned] = {}

        graph = self._marked.model.graph
        layers = [layer for layer in find_layers(self._marked.model) if layer.name in plan.layers]
        rounded = _tensors_to_round(plan, layers)
        alone = [layer for layer in layers if self._rounds_alone(layer)]
        for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
            if value.name in rounded:
                uses = [use for use in value.uses() if use.node.graph is graph]
                self._marked.hook(value, uses, self._position(plan.tensors[name_of(value)]))
        for layer in layers:
            self._mark_bias(layer)
            self._mark_operands(layer, layer in alone)
        for name, value in graph.initializers.items():
            if is_parameter(value) and (data := constant_of(value)) is not None:
                self._floats[name] = Learned(data, size_of(data))
                self._feed(list(value.uses()), self._floats[name])

    def __deepcopy__(self, memo: object) -> Network:
        """It shares the model and the plan, which never change and whose parts go by identity."""
        twin = Network(self._prepared, self._plan, self._scale_gradient)
        twin.load_state_dict(self.state_dict())
        return twin

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each input and output has an axis of samples in front of the model's own."""
        interpreter = self._interpreter(tuple(tuple(x.shape[1:]) for x in inputs))
        results = interpreter([*inputs, *(part()[None] for part in self.fed)], self.hooks)
        samples = max(map(len, inputs), default=1)
        return [result.expand(samples, *result.shape[1:]) for result in results]

    @property
    def default_rate(self) -> float:
        return self._rates()[0]

    def optimizer(self, rate: float | None) -> Optimizer:
        quantizers = [part for part in self.modules() if isinstance(part, Quantizer)]
        scales = [part.relative for each in quantizers for part in (each.scale, each.zero_point)]
        rate, taken = rate or self.default_rate, set(scales)
        weights = [parameter for parameter in self.parameters() if parameter not in taken]
        return Optimizer(weights, rate, scales, rate * self._rates()[1])

    def outcome(self) -> tuple[ir.Model, Plan]:
        """What the writer needs for the model as it is now."""
        model = self._prepared.clone()
        for name, learned in self._floats.items():
            model.graph.initializers[name].const_value = ir.Tensor(learned.array(), name=name)
        activations = {id(hook.start): hook.planned() for hook in self.hooks}
        weights = {start: quantizer.planned() for start, quantizer in self._weights.items()}
        layers = {
            name: replace(
                layer,
                weights=layer.weights and weights[layer.weights],
                input=activations.get(id(layer.input), layer.input),
                bias=self._biases[name].array() if name in self._biases else None,
            )
            for name, layer in self._plan.layers.items()
        }
        tensors = {name: activations.get(id(old), old) for name, old in self._plan.tensors.items()}
        return model, Plan(layers, tensors)

    def _rates(self) -> tuple[float, float]:
        bits = [part.grid.format.bits for part in self.modules() if isinstance(part, Quantizer)]
        rate, ratio = _RATES.get(min(bits, default=8), _RATES[8])
        return rate, ratio * (_FIXED_CODES_SHARE if self._holds_codes else 1)

    def _interpreter_for(self, shapes: Sequence[Sequence[int]]) -> Interpreter:
        names = map(name_of, self._prepared.graph.inputs)
        return Interpreter(self._marked.imported(dict(zip(names, shapes, strict=True))))

    def _rounds_alone(self, layer: Layer) -> bool:
        input = self._plan.layers[layer.name].input
        return input is not None and input is not self._plan.tensors.get(name_of(layer.input))

    def _mark_operands(self, layer: Layer, rounds_alone: bool) -> None:
        planned, node = self._plan.layers[layer.name], layer.node
        if planned.input is not None and rounds_alone:
            position = self._position(planned.input, layer)
            self._marked.hook(layer.input, [(node, layer.input_slot)], position)
        if (weights := planned.weights) is not None:
            use = [(node, layer.weight_slot)]
            self._feed(use, self._quantizer(weights, layer))
            if planned.input is not None and planned.input.format is FORMATS["fp16"]:
                self._marked.hook(layer.weight_value, use, self._position(planned.input))

    def _mark_bias(self, layer: Layer) -> None:
        planned = self._plan.layers[layer.name]
        start = layer.bias if planned.bias is None else planned.bias
        if start is None or layer.bias_at is None:
            return
        unit = np.maximum(size_of(start), size_of(layer.weights))
        bias = self._biases[layer.name] = Learned(start, unit)
        if planned.weights and planned.input and sum_step(planned) is not None:
            input = self.hooks[self._position(planned.input)]
            bias = WholeBias(bias, self._quantizer(planned.weights, layer), input)
        self._feed([layer.bias_at], bias)

    def _quantizer(self, weights: Weights, layer: Layer) -> WeightQuantizer:
        """Layers that share their weights go on sharing them."""
        if weights not in self._weights:
            self._weights[weights] = WeightQuantizer(weights, layer, self._holds_codes)
        return self._weights[weights]

    def _feed(self, uses: Sequence[tuple[ir.Node, int]], part: nn.Module) -> None:
        self.fed.append(part)
        self._marked.feed(uses, part().shape)

    def _position(self, activation: Activation, layer: Layer | None = None) -> int:
        """Of its hook. The tensors and layers of a site hold one and the same `Activation`."""
        for position, hook in enumerate(self.hooks):
            if hook.start is activation:
                return position
        self.hooks.append(ActivationQuantizer(activation, layer, self._holds_codes))
        return len(self.hooks) - 1


def _tensors_to_round(plan: Plan, layers: Sequence[Layer]) -> set[str]:
    """Rounding before a max pool, or any other choice of elements, gives what rounding after it
    does. But it has more elements to round, and leaves the pool's gradient ties to break."""
    formats = {name: layer.input.format for name, layer in plan.layers.items() if layer.input}
    rounded = set(plan.tensors)
    for site in find_sites(layers, formats):
        if len({id(plan.tensors.get(name)) for name in site.tensors}) == 1:
            rounded -= set(site.tensors) - set(site.observed)
    return rounded
