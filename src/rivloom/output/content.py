"""The bytes of a file, kept in pieces so that several files can share one copy of the weights."""

from __future__ import annotations

import io
import mmap
from pathlib import Path
from typing import Any

_MAPPED_FROM = 1 << 20

Piece = bytes | memoryview


class Content:
    def __init__(self, *pieces: Piece) -> None:
        self.pieces = tuple(memoryview(piece).toreadonly() for piece in pieces)

    @staticmethod
    def of_text(text: str) -> Content:
        return Content(text.encode("utf-8", "backslashreplace"))

    @staticmethod
    def of_file(path: Path) -> Content:
        """A large file is mapped into memory, not read."""
        if path.stat().st_size < _MAPPED_FROM:
            return Content(path.read_bytes())
        with path.open("rb") as file:
            return Content(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def view(self, start: int = 0, size: int | None = None) -> memoryview:
        """Up to `size` bytes from `start`. They are copied only if they span several pieces."""
        stop = len(self) if size is None else start + size
        parts = []
        for piece in self.pieces:
            if part := piece[max(start, 0) : max(stop, 0)]:
                parts.append(part)
            start, stop = start - len(piece), stop - len(piece)
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self))

    def write_to(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.pieces)


class _Reader(io.RawIOBase):
    def __init__(self, content: Content) -> None:
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._content))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._content.view(self._position, len(buffer))
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
