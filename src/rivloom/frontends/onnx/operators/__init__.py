"""The operators, by family. `rivloom.frontends.onnx.registry` says how to write one."""

from rivloom.frontends.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    control,
    detection,
    features,
    indexing,
    masks,
    matrices,
    normalization,
    predictors,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    subscripts,
    trees,
    windows,
)
