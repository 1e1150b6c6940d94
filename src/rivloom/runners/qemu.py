"""Runs a program's Linux executable under QEMU, which shares no code with our simulator."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rivloom.errors import CheckError, Error
from rivloom.expr import Array
from rivloom.output.bundle import Bundle, with_extras
from rivloom.progress import task
from rivloom.runners.feed import Feed
from rivloom.runners.result import Result
from rivloom.targets import Target

AGNOSTIC_ONES = ("rvv_ta_all_1s=true", "rvv_ma_all_1s=true")
"""Properties that fill tail and masked-off elements with ones, as some hardware does."""

_VLENS = range(128, 1024 + 1)


def run(bundle: Bundle, feed: Feed, repeat: int = 1, properties: Sequence[str] = ()) -> Result:
    """QEMU does not model time, so there are outputs and no figures. `properties` go to `-cpu`."""
    cpu = ",".join((*cpu_options(bundle.target), *properties))
    dims = [f"{dim.name}={feed.sizes[dim.symbol]}" for dim in bundle.report.dims]
    inputs = b"".join(array.tobytes() for array in feed.arrays.values())
    calls = repeat if inputs else 1
    stream = _execute(with_extras(bundle, "linux"), cpu, dims, inputs * calls)

    outputs: dict[str, Array] = {}
    shapes = [port.shape_at(feed.sizes) for port in bundle.report.outputs]
    end = 0
    for port, shape in zip(bundle.report.outputs, shapes, strict=True):
        start, end = end, end + int(np.prod(shape)) * port.numpy.itemsize
        if len(stream) < end:
            raise CheckError(f"{bundle.names.linux} ended before it wrote output {port.name!r}")
        outputs[port.name] = np.frombuffer(stream[start:end], port.numpy).reshape(shape).copy()
    if stream != stream[:end] * calls:
        raise CheckError("two calls with the same inputs gave different outputs")
    return Result(outputs, "qemu", notices=feed.notices)


def cpu_options(target: Target) -> list[str]:
    """A processor with the target's extensions and no others."""
    isa = target.instruction_set
    options = [f"rv{isa.xlen}i", *(f"{name}=true" for name in sorted(isa.extensions - {"i", "g"}))]
    if not isa.elen:
        return options
    if target.vlen not in _VLENS:
        raise Error(
            f"QEMU runs VLEN {_VLENS[0]} to {_VLENS[-1]}, not {target.vlen}. Use --runner sim."
        )
    return [*options, f"vlen={target.vlen}", f"elen={isa.elen}"]


def _execute(bundle: Bundle, cpu: str, arguments: Sequence[str], inputs: bytes) -> bytes:
    qemu, name = f"qemu-riscv{bundle.target.xlen}", bundle.names.linux
    try:
        with task("Running under QEMU"), tempfile.TemporaryDirectory() as folder:
            Path(folder, name).touch(0o700)
            bundle.file(name).write_to(Path(folder, name))
            command = [qemu, "-cpu", cpu, name, *arguments]
            done = subprocess.run(
                command, input=inputs, cwd=folder, capture_output=True, check=False
            )
    except FileNotFoundError:
        raise Error(f"{qemu} is not installed. Install qemu-user, version 10 or later.") from None
    except OSError as error:
        raise Error(f"cannot run {name} under {qemu}: {error.strerror}") from None
    message = done.stderr.decode(errors="replace").strip()
    if done.returncode > 0 and message.startswith(qemu):
        raise Error(f"{message}. This needs qemu-user 10 or later; otherwise use --runner sim.")
    if done.returncode:
        raise CheckError(message or f"{name} was killed by signal {-done.returncode} under {qemu}")
    return done.stdout
