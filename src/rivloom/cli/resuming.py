"""Keeps the trials of a search that was given no records file, until its folder is written."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rivloom.cli import terminal
from rivloom.toolchain import cache_folder


def unfinished_records(folder: Path) -> Path:
    from importlib.metadata import version

    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
    return cache_folder() / "unfinished" / f"{name}-{version('rivloom')}.sqlite"


@contextmanager
def records_for(folder: Path, given: Path | None) -> Iterator[Path]:
    if given is not None:
        yield given
        return
    from rivloom.tuning.records import open_records

    path = unfinished_records(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_records(path, writable=True) as records:
        records.forget_failures()  # the user may have mended their cause
        if not records.is_empty:
            terminal.show_notices([f"An unfinished search left trials in {path}. It goes on."])
    yield path
    path.unlink(missing_ok=True)
