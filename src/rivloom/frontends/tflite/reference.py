"""Runs a TFLite model on LiteRT's reference kernels, which define its results."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rivloom.errors import Error, excerpt
from rivloom.expr import Array
from rivloom.frontends.extras import how_to_install
from rivloom.frontends.tflite.builder import PLANAR, ROWS, unique_names
from rivloom.frontends.tflite.reader import read_content, refusing
from rivloom.frontends.tflite.variables import AFTER, BEFORE


def run_litert(
    path: Path, inputs: Mapping[str, Array], tensors: Collection[str] = ()
) -> dict[str, Array]:
    """The model's outputs, and those of the named inner `tensors` that it has.

    A variable that is among the inputs, as the program's state is, is among the results too."""
    try:
        from ai_edge_litert import interpreter as litert
    except ImportError:
        raise Error(f"verifying a TFLite model needs LiteRT. {how_to_install('tflite')}") from None
    with refusing(str(path)):
        content = read_content(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            interpreter = litert.Interpreter(
                model_content=content,
                experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
                experimental_preserve_all_tensors=bool(tensors),
            )
        results = _invoke(interpreter, inputs)
    except (KeyError, RuntimeError, ValueError) as error:
        raise Error(f"LiteRT cannot run {path}: {excerpt(error)}") from None
    for name, details in _tensors(interpreter).items() if tensors else ():
        index = details["index"]
        for alias in (name, name + ROWS):
            if alias in tensors:
                results[alias] = interpreter.get_tensor(index)
        if name + PLANAR in tensors and len(details["shape"]) == 4:
            results[name + PLANAR] = interpreter.get_tensor(index).transpose(0, 3, 1, 2)
    outputs = interpreter.get_output_details()
    results |= {_name(each): interpreter.get_tensor(each["index"]) for each in outputs}
    return {name: np.asarray(array) for name, array in results.items()}


def _name(details: Mapping[str, Any]) -> str:
    return details["name"] or f"tensor{details['index']}"


def _tensors(interpreter: Any) -> dict[str, Any]:
    """The details of each, under the name that the front end gives it."""
    inner = {each["index"]: each for each in interpreter.get_tensor_details()}
    names = [_name(inner[at]) if at in inner else "" for at in range(max(inner, default=-1) + 1)]
    return {name: inner[at] for at, name in enumerate(unique_names(names)) if at in inner}


def _invoke(interpreter: Any, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Gives the next state. That is relative to what LiteRT itself resets each variable to."""
    ports = {each["index"]: inputs[_name(each)] for each in interpreter.get_input_details()}
    for index, array in ports.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in ports.items():
        interpreter.set_tensor(index, array)
    variables = {
        name: (each["index"], interpreter.get_tensor(each["index"]))
        for name, each in _tensors(interpreter).items()
        if name + BEFORE in inputs
    }
    for name, (index, reset) in variables.items():
        interpreter.set_tensor(index, _xor(inputs[name + BEFORE], reset))
    interpreter.invoke()
    return {
        name + AFTER: _xor(interpreter.get_tensor(index), reset)
        for name, (index, reset) in variables.items()
    }


def _xor(values: Array, reset: Array) -> Array:
    return np.asarray(values ^ reset) if reset.any() else values
