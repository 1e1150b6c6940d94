"""One kernel, set up as a program of its own, so that any of its schedules can be run and checked.

Its tensors lie in memory as they do in the model. In the simulator, a copy stands in for the layer
before and leaves the inputs in the caches. A board's caches are warm from the calls before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from rivloom.backend.selector import Selector
from rivloom.errors import CheckError
from rivloom.expr import Array, DType, Expr, greatest, walk
from rivloom.expr.evaluate import evaluate_dim
from rivloom.graph.fused import Fused, whole_of
from rivloom.graph.interpreter import compact, interpret
from rivloom.graph.ir import Graph, Model, Node, TensorType, Value
from rivloom.kernels.choices import Choices, Chooser
from rivloom.kernels.kernel import Problem, Tensor
from rivloom.kernels.lowering import Guide
from rivloom.kernels.steps import Step
from rivloom.output.bundle import Bundle
from rivloom.pipeline import Routine, as_prepared, generate
from rivloom.runners.comparison import DEFAULT_RTOL, Tolerance, compare
from rivloom.runners.feed import Feed
from rivloom.runners.result import Result
from rivloom.tuning.timing import bundle_for_timing

_SAMPLED = 512
_ROUNDINGS = 16
"""The error that sums in a narrow float may have, in units of its precision."""


@dataclass(frozen=True)
class Subject:
    """All that a worker needs. It is small, whatever the size of the weights."""

    problem: Problem
    constants: tuple[Array | None, ...]
    """For each constant input, some of its values. The trial's are drawn from those."""
    dims: tuple[Expr, ...]

    @staticmethod
    def of(step: Step, dims: tuple[Expr, ...]) -> Subject:
        generator = np.random.default_rng(0)

        def some(data: Array) -> Array:
            stored = compact(data)
            if stored.size <= _SAMPLED:
                return stored
            return np.asarray(stored.flat[generator.integers(0, stored.size, _SAMPLED)])

        constants = tuple(None if x.data is None else some(x.data) for x in step.node.inputs)
        return Subject(replace(step.problem, chooser=Chooser()), constants, dims)


class _Insisting(Guide):
    def __init__(self, node: Node, problem: Problem, choices: Choices) -> None:
        self._node, self._problem, self._choices = node, problem, choices

    def problem(self, node: Node, posed: Problem) -> Problem:
        return self._problem if node is self._node else posed

    def choices(self, problem: Problem) -> Choices:
        return self._choices if problem is self._problem else {}


class Bench:
    """Dimensions that have a range are at their largest."""

    def __init__(self, subject: Subject, selector: Selector, *, copies_inputs: bool) -> None:
        self._problem = problem = subject.problem
        self._sizes = {dim: greatest(dim) for dim in subject.dims}
        generator = np.random.default_rng(0)
        self._arrays: dict[str, Array] = {}
        ports, inputs, nodes, logical = [], [], [], []
        for at, (tensor, values) in enumerate(zip(problem.inputs, subject.constants, strict=True)):
            if values is not None:
                logical.append(self._constant(tensor, values, generator))
                inputs.append(Value("", tensor.type, logical[-1]))
                continue
            ports.append(port := _flat(f"input{at}", tensor))
            self._arrays[port.name] = _seeded(port.dtype, greatest(tensor.size), generator)
            logical.append(self._view(self._arrays[port.name], tensor))
            inputs.append(Value("", port.type) if copies_inputs else port)
            if copies_inputs:
                nodes.append(Node(Fused(None, (), whole_of(port)), (port,), (inputs[-1],)))
        self._node = Node(problem.op, tuple(inputs), (_flat("output", problem.output),))
        graph = Graph(tuple(ports), (*nodes, self._node), self._node.outputs)
        self._prepared = as_prepared(Model(graph, ("output",), subject.dims), selector)
        self._expected = self._interpreted(logical)

    def _view(self, memory: Array, tensor: Tensor) -> Array:
        shape = [evaluate_dim(size, self._sizes) for size in tensor.type.shape]
        steps = [evaluate_dim(step, self._sizes) * memory.itemsize for step in tensor.strides]
        return as_strided(memory[tensor.offset :], shape, steps)

    def _constant(self, tensor: Tensor, values: Array, generator: np.random.Generator) -> Array:
        shape = [greatest(size) for size in tensor.type.shape]
        if values.size == greatest(tensor.size):
            has_axes = values.ndim == len(shape)
            return np.broadcast_to(values, shape) if has_axes else values.reshape(shape)
        return self._view(values[generator.integers(0, values.size, greatest(tensor.size))], tensor)

    def _interpreted(self, inputs: Sequence[Array]) -> Array:
        values = tuple(Value("", tensor.type) for tensor in self._problem.inputs)
        node = Node(self._problem.op, values, (Value("", self._problem.output.type),))
        return interpret(Graph(values, (node,), node.outputs), inputs, self._sizes)[0]

    def program(self, choices: Choices) -> tuple[Bundle, Feed]:
        """The kernel is its last layer."""
        guide = _Insisting(self._node, self._problem, choices)
        bundle = bundle_for_timing(generate([Routine("", self._prepared)], None, guide)[0])
        return bundle, Feed(self._arrays, {dim.symbol: dim.high for dim in bundle.report.dims}, ())

    def check(self, result: Result) -> None:
        actual = self._view(result.outputs["output"], self._problem.output)
        comparison = compare("output", actual, self._expected, _tolerance(self._problem))
        if not comparison.ok:
            raise CheckError(f"its result is wrong: {comparison.problem}")


def _flat(name: str, tensor: Tensor) -> Value:
    return Value(name, TensorType(tensor.type.dtype, (greatest(tensor.size),)))


def _seeded(dtype: DType, size: int, generator: np.random.Generator) -> Array:
    """A wide integer may be a count or a divisor, unless it holds packed bits."""
    if dtype.is_float:
        return generator.standard_normal(size, np.float32).astype(dtype.numpy)
    low, high = dtype.limits if dtype.bits <= 8 or not dtype.is_signed else (1, 9)
    kind: Any = np.uint64 if high >= 1 << 63 else np.int64
    return np.asarray(generator.integers(low, high, size, kind, endpoint=True)).astype(dtype.numpy)


def _tolerance(problem: Problem) -> Tolerance:
    """What another order of summing can do, and the rounding of the result after that."""
    op, result = problem.op, problem.output.type.dtype
    sums = getattr(op.anchor, "partial_sums", None)
    rtol = max(DEFAULT_RTOL, _ROUNDINGS * _precision(sums) if sums else 0)
    if result.is_float:
        step = _precision(result) if result.bits < 32 else 0
        return Tolerance(rtol, relative_step=step)
    is_rounded = any(part.dtype.is_float for part in walk(op.epilogue.element))
    return Tolerance(atol=int(is_rounded and result.is_integer))


def _precision(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps)  # type: ignore[no-untyped-call]
