"""Post-training quantization, in order: from a choice of formats for each layer to a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rivloom.quantizer.activations import Calibrator
from rivloom.quantizer.choices import Choice
from rivloom.quantizer.equalization import equalize_weights, smooth
from rivloom.quantizer.fitting import Job, Techniques, fit_layers
from rivloom.quantizer.formats import FORMATS
from rivloom.quantizer.layers import Layer, name_of
from rivloom.quantizer.offloading import NO_DEMANDS, Demands, curves_after, further_sites
from rivloom.quantizer.placement import Site, find_sites
from rivloom.quantizer.plan import Activation, Plan
from rivloom.quantizer.spool import Spool

_FP16, _INT8 = FORMATS["fp16"], FORMATS["int8"]
_SAFE_OPERAND = _FP16.largest / 2
_SAFE_SUM = _FP16.largest / 8
"""Other inputs may give larger results than the samples did, and a partial sum may exceed the
whole."""


def balance(
    model: ir.Model,
    layers: Sequence[Layer],
    choices: Mapping[str, Choice],
    samples: Spool | None,
    techniques: Techniques,
    demands: Demands = NO_DEMANDS,
) -> None:
    """Rescales the float model's channels to suit the choices."""
    if any(choice.group_size == "tensor" for choice in choices.values()):
        if techniques.equalization:
            equalize_weights(model, layers)
    elif samples is not None and techniques.smoothing:
        narrow = [layer for layer in layers if choices[layer.name].activations is _INT8]
        curves = curves_after(narrow).values() if demands.has_tables else ()
        smooth(model, layers, choices, samples, {curve.input for curve in curves})


def decide(
    model: ir.Model,
    layers: Sequence[Layer],
    choices: Mapping[str, Choice],
    calibrator: Calibrator | None,
    techniques: Techniques,
) -> Plan:
    choices, half_sums = _within_halves(layers, choices, calibrator)
    sites = sites_for(layers, choices, calibrator.demands if calibrator else NO_DEMANDS)
    if calibrator is None:
        activations = [Activation(site.format) for site in sites]
    else:
        activations = calibrator.activations(sites, layers)
    decided = list(zip(sites, activations, strict=True))
    inputs = {name: activation for site, activation in decided for name in site.layers}
    jobs = [Job(layer, choices[layer.name], inputs.get(layer.name)) for layer in layers]
    fitted = fit_layers(model, jobs, calibrator.samples if calibrator else None, techniques)
    return Plan(
        {name: replace(layer, half_sums=name in half_sums) for name, layer in fitted.items()},
        {name: activation for site, activation in decided for name in site.tensors},
    )


def sites_for(
    layers: Sequence[Layer], choices: Mapping[str, Choice], demands: Demands
) -> list[Site]:
    formats = {name: choice.activations for name, choice in choices.items() if choice.activations}
    sites = find_sites(layers, formats)
    narrow = [layer for layer in layers if formats.get(layer.name) is _INT8]
    return sites + further_sites(narrow, sites, demands)


def _within_halves(
    layers: Sequence[Layer], choices: Mapping[str, Choice], calibrator: Calibrator | None
) -> tuple[dict[str, Choice], set[str]]:
    """Takes fp16 from what would overflow it. Also names the layers that may sum in it."""
    halves = [layer for layer in layers if choices[layer.name].activations is _FP16]
    names = [name_of(value) for layer in halves for value in (layer.input, layer.output)]
    spans = calibrator.spans(names) if calibrator else {}

    def reaches(value: ir.Value, limit: float) -> bool:
        return name_of(value) in spans and spans[name_of(value)].magnitude > limit

    safe = dict(choices)
    for layer in layers:
        choice = choices[layer.name]
        if _FP16 not in choice.formats:
            continue
        is_large = np.abs(layer.weights).max() > _FP16.largest
        if is_large and choice.weights is _FP16:
            choice = replace(choice, weights=None)
        overflows = reaches(layer.input, _SAFE_OPERAND) or reaches(layer.output, _SAFE_OPERAND)
        if choice.activations is _FP16 and (is_large or overflows):
            choice = replace(choice, activations=None)
        safe[layer.name] = choice
    return safe, {layer.name for layer in halves if not reaches(layer.output, _SAFE_SUM)}
