"""Holds machine code to results that NumPy or `onnx.reference` work out from the specification."""

import numpy as np
from onnx.reference import ReferenceEvaluator

import rivloom
from support.onnx_models import assert_same_outputs, random_inputs


def reference(proto, feeds):
    return [np.asarray(output) for output in ReferenceEvaluator(proto).run(None, feeds)]


def check(proto, expected=None, *, inputs=None, sizes=({},), **options):
    """`expected` takes the model's inputs in order, and defaults to `onnx.reference`. Any access
    outside a kernel's own buffers traps."""
    program = rivloom.compile(proto, **options)
    for dims in sizes:
        feeds = random_inputs(proto, dims) | (inputs or {})
        wanted = reference(proto, feeds) if expected is None else expected(*feeds.values())
        outputs = program.run(feeds, check=True).outputs.values()
        assert_same_outputs(outputs, wanted if isinstance(wanted, list) else [wanted])
    return program
