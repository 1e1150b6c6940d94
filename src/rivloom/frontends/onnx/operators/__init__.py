"""The operators, by family. `rivloom.frontends.onnx.registry` says how to write one."""

from rivloom.frontends.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    control,
    indexing,
    matrices,
    normalization,
    reductions,
    resizing,
    shapes,
    windows,
)
