"""Trees, linear models and the other operators of ai.onnx.ml."""

from collections import defaultdict

import numpy as np
import pytest
from onnx import helper

import rivloom
from support import compiling
from support.importing import check, imported
from support.onnx_models import Input, single, weights

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def classical(op, *tensors, **attributes):
    proto = single(op, *tensors, domain="ai.onnx.ml", **attributes)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return proto


def forest(prefix, targets, depths=(0, 1, 3, 4), low=-1):
    """Full trees over five features, with whole thresholds so that ties happen."""
    rng, lists = np.random.default_rng(0), defaultdict(list)
    for tree, depth in enumerate(depths):
        for at in range(2 ** (depth + 1) - 1):
            is_leaf = at >= 2**depth - 1
            fields = {
                "nodes_treeids": tree,
                "nodes_nodeids": at,
                "nodes_modes": "LEAF" if is_leaf else MODES[rng.integers(6)],
                "nodes_featureids": int(rng.integers(5)),
                "nodes_values": float(rng.integers(-1, 2)),
                "nodes_truenodeids": 0 if is_leaf else 2 * at + 1,
                "nodes_falsenodeids": 0 if is_leaf else 2 * at + 2,
                "nodes_missing_value_tracks_true": int(rng.integers(2)),
            }
            if is_leaf:
                vote = tree, at, int(rng.integers(targets)), rng.uniform(low, 1) / len(depths)
                names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
                fields.update(zip(names, vote, strict=True))
            for name, value in fields.items():
                lists[name].append(value)
    return lists


def features():
    x = np.round(weights(40, 5))
    x[weights(40, 5, seed=1) > 1] = np.nan
    return {"x0": x}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_trees_follow_every_kind_of_test_with_ties_and_missing_values(aggregate):
    # onnxruntime leaves the base out for a target without votes, where the specification adds it.
    for targets, base in ((3, {}), (1, {"base_values": [2.0]})):
        options = {"n_targets": targets, "aggregate_function": aggregate} | forest(
            "target", targets
        )
        check(classical("TreeEnsembleRegressor", (40, 5), **options, **base), features())


@pytest.mark.parametrize(
    ("labels", "low", "transform"),
    [
        ([7, 8, 9], 0, "NONE"),
        ([7, 8, 9], 0, "SOFTMAX"),
        ([7, 8, 9], 0, "SOFTMAX_ZERO"),
        ([0, 1], 0, "NONE"),
        ([0, 1], -1, "NONE"),
        ([0, 1], -1, "LOGISTIC"),
    ],
)
def test_trees_classify_into_two_classes_or_more(labels, low, transform):
    trees = forest("class", 3 if len(labels) == 3 else 1, low=low)
    options = {"classlabels_int64s": labels, "post_transform": transform, "outputs": "y scores"}
    check(classical("TreeEnsembleClassifier", (40, 5), **options, **trees), features())


def test_a_tree_costs_in_proportion_to_its_depth():
    def instructions(depth):
        trees = forest("target", 1, [depth])
        proto = classical("TreeEnsembleRegressor", (1, 5), n_targets=1, **trees)
        return compiling.check(proto, target="mcu-scalar").run().instructions

    assert instructions(10) < 2.5 * instructions(5)


@pytest.mark.parametrize(
    ("column", "entries", "message"),
    [
        ("nodes_truenodeids", [1], "cycle"),
        ("nodes_truenodeids", [99], "has no node 99"),
        ("target_nodeids", [0], "has no leaf 0"),
        ("nodes_modes", ["BRANCH"], "unknown mode 'BRANCH'"),
        ("nodes_values", [], "differ in length"),
    ],
)
def test_a_broken_tree_is_refused(column, entries, message):
    trees = forest("target", 1, [3])
    trees[column][3:4] = entries
    with pytest.raises(rivloom.Error, match=message):
        imported(classical("TreeEnsembleRegressor", (1, 5), n_targets=1, **trees))


LINEAR = {"coefficients": weights(12).tolist(), "intercepts": [0.5, -1.0, 0.0]}
WHOLE = Input(("n", 4), np.int64)


@pytest.mark.parametrize(
    "proto",
    [
        classical("LinearRegressor", ("n", 4), targets=3, **LINEAR),
        classical(
            "LinearClassifier",
            ("n", 4),
            classlabels_ints=[5, 3, 4],
            post_transform="LOGISTIC",
            outputs="y scores",
            **LINEAR,
        ),
        classical("Scaler", WHOLE, offset=[1.0, 2.0, 3.0, 4.0], scale=[2.0, 0.5, 1.0, -1.0]),
        *(classical("Normalizer", ("n", 4), norm=norm) for norm in ("MAX", "L1", "L2")),
        classical("Binarizer", ("n", 4), threshold=0.25),
        classical("Imputer", WHOLE, imputed_value_int64s=[9], replaced_value_int64=1),
        classical("ArrayFeatureExtractor", ("n", 4), [3, 0]),
        classical("LabelEncoder", WHOLE, keys_int64s=[1, -2, 3], values_floats=[0.5, 1.5, 2.5]),
        classical("OneHotEncoder", WHOLE, cats_int64s=[1, -2, 3]),
        single(
            "TfIdfVectorizer",
            WHOLE,
            mode="TFIDF",
            min_gram_length=1,
            max_gram_length=2,
            max_skip_count=5,
            ngram_counts=[0, 2],
            ngram_indexes=[0, 1, 2, 3],
            pool_int64s=[3, -4, 3, 0, 1, -2],
            weights=[0.5, 2.0, 3.0, 4.0],
        ),
    ],
    ids=lambda proto: proto.graph.node[0].op_type,
)
def test_a_classical_operator_matches_onnxruntime(proto):
    check(proto, n=(2, 3))
