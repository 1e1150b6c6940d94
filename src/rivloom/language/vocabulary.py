"""Text to tokens and back, from the files that a checkpoint has for it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from rivloom.errors import Error
from rivloom.frontends.exporters.export import foreign_code
from rivloom.frontends.extras import require_extra

_TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_CONFIGS = ("generation_config.json", "config.json")
FILES = (_TOKENIZER, _SETTINGS, _TEMPLATE, *_CONFIGS, "special_tokens_map.json")


class Vocabulary:
    def __init__(self, files: Mapping[str, bytes], where: str) -> None:
        """`files` has those of `FILES` that exist."""
        require_extra("generate", "generating text", "tokenizers")
        from tokenizers import Tokenizer

        if _TOKENIZER not in files:
            raise Error(f"{where} has no {_TOKENIZER}")
        self._where = where
        with foreign_code(f"{where}: cannot read its tokenizer"):
            self._tokenizer = Tokenizer.from_str(files[_TOKENIZER].decode("utf-8-sig"))
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            settings, *configs = (json.loads(files.get(n, b"{}")) for n in (_SETTINGS, *_CONFIGS))
            self._marks = {
                name: token["content"] if isinstance(token, dict) else token
                for name in ("bos_token", "eos_token")
                if (token := settings.get(name))
            }
            self._template = files.get(_TEMPLATE, b"").decode() or _default_template(settings)
            ends = [self._tokenizer.token_to_id(self._marks.get("eos_token", ""))]
            for given in (config.get("eos_token_id") for config in configs):
                ends += given if isinstance(given, list) else [given]
        self.ends = frozenset(token for token in ends if token is not None)
        """The tokens with which the model stops."""

    def encode(self, text: str, *, as_chat: bool = False) -> list[int]:
        """`as_chat` makes it a user's turn, if the model has a template for that."""
        is_chat = as_chat and bool(self._template)
        with foreign_code(f"{self._where}: its tokenizer cannot take the text"):
            text = self._turn(text) if is_chat else text
            return list(self._tokenizer.encode(text, add_special_tokens=not is_chat).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def _turn(self, text: str) -> str:
        """A template comes with the checkpoint, so it runs in Jinja's sandbox."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise Error(f"{self._where}: its chat template refuses: {message}")

        options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True}
        jinja = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"], **options)
        return jinja.from_string(self._template).render(
            messages=[{"role": "user", "content": text}],
            add_generation_prompt=True,
            raise_exception=refuse,
            strftime_now=lambda format: datetime.now().astimezone().strftime(format),
            **self._marks,
        )


def _default_template(settings: Mapping[str, Any]) -> str:
    templates = settings.get("chat_template") or ""
    if isinstance(templates, list):
        return str({each["name"]: each["template"] for each in templates}.get("default", ""))
    return str(templates)
