"""Finds the inputs whose values a model cannot be compiled without, such as a shape or an axis."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import onnx
from onnx import numpy_helper

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.frontends.onnx.calls import RunTimeValueError

_Result = TypeVar("_Result")


def with_deciding_inputs(
    model: onnx.ModelProto, feeds: Mapping[str, Array], build: Callable[[onnx.ModelProto], _Result]
) -> tuple[_Result, list[str]]:
    """What `build` makes of the model, and the inputs that had to become constants for it.

    An input is fixed only when the front end asks for it, so all others stay data.
    """
    fixed: list[str] = []
    while True:
        try:
            return build(_specialized(model, feeds, fixed)), fixed
        except Error as error:
            wanted = _inputs_behind(model.graph, _missing_values(error))
            if not (more := [name for name in feeds if name in wanted and name not in fixed]):
                raise
            fixed += more


def _specialized(
    model: onnx.ModelProto, feeds: Mapping[str, Array], fixed: Iterable[str]
) -> onnx.ModelProto:
    """A copy whose inputs have the shapes of `feeds`, and the `fixed` ones their values too."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for info in copy.graph.input:
        if info.name in feeds and info.type.HasField("tensor_type"):
            declared = info.type.tensor_type
            shaped = onnx.helper.make_tensor_type_proto(declared.elem_type, feeds[info.name].shape)
            info.type.CopyFrom(shaped)
    copy.graph.initializer.extend(numpy_helper.from_array(feeds[name], name) for name in fixed)
    return copy


def _missing_values(error: BaseException | None) -> Iterable[str]:
    while error is not None and not isinstance(error, RunTimeValueError):
        error = error.__cause__
    return () if error is None else error.sources


def _inputs_behind(graph: onnx.GraphProto, names: Iterable[str]) -> set[str]:
    """A nested graph knows only the tensors that it captured, which may lead further back."""
    needed = set(names)
    for node in reversed(graph.node):
        if node.op_type not in ("Shape", "Size") and not needed.isdisjoint(node.output):
            needed.update(node.input)
    return needed
