"""Loads a repository's weights with transformers or timm, and exports one forward pass."""

from __future__ import annotations

import inspect
from typing import Any

import onnx

from rivloom.errors import Error
from rivloom.frontends.exporters.pytorch import export_call

_Exported = tuple[onnx.ModelProto, tuple[str, ...]]
_Example = tuple[Any, dict[int, str]]
"""An input's value, and names for its open axes."""

_BATCH = 2
"""PyTorch takes a size of 1 to be fixed."""
_TOKENS, _DECODED_TOKENS, _SAMPLES, _IMAGE_SIDE = 7, 5, 4000, 224


def export_timm(repository: str) -> _Exported:
    import timm
    import torch

    model = timm.create_model(f"hf-hub:{repository}", pretrained=True, exportable=True)
    size = (_BATCH, *model.pretrained_cfg["input_size"])
    image = torch.randn(size, generator=torch.Generator().manual_seed(0))
    return export_call(model, [image], {}, {"x": {0: "batch_size"}}, ["logits"])


def export_transformer(repository: str) -> _Exported:
    """The repository's own architecture, head included, in f32 and without a key-value cache."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
    architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0])
    model = architecture.from_pretrained(
        repository, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )
    model.config.use_cache = False
    examples = _examples(model)
    inputs = {name: value for name, (value, _) in examples.items()}
    with torch.no_grad():
        names = [name for name, value in model(**inputs).items() if torch.is_tensor(value)]
    open_axes = {name: axes for name, (_, axes) in examples.items()}
    return export_call(model, (), inputs, open_axes, names)


def _examples(model: Any) -> dict[str, _Example]:
    """Inputs and dimensions have the names that the Hub's own ONNX files use."""
    import torch

    config, generator = model.config, torch.Generator().manual_seed(0)
    parameters = inspect.signature(model.forward).parameters

    def tokens(count: int, axis: str, values: int) -> _Example:
        ids = torch.randint(values, (_BATCH, count), generator=generator)
        return ids, {0: "batch_size", 1: axis}

    def signal(*shape: int) -> _Example:
        return torch.randn((_BATCH, *shape), generator=generator), {0: "batch_size"}

    examples = {}
    match main := model.main_input_name:
        case "input_ids":
            ids, axes = examples[main] = tokens(_TOKENS, "sequence_length", config.vocab_size)
            examples["attention_mask"] = torch.ones_like(ids), axes
            if "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1:
                examples["token_type_ids"] = torch.zeros_like(ids), axes
        case "pixel_values":
            side = getattr(getattr(config, "encoder", config), "image_size", _IMAGE_SIDE)
            sides = (side, side) if isinstance(side, int) else side
            examples[main] = signal(getattr(config, "num_channels", 3), *sides)
        case "input_values":
            examples[main] = signal(_SAMPLES)[0], {0: "batch_size", 1: "sequence_length"}
        case "input_features" if hasattr(config, "max_source_positions"):
            examples[main] = signal(config.num_mel_bins, 2 * config.max_source_positions)
        case _:
            raise Error(
                f"no example is known for the input {main!r} of {type(model).__name__}. "
                "Load the model yourself, and pass it to rivloom.compile with example_inputs."
            )
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        values = getattr(config, "decoder", config).vocab_size
        examples["decoder_input_ids"] = tokens(_DECODED_TOKENS, "decoder_sequence_length", values)
    return {name: examples[name] for name in parameters if name in examples}
