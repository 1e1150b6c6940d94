"""Runs a program's Linux executable on a board, through the system's `ssh`.

One connection does it all: the executable and its inputs go over as a tar stream, into a temporary
folder that is removed afterwards. The board needs only `sh`, `tar`, `mktemp` and `timeout`.
"""

from __future__ import annotations

import io
import math
import os
import shlex
import subprocess
import tarfile
from collections.abc import Mapping
from urllib.parse import urlsplit

from rivloom.errors import Error, HostError
from rivloom.output.bundle import Bundle, with_extras
from rivloom.progress import task
from rivloom.runners import process
from rivloom.runners.feed import Feed
from rivloom.runners.result import Result

TIMINGS = 5

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=5", "LogLevel=ERROR")
_SSH_FAILED, _NOT_EXECUTABLE, _KILLED = 255, (126, 127), 128 + 9
_SCRIPT = (
    'folder=$(mktemp -d) || exit; trap \'rm -rf "$folder"\' EXIT; trap "exit 1" HUP PIPE TERM; '
    'cd "$folder" && tar xmf - && {command} < inputs'
)


class NoAnswerError(HostError):
    """The board could not be reached, the connection broke, or the deadline passed."""


def run(
    address: str, bundle: Bundle, feed: Feed, repeat: int = 1, deadline: float | None = None
) -> Result:
    """The latency is the median of at least five calls, by the board's own clock."""
    _require_address(address)
    name, bundle, repeat = bundle.names.linux, with_extras(bundle, "linux"), max(repeat, TIMINGS)
    limit = (
        ["timeout", "-s", "KILL", str(math.ceil(deadline))]
        if deadline and deadline < math.inf
        else []
    )
    launcher, arguments = _words("RIVLOOM_LAUNCHER", ""), process.arguments_for(bundle, feed)
    command = shlex.join([*limit, *launcher, f"./{name}", *arguments, "--time"])
    files = {
        name: bytes(bundle.file(name).view()),
        "inputs": process.input_stream(bundle, feed) * repeat,
    }
    with task(f"Running on {address}"):
        done = _remotely(address, _SCRIPT.format(command=command), _archive(files))
    message = process.message_of(done)
    if done.returncode == _SSH_FAILED or done.returncode < 0:
        raise NoAnswerError(f"the connection to {address} failed: {message or 'it was closed'}")
    if limit and done.returncode == _KILLED:
        raise NoAnswerError(f"it took over {deadline:g} s")
    if done.returncode in _NOT_EXECUTABLE:
        raise Error(f"{address} cannot run {name}, a {bundle.report.isa} Linux program: {message}")
    outputs = process.outputs_of(done, bundle, feed, repeat)
    latency = process.median_seconds(done)
    return Result(outputs, "ssh", "measured", latency_s=latency, notices=feed.notices)


def _require_address(address: str) -> None:
    try:
        parts = urlsplit(address)
        is_plain = (
            parts.hostname and parts.port != 0 and not (parts.path.strip("/") or parts.password)
        )
    except ValueError:
        is_plain = False
    if not is_plain:
        raise Error(f"--runner {address}: write it as ssh://HOST or ssh://USER@HOST:PORT")


def _words(variable: str, default: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable) or default)
    except ValueError as error:
        raise Error(f"{variable}: {error}") from None


def _remotely(address: str, script: str, content: bytes) -> process.Finished:
    options = [word for option in _OPTIONS for word in ("-o", option)]
    command = [
        *_words("RIVLOOM_SSH", "ssh"),
        *options,
        "--",
        address,
        f"sh -c {shlex.quote(script)}",
    ]
    try:
        return subprocess.run(command, input=content, capture_output=True, check=False)
    except OSError as error:
        raise Error(
            f"cannot run {command[0]}: {error.strerror}. Install OpenSSH's client."
        ) from None


def _archive(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(
        fileobj=(stream := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT
    ) as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o700
            tar.addfile(entry, io.BytesIO(content))
    return stream.getvalue()
