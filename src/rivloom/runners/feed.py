"""A program's inputs: the user's, checked and converted, or seeded ones."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from rivloom.errors import Error, suggestion
from rivloom.expr import Array
from rivloom.expr.dtypes import DTYPES
from rivloom.frontends.inputs import fits
from rivloom.output.formulas import evaluate
from rivloom.output.report import Const, Input, Report, Sizes

_SEED = 0


class FullCacheError(Error):
    pass


@dataclass(frozen=True)
class Feed:
    arrays: dict[str, Array]
    """In the model's order and types, and row-major."""
    sizes: Sizes
    notices: tuple[str, ...]


Held = Mapping[str, int]
"""How many entries each cache holds, by its key. One that is not listed is empty."""


def held_after(report: Report, feed: Feed) -> Held:
    return {cache.key: evaluate(cache.total, feed.sizes) for cache in report.caches}


def _cache_sizes(report: Report, held: Held) -> dict[str, int]:
    sizes = {cache.dim: held.get(cache.key, 0) for cache in report.caches}
    for dim in report.dims:
        if sizes.get(dim.symbol, 0) > dim.high:
            raise FullCacheError(
                f"the cache is full: it holds {sizes[dim.symbol]:,} entries, and {dim.name!r} goes "
                f"up to {dim.high:,}. Reset the state, or compile with a wider --dim."
            )
    return sizes


def checked_feed(report: Report, given: Mapping[str, ArrayLike], held: Held | None = None) -> Feed:
    """The dimensions take their sizes from the inputs' shapes."""
    names = [port.name for port in report.inputs]
    consts = {const.name: const for const in report.source.consts}
    for name in given:
        if name in consts:
            _require_unchanged(given[name], consts[name])
        elif name in (tensor.name for tensor in report.state):
            raise Error(f"{name!r} is state, which the program keeps. Leave it out of the data.")
        elif name not in names:
            raise Error(f"the model has no input {name!r}. {suggestion(str(name), names)}")
    arrays, notices = {}, []
    sizes = _cache_sizes(report, held or {})
    for port in report.inputs:
        if port.name not in given:
            raise Error(f"there is no data for input {port.name!r}, {port.type_text}")
        array = _as_numbers(given[port.name], port)
        _bind_shape(array.shape, port, report, sizes)
        arrays[port.name] = _converted(array, port)
        if array.dtype.name != port.numpy.name:
            notices.append(f"Input {port.name!r} was converted from {array.dtype} to {port.numpy}.")
    for port in report.inputs:
        if (shape := arrays[port.name].shape) != port.shape_at(sizes):
            raise Error(
                f"input {port.name!r} has the shape {list(shape)}, but the other dimensions make "
                f"its {port.type_text} {list(port.shape_at(sizes))}"
            )
    return Feed(arrays, sizes, tuple(notices))


def _require_unchanged(value: ArrayLike, const: Const) -> None:
    """Data that was saved for the source model may still hold an input that has been fixed."""
    port = Input(const.name, const.type, const.shape, None)
    array = _converted(_as_numbers(value, port), port)
    if not np.array_equal(array.ravel(), const.array.ravel(), equal_nan=True):
        raise Error(
            f"input {const.name!r} was fixed with --const, and the data has another value. "
            "Leave it out, or compile again."
        )


def _as_numbers(value: ArrayLike, port: Input) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"the data for input {port.name!r} is not an array: {error}") from None
    if not np.can_cast(array.dtype, np.longdouble, "same_kind"):
        raise Error(f"input {port.name!r} takes {port.numpy} numbers, not {array.dtype.name}")
    return array


