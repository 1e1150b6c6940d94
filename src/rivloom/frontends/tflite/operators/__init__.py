"""The operators, by family. `rivloom.frontends.tflite.builder` says how to write one."""

from rivloom.frontends.tflite.operators import arithmetic, layers, recurrent, shapes  # noqa: F401
