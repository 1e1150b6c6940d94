"""A NumPy interpreter of graphs. It folds constants and is the reference for every kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product as combinations
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rivloom.errors import Error
from rivloom.expr import Array, Dim, Expr, greatest
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import U1, from_numpy
from rivloom.expr.evaluate import evaluate, evaluate_dim
from rivloom.expr.index import dot, terms_of
from rivloom.graph import ops
from rivloom.graph.fused import Decode, Formula, Fused, anchor_result
from rivloom.graph.ir import Graph, Node, Op, Value, axes_of

Dims = Mapping[Expr, int]

FOLD_LIMIT = 1 << 26
"""Folding leaves a node to run time if it would make a constant of more elements than this and
than its inputs have, or take more than `_STEPS_PER_ELEMENT` times as many steps."""
_STEPS_PER_ELEMENT = 16
_STEPS_PER_NUMPY_CALL = 10_000

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.fmax,
    "min": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


def interpret(graph: Graph, inputs: Sequence[Array], dims: Dims | None = None) -> list[Array]:
    values, dims = dict(zip(graph.inputs, inputs, strict=True)), dict(dims or {})

    def read(value: Value) -> Array:
        return values[value] if value.data is None else value.data

    for node in graph.nodes:
        results = _run(node.op, [read(value) for value in node.inputs], dims)
        if (dim := node.op.defines) is not None:
            dims[dim] = int(results[0])
        values.update(zip(node.outputs, results, strict=True))
    return [read(value) for value in graph.outputs]


def fold_node(node: Node) -> tuple[Value, ...] | None:
    """The node's outputs as constants, if they can be had at compile time."""
    arrays = [value.data for value in node.inputs if value.data is not None]
    sizes = [value.type.size for value in node.outputs]
    is_symbolic = any(isinstance(size, Expr) for value in node.outputs for size in value.shape)
    if len(arrays) < len(node.inputs) or not node.op.folds or is_symbolic:
        return None
    if not _free_variables(node) <= set(axes_of(node.outputs[0].shape)):
        return None
    stored = sum(compact(array).size for array in arrays)
    held, steps = _effort(node.op, [array.shape for array in arrays], greatest(max(sizes)))
    if held > max(FOLD_LIMIT, stored) or steps > _STEPS_PER_ELEMENT * max(FOLD_LIMIT, stored):
        return None
    results = _run(node.op, arrays, {})
    return tuple(replace(v, data=data) for v, data in zip(node.outputs, results, strict=True))


def _effort(op: Op, shapes: Sequence[tuple[int, ...]], results: int) -> tuple[int, int]:
    """The elements of the largest array that running `op` takes, and roughly its arithmetic. A
    broadcast input or a padded window makes both far greater than the data that is stored."""
    match op:
        case ops.Reduce():
            return results, prod(shapes[0])
        case ops.Sort():
            return results, 4 * results * shapes[0][op.axis].bit_length()
        case ops.MatMul():
            return max(results, *map(prod, shapes)), results * shapes[0][-1]
        case ops.Scatter():
            return max(results, *map(prod, shapes)), 0
        case ops.Pool() | ops.Conv():
            sides = zip(op.windows, shapes[0][2:], strict=True)
            padded = prod(shapes[0][:2]) * prod(w.before + size + w.after for w, size in sides)
            per_tap = results * (shapes[1][1] if shapes[1:] else 1) + _STEPS_PER_NUMPY_CALL
            return max(results, padded), per_tap * prod(w.size for w in op.windows)
    return results, 0


def _free_variables(node: Node) -> set[Expr]:
    if isinstance(node.op, ops.Measure):
        return {node.op.dim}
    if isinstance(node.op, ops.View):
        return {variable for index in node.op.index for variable in index.variables}
    if isinstance(node.op, ops.Elementwise):
        bound = {ops.argument(at, value.dtype) for at, value in enumerate(node.inputs)}
        return set(node.op.expr.variables - bound)
    return set()


def compact(array: Array) -> Array:
    """`array` with each broadcast axis cut down to one element."""
    return _trailing(array, [slice(None) if stride else slice(1) for stride in array.strides])


def _trailing(array: Array, subscripts: Sequence[slice | int]) -> Array:
    """Subscripts the last axes. The result is an array even when it has no axes."""
    key: Any = (..., *subscripts)
    return np.asarray(array[key])


