"""Compiles the simulator for the host, a library at a time, as programs come to need each.

A library is kept by the hash of its C, so only a change to that C builds it again. Beside it lies
a note, named by the hash of all that the C is generated from, so a warm start generates nothing.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from rivloom.errors import HostError
from rivloom.isa.description import Description
from rivloom.progress import task
from rivloom.sim.generate import Batch, batch_source, core_source
from rivloom.toolchain import HOST_CPU_FLAGS, cache_folder, host_compiler, run_compiler

_PACKAGE = Path(__file__).parent.parent
_CORE = _PACKAGE / "sim" / "core"
_GENERATORS = ("sim/*.py", "isa/*.py", "expr/*.py")
_FLAGS = (
    *("-O2", "-g0", "-w", "-shared", "-fPIC", "-nostdlib", "-fvisibility=hidden"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-stack-protector", "-fomit-frame-pointer"),
    *HOST_CPU_FLAGS,
)


@cache
def core_library(xlen: int) -> ctypes.CDLL:
    """Fetch, issue and the entry points. It serves every target with this register width."""
    return _library(f"core {xlen}", lambda: core_source(xlen))


@cache
def body_library(description: Description, xlen: int, batch: Batch) -> ctypes.CDLL:
    """Some instruction bodies. They keep no state, so any core may call them."""
    inputs = f"{batch} {xlen} {description.text}"
    return _library(inputs, lambda: batch_source(description, xlen, batch))


def _library(inputs: str, generate: Callable[[], str]) -> ctypes.CDLL:
    folder = cache_folder()
    note = folder / f"simulator-{_digest(_environment(), _generators(), inputs)}.txt"
    try:
        if not (note.exists() and (folder / note.read_text("utf-8")).is_file()):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch, note.name)
                draft.write_text(_build(generate(), folder, Path(scratch)), "utf-8")
                draft.replace(note)
        return ctypes.CDLL(str(folder / note.read_text("utf-8")))
    except OSError as error:
        raise HostError(
            f"cannot build the simulator in {folder}: {error.strerror or error}. "
            "Set RIVLOOM_CACHE to another folder"
        ) from None


def _build(source: str, folder: Path, scratch: Path) -> str:
    """The name in `folder` of the library made from `source`. It appears whole or not at all."""
    name = f"simulator-{_digest(_environment(), source)}.so"
    if not (folder / name).exists():
        with task("Building the simulator (once)"):
            path = scratch / "simulator.c"
            path.write_text(source, "utf-8")
            run_compiler([*host_compiler(), *_FLAGS, "-I", _CORE, path, "-o", scratch / name])
            (scratch / name).replace(folder / name)
    return name


@cache
def _environment() -> str:
    """All that decides a library besides its generated source."""
    # A home folder may be shared between machines, and a library is built for this one's CPU.
    host = platform.machine(), np.show_config("dicts")["SIMD Extensions"], os.environ.get("CC")
    return _digest(str((host, _FLAGS)), *_texts("sim/core/*.[ch]"))


@cache
def _generators() -> str:
    return _digest(*_texts(*_GENERATORS))


def _texts(*patterns: str) -> list[str]:
    paths = sorted(path for pattern in patterns for path in _PACKAGE.glob(pattern))
    return [path.read_text("utf-8") for path in paths]


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
