"""A differentiable PyTorch interpreter of graphs, which runs many samples at once.

Every tensor has one more axis than its value, in front, for the samples. So a model trains on
mini-batches whatever batch size it was exported with. That axis has one place if all samples share
the tensor, and so has any axis along which the value is broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rivloom.errors import Error
from rivloom.frontends.onnx import writer_views as views
from rivloom.frontends.onnx.writer_views import sizes_of
from rivloom.graph import ops
from rivloom.graph.interpreter import compact
from rivloom.graph.ir import Graph, Node, Op, TensorType, Value
from rivloom.quantizer.training.expressions import (
    evaluate,
    require_evaluable,
    tensor_of,
    torch_type,
)

_REDUCTIONS = {"add": torch.sum, "max": torch.amax, "min": torch.amin}
_REDUCTIONS |= {"and": torch.amin, "or": torch.amax}
_SCANS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "add": torch.cumsum,
    "mul": torch.cumprod,
    "max": lambda x, axis: x.cummax(axis).values,
    "min": lambda x, axis: x.cummin(axis).values,
}
_SCATTERS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@dataclass(frozen=True)
class Hook(Op):
    """Passes a tensor through one of the functions that the interpreter is called with."""

    position: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs

    @property
    def folds(self) -> bool:
        return False


_Hooks = Sequence[Callable[[Tensor], Tensor]]


class Interpreter:
    """Raises `Error` at once for a graph that it cannot run."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._bodies: dict[Graph, Interpreter] = {}
        self._moves: dict[Node, list[views.Move]] = {}
        for node in graph.nodes:
            try:
                self._prepare(node)
            except Error as error:
                where = f"node {node.sources[0]!r} cannot be trained through: " * bool(node.sources)
                raise Error(f"{where}{error}") from None
        read = (*(x for node in graph.nodes for x in node.inputs), *graph.outputs)
        self._constants = {x: tensor_of(compact(x.data))[None] for x in read if x.data is not None}

    def __call__(self, inputs: Sequence[Tensor], hooks: _Hooks = ()) -> list[Tensor]:
        values = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        for node in self._graph.nodes:
            results = self._run(node, [values[x] for x in node.inputs], hooks)
            values.update(zip(node.outputs, results, strict=True))
        return [_whole(values[x], x) for x in self._graph.outputs]

    def _prepare(self, node: Node) -> None:
        op = node.op
        if op.defines is not None:
            raise Error("the size of its result depends on the data. Train the part before it.")
        for value in (*node.inputs, *node.outputs):
            torch_type(value.dtype)
        if isinstance(op, ops.Elementwise):
            require_evaluable(op.expr)
        elif isinstance(op, ops.View):
            self._moves[node] = views.moves_of(op, node.inputs[0].shape)
        elif isinstance(op, ops.Conv) and not 1 <= len(op.windows) <= 3:
            raise Error("PyTorch convolves along one to three axes")
        for body in (op.body,) if isinstance(op, ops.Composite) else op.bodies:
            self._bodies[body] = Interpreter(body)

    def _run(self, node: Node, inputs: Sequence[Tensor], hooks: _Hooks) -> Sequence[Tensor]:
        match op := node.op:
            case ops.Elementwise():
                return [_elementwise(op, node, inputs)]
            case ops.MatMul():
                return [_multiply(node, *inputs)]
        inputs = [_whole(x, value) for x, value in zip(inputs, node.inputs, strict=True)]
        match op:
            case Hook():
                return [hooks[op.position](inputs[0])]
            case ops.View():
                return [_move(inputs[0], self._moves[node])]
            case ops.Composite(name="softmax"):
                return [inputs[0].softmax(op.axes[0] + 1)]
            case ops.Composite():
                return self._bodies[op.body](inputs)
            case ops.If():
                return self._branch(op, inputs)
            case ops.Loop():
                return self._loop(op, inputs)
        return [_run_primitive(op, inputs).to(torch_type(node.output.dtype))]

    def _branch(self, op: ops.If, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if inputs[0].any() != inputs[0].all():
            return _one_by_one(partial(self._branch, op), inputs)
        return self._bodies[op.then if inputs[0][0] else op.otherwise](inputs[1:])

    def _loop(self, op: ops.Loop, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        state, carried = list(inputs), len(op.body.outputs)
        while state[0].all():
            state[:carried] = self._bodies[op.body](state)
        return _one_by_one(partial(self._loop, op), state) if state[0].any() else state[:carried]


def _whole(x: Tensor, value: Value) -> Tensor:
    sizes = sizes_of(value.shape)
    return x if x.shape[1:] == sizes else x.expand(-1, *sizes)


def _for_each_sample(tensors: Sequence[Tensor]) -> list[Tensor]:
    samples = max(map(len, tensors))
    return [x.expand(samples, *x.shape[1:]) for x in tensors]


def _one_by_one(
    run: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """For samples that take different ways, or that have weights of their own."""
    samples = zip(*(x.split(1) for x in _for_each_sample(inputs)), strict=True)
    return [torch.cat(results) for results in zip(*map(run, samples), strict=True)]


def _elementwise(op: ops.Elementwise, node: Node, inputs: Sequence[Tensor]) -> Tensor:
    mesh = views.positions_in(op.shape).items()
    variables = {axis: tensor_of(grid)[None] for axis, grid in mesh if axis in op.expr.variables}
    for position, (value, x) in enumerate(zip(node.inputs, inputs, strict=True)):
        variables[ops.argument(position, value.dtype)] = x
    result = evaluate(op.expr, variables)
    return result if result.ndim else result.reshape([1] * (len(op.shape) + 1))


def _move(x: Tensor, moves: Sequence[views.Move]) -> Tensor:
    for move in moves:
        match move:
            case views.Slice(axis, kept) if kept.step > 0:
                x = x[(*[slice(None)] * (axis + 1), slice(kept.start, kept.stop, kept.step))]
            case views.Slice(axis, positions) | views.Take(axis, positions):
                x = x[(*[slice(None)] * (axis + 1), tensor_of(np.asarray(positions)))]
            case views.Transpose(permutation):
                x = x.permute(0, *(axis + 1 for axis in permutation))
            case views.Reshape(shape):
                x = x.reshape(len(x), *shape)
    return x


def _multiply(node: Node, left: Tensor, right: Tensor) -> Tensor:
    dtype = torch_type(node.output.dtype)
    left, right = (
        x.to(dtype).expand(*x.shape[:-2], *sizes_of(value.shape[-2:]))
        for x, value in zip((left, right), node.inputs, strict=True)
    )
    # With plain matrices for weights, their gradient is one product and not one for each sample.
    return left @ (right.reshape(right.shape[-2:]) if prod(right.shape[:-2]) == 1 else right)


def _run_primitive(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    x = inputs[0]
    match op:
        case ops.Pad():
            return _pad(x, op.before, op.after, op.fill.value)
        case ops.Concat():
            return torch.cat(_for_each_sample(inputs), op.axis + 1)
        case ops.Gather():
            return _gather(x, _checked(inputs[1], x.shape[op.axis + 1]), op.axis)
        case ops.Scatter():
            return _scatter(op, *_for_each_sample(inputs))
        case ops.Scan():
            return _SCANS[op.combine](x, op.axis + 1)
        case ops.Sort():
            return x.argsort(dim=op.axis + 1, descending=op.descending, stable=True)
        case ops.Reduce():
            return _reduce(op.combine, x, [axis + 1 for axis in op.axes])
        case ops.Pool():
            return _pool(op, x.flatten(0, 1)).unflatten(0, x.shape[:2])
        case ops.Conv() if len(inputs[1]) > 1:
            return _one_by_one(lambda sample: [_run_primitive(op, sample)], inputs)[0]
        case ops.Conv():
            return _convolve(op, x.flatten(0, 1), inputs[1][0]).unflatten(0, x.shape[:2])
    raise NotImplementedError(op)


def _pad(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float) -> Tensor:
    """Along the last axes."""
    widths = [width for sides in zip(before[::-1], after[::-1], strict=True) for width in sides]
    return functional.pad(x, widths, value=fill) if any(widths) else x


def _checked(indices: Tensor, size: int) -> Tensor:
    indices = indices.long()
    if ((indices < -size) | (indices >= size)).any():
        raise Error(f"an index lies outside an axis of {size} elements")
    return indices % size


def _gather(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    samples = torch.arange(len(data)).reshape(-1, *[1] * (indices.ndim - 1))
    taken = data.movedim(axis + 1, 1)[samples, indices]
    chosen = range(1, indices.ndim)
    return taken.movedim(tuple(chosen), tuple(place + axis for place in chosen))


def _scatter(op: ops.Scatter, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    places = _checked(indices, data.shape[1]).reshape(*indices.shape, *[1] * (data.ndim - 2))
    if op.combine is None:
        return data.scatter(1, places.expand_as(updates), updates)
    return data.scatter_reduce(1, places.expand_as(updates), updates, _SCATTERS[op.combine])


def _reduce(combine: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    if combine != "mul":
        return _REDUCTIONS[combine](x, axes, keepdim=True) if axes else x
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def _pool(op: ops.Pool, x: Tensor) -> Tensor:
    windows, rank = op.windows, len(op.windows)
    lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    fill = {"add": 0, "mul": 1, "max": lowest, "min": -1 - lowest}[op.combine]
    x = _pad(x, [w.before for w in windows], [w.after for w in windows], fill)
    sizes, strides = [w.size for w in windows], [w.stride for w in windows]
    if x.is_floating_point() and rank <= 3 and all(w.dilation == 1 for w in windows):
        if op.combine == "max":
            return getattr(functional, f"max_pool{rank}d")(x, sizes, strides)
        if op.combine == "add":
            return getattr(functional, f"avg_pool{rank}d")(x, sizes, strides) * prod(sizes)
    for axis, window in enumerate(windows, start=2):
        taps = x.unfold(axis, window.span, window.stride)[..., :: window.dilation]
        x = _reduce(op.combine, taps, [-1])[..., 0]
    return x


def _convolve(op: ops.Conv, x: Tensor, weights: Tensor) -> Tensor:
    windows, dtype = op.windows, torch_type(op.accumulator)
    shared = [min(w.before, w.after) for w in windows]
    before = [w.before - width for w, width in zip(windows, shared, strict=True)]
    after = [w.after - width for w, width in zip(windows, shared, strict=True)]
    if len(windows) == 2:  # the result is then channels-last too, which pools far more quickly
        weights = weights.to(memory_format=torch.channels_last)
    return getattr(functional, f"conv{len(windows)}d")(
        _pad(x, before, after, 0).to(dtype),
        weights.to(dtype),
        stride=[w.stride for w in windows],
        padding=shared,
        dilation=[w.dilation for w in windows],
        groups=op.groups,
    )