def _run(op: Op, inputs: Sequence[Array], dims: Dims) -> Sequence[Array]:
    match op:
        case ops.Composite():
            return interpret(op.body, inputs, dims)
        case ops.If():
            return interpret(op.then if inputs[0] else op.otherwise, inputs[1:], dims)
        case ops.Loop():
            state, carried = list(inputs), len(op.body.outputs)
            while state[0]:
                state[:carried] = interpret(op.body, state, dims)
            return state[:carried]
    with np.errstate(all="ignore"):
        return [np.asarray(_run_primitive(op, inputs, dims))]


def _run_primitive(op: Op, inputs: Sequence[Array], dims: Dims) -> Array:
    match op:
        case ops.Elementwise():
            named = {v.value: v for v in op.expr.variables}
            bound = {named[f"${n}"]: compact(x) for n, x in enumerate(inputs) if f"${n}" in named}
            return _tabulate(op.shape, op.expr, dims, bound)
        case ops.View():
            return apply_view(op, inputs[0], dims)
        case ops.Pad():
            widths = list(zip(op.before, op.after, strict=True))
            return np.pad(
                inputs[0], widths, constant_values=np.array(op.fill.value, inputs[0].dtype)
            )
        case ops.Concat():
            return np.concatenate(inputs, op.axis)
        case ops.Gather():
            data, indices = inputs
            return np.asarray(np.take(data, _checked(indices, data.shape[op.axis]), op.axis))
        case ops.Scatter():
            return _scatter(op, *inputs)
        case ops.Scan():
            return np.asarray(_UFUNCS[op.combine].accumulate(inputs[0], op.axis, inputs[0].dtype))
        case ops.Sort():
            return _sort(op, inputs[0]).astype(np.int32)
        case ops.Measure():
            return np.clip(inputs[0], *op.dim.interval)
        case ops.Reduce():
            (x,) = inputs
            initial = _identity(op.combine, x)
            return np.asarray(
                _UFUNCS[op.combine].reduce(x, op.axes, x.dtype, keepdims=True, initial=initial)
            )
        case ops.Pool():
            return _pool(op, inputs[0])
        case ops.Conv() | ops.MatMul() if op.dot:
            return _by_elements(op, op.dot, inputs)
        case ops.Conv():
            return _convolve(op, *inputs)
        case ops.MatMul():
            a, b = (x.astype(op.accumulator.numpy, copy=False) for x in inputs)
            return np.asarray(a @ b, op.accumulator.numpy)  # NumPy would widen bf16
        case Decode():
            return tabulate(op.formula, inputs, dims)
        case Fused():
            return _run_fused(op, inputs, dims)
    raise NotImplementedError(op)


def _checked(indices: Array, size: int) -> Array:
    if ((indices < -size) | (indices >= size)).any():
        raise Error(f"an index lies outside an axis of {size} elements")
    return indices


def _scatter(op: ops.Scatter, data: Array, indices: Array, updates: Array) -> Array:
    result = data.copy()
    if op.combine is None:
        result[_checked(indices, len(data))] = updates
    else:
        _UFUNCS[op.combine].at(result, _checked(indices, len(data)), updates)
    return result


def _sort(op: ops.Sort, x: Array) -> Array:
    if not op.descending:
        return np.argsort(x, op.axis, kind="stable")
    # Sorting it back to front, and reading that back to front, keeps equal elements in order.
    backwards = np.argsort(np.flip(x, op.axis), op.axis, kind="stable")
    return np.asarray(x.shape[op.axis] - 1 - np.flip(backwards, op.axis))


def _identity(combine: str, like: Array) -> Array:
    dtype = from_numpy(like.dtype)
    assert dtype is not None
    return np.array(ops.identity_of(combine, dtype).value, like.dtype)


def _grid(shape: Sequence[Dim], dims: Dims) -> tuple[tuple[int, ...], dict[Expr, Array | int]]:
    """The sizes of `shape`, and an open mesh that gives every axis variable its values."""
    sizes = tuple(evaluate_dim(extent, dims) for extent in shape)
    mesh = zip(axes_of(shape), np.indices(sizes, sparse=True), strict=True)
    return sizes, {**dims, **{axis: grid for axis, grid in mesh if axis.op == "var"}}


