"""TVM compiles the model with Relax's pipeline for CPUs, as far as its static memory plan.

Options: `fast-math`, `channels-last`, and `tune=RULES:TRIALS` for MetaSchedule.
"""

from __future__ import annotations

import time
from functools import partial

import onnx
import tvm
from tvm.relax import transform
from tvm.relax.frontend.onnx import from_onnx

from bench.drivers.job import KERNELS, Build, Job, ask_for_cycles
from bench.drivers.program import Program
from bench.drivers.tvm_host import trace_main
from bench.drivers.tvm_tuning import tune


def target_of(job: Job) -> tvm.target.Target:
    return tvm.target.Target(
        {
            "kind": "llvm",
            "mtriple": "riscv64-unknown-elf",
            "mabi": "lp64d",
            "mcpu": job.cpu,
            "mattr": job.features,
            "num-cores": 1,
            "fast-math": "fast-math" in job.options,
        }
    )


def fused(job: Job) -> tvm.IRModule:
    passes = [transform.DecomposeOpsForInference(), transform.CanonicalizeBindings()]
    if "channels-last" in job.options:
        passes.append(transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]}))
    if "fast-math" in job.options:
        passes.append(transform.FastMathTransform())
    passes += [
        transform.LegalizeOps(),
        transform.AnnotateTIROpPattern(),
        transform.FoldConstant(),
        transform.FuseOps(),
        transform.FuseTIR(),
        transform.DeadCodeElimination(),
    ]
    return tvm.transform.Sequential(passes)(from_onnx(onnx.load(job.model)))


def write(job: Job, target: tvm.target.Target, module: tvm.IRModule) -> None:
    with target:
        planned = tvm.transform.Sequential(
            [
                transform.RewriteDataflowReshape(),
                transform.ToNonDataflow(),
                transform.RemovePurityChecking(),
                transform.CallTIRRewrite(),
                transform.StaticPlanBlockMemory(),
            ]
        )(module)
    program = Program(job, "tvm_calls.h")
    program.start_inference()
    outputs, names = trace_main(planned["main"], program)
    kernels = {name: planned[name].with_attr("global_symbol", name) for name in names}
    with target, tvm.transform.PassContext(opt_level=3, config={"tirx.disable_assert": True}):
        library = tvm.tirx.build(tvm.IRModule(kernels), target.with_host(target))
    library.write_to_file(str(job.path(KERNELS)))
    Build(time.process_time(), program.write(outputs)).write(job)


def with_packed_weights(module: tvm.IRModule) -> tvm.IRModule:
    """A tuned kernel may want its weights in another layout. They get it now, on the host."""
    passes = [transform.SplitLayoutRewritePreproc(), transform.FoldConstant()]
    return tvm.transform.Sequential([*passes, transform.DeadCodeElimination()])(module)


def cycles_of(
    job: Job, target: tvm.target.Target, module: tvm.IRModule, limit: int | None
) -> int | None:
    try:
        write(job, target, with_packed_weights(module))
    except (RuntimeError, ValueError, TypeError):  # some schedules in the space do not lower
        return None
    return ask_for_cycles(limit)


def main(job: Job) -> None:
    target = target_of(job)
    with target:
        module = fused(job)
    for option in job.options:
        if option.startswith("tune="):
            rules, trials = option.removeprefix("tune=").split(":")
            module = transform.AttachAttrLayoutFreeBuffers()(module)
            with target:
                module = tune(module, target, rules, int(trials), partial(cycles_of, job, target))
            module = with_packed_weights(module)
    write(job, target, module)


if __name__ == "__main__":
    main(Job.from_command_line())
