"""Constants as a model stores them: narrow codes, and the arithmetic that gives their values."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul

import numpy as np

from rivloom.expr import (
    Array,
    DType,
    Expr,
    binary,
    cast,
    const,
    load,
    loads_in,
    replace_loads,
    rint,
)
from rivloom.expr.dtypes import F4E2M1, F8E8M0, F32, I8, I32, U1
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.fused import Formula
from rivloom.graph.interpreter import compact, tabulate
from rivloom.graph.ir import Graph, Node, TensorType, Value, axes_of
from rivloom.quant.ops import Dequantize


@dataclass(frozen=True)
class Coded:
    """The loads of its formula name constants: the codes, and any scales and zero points."""

    formula: Formula
    codes: Value

    def viewed(self, view: ops.View) -> Coded:
        return replace(self, formula=Formula(view.shape, self.formula.at(view.index)))

    def numbered(self) -> tuple[Formula, tuple[Value, ...]]:
        """The formula as a node holds it, and that node's inputs."""
        element = self.formula.element
        inputs = tuple(dict.fromkeys(found.value for found in loads_in(element)))
        element = replace_loads(element, lambda x: load(inputs.index(x.value), x.dtype, *x.args))
        return replace(self.formula, element=element), inputs

    def values(self) -> Array:
        formula, inputs = self.numbered()
        return tabulate(formula, [value.data for value in inputs if value.data is not None])

    def factored(self, summed: Collection[int]) -> tuple[Expr, Value] | None:
        """The factors that vary along those axes, and the product of the others."""
        shape = self.formula.shape
        if self.formula.element.dtype is not F32 or not all(isinstance(n, int) for n in shape):
            return None
        inner = {axes_of(shape)[axis] for axis in summed}
        factors = list(_factors(self.formula.element))
        steady = [x for x in factors if inner.isdisjoint(x.variables) and not self._has_codes(x)]
        scale = replace(self, formula=Formula(shape, reduce(mul, steady or [const(1, F32)])))
        varying = reduce(mul, (x for x in factors if x not in steady))
        return varying, constant(compact(scale.values()))

    def in_bytes(self, summed: Collection[int], by_floats: bool) -> tuple[Coded, Value] | None:
        """As int8 integers, times a scale that stays the same along those axes, if it is that.
        `by_floats` computes those integers without multiplying bytes."""
        if (parts := self.factored(summed)) is None:
            return None
        real, scale = parts
        factors = [_as_byte(factor) for factor in _factors(real)]
        whole = [factor for factor in factors if factor is not None]
        if len(whole) < len(factors):
            return None
        if self.codes.dtype is F4E2M1:
            assert scale.data is not None
            real, scale = real * 2, constant(scale.data / 2)
        values = replace(self, formula=Formula(self.formula.shape, real)).values()
        if not I8.limits[0] <= values.min() <= values.max() <= I8.limits[1]:
            return None
        element = cast(rint(real, I32), I8) if by_floats and whole[1:] else reduce(mul, whole)
        return replace(self, formula=Formula(self.formula.shape, element)), scale

    def _has_codes(self, element: Expr) -> bool:
        return any(found.value is self.codes for found in loads_in(element))


def is_coded_weight(node: Node) -> bool:
    """Whether it dequantizes a constant that is more than a vector."""
    x = node.inputs[0] if isinstance(node.op, Dequantize) else None
    return x is not None and x.data is not None and x.rank > 1 and x.data.size > 1


