"""Builds the SoC and its test bench with Verilator, once for each design, and runs images on it."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rivloom.errors import CheckError, Error
from rivloom.progress import task
from rivloom.rtl.sources import TESTBENCH, generator_texts, sources, testbench
from rivloom.targets.buildable import Design
from rivloom.toolchain import cache_folder

_BUILD = ("--binary", "--top-module", "testbench", "-O3", "--x-assign", "fast", "-o", "testbench")


def run_testbench(design: Design, folder: Path, arguments: Mapping[str, object]) -> list[str]:
    """The lines that it prints. `arguments` are its plusargs."""
    command = [str(_built(design)), *(f"+{name}={value}" for name, value in arguments.items())]
    with task("Running the RTL in Verilator"):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CheckError(f"the test bench failed: {(done.stdout + done.stderr).strip()[-600:]}")
    return done.stdout.splitlines()


def _built(design: Design) -> Path:
    """It appears whole or not at all."""
    digest = hashlib.sha256("\0".join([str(design), *generator_texts()]).encode()).hexdigest()
    path = cache_folder() / f"rtl-{digest[:16]}"
    if path.is_file():
        return path
    if missing := [name for name in ("verilator", "make", "g++") if not shutil.which(name)]:
        raise Error(
            f"--runner rtl needs {' and '.join(missing)}. "
            "On Debian: apt install verilator make g++ (Verilator 5 or later)."
        )
    files = sources(design) | {TESTBENCH: testbench(design)}
    # Verilator's makefiles cannot build in a path with spaces, which a home folder may have.
    with tempfile.TemporaryDirectory() as folder, task("Building the RTL with Verilator (once)"):
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8")
        command = "verilator", *_BUILD, "-j", str(os.cpu_count()), *files
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Error(f"Verilator failed:\n{done.stderr.strip()[-2000:]}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as beside:
                Path(shutil.copy(Path(folder, "obj_dir", "testbench"), beside)).replace(path)
        except OSError as error:
            raise Error(
                f"cannot write {path}: {error.strerror}. Set RIVLOOM_CACHE to another folder"
            ) from None
    return path
