"""What `rivloom.quantize` gives: the model, and a report of its size and errors."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from rivloom.drafts import written_whole
from rivloom.errors import Error
from rivloom.options import Bindings
from rivloom.quantizer.choices import choices_in, format_name
from rivloom.quantizer.costs import layer_bytes
from rivloom.quantizer.evaluation import Score
from rivloom.quantizer.layer_errors import weight_error
from rivloom.quantizer.layers import Layer
from rivloom.quantizer.plan import Plan

if TYPE_CHECKING:
    from rivloom.quantizer.training.trainable import Trainable

_WORST = 5


@dataclass(frozen=True)
class Needs:
    """What a compilation of the model must be told, since ONNX does not hold it."""

    bindings: Bindings
    """With the samples' sizes for the dimensions that the user left open."""
    unknown_dims: Sequence[str]
    """Those that are open still, for want of samples."""
    state: Mapping[str, str]


@dataclass(frozen=True, repr=False)
class Quantized:
    model: onnx.ModelProto
    report: dict[str, Any]
    """What `rivloom quantize --json` prints."""
    _trainable: Callable[[str], Trainable]
    _needs: Needs

    def __repr__(self) -> str:
        return f"<Quantized: {self.report['summary']}>"

    def trainable(self, scale_gradient: str = "lsq") -> Trainable:
        """A `torch.nn.Module` that computes what `model` does, for your own training loop."""
        return self._trainable(scale_gradient)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the ONNX file, whole or not at all."""
        path = Path(path)
        require_destination(path)
        with written_whole(path) as draft:
            draft.write_bytes(self.model.SerializeToString(deterministic=True))


def needs_of(quantized: Quantized) -> Needs:
    return quantized._needs


def require_destination(path: Path) -> None:
    if path.suffix.lower() != ".onnx" or os.path.isdir(path):  # noqa: PTH112  (it never raises)
        raise Error(f"cannot write {path}: the result is one file, whose name ends in .onnx")
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise Error(f"cannot write {path}: there is no folder {path.parent}")


def layers_json(
    layers: Sequence[Layer], plan: Plan, output_errors: Mapping[str, float]
) -> dict[str, Any]:
    choices, rows = choices_in(plan), []
    for layer in layers:
        planned, choice = plan.layers[layer.name], choices[layer.name]
        has_scale = planned.weights is not None and planned.weights.scale is not None
        row: dict[str, Any] = {
            "name": layer.name,
            "kind": layer.kind,
            "weights": format_name(choice.weights),
            "activations": format_name(choice.activations),
            "group_size": choice.group_size if has_scale else None,
            "bytes": layer_bytes(layer, planned),
            "float_bytes": layer_bytes(layer),
            "weight_error": weight_error(layer, planned),
            "output_error": output_errors.get(layer.name),
        }
        rows.append(row)
    measure = "output_error" if output_errors else "weight_error"
    worst = sorted((row for row in rows if row[measure]), key=lambda row: -row[measure])
    # Layers that share their weights hold them once, unless they read them in different orders.
    owners = {
        (layer.weight_value, layer.kind, layer.channel_axis, choices[layer.name]): row
        for layer, row in zip(layers, rows, strict=True)
    }.values()
    return {
        "weight_bytes": sum(row["bytes"] for row in owners),
        "float_weight_bytes": sum(row["float_bytes"] for row in owners),
        "layers": rows,
        "worst_layers": [row["name"] for row in worst[:_WORST]],
    }


def score_json(score: Score, data: str) -> dict[str, Any]:
    return {
        "data": data,
        "samples": score.samples,
        "output_errors": score.errors,
        "agreement": score.agreement,
        "top1": score.top1,
        "float_top1": score.float_top1,
    }
