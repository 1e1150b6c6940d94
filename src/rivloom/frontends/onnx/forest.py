"""Evaluates an ensemble of decision trees. All of them descend together, one level in each round
of a loop, so the work is in proportion to their depth and not to their size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag
from graphlib import CycleError, TopologicalSorter

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Expr, binary, cast, const, equal, least, select
from rivloom.expr.dtypes import F32, F64, I32
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.lookup import number, positions, rows_of, take
from rivloom.frontends.onnx.builder import Builder
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value


class Outcome(IntFlag):
    """How a feature can compare with a threshold."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8


@dataclass(frozen=True)
class Branch:
    feature: int
    threshold: float
    true_for: Outcome
    if_true: int
    if_false: int


@dataclass(frozen=True)
class Forest:
    """Nodes are numbered from 0: first the leaves, and then the branches."""

    leaves: int
    branches: Sequence[Branch]
    roots: Sequence[int]


def reached_leaves(builder: Builder, x: Value, forest: Forest) -> Value:
    """The leaf that each row of `x` reaches in each tree."""
    rows, width = x.shape
    # A leaf is a branch that leads to itself.
    nodes = [Branch(0, 0, Outcome(0), at, at) for at in range(forest.leaves)] + [*forest.branches]
    if not all(0 <= node.feature < least(width) for node in forest.branches):
        raise Error(f"a tree reads a feature that {x.type} lacks. Give its shape with --shape.")
    thresholds = np.array([node.threshold for node in nodes], np.float64)
    is_single = np.array_equal(thresholds.astype(np.float32), thresholds, equal_nan=True)
    dtype = F32 if is_single and x.dtype is not F64 else F64
    values = rows_of(builder, builder.elementwise(lambda a: cast(a, dtype), x), 2)

    loop = CountedLoop(builder, builder.scalar(_depth(forest), I32))
    roots = constant(np.array(forest.roots, np.int32))
    body, at = loop.body, loop.carry(builder.broadcast(roots, (rows, *roots.shape)))

    def field(table: Sequence[int], index: Value) -> Value:
        return take(body, constant(np.array(table, np.int32)), index)

    features, row = field([node.feature for node in nodes], at), positions(body, rows, 0, 2)
    offsets = body.elementwise(lambda i, feature: i * number(width) + feature, row, features)
    value = take(body, values, offsets)
    threshold = take(body, constant(thresholds.astype(dtype.numpy)), at)
    true_for = field([node.true_for for node in nodes], at)
    edges = body.elementwise(_edge, at, value, threshold, true_for)
    children = [child for node in nodes for child in (node.if_false, node.if_true)]
    return loop.finish([field(children, edges)])[1]


def _edge(node: Expr, value: Expr, threshold: Expr, true_for: Expr) -> Expr:
    outcome = const(int(Outcome.MISSING), I32)
    outcome = select(value < threshold, int(Outcome.LESS), outcome)
    outcome = select(equal(value, threshold), int(Outcome.EQUAL), outcome)
    outcome = select(value > threshold, int(Outcome.GREATER), outcome)
    return node * 2 + cast(binary("ne", outcome & true_for, 0), I32)


def _depth(forest: Forest) -> int:
    numbered = enumerate(forest.branches, forest.leaves)
    children = {at: (branch.if_true, branch.if_false) for at, branch in numbered}
    depths = dict.fromkeys(range(forest.leaves), 0)
    try:
        for at in TopologicalSorter(children).static_order():
            if at not in depths:
                depths[at] = 1 + max(depths[child] for child in children[at])
    except CycleError:
        raise Error("a tree has a cycle") from None
    return max(depths[root] for root in forest.roots)
