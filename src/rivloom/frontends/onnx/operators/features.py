"""The operators that prepare features for a classical model. None takes strings."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import floor, isnan
from typing import Literal

import numpy as np

from rivloom.errors import Error
from rivloom.expr import Array, Expr, cast, equal, greatest, maximum, select, unary
from rivloom.expr.dtypes import F32, I32, I64
from rivloom.frontends.axes import along, slice_axis
from rivloom.frontends.lookup import filled, positions, take, total_of, with_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.frontends.onnx.operators.predictors import ML, samples
from rivloom.frontends.onnx.registry import Floats, Ints, operator
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value


def _per_feature(values: Sequence[float], x: Value, role: str) -> Value:
    if len(values) != 1 and x.shape[-1:] != (len(values),):
        raise Error(f"{role!r} has {len(values)} values, not one for each feature of {x.type}")
    return constant(np.array(values[0] if len(values) == 1 else values, x.dtype.numpy))


@operator("Scaler", domain=ML)
def scaler(builder: Builder, x: Value, *, offset: Floats = (0,), scale: Floats = (1,)) -> Value:
    x = convert(builder, x, F32)
    operands = _per_feature(offset, x, "offset"), _per_feature(scale, x, "scale")
    return builder.elementwise(lambda a, shift, factor: (a - shift) * factor, x, *operands)


@operator("Normalizer", domain=ML)
def normalizer(builder: Builder, x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    """A row whose norm is zero stays as it is."""
    x = convert(builder, x, F32)
    terms = builder.elementwise(lambda a: {"MAX": a, "L1": unary("abs", a), "L2": a * a}[norm], x)
    totals = builder.reduce("max" if norm == "MAX" else "add", terms, [x.rank - 1])
    norms = builder.elementwise(lambda a: unary("sqrt", a), totals) if norm == "L2" else totals
    return builder.elementwise(lambda a, n: select(equal(n, 0), a, a / n), x, norms)


@operator("Binarizer", domain=ML)
def binarizer(builder: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    limit = (
        threshold
        if x.dtype.is_float
        else min(max(floor(threshold), x.dtype.limits[0]), x.dtype.limits[1])
    )
    return builder.elementwise(lambda a: cast(a > limit, x.dtype), x)


@operator("Imputer", domain=ML)
def imputer(
    builder: Builder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    gap = replaced_value_float if x.dtype.is_float else replaced_value_int64
    values = _per_feature(imputed_value_floats or imputed_value_int64s, x, "imputed_value")
    return builder.elementwise(
        lambda a, b: select(~equal(a, a) if isnan(gap) else equal(a, gap), b, a), x, values
    )


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(builder: Builder, x: Value, indices: Value) -> Value:
    x = with_axis(builder, x, 0) if x.rank == 1 else x
    return take(builder, x, builder.reshape(indices, [indices.type.size]), x.rank - 1)


@operator("LabelEncoder", domain=ML, since=2)
def label_encoder(
    builder: Builder,
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Value | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_tensor: Value | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_tensor: Value | None = None,
) -> Value:
    """Where a key is repeated, the last counts."""
    keys = keys_tensor or constant(np.array(keys_floats or keys_int64s, x.dtype.numpy))
    listed = np.array(values_floats or values_int64s, np.float32 if values_floats else np.int64)
    values = values_tensor or constant(listed)
    if keys.rank != 1 or keys.shape != values.shape or keys.dtype is not x.dtype:
        raise Error(f"keys {keys.type} and values {values.type} do not encode {x.type}")
    default = default_float if values.dtype.is_float else default_int64
    otherwise = builder.reshape(default_tensor or builder.scalar(default, values.dtype), [1])

    def place(a: Expr, key: Expr, at: Expr) -> Expr:
        return select(equal(a, key) | ~equal(a, a) & ~equal(key, key), at + 1, 0)

    at = positions(builder, keys.shape[0])
    places = builder.elementwise(place, with_axis(builder, x, x.rank), keys, at)
    table = builder.apply(ops.Concat(0), otherwise, values)
    return take(builder, table, total_of(builder, "max", places, [x.rank]))


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(
    builder: Builder, x: Value, *, cats_int64s: Ints, zeros: Literal[1] = 1
) -> Value:
    categories = constant(np.array(cats_int64s, np.int64))
    column = with_axis(builder, convert(builder, x, I64), x.rank)
    return builder.elementwise(lambda a, b: cast(equal(a, b), F32), column, categories)


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    builder: Builder,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Value:
    rows, indexes = convert(builder, samples(builder, x), I64), list(ngram_indexes)
    counts = filled(builder, 0, I32, (max(indexes) + 1, rows.shape[0]))
    for length, (start, end) in enumerate(pairwise((*ngram_counts, len(pool_int64s))), 1):
        grams = np.array(pool_int64s[start:end], np.int64).reshape(-1, length)
        places, indexes = constant(np.array(indexes[: len(grams)], np.int32)), indexes[len(grams) :]
        if len(grams) and min_gram_length <= length <= max_gram_length:
            widest = min(max_skip_count, greatest(rows.shape[1])) if length > 1 else 0
            for stride in range(1, widest + 2):
                found = _occurrences(builder, rows, grams, stride)
                counts = builder.apply(ops.Scatter("add"), counts, places, found)
    counts = builder.reshape(builder.transpose(counts, (1, 0)), x.shape[:-1] + counts.shape[:1])
    y = builder.elementwise(lambda n: cast(n > 0 if mode == "IDF" else n, F32), counts)
    if mode == "TF" or not weights:
        return y
    return builder.elementwise(lambda a, b: a * b, y, _per_feature(weights, y, "weights"))


def _occurrences(builder: Builder, rows: Value, grams: Array, stride: int) -> Value:
    """How often each n-gram occurs in each row, with its words `stride` apart."""
    starts = maximum(rows.shape[1] - (grams.shape[1] - 1) * stride, 0)
    matches = builder.scalar(1, I32)
    for at, words in enumerate(grams.T):
        seen = slice_axis(builder, rows, 1, starts, at * stride)
        wanted = along(builder, constant(words), 0, 3)
        matches = builder.elementwise(
            lambda m, a, b: m & cast(equal(a, b), I32), matches, seen, wanted
        )
    return total_of(builder, "add", matches, [2])
