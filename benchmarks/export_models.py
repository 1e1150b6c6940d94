"""Export the benchmark models to ONNX, at batch 1.

    pip install torch==2.13.0 onnxscript huggingface_hub safetensors pillow
    pip install --no-deps torchvision==0.29.1 timm
    python benchmarks/export_models.py FOLDER [NAME...]

Pretrained weights come from the Hugging Face hub. To add a model, write a builder and list it in
`BUILDERS`.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

SEED = 0
OPSET = 18
IMAGE_SHAPE = (3, 224, 224)

# With the versions above, torchvision's native library does not load, and the import fails for want
# of these two operators. None of our models calls them, so declaring them is enough.
DETECTION_OPERATORS = torch.library.Library("torchvision", "FRAGMENT")
for operator in ("nms", "qnms"):
    DETECTION_OPERATORS.define(
        f"{operator}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    )

import timm  # noqa: E402
import torchvision  # noqa: E402


@dataclass(frozen=True)
class Model:
    module: torch.nn.Module
    example_inputs: dict[str, torch.Tensor]
    output_names: tuple[str, ...]


def image_classifier(module: torch.nn.Module) -> Model:
    return Model(module.eval(), {"image": torch.randn(1, *IMAGE_SHAPE)}, ("logits",))


def pretrained_classifier(hub_name: str) -> Model:
    return image_classifier(timm.create_model(f"hf-hub:{hub_name}", pretrained=True))


def seeded_classifier(architecture: str) -> Model:
    """An untrained network: good for timing and for comparing outputs, not for accuracy."""
    module = torchvision.models.get_model(architecture, weights=None)
    settle_batch_norms(module, torch.randn(8, *IMAGE_SHAPE))
    return image_classifier(module)


def settle_batch_norms(module: torch.nn.Module, batch: torch.Tensor) -> None:
    """Take the statistics from `batch`: with the initial ones, activations fade to almost zero."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        module.train()(batch)


BUILDERS: dict[str, Callable[[], Model]] = {
    "resnet18": partial(pretrained_classifier, "timm/resnet18.a1_in1k"),
    "resnet50": partial(pretrained_classifier, "timm/resnet50.a1_in1k"),
    "mobilenetv2": partial(seeded_classifier, "mobilenet_v2"),
}


def export(name: str, path: Path) -> None:
    torch.manual_seed(SEED)
    model = BUILDERS[name]()
    torch.onnx.export(
        model.module,
        tuple(model.example_inputs.values()),
        path,
        input_names=list(model.example_inputs),
        output_names=list(model.output_names),
        opset_version=OPSET,
        external_data=False,
        verbose=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Export the benchmark models to ONNX.")
    parser.add_argument("folder", type=Path, help="where to write NAME.onnx")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BUILDERS)}; default: all")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in BUILDERS:
            parser.error(f"no model is called {name!r}; choose from {', '.join(BUILDERS)}")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or BUILDERS:
        path = arguments.folder / f"{name}.onnx"
        export(name, path)
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
