"""Sequences and optionals. Their lengths and positions must be known at compile time."""

from __future__ import annotations

import onnx_ir as ir

from rivloom.errors import Error
from rivloom.expr import Dim, least
from rivloom.expr.dtypes import BOOL, I64
from rivloom.frontends.axes import fixed, one_each, resolve_axis, split_axis
from rivloom.frontends.lookup import component, stack
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import known_elements
from rivloom.frontends.onnx.containers import Nothing, Operand, Tensors, as_tensor
from rivloom.frontends.onnx.operators.shapes import concat
from rivloom.frontends.onnx.registry import Ints, operator
from rivloom.graph.ir import Value

_LONGEST = 1 << 16


@operator("SequenceEmpty", "SequenceConstruct")
def sequence_construct(builder: Builder, *items: Value, dtype: int = 1) -> Tensors:
    return Tensors(items)


@operator("SequenceLength")
def sequence_length(builder: Builder, sequence: Tensors) -> Value:
    return builder.scalar(len(sequence.items), I64)


@operator("SequenceAt")
def sequence_at(builder: Builder, sequence: Tensors, position: Ints) -> Value:
    return sequence.items[_place(sequence, position)]


@operator("SequenceInsert")
def sequence_insert(
    builder: Builder, sequence: Tensors, item: Value, position: Ints | None = None
) -> Tensors:
    end = len(sequence.items)
    at = end if position is None or position == (end,) else _place(sequence, position)
    return Tensors((*sequence.items[:at], item, *sequence.items[at:]))


@operator("SequenceErase")
def sequence_erase(builder: Builder, sequence: Tensors, position: Ints | None = None) -> Tensors:
    at = _place(sequence, (-1,) if position is None else position)
    return Tensors(sequence.items[:at] + sequence.items[at + 1 :])


def _place(sequence: Tensors, position: Ints) -> int:
    (at,), length = one_each("position", position, 1), len(sequence.items)
    if not -length <= at < length:
        raise Error(f"a sequence of {length} tensors has no position {at}")
    return at % length


@operator("SplitToSequence")
def split_to_sequence(
    builder: Builder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = resolve_axis(axis, x.rank)
    sizes: list[Dim] = [*known_elements(builder, split, "split", symbolic=True)] if split else [1]
    if split is None or not split.rank:
        extent, share = (fixed(size, "a sequence") for size in (x.shape[axis], sizes[0]))
        if share < 1 or extent > share * _LONGEST:
            raise Error(f"parts of {share} do not split {x.type} in at most {_LONGEST:,}")
        sizes = [min(share, extent - start) for start in range(0, extent, share)]
    if split is None and not keepdims:
        return Tensors(tuple(component(builder, x, axis, at) for at in range(len(sizes))))
    if any(least(size) < 0 for size in sizes):
        raise Error(f"axis {axis} of {x.type} cannot be split into {sizes}")
    return Tensors(tuple(split_axis(builder, x, axis, sizes)))


@operator("ConcatFromSequence")
def concat_from_sequence(
    builder: Builder, sequence: Tensors, *, axis: int, new_axis: int = 0
) -> Value:
    if not sequence.items:
        raise Error("the sequence is empty")
    if new_axis:
        return stack(builder, sequence.items, resolve_axis(axis, sequence.items[0].rank + 1))
    return concat(builder, *sequence.items, axis=axis)


@operator("SequenceMap")
def sequence_map(
    builder: Builder, first: Tensors, *others: Tensors | Value, body: ir.Graph
) -> list[Tensors]:
    count = len(first.items)
    columns = [
        one_each("additional_inputs", each.items, count)
        if isinstance(each, Tensors)
        else [each] * count
        for each in (first, *others)
    ]
    rounds = [builder.inline(body, arguments) for arguments in zip(*columns, strict=True)]
    return [
        Tensors(tuple(as_tensor(results[at], "a result of its body") for results in rounds))
        for at in range(len(body.outputs))
    ]


@operator("Optional")
def optional(builder: Builder, element: Operand | None = None, *, type: object = None) -> Operand:
    return element or Nothing()


@operator("OptionalHasElement")
def optional_has_element(builder: Builder, element: Operand | None = None) -> Value:
    return builder.scalar(isinstance(element, Value | Tensors), BOOL)


@operator("OptionalGetElement")
def optional_get_element(builder: Builder, element: Operand) -> Operand:
    if isinstance(element, Nothing):
        raise Error("the optional is empty")
    return element
