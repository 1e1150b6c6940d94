"""Writes one file whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rivloom.errors import Error


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Gives a path to write. That takes the place of `path` only if nothing goes wrong."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # as /dev/stdout is
            yield path
            return
        place = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(prefix=".rivloom-", dir=place.parent) as folder:
            yield (draft := Path(folder, place.name))
            draft.replace(place)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