def _bind_shape(shape: tuple[int, ...], port: Input, report: Report, sizes: dict[str, int]) -> None:
    """Adds to `sizes` what this input is the first to tell."""
    problem = f"input {port.name!r} has the shape {list(shape)}, but"
    if not fits(shape, port.shape):
        raise Error(f"{problem} the program takes {port.type_text}. {_reshaping(shape, port)}")
    dims = {dim.symbol: dim for dim in report.dims}
    for wanted, extent in zip(port.shape, shape, strict=True):
        if isinstance(wanted, int) or wanted not in dims:
            continue
        dim = dims[wanted]
        if not dim.low <= extent <= dim.high:
            raise Error(
                f"{problem} {dim.name!r} must lie in {dim.low}..{dim.high}. "
                "Compile with a wider --dim."
            )
        if sizes.setdefault(wanted, extent) != extent:
            raise Error(f"{problem} the data before it makes {dim.name!r} {sizes[wanted]}")


def _reshaping(shape: tuple[int, ...], port: Input) -> str:
    """The way out. A stack of samples is what the quantizer takes, so users have one at hand."""
    stack = "That is a stack of samples, and a run is one call. Save"
    if shape and shape[0] and fits(shape[1:], port.shape):
        return f"{stack} one of them, such as array[0]."
    batch = port.shape[0] if port.shape else None
    if isinstance(batch, int) and shape and shape[0] > batch and fits(shape[1:], port.shape[1:]):
        return (
            f"{stack} array[:{batch}], or if the model's leading dimension is open, "
            f"compile with --dim {shlex.quote(f'{port.name}:0={shape[0]}')}."
        )
    return "Reshape the data, or compile for its shape with --shape or --dim."


def _converted(array: Array, port: Input) -> Array:
    """Floats may be rounded. Integers and booleans must come through unchanged."""
    with np.errstate(all="ignore"):
        converted = array.astype(port.numpy, order="C", copy=False)
    if not DTYPES[port.type].is_float and not np.array_equal(converted, array):
        value = array[converted != array].flat[0]
        raise Error(f"input {port.name!r} takes {port.numpy}, which cannot hold the data's {value}")
    return converted


def sizes_of_each_version(report: Report) -> list[Sizes]:
    """The largest for which the general version runs, if it ever does, and then for the others."""
    largest = {dim.symbol: dim.high for dim in report.dims if dim.low}
    special: list[Sizes] = [largest | version.dims for version in report.versions]
    count = len(special) + 1
    smaller = (
        largest | {dim.symbol: size}
        for dim in report.dims
        for size in range(dim.high, dim.low - 1, -1)[: count * bool(dim.low)]
    )
    general = next((at for at in chain([largest], smaller) if report.at(at) is report), None)
    return special if general is None else [general, *special]


def seeded_feed(
    report: Report, sizes: Sizes | None = None, held: Held | None = None, step: int = 0
) -> Feed:
    """Unless it is given, each dimension is at its largest, where the buffers are fullest."""
    largest = {dim.symbol: dim.high for dim in report.dims}
    sizes = {**largest, **(sizes or {}), **_cache_sizes(report, held or {})}
    generator = np.random.default_rng(_SEED + step)
    arrays = {port.name: _seeded(port, port.shape_at(sizes), generator) for port in report.inputs}
    dims = "".join(f", {dim.name}={sizes[dim.symbol]}" for dim in report.dims if dim.low)
    notice = f"The inputs are seeded random values{dims}. Give your own with --input."
    return Feed(arrays, sizes, (notice,) if arrays else ())


def _seeded(port: Input, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    dtype = DTYPES[port.type]
    if dtype.is_float:
        return np.asarray(generator.standard_normal(shape)).astype(port.numpy)
    if port.index_limit is not None:
        low, high = 0, min(max(port.index_limit - 1, 0), dtype.limits[1])
    elif dtype.bits <= 8:  # pixels, quantized values, booleans
        low, high = dtype.limits
    else:  # small enough for a count, and safe to divide by
        low, high = (0, 1) if "mask" in port.name.lower() else (1, 9)
    return np.asarray(generator.integers(low, high, shape, endpoint=True)).astype(port.numpy)
