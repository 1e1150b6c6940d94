"""Export the benchmark models to ONNX, at batch 1.

    pip install torch==2.13.0 onnxscript transformers pillow
    pip install --no-deps torchvision==0.29.1 timm
    python benchmarks/export_models.py FOLDER [NAME...]

NAME.onnx comes from PyTorch's `torch.export`-based exporter and NAME.torchscript.onnx from its
older, tracing one. Pretrained weights, and the files that are published as ONNX, come from the
Hugging Face hub. To add a model, write a builder and list it in `BUILDERS`.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

SEED = 0
OPSET = 18
IMAGE_SHAPE = (3, 224, 224)
TOKENS = 128


@dataclass(frozen=True)
class Model:
    module: torch.nn.Module
    example_inputs: dict[str, torch.Tensor]
    output_names: tuple[str, ...]


@cache  # The declarations last only as long as the library object.
def declare_detection_operators() -> torch.library.Library:
    """With the versions above, torchvision's native library does not load, and the import fails
    for want of these two operators. None of our models calls them, so declaring them is enough."""
    library = torch.library.Library("torchvision", "FRAGMENT")
    for operator in ("nms", "qnms"):
        library.define(f"{operator}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    return library


def image_classifier(module: torch.nn.Module) -> Model:
    return Model(module.eval(), {"image": torch.randn(1, *IMAGE_SHAPE)}, ("logits",))


def pretrained_classifier(hub_name: str) -> Model:
    declare_detection_operators()
    import timm

    return image_classifier(timm.create_model(f"hf-hub:{hub_name}", pretrained=True))


def seeded_classifier(architecture: str) -> Model:
    """An untrained network: good for timing and for comparing outputs, not for accuracy."""
    declare_detection_operators()
    import torchvision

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


class NamedCall(torch.nn.Module):
    """Calls a `transformers` model by keyword and keeps some fields of its result, since the
    tracing exporter passes arguments by position."""

    def __init__(self, model: torch.nn.Module, inputs: tuple[str, ...], outputs: tuple[str, ...]):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def transformer(module: torch.nn.Module, inputs: dict[str, torch.Tensor], *outputs: str) -> Model:
    return Model(NamedCall(module, tuple(inputs), outputs).eval(), inputs, outputs)


def text_encoder(hub_name: str) -> Model:
    from transformers import AutoModel

    module = AutoModel.from_pretrained(hub_name)
    inputs = {
        "input_ids": torch.randint(module.config.vocab_size, (1, TOKENS)),
        # Some padding, lest the trace conclude that the mask can be left out.
        "attention_mask": (torch.arange(TOKENS) < TOKENS - 8).long()[None],
        "token_type_ids": torch.zeros(1, TOKENS, dtype=torch.int64),
    }
    return transformer(module, inputs, "last_hidden_state", "pooler_output")


def vision_transformer(hub_name: str) -> Model:
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained(hub_name)
    return transformer(module, {"pixel_values": torch.randn(1, *IMAGE_SHAPE)}, "logits")


BUILDERS: dict[str, Callable[[], Model]] = {
    "resnet18": partial(pretrained_classifier, "timm/resnet18.a1_in1k"),
    "resnet50": partial(pretrained_classifier, "timm/resnet50.a1_in1k"),
    "mobilenetv2": partial(seeded_classifier, "mobilenet_v2"),
    "mnasnet": partial(seeded_classifier, "mnasnet0_5"),
    "squeezenet": partial(seeded_classifier, "squeezenet1_1"),
    "shufflenetv2": partial(seeded_classifier, "shufflenet_v2_x1_0"),
    "efficientnet": partial(seeded_classifier, "efficientnet_b0"),
    "bert": partial(text_encoder, "google-bert/bert-base-uncased"),
    "vit": partial(vision_transformer, "google/vit-base-patch16-224"),
}
PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
}


def export(model: Model, path: Path, *, dynamo: bool) -> Path:
    torch.onnx.export(
        model.module,
        tuple(model.example_inputs.values()),
        path,
        input_names=list(model.example_inputs),
        output_names=list(model.output_names),
        opset_version=OPSET,
        dynamo=dynamo,
        external_data=False,
        verbose=False,
    )
    return path


def write(name: str, folder: Path) -> Iterator[Path]:
    if name in PUBLISHED:
        yield shutil.copyfile(hf_hub_download(*PUBLISHED[name]), folder / f"{name}.onnx")
        return
    torch.manual_seed(SEED)
    model = BUILDERS[name]()
    yield export(model, folder / f"{name}.onnx", dynamo=True)
    yield export(model, folder / f"{name}.torchscript.onnx", dynamo=False)


def main() -> None:
    known = [*BUILDERS, *PUBLISHED]
    parser = argparse.ArgumentParser(description="Export the benchmark models to ONNX.")
    parser.add_argument("folder", type=Path, help="where to write NAME.onnx")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; default: all")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in known:
            parser.error(f"no model is called {name!r}; choose from {', '.join(known)}")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or known:
        for path in write(name, arguments.folder):
            print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
