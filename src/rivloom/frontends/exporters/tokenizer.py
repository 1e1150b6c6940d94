"""Finds the tokenizer that belongs to a model: in its repository, or beside its file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rivloom.errors import Error
from rivloom.frontends.exporters import hub
from rivloom.frontends.exporters.export import foreign_code
from rivloom.frontends.extras import require_extra

_WHOLE = "tokenizer.json"
_SETTINGS = ("config.json", "special_tokens_map.json", "tokenizer_config.json")
"""Each overrides those before it."""
_PARTS = ("vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model", "spm.model")
"""What an older repository has instead of the whole, which transformers can make from it."""


@dataclass(frozen=True)
class Tokenizer:
    encoder: Any
    """A `tokenizers.Tokenizer`."""
    pad_id: int
    padding_side: str
    truncation_side: str
    most_tokens: int | None


def tokenizer_of(origin: str | None) -> Tokenizer:
    """`origin` is the path of a model, or starts with `hf:ORG/NAME`."""
    way_out = "Tokenize the samples yourself, and give them as an .npz file."
    if origin is None:
        raise Error(f"text needs a tokenizer, and this model comes with none. {way_out}")
    require_extra("hf", "reading text", "tokenizers")
    with foreign_code(f"cannot read the tokenizer of {origin}"):
        import tokenizers

        place, files = _files(origin)
        if _WHOLE in files:
            encoder = tokenizers.Tokenizer.from_str(files[_WHOLE].read_text("utf-8-sig"))
        elif files.keys() & set(_PARTS):
            require_extra("hf", f"a tokenizer without {_WHOLE}", "transformers")
            from transformers import AutoTokenizer

            name = place.removeprefix(hub.PREFIX)
            encoder = AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
        else:
            raise Error(f"text needs a tokenizer, and {place} has no {_WHOLE}. {way_out}")
        settings: dict[str, Any] = {}
        for file in (files[name] for name in _SETTINGS if name in files):
            settings |= json.loads(file.read_text("utf-8-sig"))
        return _configured(encoder, settings)


def _files(origin: str) -> tuple[str, dict[str, Path]]:
    names = (_WHOLE, *_SETTINGS, *_PARTS)
    if origin.startswith(hub.PREFIX):
        repository = "/".join(origin.split("/")[:2])
        return repository, hub.fetch_any(repository, names)
    folder = Path(origin) if Path(origin).is_dir() else Path(origin).parent
    return str(folder), {name: folder / name for name in names if (folder / name).is_file()}


def _configured(encoder: Any, settings: Mapping[str, Any]) -> Tokenizer:
    """A model without a token for padding, such as GPT-2, masks whichever is used."""
    token = settings.get("pad_token") or ""
    named = encoder.token_to_id(token["content"] if isinstance(token, dict) else token)
    pad_ids = named, (encoder.padding or {}).get("pad_id"), settings.get("pad_token_id"), 0
    limits = (settings.get(key) for key in ("model_max_length", "max_position_embeddings"))
    return Tokenizer(
        encoder,
        next(each for each in pad_ids if each is not None),
        settings.get("padding_side", "right"),
        settings.get("truncation_side", "right"),
        # transformers writes 10**30 for no limit.
        min((int(limit) for limit in limits if limit and 0 < limit < 1 << 31), default=None),
    )
