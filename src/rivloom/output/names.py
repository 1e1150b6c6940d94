"""What the files and symbols of a program are called, and how users' names are quoted in them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rivloom.errors import Error
from rivloom.labels import label_of

REPORT = "report.json"
PAGE = "report.html"
TARGET = "target.toml"
WEIGHTS = "weights.bin"
EXPORT = "source.onnx"
CODE_SECTION = ".text.model"
WEIGHTS_SECTION = ".rodata.model.weights"

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")


@dataclass(frozen=True)
class Names:
    stem: str
    entry: str = ""
    """In a pipeline, the model that is meant."""

    def __post_init__(self) -> None:
        if not _IDENTIFIER.fullmatch(self.stem):
            raise Error(
                f"--name {self.stem!r} is not a C identifier. "
                "Use up to 64 letters, digits and underscores, with no digit first."
            )
        if self.stem.lower() == "weights":
            raise Error(f"--name {self.stem} would overwrite weights.s. Choose another name.")

    def symbol(self, label: str) -> str:
        return label if is_local(label) else f"{self.stem}_{label}"

    def own(self, label: str) -> str:
        """The symbol of the entry point's `run`, or of one of its buffers in the image."""
        return self.symbol(label_of(self.entry, label))

    @property
    def start(self) -> str:
        """Where the image starts in order to call the entry point."""
        return f"_start_{self.entry}" if self.entry else "_start"

    @property
    def image(self) -> str:
        return f"{self.stem}.elf"

    @property
    def assembly(self) -> str:
        return f"{self.stem}.s"

    @property
    def loops(self) -> str:
        return f"{self.stem}.loops"

    @property
    def header(self) -> str:
        return f"{self.stem}.h"

    @property
    def portable(self) -> str:
        return f"{self.stem}.c"

    @property
    def linux(self) -> str:
        return f"{self.stem}-linux"

    @property
    def library(self) -> str:
        return f"lib{self.stem}.so"


def require_model_names(names: Sequence[str]) -> None:
    """Those of a pipeline become parts of its symbols, macros and files."""
    for at, name in enumerate(names):
        if (
            not (isinstance(name, str) and _IDENTIFIER.fullmatch(name))
            or name.lower() == "computed"
        ):
            raise Error(
                f"{name!r} cannot name a model. Use up to 64 letters, digits and underscores, "
                "with no digit first, as in encoder=FILE."
            )
        if name.lower() in (earlier.lower() for earlier in names[:at]):
            raise Error(f"two models are called {name!r}. Name them, as in first=FILE second=FILE.")


def is_local(label: str) -> bool:
    return label.startswith(".L")


def printable(text: str) -> str:
    """With line ends, terminal escapes and other invisible characters spelt out."""
    return "".join(c if c.isprintable() else f"<U+{ord(c):04X}>" for c in text)


def comment_text(text: str) -> str:
    """Safe inside `/* */`, in C and in assembly: it cannot end the comment, open another, join
    lines or form a trigraph."""
    parted = re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", printable(text))
    return parted.replace("\\", "<U+005C>")


def c_string(text: str) -> str:
    escaped = re.sub(
        rb'[^ -~]|["\\?]',
        lambda found: b"\\%03o" % ord(found[0]),
        text.encode("utf-8", "backslashreplace"),
    )
    return f'"{escaped.decode()}"'
