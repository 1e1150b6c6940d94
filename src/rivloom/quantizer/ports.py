"""A model's inputs, and how given arrays become samples that fit them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.frontends.inputs import (
    Declared,
    OpenDimensionsError,
    bind_inputs,
    fits,
    shape_text,
    with_offers,
)
from rivloom.frontends.onnx.reader import declared_shape, element_type
from rivloom.options import Bindings, Range
from rivloom.quantizer.layers import name_of


@dataclass(frozen=True)
class Port:
    name: str
    dtype: np.dtype[Any]
    shape: Declared | None
    sizes: tuple[int | None, ...]
    """Of each axis: what the model or the user fixes it to, or the top of its range."""
    least_sizes: tuple[int, ...]
    """Likewise, or the bottom of its range, or else 0."""
    fixed: Array | None = None
    """Its `--const`."""

    def __str__(self) -> str:
        return f"{self.dtype}{shape_text(self.shape or ())}"


def ports_of(model: ir.Model, bindings: Bindings) -> list[Port]:
    declared = {name_of(value): declared_shape(value) for value in model.graph.inputs}
    bindings = with_offers(declared, bindings)
    # Only a `--const` makes the quantizer insist on a size for every dimension.
    bound = bind_inputs(declared, bindings) if bindings.consts else None
    ports, spans = [], _spans(declared, bindings)
    for value, (name, shape) in zip(model.graph.inputs, declared.items(), strict=True):
        dtype = element_type(value.dtype)
        fixed = bound.constant(name, dtype) if bound and name in bound.values else None
        sizes = tuple(n.high if isinstance(n, Range) else n for n in spans[name])
        least = tuple(n.low if isinstance(n, Range) else n or 0 for n in spans[name])
        ports.append(Port(name, np.dtype(dtype.numpy), shape, sizes, least, fixed))
    return ports


def _spans(
    declared: Mapping[str, Declared | None], bindings: Bindings
) -> dict[str, list[int | Range | None]]:
    """For each axis of each input. What is said of one holds for all that share its dimension."""
    axes = {name: _named(name, shape) for name, shape in declared.items()}
    said: dict[int | str, int | Range] = {}
    for name, own in axes.items():
        if len(shape := bindings.shapes.get(name, ())) == len(own):
            said |= zip(own, shape, strict=True)
        for at, axis in enumerate(own):
            size = bindings.dims.get(str(axis), bindings.dims.get(f"{name}:{at}"))
            if size is not None and not isinstance(size, str):
                said[axis] = size
    return {
        name: [axis if isinstance(axis, int) else said.get(axis) for axis in own]
        for name, own in axes.items()
    }


def _named(name: str, shape: Declared | None) -> list[int | str]:
    return [f"{name}:{at}" if axis is None else axis for at, axis in enumerate(shape or ())]


def open_dims(model: ir.Model, bindings: Bindings) -> dict[str, tuple[str, int]]:
    """Those that a compilation would refuse to leave open, each with an input and an axis that
    have it. Bindings that do not suit the model are refused here as they would be there."""
    declared = {name_of(value): declared_shape(value) for value in model.graph.inputs}
    try:
        if None not in declared.values():
            bind_inputs(declared, bindings)
    except OpenDimensionsError as error:
        places = {
            axis: (name, at)
            for name, shape in declared.items()
            for at, axis in enumerate(_named(name, shape))
        }
        return {name: places[name] for name in error.names}
    return {}


def unstack(
    given: Mapping[str, object], ports: Sequence[Port], split_batches: bool
) -> Iterator[dict[str, Array]]:
    """The samples that these arrays hold, as views. An input that is given once serves them all.

    With `split_batches`, an open leading axis counts samples too.
    """
    stacks = {}
    for port in ports:
        if port.fixed is not None:
            stacks[port.name] = [port.fixed]
        elif port.name not in given:
            has = ", ".join(map(repr, given)) or "nothing"
            raise Error(f"there is no data for input {port.name!r}, {port}. It has {has}.")
        else:
            stacks[port.name] = _stack(_as_numbers(given[port.name], port), port, split_batches)
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values()) - {1}) > 1:
        told = ", ".join(f"{count} for {name!r}" for name, count in counts.items())
        raise Error(f"the inputs have different numbers of samples: {told}")
    for at in range(max(counts.values(), default=1)):
        yield {name: stack[at % len(stack)] for name, stack in stacks.items()}


def _as_numbers(value: object, port: Port) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"the data for input {port.name!r} is not an array: {error}") from None
    if not np.can_cast(array.dtype, np.longdouble, "same_kind"):
        raise Error(f"input {port.name!r} takes {port.dtype} numbers, not {array.dtype.name}")
    if not array.size and (port.shape is None or _is_always_filled(port) or not len(array)):
        raise Error(f"the data for input {port.name!r} is empty: its shape is {list(array.shape)}")
    return array


def _is_always_filled(port: Port) -> bool:
    """A decoder's cache starts out empty, along an open axis that is neither first nor last."""
    return all(isinstance(axis, int) and axis for axis in (port.shape or ())[1:-1])


def _stack(array: Array, port: Port, split_batches: bool) -> Any:
    """Something with a length, whose items are the samples."""
    shape = port.shape
    if shape is None:
        return [array]
    if array.ndim == len(shape) + 1 and fits(array.shape[1:], shape):
        return array
    if array.ndim == len(shape) - 1 and fits((1, *array.shape), shape):
        return [array[np.newaxis]]
    if fits(array.shape, shape) and not (split_batches and array.ndim > 1):
        return [array]
    if array.ndim == len(shape) and fits(array.shape[1:], shape[1:]):
        batch = port.sizes[0] or 1
        if len(array) % batch == 0:
            return array.reshape(len(array) // batch, batch, *array.shape[1:])
        if not isinstance(shape[0], int):
            return [array[start : start + batch] for start in range(0, len(array), batch)]
    raise Error(
        f"input {port.name!r} has the shape {list(array.shape)}, but the model takes {port}, "
        "or a stack of those along the first axis"
    )


def converted(array: Array, port: Port) -> Array:
    """Floats may be rounded, and must be finite. Integers must come through unchanged."""
    with np.errstate(all="ignore"):
        result = np.array(array, port.dtype, order="C")
    is_float = port.dtype.kind not in "biu"
    wrong = ~np.isfinite(result) if is_float else result != array
    if wrong.any():
        at = [int(index) for index in np.argwhere(wrong)[0]]
        problem = f"a finite {port.dtype}" if is_float else f"held by {port.dtype}"
        raise Error(
            f"input {port.name!r} has {np.asarray(array)[tuple(at)]} at {at}, which is not "
            f"{problem}. Correct the sample, or leave it out."
        )
    return result
