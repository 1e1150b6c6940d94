"""A target as the text of a file, laid out for people to edit."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import tomli_w

from rivloom.targets.instructions import abis_of
from rivloom.targets.model import FORMAT_VERSION, Target

_WIDTH = 100
_HINTS = {
    "isa": "The extensions. `descriptions = [FILE, ...]` adds instructions of your own.",
    "instructions": "Of the ISA's instructions, it has only these. Without the list, it has all.",
    "vlen": "Bits in a vector register.",
    "datapath": "Bits of a vector that one beat processes.",
    "masked_occupancy": "The fewest cycles that a masked instruction takes.",
    "outstanding_misses": "Lines that the first cache can await at once.",
}
_UNITS_HINT = """\
# The cycles of each class of instructions: `latency` until the result can be read, and `occupancy`
# of the `pipe` that it shares. A list is for ..., 1/2, 1, 2, 4 and 8 beats."""
_MEMORY_HINT = """\
# A table with a `level` is a cache. One with a `base` is a memory, and "code", "weights" and "data"
# are each in the `holds` of one."""


def target_text(target: Target, *, as_template: bool = False) -> str:
    """A file that says all there is to say of the target, and extends nothing. A template leaves
    out the name and a default ABI, so that they follow the new file's name and ISA."""
    content = {"format_version": FORMAT_VERSION, **target.model_dump(exclude_defaults=True)}
    core, memories = content.pop("core"), content.pop("memory")
    descriptions, units = content.pop("descriptions", None), core.pop("units")
    accelerators = content.pop("accelerator", {})
    coefficients = content.pop("technology", {}).get("coefficients", {})
    lines = []
    if as_template:
        origin = _value(content.pop("name"))
        lines.append(f"# Started from {origin}. Check it with `rivloom targets check`.")
        if target.abi == abis_of(target.instruction_set)[-1]:
            del content["abi"]
    lines += [*_entries(content), "", "[core]", *_entries(core)]
    lines += ["", _UNITS_HINT, "[core.units]", *(_entry(*unit) for unit in units.items())]
    lines += ["", _MEMORY_HINT]
    for name, memory in memories.items():
        lines += [f"[memory.{_key(name)}]", *_entries(memory), ""]
    for name, accelerator in accelerators.items():
        lines += [f"[accelerator.{_key(name)}]", *_entries(accelerator), ""]
    lines += ["[technology]", _entry("name", target.technology.name), ""]
    lines += ["[technology.coefficients]", *_entries(coefficients), ""] * bool(coefficients)
    if descriptions:
        lines.append(tomli_w.dumps({"descriptions": descriptions}, multiline_strings=True))
    return "\n".join(lines)


def _entries(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        if key in _HINTS:
            yield f"# {_HINTS[key]}"
        if key in ("base", "address"):
            yield f"{key} = {value:#_x}"
        elif key == "instructions":
            items = textwrap.wrap(_value(value)[1:-1], _WIDTH - 4, break_on_hyphens=False)
            yield from (f"{key} = [", *(f"    {line}" for line in items), "]")
        else:
            yield _entry(key, value)


def _entry(key: str, value: Any) -> str:
    return f"{_key(key)} = {_value(value)}"


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    """On one line, where `tomli_w` would take one for each item."""
    if isinstance(value, dict):
        return f"{{ {', '.join(_entry(*item) for item in value.items())} }}" if value else "{}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_value, value))}]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").rstrip("\n").removesuffix(".0")
