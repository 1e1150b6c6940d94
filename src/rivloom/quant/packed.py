"""Keeps coded weights at their true width in the program.

A matrix product or a dense convolution takes the formula of its weights, and its kernel decodes a
block at a time. A gather decodes only the rows that it takes, and a depthwise convolution, which
has few weights, all of them. For any other reader they are decoded at compile time.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rivloom.expr import DType, Expr, cast, greatest, load, loads_in, replace_loads, walk
from rivloom.expr.build import transform
from rivloom.expr.dtypes import F16, I8, I32
from rivloom.expr.fields import decode_field, field, field_of, pack_fields
from rivloom.expr.formats import code_type
from rivloom.graph import ops, views
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.fused import Decode, Formula
from rivloom.graph.interpreter import apply_view
from rivloom.graph.ir import Graph, Node, Value, axes_of
from rivloom.graph.rewrite import Rebuilder
from rivloom.quant.coded import Coded, Codings, is_coded_weight
from rivloom.quant.machine import Machine
from rivloom.quant.ops import inlined


def keep_weights_packed(graph: Graph, machine: Machine) -> Graph:
    if not any(map(is_coded_weight, graph.nodes)):
        return graph
    return _Rewriter(graph, machine.halves).rebuilt()


class _Rewriter(Rebuilder):
    def __init__(self, graph: Graph, native: Collection[DType]) -> None:
        super().__init__(graph)
        self._codings = Codings(graph, native)

    def is_deferred(self, node: Node) -> bool:
        return self._codings[node.outputs[0]] is not None

    def rewrite(self, node: Node) -> Sequence[Value]:
        builder, op = self.builder, node.op
        if isinstance(op, ops.Conv | ops.MatMul) and (coded := self._codings[node.inputs[1]]):
            return builder.add(op, self[node.inputs[0]], packed_operand(builder, coded, op))
        table = self._codings[node.inputs[0]] if op == ops.Gather(0) else None
        if table and (rows := _gathered(builder, table, self[node.inputs[1]])):
            return (rows,)
        if isinstance(op, ops.Composite) and is_coded_weight(node):
            return (inlined(builder, op, [self[value] for value in node.inputs]),)
        return super().rewrite(node)


def packed_operand(builder: GraphBuilder, coded: Coded, op: ops.Conv | ops.MatMul) -> Value:
    """The weights of that product."""
    shape = coded.formula.shape
    if not isinstance(op, ops.Conv) or op.groups == 1 or (op.groups, 1) != shape[:2]:
        return _decode(builder, _in_fields(coded))
    last = views.transpose(shape, (*range(1, len(shape)), 0))
    whole = _unpacked(builder, _in_fields(coded.viewed(last)), None)
    return builder.transpose(whole, (len(shape) - 1, *range(len(shape) - 1)))


def _decode(builder: GraphBuilder, coded: Coded) -> Value:
    formula, inputs = coded.numbered()
    return builder.apply(Decode(formula), *inputs)


def _in_fields(coded: Coded) -> Coded:
    """With its codes as unsigned integers, and their conversion as arithmetic on bits."""
    dtype, data = coded.codes.dtype, coded.codes.data
    assert data is not None
    bits = data.view(code_type(dtype).numpy)
    codes = constant(bits & (1 << dtype.bits) - 1 if dtype.bits < 8 else bits, coded.codes.name)

    def decoded(part: Expr) -> Expr | None:
        if part.op != "cast" or (source := part.args[0]).value is not coded.codes:
            return None
        # Where halves are multiplied, codes are converted as bytes: twice as many fit a register.
        in_bytes = part.dtype is I8 or (coded.formula.type.dtype is F16 and dtype.is_signed)
        working = I8 if in_bytes and dtype.bits <= 8 else I32
        top = field(load(codes, codes.dtype, *source.args), dtype.bits, working)
        return cast(decode_field(top, dtype), part.dtype)

    return Coded(replace(coded.formula, element=transform(coded.formula.element, decoded)), codes)


def _gathered(builder: GraphBuilder, coded: Coded, indices: Value) -> Value | None:
    """None unless the rows are the first axis of everything that differs between them."""
    shape = coded.formula.shape
    if len(shape) < 2 or shape[0] == 1 or not all(isinstance(size, int) for size in shape):
        return None
    row = axes_of(shape)[0]
    for found in loads_in(coded.formula.element):
        first, *others = (subscript.variables for subscript in found.args)
        if first - {row} or any(row in variables for variables in others):
            return None
    return _unpacked(builder, _in_fields(coded), indices)


def _unpacked(builder: GraphBuilder, coded: Coded, rows: Value | None) -> Value:
    """All of it, or those `rows`. The last axis is cut into parts, and a word holds one code of
    each, so that a part is decoded by a shift of its own."""
    shape, size = coded.formula.shape, greatest(coded.formula.shape[-1])
    top = next(part for part in walk(coded.formula.element) if part.op == "field")
    words = _words(coded, top)
    length, taken, parts = greatest(words.shape[-1]), dict[tuple[Value, Expr], Value](), []
    for number, start in enumerate(range(0, size, length)):
        *at, column = axes_of(shape)
        word = load(words, words.dtype, *at, column - start)
        element = transform(
            coded.formula.element, {top: field_of(word, number, top.value, top.dtype)}.get
        )
        part = (*shape[:-1], min(length, size - start))
        formula = Formula(part, Formula(shape, element).at((*at, axes_of(part)[-1] + start)))
        if rows is not None:
            formula = _at_rows(builder, formula, rows, taken)
        parts.append(_decode(builder, Coded(formula, words)))
    return parts[0] if len(parts) == 1 else builder.apply(ops.Concat(parts[0].rank - 1), *parts)


def _words(coded: Coded, top: Expr) -> Value:
    """Bytes, or words of 32 bits for codes of 16: a small vector unit loads nothing between."""
    assert coded.codes.data is not None
    codes = apply_view(ops.View(coded.formula.shape, top.args[0].args), coded.codes.data, {})
    count = 8 // top.value or 2
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    return constant(pack_fields(codes.reshape(*codes.shape[:-1], count, -1).mT, top.value))


def _at_rows(
    builder: GraphBuilder, table: Formula, rows: Value, taken: dict[tuple[Value, Expr], Value]
) -> Formula:
    """Gathers from each constant that it reads. `taken` has what has been gathered already."""
    shape = (*rows.shape, *table.shape[1:])
    outer, inner = axes_of(shape)[: rows.rank], axes_of(shape)[rows.rank :]

    def moved(found: Expr) -> Expr:
        source, (first, *others) = found.value, found.args
        others = [Formula(table.shape, each).at((0, *inner)) for each in others]
        if not first.variables:
            return load(source, found.dtype, first, *others)
        if (source, first) not in taken:
            whole = (table.shape[0], *source.shape[1:])
            spread = builder.view(source, ops.View(whole, (first, *axes_of(whole)[1:])))
            taken[source, first] = builder.apply(ops.Gather(0), spread, rows)
        return load(taken[source, first], found.dtype, *outer, *others)

    return Formula(shape, replace_loads(table.element, moved))
