"""Uploaded models. They are kept under their hashes, so that a link can open one again."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from rivloom.drafts import written_whole
from rivloom.errors import Error

KEPT = 16
_SUFFIXES = ".onnx", ".tflite"


@dataclass(frozen=True)
class Uploads:
    folder: Path

    def add(self, file_name: str, content: bytes) -> str:
        """Gives its name here. Those that have lain unused for longest make room."""
        if (suffix := Path(file_name).suffix.lower()) not in _SUFFIXES:
            raise Error(
                "the playground takes .onnx, .onnxtxt and .tflite files, since others can hold "
                "code. Export the model to ONNX, or use `rivloom compile`."
            )
        name = hashlib.sha256(content).hexdigest() + suffix
        self.folder.mkdir(parents=True, exist_ok=True)
        with written_whole(self.folder / name) as path:
            path.write_bytes(content)
        stored = (path for path in self.folder.iterdir() if path.suffix in _SUFFIXES)
        for path in sorted(stored, key=lambda path: path.stat().st_mtime_ns)[:-KEPT]:
            path.unlink(missing_ok=True)
        return name

    def path_of(self, name: str) -> Path:
        if not (path := self.folder / name).is_file():
            raise Error("this playground does not have the link's model. Upload it again.")
        path.touch()
        return path
