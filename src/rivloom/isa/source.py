"""Splits assembly text into statements, without its comments."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rivloom.errors import Error

SYMBOL = r"[A-Za-z_.$][\w.$]*"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(
    rf"(?P<comment>(?:#|//).*|/\*(?s:.*?)\*/)|(?P<end>[;\n])|'(?P<character>[^\\\n]|\\.)'"
    rf"|{_STRING}|[^#/;\n'\"]+|."
)
_LABEL = re.compile(rf"\s*({SYMBOL}|[0-9]+)\s*:")
_ASSIGNMENT = re.compile(rf"\s*({SYMBOL})\s*=(?!=)(.*)", re.DOTALL)
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]+)|(.))")
_ESCAPED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t"}


@dataclass(frozen=True)
class Statement:
    line: int
    name: str
    """A mnemonic or a directive, in lower case; or `:`, which defines `operands` as a label."""
    operands: str


def statements(text: str) -> Iterator[Statement]:
    line = first_line = 1
    pending = ""
    for token in _TOKEN.finditer(re.sub(r"\r\n?", "\n", text) + "\n"):
        if not pending.strip():
            first_line = line
        if token["end"]:
            yield from _parts(pending, first_line)
            pending = ""
        elif token["character"]:
            pending += str(int.from_bytes(_unescaped(token["character"])))
        else:
            pending += " " if token["comment"] else token[0]
        line += token[0].count("\n")


def _parts(text: str, line: int) -> Iterator[Statement]:
    while label := _LABEL.match(text):
        yield Statement(line, ":", label[1])
        text = text[label.end() :]
    if assignment := _ASSIGNMENT.fullmatch(text):
        yield Statement(line, ".set", f"{assignment[1]}, {assignment[2]}")
    elif text.strip():
        name, operands, *_ = *text.split(None, 1), ""
        yield Statement(line, name.lower(), operands.strip())


def strings(text: str) -> list[bytes]:
    """The content of a list of quoted strings."""
    if not re.fullmatch(rf"{_STRING}(?:\s*,\s*{_STRING})*", text):
        raise Error("expected strings in double quotes")
    return [_unescaped(quoted[1:-1]) for quoted in re.findall(_STRING, text)]


def _unescaped(text: str) -> bytes:
    def byte(escape: re.Match[bytes]) -> bytes:
        octal, hexadecimal, other = escape.groups()
        if other:
            return _ESCAPED.get(other, other)
        return bytes([(int(octal, 8) if octal else int(hexadecimal, 16)) & 0xFF])

    return _ESCAPE.sub(byte, text.encode("utf-8", "surrogateescape"))
