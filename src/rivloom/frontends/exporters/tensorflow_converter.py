"""A program that exports the TensorFlow model at its first argument into the folder at its second.

It writes `model.onnx` and, if the model runs on seeded inputs, those and then its outputs in
`sample.npz`. On failure it writes the cause to `failure.txt`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_OPSET = 18
_OPEN_SIZE = 32

_Function = Callable[..., dict[str, Any]]
"""Takes tensors in the order of its specifications, and gives tensors by name."""


def _saved_model(path: Path) -> tuple[_Function, list[Any]]:
    import tensorflow

    loaded = tensorflow.saved_model.load(str(path))
    names = list(loaded.signatures)
    if "serving_default" not in names and len(names) != 1:
        raise ValueError(f"its signatures are {names}. Save it with one called serving_default.")
    name = "serving_default" if "serving_default" in names else names[0]
    specs = dict(sorted(loaded.signatures[name].structured_input_signature[1].items()))

    def call(*tensors: Any) -> dict[str, Any]:
        # Going through `loaded` keeps it, and so its variables, alive.
        return dict(loaded.signatures[name](**dict(zip(specs, tensors, strict=True))))

    return call, [tensorflow.TensorSpec(s.shape, s.dtype, key) for key, s in specs.items()]


def _keras_model(path: Path) -> tuple[_Function, list[Any]]:
    import keras
    import tensorflow

    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    structure = getattr(model, "_inputs_struct", model.inputs)

    def call(*tensors: Any) -> dict[str, Any]:
        results = model(keras.tree.pack_sequence_as(structure, tensors), training=False)
        if isinstance(results, dict):
            return results
        flat = keras.tree.flatten(results)
        names = getattr(model, "output_names", None) or ["output"]
        if len(set(names)) != len(flat):
            names = [f"output_{at}" for at in range(len(flat))]
        return dict(zip(names, flat, strict=True))

    return call, [tensorflow.TensorSpec(each.shape, each.dtype, each.name) for each in model.inputs]


def _seeded(spec: Any, generator: np.random.Generator) -> Any:
    shape = [size or (_OPEN_SIZE if axis else 1) for axis, size in enumerate(spec.shape)]
    floating = spec.dtype.is_floating
    values = generator.standard_normal(shape) if floating else generator.integers(0, 2, shape)
    return np.asarray(values).astype(spec.dtype.as_numpy_dtype)


def _convert(path: Path, folder: Path) -> None:
    import tensorflow
    import tf2onnx

    call, specs = _saved_model(path) if path.is_dir() else _keras_model(path)
    function = tensorflow.function(call, autograph=False)
    model, _ = tf2onnx.convert.from_function(function, specs, opset=_OPSET)
    # tf2onnx numbers the open dimensions as it meets them. Unnamed, they go by input and axis.
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    (folder / "model.onnx").write_bytes(model.SerializeToString())

    generator = np.random.default_rng(0)
    with suppress(ValueError, tensorflow.errors.OpError):
        inputs = {spec.name: _seeded(spec, generator) for spec in specs}
        results = call(*map(tensorflow.constant, inputs.values()))
        given = [inputs[value.name] for value in model.graph.input]
        expected = [np.asarray(results[value.name]) for value in model.graph.output]
        np.savez(folder / "sample.npz", *given, *expected)


if __name__ == "__main__":
    source, destination = map(Path, sys.argv[1:])
    try:
        _convert(source, destination)
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        (destination / "failure.txt").write_text(cause, "utf-8")
        raise
