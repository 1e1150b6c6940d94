"""Rivloom compiles a trained model to a fast, verified bare-metal RISC-V program."""

from importlib import import_module
from typing import TYPE_CHECKING

from rivloom.errors import Error
from rivloom.options import Range

if TYPE_CHECKING:
    from rivloom.exploration.driver import explore
    from rivloom.primitives import operator
    from rivloom.program import compile, language_model, load, quantize

__all__ = [
    "Error",
    "Range",
    "compile",
    "explore",
    "image",
    "language_model",
    "load",
    "onnx_backend",
    "operator",
    "primitives",
    "quantize",
    "signal",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    # NumPy and ONNX take most of a second to import, which `rivloom --help` should not wait for.
    if name in ("compile", "language_model", "load", "quantize"):
        from rivloom import program

        return getattr(program, name)
    if name == "explore":
        return import_module("rivloom.exploration.driver").explore
    if name == "operator":
        return import_module("rivloom.primitives").operator
    if name in ("image", "signal"):
        return import_module("rivloom.opsets").Domain(f"rivloom.{name}", 1)
    if name in ("onnx_backend", "primitives"):
        return import_module(f"rivloom.{name}")
    raise AttributeError(f"module 'rivloom' has no attribute {name!r}")
