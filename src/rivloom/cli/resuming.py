"""Keeps the trials of a search that was given no records file, until its folder is written."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rivloom.cli import terminal
from rivloom.toolchain import cache_folder


@contextmanager
def records_for(folder: Path, given: Path | None) -> Iterator[Path]:
    if given is not None:
        yield given
        return
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
    path = cache_folder() / "unfinished" / f"{name}.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        terminal.show_notices([f"An unfinished search for {folder} goes on where its trials fit."])
    yield path
    path.unlink(missing_ok=True)
