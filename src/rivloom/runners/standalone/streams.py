"""The three standard streams, which are all that a simulated program can reach of the host."""

from __future__ import annotations

import os

from rivloom.errors import CheckError

STDIN, STDOUT, STDERR = range(3)
_MOST_CAPTURED = 64 << 20
_MOST_READ = 1 << 20


class Streams:
    def __init__(self, *, capture: bool) -> None:
        self.captured = bytearray() if capture else None
        """The standard output, if it is kept instead of passed on."""

    def read(self, size: int) -> bytes:
        try:
            return os.read(STDIN, min(size, _MOST_READ))
        except OSError as error:
            raise CheckError(f"cannot read standard input: {error.strerror}") from None

    def write(self, file: int, content: memoryview) -> None:
        if file == STDOUT and self.captured is not None:
            if len(self.captured) + len(content) > _MOST_CAPTURED:
                raise CheckError(f"--json holds at most {_MOST_CAPTURED >> 20} MiB of output")
            self.captured += content
            return
        try:
            while content:
                content = content[os.write(file, content) :]
        except OSError as error:
            raise CheckError(f"cannot pass on the program's output: {error.strerror}") from None