def tabulate(formula: Formula, sources: Sequence[Array], dims: Dims | None = None) -> Array:
    return _tabulate(formula.shape, formula.element, dims or {}, {}, sources)


def _tabulate(
    shape: Sequence[Dim],
    element: Expr,
    dims: Dims,
    bound: Mapping[Expr, Array],
    sources: Sequence[Array] = (),
) -> Array:
    sizes, variables = _grid(shape, dims)
    if 0 in sizes:
        return np.empty(sizes, element.dtype.numpy)
    return np.broadcast_to(evaluate(element, {**variables, **bound}, sources), sizes)


def apply_view(op: ops.View, source: Array, dims: Dims) -> Array:
    """Shares the source's memory wherever strides can express the view."""
    sizes = tuple(evaluate_dim(extent, dims) for extent in op.shape)
    if 0 in sizes:
        return np.empty(sizes, source.dtype)
    axes = axes_of(op.shape)
    strides, _ = terms_of(dot(op.index, source.strides))
    if set(strides) <= set(axes):
        origin = {**dims, **{axis: 0 for axis in axes if axis.op == "var"}}
        first = _trailing(source, [slice(evaluate_dim(index, origin), None) for index in op.index])
        bits = first.view(f"u{first.itemsize}")  # NumPy cannot stride over every narrow float
        steps = [strides.get(axis, 0) for axis in axes]
        return as_strided(bits, sizes, steps, writeable=False).view(source.dtype)
    _, variables = _grid(op.shape, dims)
    return np.broadcast_to(source[tuple(evaluate(i, variables) for i in op.index)], sizes)


def _taps(
    windows: Sequence[ops.Window], x: Array, fill: Array
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each tap of the window, with the input element that it meets at every output position."""
    widths = [(0, 0), (0, 0), *((window.before, window.after) for window in windows)]
    padded = np.pad(x, widths, constant_values=fill)
    for tap in combinations(*(range(window.size) for window in windows)):
        slices = [
            slice(t * w.dilation, extent - w.span + t * w.dilation + 1, w.stride)
            for t, w, extent in zip(tap, windows, padded.shape[2:], strict=True)
        ]
        yield tap, _trailing(padded, slices)


def _pool(op: ops.Pool, x: Array) -> Array:
    result = _identity(op.combine, x)
    for _, seen in _taps(op.windows, x, result):
        result = _UFUNCS[op.combine](result, seen)
    return result


def _convolve(op: ops.Conv, x: Array, weights: Array) -> Array:
    x, weights = (array.astype(op.accumulator.numpy, copy=False) for array in (x, weights))
    filters, depth = weights.shape[:2]
    total = zero = np.zeros((), x.dtype)
    for tap, seen in _taps(op.windows, x, zero):
        spatial = seen.shape[2:]
        matrices = _trailing(weights, tap).reshape(op.groups, filters // op.groups, depth)
        total = total + matrices @ seen.reshape(len(x), op.groups, depth, prod(spatial))
    return total.reshape(len(x), filters, *spatial).astype(x.dtype, copy=False)


def _by_elements(op: ops.Conv | ops.MatMul, dot: Dot, inputs: Sequence[Array]) -> Array:
    """Two bits differ if the first is set and the second clear, or the other way round."""
    plain, (left, right) = replace(op, dot=None), inputs
    if dot.left is not U1:
        return _run_primitive(plain, [left.view(dot.left.numpy), right.view(dot.right.numpy)], {})
    pairs = ((left, ~right), (~left, right))
    bits = ([word >> bit & 1 for word in pair] for pair in pairs for bit in range(dot.depth))
    return np.asarray(sum(_run_primitive(plain, each, {}) for each in bits))


def _run_fused(op: Fused, inputs: Sequence[Array], dims: Dims) -> Array:
    bound: dict[Expr, Array] = {}
    if op.anchor is not None:
        operands = [tabulate(formula, inputs, dims) for formula in op.operands]
        (type,) = op.anchor.infer(*(formula.type for formula in op.operands))
        (bound[anchor_result(type.dtype)],) = _run(op.anchor, operands, dims)
    return _tabulate(op.epilogue.shape, op.epilogue.element, dims, bound, inputs)
