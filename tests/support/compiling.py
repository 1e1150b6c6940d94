"""Compiles a model, runs it in the simulator and holds it to onnxruntime."""

import rivloom
from support import onnx_models as om


def check(model, *, sizes=({},), inputs=None, tolerance=1e-5, **options):
    """Runs one program at each of `sizes`, the values of its symbolic dimensions."""
    program = rivloom.compile(model, **options)
    for dims in sizes:
        feeds = om.random_inputs(model, dims) | (inputs or {})
        outputs = list(program.run(feeds).outputs.values())
        om.assert_same_outputs(outputs, om.run_onnxruntime(model, feeds), tolerance)
    return program


def layers(program, field="kind"):
    return [layer[field] for layer in program.report["layers"]]
