"""emx-onnx-cgen writes C, and clang compiles it with the job's options."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from bench.drivers.job import KERNELS, Build, Job, children_seconds
from bench.drivers.program import Program


def main(job: Job) -> None:
    source = job.path("model.c")
    generator = Path(sys.executable).with_name("emx-onnx-cgen")
    # Temporaries go on the stack, which spares the code every call to malloc.
    subprocess.run(
        [generator, "compile", job.model, source, "--large-temp-threshold=0"], check=True
    )
    clang = [*job.c_compiler, *job.options, "-include", "emx_weights.h"]
    subprocess.run([*clang, "-c", source, "-o", job.path(KERNELS)], check=True)
    seconds = children_seconds()

    program, weights = Program(job, "runtime.h"), job.path("model.bin")
    if weights.exists():
        program.declare("_Bool model_load(const char *);")
        program.add(f"model_load({program.constant(weights.read_bytes())});")
    program.start_inference()
    outputs = [program.buffer(size) for size in job.output_bytes]
    arguments = [*program.inputs, *outputs]
    program.declare(f"void model({', '.join('void *' for _ in arguments)});")
    program.add(f"model({', '.join(map(str, arguments))});")
    Build(seconds, program.write(outputs)).write(job)


if __name__ == "__main__":
    main(Job.from_command_line())
