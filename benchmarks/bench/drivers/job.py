"""What the benchmark asks of a driver, and what the driver hands back."""

from __future__ import annotations

import json
import resource
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

KERNELS, PROGRAM, CONSTANTS, BUILD = "kernels.o", "program.c", "constants.bin", "build.json"
ASK_FOR_CYCLES = "measure within "
"""Starts a line from a driver that wants its folder run. The reply is the cycles, or `null`."""


@dataclass(frozen=True)
class Job:
    model: str
    folder: str
    """The builds of one model by one peer take turns in it, so they can share an import."""
    options: list[str]
    cpu: str
    features: list[str]
    """LLVM's, as in `+zba`."""
    c_compiler: list[str]
    input_bytes: list[int]
    output_bytes: list[int]

    @staticmethod
    def from_command_line() -> Job:
        return Job(**json.loads(sys.argv[1]))

    def path(self, name: str) -> Path:
        return Path(self.folder, name)


@dataclass(frozen=True)
class Build:
    compile_seconds: float
    """Of processor time in the peer's own tools."""
    scratch_bytes: int
    """What one inference has in static buffers, inputs and outputs aside."""

    def write(self, job: Job) -> None:
        job.path(BUILD).write_text(json.dumps(asdict(self)))

    @staticmethod
    def read(job: Job) -> Build:
        return Build(**json.loads(job.path(BUILD).read_text()))


def children_seconds() -> float:
    """The processor time of all the finished child processes, which a busy host barely changes."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def ask_for_cycles(limit: int | None) -> int | None:
    """Have the program in the job's folder simulated. None if it is wrong or does not link."""
    print(f"\n{ASK_FOR_CYCLES}{json.dumps(limit)}", flush=True)
    return json.loads(sys.stdin.readline())
