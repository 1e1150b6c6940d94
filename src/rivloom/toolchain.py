"""The C compiler: `ziglang`'s clang, which pip installs, unless `$CC` names one for the host."""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rivloom.errors import HostError

CLANG = (sys.executable, "-m", "ziglang", "cc")
HOST_CPU_FLAGS = (
    ("-march=native", "-mprefer-vector-width=512")
    if platform.machine() in ("x86_64", "AMD64")
    else ("-mcpu=native",)
)


def cache_folder() -> Path:
    """For what is built once on this host."""
    import platformdirs

    return Path(os.environ.get("RIVLOOM_CACHE") or platformdirs.user_cache_dir("rivloom"))


def host_compiler() -> Sequence[str]:
    return shlex.split(os.environ.get("CC", "")) or CLANG


def run_compiler(command: Sequence[str | Path], folder: Path | None = None) -> None:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except OSError as error:
        raise HostError(f"cannot start the C compiler {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise HostError(f"the C compiler failed:\n{done.stderr.strip()[-2000:]}")
