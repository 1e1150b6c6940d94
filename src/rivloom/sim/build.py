"""Compiles the simulator for the host on first use, and keeps it by the hash of what went in."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

from rivloom.errors import Error
from rivloom.isa.description import Description
from rivloom.progress import task
from rivloom.sim.generate import generate_simulator
from rivloom.toolchain import host_compiler, run_compiler

_PACKAGE = Path(__file__).parent.parent
_CORE = _PACKAGE / "sim" / "core"
_INPUTS = ("sim/core/*.[ch]", "sim/*.py", "isa/*.py", "expr/*.py")
_X86_FLAGS = ("-march=native", "-mprefer-vector-width=512")
_FLAGS = (
    *("-O2", "-g0", "-w", "-shared", "-fPIC", "-nostdlib", "-fvisibility=hidden"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-stack-protector", "-fomit-frame-pointer"),
    *(_X86_FLAGS if platform.machine() in ("x86_64", "AMD64") else ["-mcpu=native"]),
)


@cache
def simulator_library(description: Description, xlen: int) -> ctypes.CDLL:
    """One library serves every target with these descriptions and this register width."""
    folder = Path(os.environ.get("RIVLOOM_CACHE") or platformdirs.user_cache_dir("rivloom"))
    library = folder / f"simulator-rv{xlen}-{_fingerprint(description)}.so"
    if not library.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (
                task("Building the simulator (once)"),
                tempfile.TemporaryDirectory(dir=folder) as at,
            ):
                source, built = Path(at, "simulator.c"), Path(at, library.name)
                source.write_text(generate_simulator(description, xlen), "utf-8")
                run_compiler([*host_compiler(), *_FLAGS, "-I", _CORE, source, "-o", built])
                built.replace(library)
        except OSError as error:
            raise Error(
                f"cannot build the simulator in {folder}: {error.strerror}. "
                "Set RIVLOOM_CACHE to another folder"
            ) from None
    return ctypes.CDLL(str(library))


def _fingerprint(description: Description) -> str:
    # A home folder may be shared between machines, and the library is built for this one's CPU.
    host = platform.machine(), np.show_config("dicts")["SIMD Extensions"], os.environ.get("CC")
    digest = hashlib.sha256(f"{host}{description.text}".encode())
    for path in sorted(path for pattern in _INPUTS for path in _PACKAGE.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
