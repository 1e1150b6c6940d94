"""Runs each request in a process of its own, within limits."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rivloom.errors import Error
from rivloom.output.units import byte_text
from rivloom.playground.request import Request

REQUEST, ANSWER = "request.json", "answer.json"
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int
    """Resident bytes. The simulator reserves far more addresses than it touches."""


def answer(request: Request, model: Path | None, limits: Limits) -> dict[str, Any]:
    """The model lies alone in a new folder, so its external data can be nobody's file."""
    with tempfile.TemporaryDirectory(prefix="rivloom-playground-") as name:
        folder = Path(name)
        (folder / REQUEST).write_text(request.model_dump_json(), "utf-8")
        if model is not None:
            shutil.copyfile(model, folder / f"model{model.suffix}")
        command = [sys.executable, "-P", "-m", "rivloom.playground.worker", str(limits.seconds)]
        with psutil.Popen(command, cwd=folder, stdin=subprocess.DEVNULL) as worker:
            try:
                _supervise(worker, limits)
            finally:
                for process in _family(worker):
                    with suppress(psutil.Error):
                        process.kill()
        if worker.returncode:
            raise Error(f"the compiler's process ended with status {worker.returncode}")
        return dict(json.loads((folder / ANSWER).read_bytes()))


def _supervise(worker: psutil.Popen, limits: Limits) -> None:
    deadline = time.monotonic() + limits.seconds
    while worker.poll() is None:
        if time.monotonic() > deadline:
            raise Error(f"it took over {limits.seconds:g} s. --time-limit raises the limit.")
        with suppress(psutil.Error):  # one of them has just ended
            if sum(process.memory_info().rss for process in _family(worker)) > limits.memory:
                size = byte_text(limits.memory)
                raise Error(f"it took over {size} of memory. --memory-limit raises the limit.")
        time.sleep(_POLL_SECONDS)


def _family(worker: psutil.Popen) -> list[psutil.Process]:
    """With the C compiler that builds the simulator on first use."""
    try:
        return [worker, *worker.children(recursive=True)]
    except psutil.Error:
        return []
