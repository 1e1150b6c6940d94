"""The operators, by family. `rivloom.frontends.onnx.registry` says how to write one."""

from rivloom.frontends.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    bits,
    constants,
    control,
    detection,
    einsum,
    features,
    functions,
    indexing,
    masks,
    matrices,
    normalization,
    optimizers,
    predictors,
    recurrent,
    reductions,
    remainders,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    subscripts,
    trees,
    windows,
)

functions.register_functions()
