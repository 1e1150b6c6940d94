"""Measures Rivloom, through its command line and its public Python interface."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import rivloom
from bench.drivers.job import children_seconds
from bench.records import Measurement
from bench.reference import Reference
from rivloom.runners.comparison import DEFAULT_RTOL


def measure_tiny(model: Path, target: str) -> Measurement:
    """The note names the memory that the weights are in."""
    for memory in ("dtcm", "flash"):
        measurement = measure(model, target, None, [f"--place=weights={memory}"])
        if measurement.status != "failed":
            return replace(measurement, note=measurement.note or memory)
    return measurement


def measure(
    model: Path, target: str, reference: Reference | None, flags: Sequence[str] = ()
) -> Measurement:
    """Without a reference, `verify` compares with the model's own runtime."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch, "out"), children_seconds()
        command = [sys.executable, "-m", "rivloom", "compile", model, "-t", target, "-o", folder]
        done = subprocess.run([*command, *flags], capture_output=True, text=True)
        seconds = children_seconds() - start
        if done.returncode:
            return Measurement("failed", note=done.stderr.strip()[-300:])
        program = rivloom.load(folder)
        if reference:
            result = program.run(reference.inputs)
            error, problem = reference.judge(list(result.outputs.values()), DEFAULT_RTOL)
        else:
            verification = program.verify()
            result, error = verification.result, None
            problem = "" if verification.ok else f"it differs from {verification.runtime}"
    report = program.report
    return Measurement(
        "wrong" if problem else "verified",
        cycles=result.cycles,
        instructions=result.instructions,
        code_bytes=report["code_bytes"],
        ram_bytes=report["arena_bytes"] + report["stack_bytes"],
        compile_seconds=round(seconds, 1),
        error=error,
        note=problem,
    )
