"""Measures a peer: runs its driver, and simulates what that builds."""

from __future__ import annotations

import json
import os
import subprocess
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bench import harness
from bench.drivers.job import ASK_FOR_CYCLES, KERNELS, Build, Job
from bench.peers import Peer, Variant
from bench.records import Measurement
from bench.reference import Reference
from rivloom.errors import Error
from rivloom.targets import Target

PEER_RTOL = 1e-3
"""Ten times what Rivloom is allowed, so that no peer loses a result to its fast approximations."""
_NOTE_LENGTH = 300


@dataclass(frozen=True)
class Attempt:
    """A peer's builds of one model."""

    peer: Peer
    python: Path
    model: Path
    reference: Reference
    target: Target
    folder: Path

    def measure(self, variant: Variant, limit: int) -> Measurement:
        job = Job(
            *(str(self.model), str(self.folder), list(variant.options)),
            *(harness.CPU, list(harness.FEATURES), list(harness.C_COMPILER)),
            input_bytes=[array.nbytes for array in self.reference.inputs.values()],
            output_bytes=[array.nbytes for array in self.reference.outputs.values()],
        )
        log = self.folder / "driver.log"
        status, trials = self._drive(job, log, limit)
        if status:
            return Measurement("failed", note=_cause(log.read_text()))
        measurement = self._simulate(job, limit)
        return replace(measurement, note=f"{trials} trials") if trials else measurement

    def _drive(self, job: Job, log: Path, limit: int) -> tuple[int, int]:
        """Returns the driver's exit status, and how many programs it asked to have measured."""
        command = [self.python, "-m", f"bench.drivers.{self.peer.name}", json.dumps(asdict(job))]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        pipes, trials = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, 0
        with (
            log.open("w") as errors,
            subprocess.Popen(command, env=environment, stderr=errors, text=True, **pipes) as driver,
        ):
            for line in driver.stdout:
                if line.startswith(ASK_FOR_CYCLES):
                    trial = self._simulate(job, json.loads(line[len(ASK_FOR_CYCLES) :]) or limit)
                    print(
                        json.dumps(trial.cycles if trial.counts else None),
                        file=driver.stdin,
                        flush=True,
                    )
                    print("trial", trial, file=errors, flush=True)
                    trials += 1
        return driver.returncode, trials

    def _simulate(self, job: Job, limit: int) -> Measurement:
        inputs, expected = (
            list(at.values()) for at in (self.reference.inputs, self.reference.outputs)
        )
        try:
            run = harness.run(
                harness.link(self.folder, self.target), self.target, inputs, expected, limit
            )
        except subprocess.CalledProcessError as error:
            return Measurement("failed", note=_cause(error.stderr))
        except Error as error:
            return Measurement("failed", note=str(error)[:_NOTE_LENGTH])
        build, status, error, problem = Build.read(job), "stopped", None, ""
        if run.outputs is not None:
            error, problem = self.reference.judge(run.outputs, PEER_RTOL)
            status = "wrong" if problem else "verified"
        return Measurement(
            status,
            cycles=run.cycles,
            instructions=run.instructions,
            code_bytes=harness.code_bytes(job.path(KERNELS)),
            ram_bytes=build.scratch_bytes + run.dynamic_bytes,
            compile_seconds=round(build.compile_seconds, 1),
            error=error,
            note=problem,
        )


def _cause(log: str) -> str:
    """A compiler's first error or, failing that, the end of a traceback."""
    lines = log.strip().splitlines() or ["the driver died without a word"]
    first = next((line.partition("error: ")[2] for line in lines if "error: " in line), lines[-1])
    return first[:_NOTE_LENGTH]
