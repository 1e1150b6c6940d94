"""A tiny BERT with random weights, and a tokenizer of whole words for it."""

import json

import numpy as np
import onnx
import pytest

from support.float_models import scaled
from support.onnx_models import Input, model, node, weights

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "what", "causes", "tides", "the", "moon", "blue"]
_WIDTH, _VOCABULARY = 32, 40


def bert(shape=("batch_size", "sequence_length")):
    """One block of one head, without positions, and a score from the first token."""
    nodes = [
        node("Gather", "words input_ids", "word", name="words"),
        node("Gather", "types token_type_ids", "type"),
        node("Add", "word type", "embedded"),
        node("LayerNormalization", "embedded gain", "x"),
        *(node("MatMul", f"x w{part}", part, name=part) for part in ("query", "key", "value")),
        node("Transpose", "key", "keys", perm=[0, 2, 1]),
        node("MatMul", "query keys", "scores"),
        node("Unsqueeze", "attention_mask one", "mask"),
        node("Cast", "mask", "is_seen", to=onnx.TensorProto.BOOL),
        node("Where", "is_seen scores lowest", "masked"),
        node("Softmax", "masked", "attention"),
        node("MatMul", "attention value", "context"),
        node("Add", "context x", "stream"),
        node("MatMul", "stream wup", "hidden", name="up"),
        node("Gelu", "hidden", "active"),
        node("Gather", "active zero", "first", axis=1),
        node("MatMul", "first head", "logits", name="head"),
    ]
    inputs = dict.fromkeys(
        ("input_ids", "attention_mask", "token_type_ids"), Input(shape, np.int64)
    )
    constants = {
        f"w{part}": scaled(_WIDTH, _WIDTH, seed=at) / 2
        for at, part in enumerate(("query", "key", "value", "up"))
    }
    constants |= {"words": weights(_VOCABULARY, _WIDTH), "types": weights(2, _WIDTH)}
    constants |= {"gain": np.ones(_WIDTH, np.float32), "head": abs(weights(_WIDTH, 1))}
    return model(nodes, {**inputs, **constants, "one": [1], "zero": 0, "lowest": -1e4}, "logits")


def save_tokenizer(folder, **settings):
    tokenizers = pytest.importorskip("tokenizers", reason="needs the hf extra: `make extras`")
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]", **settings}))
