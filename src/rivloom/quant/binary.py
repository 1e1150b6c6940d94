"""Products of signs. With a bit for each, a sum is its number of terms less twice those that
differ: an exclusive or and a count of ones, for a whole word at a time."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import numpy as np

from rivloom.expr import Array, const, greatest, select
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import BOOL, I32, U1, integer
from rivloom.expr.evaluate import evaluate
from rivloom.expr.fields import pack_fields
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Graph, Value
from rivloom.quant.integer import Sums, smallest_form, summed_axes
from rivloom.quant.ops import Dequantize


def condition_of(value: Value, graph: Graph) -> tuple[Value, bool, list[ops.View]] | None:
    """If the integers behind a dequantized tensor are 1 and -1: the condition that chooses, what it
    is where they are 1, and the views to take of it."""
    views, steps = list[ops.View](), list[ops.Elementwise]()
    while value.dtype is not BOOL and (node := graph.producers.get(value)):
        if isinstance(node.op, ops.View):
            views.insert(0, node.op)
        elif isinstance(node.op, ops.Elementwise) and len(node.op.expr.variables) == 1:
            steps.insert(0, node.op)
        elif not isinstance(node.op, Dequantize) or not _is_zero(node.inputs[2]) or steps:
            return None
        if not node.inputs:
            return None
        value = node.inputs[0]
    outcomes: Array = np.array([False, True])
    for step in steps if value.dtype is BOOL else ():
        outcomes = evaluate(step.expr, dict.fromkeys(step.expr.variables, outcomes))
    return (value, outcomes[1] == 1, views) if sorted(outcomes.tolist()) == [-1, 1] else None


def _is_zero(value: Value) -> bool:
    return (data := smallest_form(value).data) is not None and not data.any()


def contract(
    builder: GraphBuilder,
    op: ops.Conv | ops.MatMul,
    condition: Value,
    holds: bool,
    weights: Value,
    word_bits: int,
) -> Sums | None:
    """`op` of the signs that are 1 where `condition` is `holds`, and of constant weights."""
    assert weights.data is not None
    is_conv = isinstance(op, ops.Conv)
    if getattr(op, "groups", 1) > 1 or (np.abs(weights.data) != 1).any():
        return None
    axis, along = (1, 1) if is_conv else (condition.rank - 1, weights.rank - 2)
    depth = weights.data.shape[along]
    dot = Dot(U1, U1, I32, word_bits if -depth % word_bits < 32 else 32)
    negative = np.moveaxis(weights.data < 0, along, -1)
    negative = np.pad(negative, [(0, 0)] * (weights.rank - 1) + [(0, -depth % dot.depth)])
    words = pack_fields(negative.reshape(*negative.shape[:-1], -1, dot.depth), 1)
    right = constant(np.moveaxis(words.view(dot.word.numpy), -1, along))
    left = _packed(builder, condition, holds, axis, dot)
    differing = builder.apply(replace(op, dot=dot, filler=-depth % dot.depth), left, right)
    bound = prod(greatest(weights.shape[each]) for each in summed_axes(op, weights))
    terms = builder.scalar(bound, I32)
    if isinstance(op, ops.Conv) and any(window.is_padded for window in op.windows):
        ones = builder.broadcast(builder.scalar(depth, I32), (1, 1, *condition.shape[2:]))
        terms = builder.apply(ops.Pool("add", op.windows), ones)
    return Sums(builder.elementwise(lambda n, odd: n - (odd + odd), terms, differing), bound)


def _packed(builder: GraphBuilder, condition: Value, holds: bool, axis: int, dot: Dot) -> Value:
    """Words along `axis`, with a bit set for each -1. Those that fill up the last are clear."""
    shape = condition.shape
    if missing := -greatest(shape[axis]) % dot.depth:
        after = tuple(missing * (each == axis) for each in range(len(shape)))
        condition = builder.apply(ops.Pad((0,) * len(shape), after, const(holds, BOOL)), condition)
    outer, inner = (*shape[:axis], condition.shape[axis] // dot.depth), shape[axis + 1 :]
    split = builder.reshape(condition, (*outer, dot.depth, *inner))
    word = integer(dot.depth, signed=False).numpy
    masks = constant((1 << np.arange(dot.depth, dtype=word)).reshape(-1, *[1] * len(inner)))
    bits = builder.elementwise(
        lambda c, mask: select(c, 0, mask) if holds else select(c, mask, 0), split, masks
    )
    return builder.reshape(builder.reduce("add", bits, [axis + 1]), (*outer, *inner))
