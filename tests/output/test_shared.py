"""`libmodel.so`, in a program that glibc's loader links."""

import numpy as np

import rivloom
from support import tools
from support.onnx_models import assert_same_outputs, random_inputs, run_onnxruntime
from support.sample_programs import cnn

APPLICATION = """
#include <stdio.h>
#include <stdlib.h>
#include "net.h"

static _Alignas(NET_ALIGNMENT) char arena[NET_ARENA_BYTES];
static _Alignas(NET_ALIGNMENT) float x[NET_INPUT_0_ELEMENTS], y[NET_OUTPUT_0_ELEMENTS];

int main(void) {
    fread(x, sizeof x, 1, stdin);
    net_reset(0);
    int status = net_run(net_weights, arena, 0, (const void *[]){x}, (void *[]){y}, 0);
    fwrite(y, sizeof y, 1, stdout);
    exit(status);
}
"""


def test_one_application_runs_whichever_library_it_finds(tmp_path):
    root, out, application = tools.cross_libc(), tmp_path / "out", tmp_path / "application"
    (tmp_path / "main.c").write_text(APPLICATION)
    for seed in (0, 1):  # the same code with other weights, which a build cache would miss
        rivloom.compile(cnn(seed=seed), name="net").save(out, emit="shared")
        if not application.exists():
            tools.run(
                *(tools.llvm("clang"), "--target=riscv64-linux-gnu", "-fuse-ld=lld", "-nostdlib"),
                *("-isystem", root / "include", "-I", out, "-L", out, "-L", root / "lib"),
                *(root / "lib/Scrt1.o", tmp_path / "main.c", "-lnet", "-lc", "-o", application),
            )
        inputs = random_inputs(cnn())
        qemu = (tools.qemu(), "-cpu", "max,vlen=256", "-L", root, "-E", f"LD_LIBRARY_PATH={out}")
        output = tools.run(*qemu, application, stdin=inputs["x"].tobytes())
        expected = run_onnxruntime(cnn(seed=seed), inputs)
        assert_same_outputs([np.frombuffer(output, np.float32)[None]], expected)
