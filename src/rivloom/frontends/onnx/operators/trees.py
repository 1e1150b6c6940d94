"""The tree ensembles of `ai.onnx.ml`, read from their attributes into a `Forest`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from math import inf, isnan
from typing import Any, Literal, NamedTuple

import numpy as np

from rivloom.errors import Error
from rivloom.expr import equal, greatest, select
from rivloom.expr.dtypes import F32, F64
from rivloom.frontends.axes import one_each
from rivloom.frontends.lookup import take, total_of
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.forest import Branch, Forest, Outcome, reached_leaves
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.frontends.onnx.operators.predictors import (
    ML,
    Transform,
    classified,
    classified_by_one_score,
    samples,
    transformed,
)
from rivloom.frontends.onnx.registry import Floats, Ints, operator
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]

# Each of these three is in the order of the numbers that TreeEnsemble uses for them.
_AGGREGATES: tuple[Aggregate, ...] = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS: tuple[Transform, ...] = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
_TESTS = {
    "BRANCH_LEQ": Outcome.LESS | Outcome.EQUAL,
    "BRANCH_LT": Outcome.LESS,
    "BRANCH_GTE": Outcome.GREATER | Outcome.EQUAL,
    "BRANCH_GT": Outcome.GREATER,
    "BRANCH_EQ": Outcome.EQUAL,
    "BRANCH_NEQ": Outcome.LESS | Outcome.GREATER | Outcome.MISSING,
}
_MEMBERSHIP = len(_TESTS)
_MOST_WEIGHTS = 1 << 28


class _Vote(NamedTuple):
    leaf: int
    target: int
    weight: float


@operator("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    builder: Builder,
    x: Value,
    *,
    n_targets: int,
    aggregate_function: Aggregate = "SUM",
    post_transform: Transform = "NONE",
    **lists: Any,
) -> Value:
    forest, votes = _listed_forest(lists, "target")
    scores = _scores(builder, x, forest, votes, n_targets, aggregate_function)
    scores = _with_base(builder, scores, _numbers(lists, "base_values"))
    return convert(builder, transformed(builder, scores, post_transform), F32)


@operator("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(
    builder: Builder, x: Value, *, post_transform: Transform = "NONE", **lists: Any
) -> list[Value]:
    if "classlabels_int64s" not in lists:
        raise Error("labels that are strings are not supported. Train it on numbered classes.")
    labels, base = tuple(lists["classlabels_int64s"]), _numbers(lists, "base_values")
    forest, votes = _listed_forest(lists, "class")
    if len(labels) != 2 or len({vote.target for vote in votes}) > 1:
        scores = _with_base(builder, _scores(builder, x, forest, votes, len(labels), "SUM"), base)
        return classified(builder, scores, labels, post_transform)
    if post_transform not in ("NONE", "LOGISTIC"):
        raise Error(f"{post_transform} of a single score is not supported")
    # Exporters give a model of two classes only the second's score, under either's number.
    scores = _scores(builder, x, forest, [vote._replace(target=0) for vote in votes], 1, "SUM")
    scores = _with_base(builder, scores, base)
    is_probability = post_transform == "NONE" and all(vote.weight >= 0 for vote in votes)
    return classified_by_one_score(
        builder, scores, labels, post_transform, is_probability=is_probability
    )


@operator("TreeEnsemble", domain=ML)
def tree_ensemble(
    builder: Builder,
    x: Value,
    *,
    n_targets: int,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3] = 0,
    **lists: Any,
) -> Value:
    weights = zip(lists["leaf_targetids"], _numbers(lists, "leaf_weights"), strict=True)
    votes = [_Vote(leaf, *weight) for leaf, weight in enumerate(weights)]
    forest = _numbered_forest(lists, len(votes))
    scores = _scores(builder, x, forest, votes, n_targets, _AGGREGATES[aggregate_function])
    return convert(builder, transformed(builder, scores, _TRANSFORMS[post_transform]), x.dtype)


def _numbers(lists: dict[str, Any], name: str) -> Floats:
    """An attribute that may be a list or a tensor."""
    found = lists.get(f"{name}_as_tensor", lists.get(name, ()))
    return tuple(
        found.data.ravel().tolist()
        if isinstance(found, Value) and found.data is not None
        else found
    )


def _missing(lists: dict[str, Any], at: int) -> Outcome:
    tracks: Ints = lists.get("nodes_missing_value_tracks_true", ())
    return Outcome.MISSING if tracks and tracks[at] else Outcome(0)


def _require_columns(lists: dict[str, Any], prefix: str, required: str) -> None:
    """The attributes with one prefix are the columns of a table."""
    for name in required.split():
        if f"{prefix}_{name}" not in lists:
            raise Error(f"attribute '{prefix}_{name}' is missing")
    lengths = {len(_numbers(lists, name)) for name in lists if name.startswith(f"{prefix}_")}
    if len(lengths - {0}) > 1:
        raise Error(f"its attributes '{prefix}_*' differ in length: {sorted(lengths)}")


def _listed_forest(lists: dict[str, Any], prefix: str) -> tuple[Forest, list[_Vote]]:
    """The older form: branches and leaves in one list, each known by its tree and its id."""
    _require_columns(lists, "nodes", "treeids nodeids modes featureids truenodeids falsenodeids")
    _require_columns(lists, prefix, "treeids nodeids ids")
    keys = list(zip(lists["nodes_treeids"], lists["nodes_nodeids"], strict=True))
    modes, thresholds = lists["nodes_modes"], _numbers(lists, "nodes_values")
    leaves = [at for at, mode in enumerate(modes) if mode == "LEAF"]
    inner = [at for at, mode in enumerate(modes) if mode != "LEAF"]
    numbers = {keys[at]: number for number, at in enumerate(leaves + inner)}
    if unknown := set(modes) - {"LEAF", *_TESTS}:
        raise Error(f"attribute 'nodes_modes' has the unknown mode {min(unknown)!r}")

    def number_of(tree: int, node: int, below: int = len(keys)) -> int:
        if numbers.get((tree, node), below) >= below:
            raise Error(f"tree {tree} has no {'node' if below == len(keys) else 'leaf'} {node}")
        return numbers[tree, node]

    branches = [
        Branch(
            lists["nodes_featureids"][at],
            thresholds[at],
            _TESTS[modes[at]] | _missing(lists, at),
            number_of(keys[at][0], lists["nodes_truenodeids"][at]),
            number_of(keys[at][0], lists["nodes_falsenodeids"][at]),
        )
        for at in inner
    ]
    children = {child for branch in branches for child in (branch.if_true, branch.if_false)}
    roots: dict[int, int] = {}
    for key in keys:
        if numbers[key] not in children:
            roots.setdefault(key[0], numbers[key])
    columns = [lists[f"{prefix}_{name}"] for name in ("treeids", "nodeids", "ids")]
    listed = zip(*columns, _numbers(lists, f"{prefix}_weights"), strict=True)
    votes = [_Vote(number_of(tree, node, len(leaves)), *vote) for tree, node, *vote in listed]
    return Forest(len(leaves), branches, list(roots.values())), votes


def _numbered_forest(lists: dict[str, Any], leaves: int) -> Forest:
    """A test for membership of a set becomes a chain of tests for equality."""
    splits, members = _numbers(lists, "nodes_splits"), iter(_numbers(lists, "membership_values"))
    branches, chained = list[Branch](), list[Branch]()
    for at, mode in enumerate(_numbers(lists, "nodes_modes")):
        if_true, if_false = (
            lists[f"nodes_{side}nodeids"][at] + (0 if lists[f"nodes_{side}leafs"][at] else leaves)
            for side in ("true", "false")
        )
        feature, threshold, test = lists["nodes_featureids"][at], splits[at], Outcome(0)
        if mode == _MEMBERSHIP:
            for member in takewhile(lambda value: not isnan(value), members):
                chained.append(Branch(feature, member, Outcome.EQUAL, if_true, if_false))
                if_false = leaves + len(splits) + len(chained) - 1
            threshold = 0
        else:
            test = list(_TESTS.values())[int(mode)]
        branches.append(Branch(feature, threshold, test | _missing(lists, at), if_true, if_false))
    return Forest(leaves, branches + chained, [leaves + root for root in lists["tree_roots"]])


def _scores(
    builder: Builder,
    x: Value,
    forest: Forest,
    votes: Sequence[_Vote],
    targets: int,
    aggregate: Aggregate,
) -> Value:
    """A target for which no tree votes scores zero."""
    if not 0 < forest.leaves * targets <= _MOST_WEIGHTS:
        raise Error(f"leaves times targets must lie in 1..{_MOST_WEIGHTS:,}")
    if not all(0 <= vote.target < targets for vote in votes):
        raise Error(f"a leaf votes for a target that is not among its {targets}")
    combine, blank, merge = {"MIN": ("min", inf, min), "MAX": ("max", -inf, max)}.get(
        aggregate, ("add", 0.0, sum)
    )
    table = np.full((forest.leaves, targets), blank, (F64 if x.dtype is F64 else F32).numpy)
    for leaf, target, weight in votes:
        table[leaf, target] = merge((table[leaf, target], weight))
    cast_votes = take(
        builder, constant(table), reached_leaves(builder, samples(builder, x), forest)
    )
    scores = total_of(builder, combine, cast_votes, [1])
    if aggregate == "AVERAGE":
        return builder.elementwise(lambda a: a / len(forest.roots), scores)
    return builder.elementwise(lambda a: select(equal(a, blank), 0, a), scores) if blank else scores


def _with_base(builder: Builder, scores: Value, base: Floats) -> Value:
    if not base:
        return scores
    offsets = np.array(one_each("base_values", base, greatest(scores.shape[1])), scores.dtype.numpy)
    return builder.elementwise(lambda a, b: a + b, scores, constant(offsets))