class Codings:
    """Finds how a graph's constants are coded. Scales keep their type if it is in `native`."""

    def __init__(self, graph: Graph, native: Collection[DType] = ()) -> None:
        self._graph, self._native = graph, {F32, *native}
        self._found: dict[Value, Coded | None] = {}

    def __getitem__(self, value: Value) -> Coded | None:
        if value not in self._found:
            self._found[value] = self._find(value)
        return self._found[value]

    def _find(self, value: Value) -> Coded | None:
        chain: list[Node] = []
        while (node := self._graph.producers.get(value)) and _keeps_coding(node):
            chain.append(node)
            value = node.inputs[0]
        coded = self._dequantized(node) if node and is_coded_weight(node) else None
        for step in reversed(chain):
            if coded and isinstance(step.op, ops.View):
                coded = coded.viewed(step.op)
            elif coded:
                element = cast(coded.formula.element, step.output.dtype)
                coded = replace(coded, formula=replace(coded.formula, element=element))
        return coded

    def _dequantized(self, node: Node) -> Coded | None:
        codes, scale, zero = node.inputs
        assert codes.data is not None
        step, offset = self._parameter(scale), self._parameter(zero)
        if step is None or offset is None or codes.dtype.bits > 16 or codes.dtype is F8E8M0:
            return None
        exact = F32 if codes.dtype.is_float else I32
        if exact is F32 and not np.isfinite(codes.data).all():
            return None
        if are_signs := exact is I32 and _holds_only_signs(codes.data):
            codes = Value(codes.name, TensorType(U1, codes.shape), (codes.data < 0).view(np.uint8))
        number = cast(load(codes, codes.dtype, *axes_of(codes.shape)), exact)
        number = 1 - (number + number) if are_signs else number
        if not _equals(offset, 0):
            exact = F32 if offset.dtype.is_float else exact
            number = cast(number, exact) - cast(offset, exact)
        number = cast(number, F32)
        number = number if _equals(step, 1) else number * cast(step, F32)
        return Coded(Formula(codes.shape, cast(number, node.output.dtype)), codes)

    def _parameter(self, value: Value) -> Expr | None:
        """Its element, read from no more of it than is needed."""
        if value.data is None:
            coded = self[value]
            return replace_loads(coded.formula.element, self._stored) if coded else None
        data, subscripts = compact(value.data), []
        for axis, position in enumerate(axes_of(value.shape)):
            period = _period(data, axis)
            data = data[(slice(None),) * axis + (slice(None, None, period),)]
            subscripts.append(position // period if data.shape[axis] > 1 else const(0))
        return self._stored(load(constant(data.copy()), value.dtype, *subscripts))

    def _stored(self, found: Expr) -> Expr:
        """A parameter in a type that every target can load."""
        data, dtype = found.value.data, found.dtype
        if (dtype.is_integer and dtype.bits >= 8) or dtype in self._native:
            held = constant(data)
        else:
            held = constant(data.astype((F32 if dtype.is_float else I8).numpy))
        assert held.data is not None
        if held.data.size == 1:
            return const(held.data.item(), held.dtype)
        return load(held, held.dtype, *found.args)


def _keeps_coding(node: Node) -> bool:
    if not isinstance(node.op, ops.Elementwise):
        return isinstance(node.op, ops.View)
    element = node.op.expr
    is_cast = len(node.inputs) == 1 and element.op == "cast" and element.dtype.is_float
    return is_cast and element.args[0] is ops.argument(0, node.inputs[0].dtype)


def _holds_only_signs(data: Array) -> bool:
    return abs(int(data.flat[0])) == 1 and bool((np.abs(data.astype(np.int32)) == 1).all())


def _period(data: Array, axis: int) -> int:
    """The length of the blocks along an axis within which nothing changes."""
    lines = np.moveaxis(data, axis, 0)
    changes = np.flatnonzero((lines[1:] != lines[:-1]).any(tuple(range(1, data.ndim))))
    return int(np.gcd.reduce(changes + 1)) or len(lines)


def _equals(element: Expr, number: int) -> bool:
    return element.op == "const" and bool(element.value == number)


def _factors(element: Expr) -> Iterator[Expr]:
    if element.op != "mul":
        yield element
        return
    for arg in element.args:
        yield from _factors(arg)


def _as_byte(factor: Expr) -> Expr | None:
    """A whole number, computed modulo 256. The values of FP4 are whole when doubled."""
    if factor.op != "cast":
        return None
    if (source := factor.args[0]).dtype.is_integer:
        return _wrapped(source)
    return cast(rint(factor * 2, I32), I8) if source.dtype is F4E2M1 else None


def _wrapped(integer: Expr) -> Expr:
    if integer.op in ("add", "sub"):
        return binary(integer.op, *map(_wrapped, integer.args))
    return cast(integer.args[0] if integer.op == "cast" else integer, I8)
