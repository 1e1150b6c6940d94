"""Folding of shape arithmetic over symbolic dimensions.

Models compute shapes with ordinary integer tensors. This builder follows the elements of the small
ones as index expressions. It does so primitive by primitive, so no operator needs to know.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Self

import numpy as np

from rivloom.expr import (
    Array,
    Dim,
    DType,
    Expr,
    as_index,
    binary,
    cast,
    const,
    equal,
    least,
    select,
    substitute,
    walk,
)
from rivloom.expr.build import BINARY, rebuild
from rivloom.expr.dtypes import BOOL, I32, I64, INDEX
from rivloom.expr.evaluate import evaluate_dim
from rivloom.frontends.limits import Budget
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Graph, Op, TensorType, Value, axes_of
from rivloom.graph.passes.dead_code import remove_dead_code

_FOLLOWED_ELEMENTS = 64
_FOLLOWED_TYPES = {I64: INDEX, I32: INDEX, INDEX: INDEX, BOOL: BOOL}
"""The types that shape arithmetic uses, and the type of the expressions that stand for them."""


class SymbolicBuilder(GraphBuilder):
    def __init__(self, outer: SymbolicBuilder | None = None) -> None:
        """The builder of a loop's or a branch's body knows what the `outer` one does."""
        super().__init__()
        self._outer = outer
        self._symbolic: dict[Value, Array] = outer._symbolic if outer else {}
        self.budget: Budget = outer.budget if outer else Budget()

    def nested(self) -> Self:
        """A builder for a body of the current node. `bodies.py` turns that into a primitive."""
        return type(self)(self)

    def finish(self, outputs: Sequence[Value]) -> Graph:
        return remove_dead_code(super().finish(outputs))

    def elements(self, value: Value) -> Array | None:
        """What is known of `value` at compile time: its numbers, or an array of expressions."""
        return self._symbolic.get(value) if value.data is None else value.data

    def inputs_behind(self, *values: Value) -> list[str]:
        """The names of the model's inputs whose elements `values` are computed from."""
        needed = set(values)
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
        if self._outer:
            return self._outer.inputs_behind(*needed)
        return [found.name for found in self._inputs if found in needed]

    def as_whole(self, number: Value) -> Value | None:
        """The integer that a float of one element is known to be: a constant, or a dimension."""
        if number.data is not None:
            real = number.data.item()
            return self.scalar(int(real), I64) if real % 1 == 0 and abs(real) < 2**31 else None
        for node in reversed(self._nodes):
            if number in node.outputs and len(node.inputs) == 1 and node.inputs[0].type.size == 1:
                (source,), op = node.inputs, node.op
                converted = cast(ops.argument(0, source.dtype), number.dtype)
                if isinstance(op, ops.View) or op == ops.Elementwise(converted, number.shape):
                    number = source
                    if number in self._symbolic:
                        return number if number.dtype.is_integer else None
        return None

    def dims(self, dims: Sequence[Dim]) -> Value:
        """A vector of these dimensions."""
        return self.tensor_of(np.array([as_index(dim) for dim in dims], object), I64)

    def tensor_of(self, elements: Array, dtype: DType) -> Value:
        """The tensor that holds an array of expressions: a constant, if they all are."""
        flat: list[Expr] = list(elements.flat)
        if all(element.op == "const" for element in flat):
            numbers = [cast(element, dtype).value for element in flat]
            return constant(np.array(numbers, dtype.numpy).reshape(elements.shape))
        # It is a node too, for readers that want the numbers at run time. Most end up unread.
        axes = zip(axes_of(elements.shape), elements.shape, strict=True)
        position = reduce(lambda total, axis: total * axis[1] + axis[0], axes, const(0))
        chosen = flat[-1]
        for at, element in enumerate(flat[:-1]):
            chosen = select(equal(position, at), element, chosen)
        (value,) = super().add(ops.Elementwise(cast(chosen, dtype), elements.shape))
        self._symbolic[value] = elements
        return value

    def add(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if any(value in self._symbolic for value in inputs):
            types = op.infer(*(value.type for value in inputs))
            known = [self._expressions(value) for value in inputs]
            arrays = [array for array in known if array is not None]
            if len(arrays) == len(inputs) and len(types) == 1 and _is_followed(types[0]):
                elements = _run(op, arrays, inputs, types[0])
                if elements is not None:
                    return (self.tensor_of(elements, types[0].dtype),)
        return super().add(op, *inputs)

    def name(self, value: Value, name: str) -> Value:
        named = super().name(value, name)
        if value in self._symbolic:
            self._symbolic[named] = self._symbolic.pop(value)
        return named

    def _expressions(self, value: Value) -> Array | None:
        if value.data is None or not _is_followed(value.type):
            return self._symbolic.get(value)
        numbers = [const(number, _FOLLOWED_TYPES[value.dtype]) for number in value.data.flat]
        return np.array(numbers, object).reshape(value.data.shape)


def _is_followed(type: TensorType) -> bool:
    small = isinstance(type.size, int) and type.size <= _FOLLOWED_ELEMENTS
    return small and type.dtype in _FOLLOWED_TYPES


def _run(op: Op, arrays: list[Array], inputs: Sequence[Value], type: TensorType) -> Array | None:
    """A primitive over arrays of expressions, or None if its result is no index expression."""
    if isinstance(op, ops.Concat):
        return np.concatenate(arrays, op.axis)
    if isinstance(op, ops.Gather) and inputs[1].data is not None:
        return np.asarray(np.take(arrays[0], inputs[1].data, op.axis), object)
    result = np.empty([evaluate_dim(extent, {}) for extent in type.shape], object)
    for position in np.ndindex(result.shape):
        axes = dict(zip(axes_of(type.shape), position, strict=True))
        if isinstance(op, ops.View):
            index = [substitute(subscript, axes) for subscript in op.index]
            if all(subscript.op == "const" for subscript in index):
                result[position] = arrays[0].item(*(subscript.value for subscript in index))
        elif isinstance(op, ops.Elementwise):
            pairs = enumerate(zip(inputs, arrays, strict=True))
            arguments = {ops.argument(at, v.dtype): x.item(*position) for at, (v, x) in pairs}
            result[position] = _as_index_arithmetic(substitute(op.expr, axes), arguments)
        elif isinstance(op, ops.Reduce) and arrays[0].size:
            group = tuple(slice(None) if a in op.axes else at for a, at in enumerate(position))
            members = np.ravel(arrays[0][group])
            result[position] = reduce(lambda a, b: binary(op.combine, a, b), members)
    return None if any(element is None for element in result.flat) else result


def _as_index_arithmetic(root: Expr, arguments: dict[Expr, Expr]) -> Expr | None:
    """`root` with indices in place of its integers, so that it simplifies as a dimension does."""
    results = dict(arguments)
    for current in walk(root):
        if current.dtype not in _FOLLOWED_TYPES:
            return None
        args = tuple(results[arg] for arg in current.args)
        if current.op == "var":
            results.setdefault(current, current)
        elif current.op in ("const", "cast"):
            results[current] = cast(args[0] if args else current, _FOLLOWED_TYPES[current.dtype])
        elif current.op in ("div", "rem"):
            if least(args[0]) < 0 or least(args[1]) < 1:
                return None
            results[current] = args[0] // args[1] if current.op == "div" else args[0] % args[1]
        elif current.op in BINARY or current.op in ("select", "sum", "product"):
            results[current] = rebuild(current, args)
        else:
            return None
    return results[root]
