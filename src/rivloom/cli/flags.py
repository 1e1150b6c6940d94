"""Reads the options that take `NAME=VALUE`."""

from __future__ import annotations

import json
import os
import re
import runpy
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rivloom.errors import Error
from rivloom.options import Range

Value = TypeVar("Value")


def parse_settings(entries: Sequence[str]) -> dict[str, object]:
    """A value is TOML if it reads as such, and otherwise a string: `512`, `1MiB`."""
    return _pairs("--set", "vlen=512", entries, _setting, str.partition)


def parse_variations(entries: Sequence[str]) -> dict[str, list[object] | None]:
    """A key alone stands for its usual values."""

    def values(text: str) -> list[object]:
        return [_setting(each.strip()) for each in text.split(",")]

    listed = _pairs(
        "--vary", "vlen=128,256", [x for x in entries if "=" in x], values, str.partition
    )
    return {key: listed.get(key) for key in (entry.partition("=")[0] for entry in entries)}


def parse_places(entries: Sequence[str]) -> dict[str, str]:
    """Each entry may be a list with commas."""
    places = [place for entry in entries for place in entry.split(",")]
    return _pairs("--place", "weights=flash", places, str, str.partition)


def parse_shapes(entries: Sequence[str]) -> dict[str, tuple[int, ...]]:
    return _pairs("--shape", "image=1x3x224x224", entries, _shape, str.rpartition)


def parse_dims(entries: Sequence[str]) -> dict[str, int | Range | str]:
    return _pairs("--dim", "batch=8 or batch=1..32", entries, _dim, str.rpartition)


def parse_specials(entries: Sequence[str]) -> dict[str, tuple[int, ...]]:
    def sizes(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(",")))

    return _pairs("--specialize", "batch=1,8", entries, sizes, str.rpartition)


def parse_state(entries: Sequence[str]) -> dict[str, str]:
    return _pairs("--state", "OUTPUT=INPUT", entries, str, str.partition)


def parse_wires(entries: Sequence[str]) -> list[tuple[str, str]]:
    """One output may go to several inputs."""
    wires = (_pairs("--wire", "first.y=second.x", [each], str, str.partition) for each in entries)
    return [pair for wire in wires for pair in wire.items()]


def parse_models(entries: Sequence[str]) -> Path | dict[str, Path]:
    """Each is `NAME=MODEL`, or is called after its file. One without a name is no pipeline."""
    from rivloom.output.names import require_model_names

    named = []
    for entry in entries:
        name, _, path = entry.partition("=")
        is_named = path and name.isidentifier() and not os.path.lexists(entry)
        named.append((name, Path(path)) if is_named else ("", Path(entry)))
    if len(named) == 1 and not named[0][0]:
        return named[0][1]
    names = [name or re.sub(r"\W", "_", path.stem, flags=re.ASCII) for name, path in named]
    require_model_names(names)
    return {name: path for name, (_, path) in zip(names, named, strict=True)}


def parse_consts(entries: Sequence[str]) -> dict[str, Any]:
    example = "rate=16000, sizes=1,3 or mask=mask.npy"
    return _pairs("--const", example, entries, _const, str.partition)


def load_operators(files: list[Path] | None) -> list[Path] | None:
    for file in files or ():
        from rivloom.frontends.exporters.export import foreign_code

        with foreign_code(f"--operators {file}"):
            runpy.run_path(str(file))
    return files


def _pairs(
    flag: str,
    example: str,
    entries: Sequence[str],
    parse: Callable[[str], Value],
    split: Callable[[str, str], tuple[str, str, str]],
) -> dict[str, Value]:
    """As with a C compiler's options, the last word on a name counts."""
    pairs = {}
    for entry in entries:
        name, _, text = split(entry, "=")
        try:
            if not name or not text:
                raise ValueError(entry)
            pairs[name] = parse(text)
        except ValueError:
            raise Error(f"{flag} {entry}: write it as in {flag} {example}") from None
        except Error as error:
            raise Error(f"{flag} {entry}: {error}") from None
    return pairs


def _setting(text: str) -> object:
    try:
        content = tomllib.loads(f"value = {text}")
    except tomllib.TOMLDecodeError:
        return text
    return content["value"] if len(content) == 1 else text


def _const(text: str) -> object:
    """The outer brackets of a list may be left out."""
    if text.lower().endswith(".npy"):
        return text
    items = json.loads(f"[{text.lower().replace('inf', 'Infinity').replace('nan', 'NaN')}]")
    return items[0] if len(items) == 1 else items


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.split("[xX,]", text)))


def _dim(text: str) -> int | Range | str:
    if text[0].isalpha() or text[0] == "_":
        return text
    low, is_range, high = text.partition("..")
    return Range(int(low), int(high)) if is_range else int(text)
