"""IREE compiles the model to a static library of kernels, and to host code in its HAL dialect."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from bench.drivers.iree_host import trace_host_code
from bench.drivers.job import KERNELS, Build, Job, children_seconds
from bench.drivers.program import Program

_TOOLS = Path(sys.executable).parent
_BYTE_LOOPS = ("memcpy", "memset")
"""The library has private versions of these. They give way to the harness's vector ones."""


def imported(job: Job) -> tuple[Path, float]:
    """The model as MLIR, and the seconds that the import took."""
    path, seconds = job.path("imported.mlir"), job.path("import_seconds")
    if not seconds.exists():
        subprocess.run([_TOOLS / "iree-import-onnx", job.model, "-o", path], check=True)
        seconds.write_text(str(children_seconds()))
    return path, float(seconds.read_text())


def compile_to_hal(job: Job, source: Path, host_code: Path) -> None:
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-triple=riscv64-unknown-elf",
        "--iree-llvmcpu-target-abi=lp64d",
        f"--iree-llvmcpu-target-cpu={job.cpu}",
        f"--iree-llvmcpu-target-cpu-features={','.join(job.features)}",
        "--iree-llvmcpu-debug-symbols=false",
        "--iree-llvmcpu-link-embedded=false",
        "--iree-llvmcpu-link-static",
        f"--iree-llvmcpu-static-library-output-path={job.path(KERNELS)}",
        "--iree-llvmcpu-stack-allocation-limit=16777216",
        "--mlir-disable-threading",
        "--compile-to=hal",
    ]
    command = [_TOOLS / "iree-compile", source, *flags, *job.options, "-o", host_code]
    subprocess.run(command, check=True)


def expose(library: Path, kernels: list[str]) -> None:
    for action, symbols in (("globalize", [*kernels, *_BYTE_LOOPS]), ("weaken", _BYTE_LOOPS)):
        flags = [f"--{action}-symbol={symbol}" for symbol in symbols]
        subprocess.run(["llvm-objcopy-22", *flags, library], check=True)


def main(job: Job) -> None:
    (source, import_seconds), host_code = imported(job), job.path("host.mlir")
    start = children_seconds()
    compile_to_hal(job, source, host_code)
    seconds = import_seconds + children_seconds() - start
    program = Program(job, "iree_dispatch.h")
    outputs, kernels = trace_host_code(host_code.read_text(), program)
    expose(job.path(KERNELS), kernels)
    Build(seconds, program.write(outputs)).write(job)


if __name__ == "__main__":
    main(Job.from_command_line())
