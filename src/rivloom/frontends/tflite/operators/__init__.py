"""The operators, by family. `rivloom.frontends.tflite.builder` says how to write one."""

from rivloom.frontends.tflite.operators import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    control,
    conversions,
    detection,
    indexing,
    layers,
    normalization,
    recurrent,
    reductions,
    resizing,
    shapes,
)
