"""Einstein summation, as views, sums and matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rivloom.errors import Error
from rivloom.expr import Dim, as_index, product
from rivloom.frontends.axes import without
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.operators.matrices import matmul
from rivloom.frontends.onnx.registry import operator
from rivloom.graph.ir import Value
from rivloom.graph.views import broadcast_shapes

_Labels = Sequence[str]
"""One for each axis: a letter, or for an axis of the ellipsis, its distance from the last."""


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: _Labels


@operator("Einsum")
def einsum(builder: Builder, *inputs: Value, equation: str) -> Value:
    """Takes the operands from left to right, and sums over a label once no later one has it."""
    written, wanted = _parse(equation, inputs)
    sizes: dict[str, Dim] = {}
    for labels, x in zip(written, inputs, strict=True):
        for label, extent in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (extent,))
    terms = [
        _Term(_arranged(builder, _Term(x, labels), distinct, sizes), distinct)
        for x, labels in zip(inputs, written, strict=True)
        for distinct in [list(dict.fromkeys(labels))]
    ]
    result, *waiting = terms
    while waiting:
        right, *waiting = waiting
        needed = {*wanted, *(label for term in waiting for label in term.labels)}
        left = _summed(builder, result, {*needed, *right.labels})
        right = _summed(builder, right, {*needed, *left.labels})
        result = _multiplied(builder, left, right, needed, sizes)
    return _arranged(builder, _summed(builder, result, wanted), wanted, sizes)


def _parse(equation: str, inputs: Sequence[Value]) -> tuple[list[_Labels], _Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(inputs):
        raise Error(f"the equation {equation!r} does not take {len(inputs)} input(s)")
    written = [
        _labels(text, x.rank - len(text.replace(".", "")))
        for text, x in zip(texts, inputs, strict=True)
    ]
    for text, labels, x in zip(texts, written, inputs, strict=True):
        if len(labels) != x.rank:
            raise Error(f"the subscripts {text!r} do not fit {x.type}")
    counts = Counter(label for labels in written for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in counts.items() if n == 1 and c.isalpha()))
    wanted = _labels(right, sum(label.isdigit() for label in counts))
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise Error(f"the result of {equation!r} repeats a subscript, or has one of its own")
    return written, wanted


def _labels(text: str, ellipsis_axes: int) -> _Labels:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", text):
        raise Error(f"{text!r} is not a list of subscripts")
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, range(ellipsis_axes if ellipsis else 0, 0, -1)), *after]


def _arranged(builder: Builder, term: _Term, labels: _Labels, sizes: Mapping[str, Dim]) -> Value:
    """A view with these axes. It transposes, broadcasts, and takes a repeated label's diagonal."""
    axes = list(zip(term.labels, term.value.shape, strict=True))
    return builder.gather_by(
        term.value,
        lambda *at: [as_index(0) if size == 1 else at[labels.index(name)] for name, size in axes],
        [sizes[label] for label in labels],
    )


def _summed(builder: Builder, term: _Term, needed: Collection[str]) -> _Term:
    x, axes = term.value, [at for at, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    total = convert(builder, builder.reduce("add", widened(builder, x), axes), x.dtype)
    shape = without(x.shape, axes)
    return _Term(builder.reshape(total, shape), [name for name in term.labels if name in needed])


def _multiplied(
    builder: Builder, left: _Term, right: _Term, needed: Collection[str], sizes: Mapping[str, Dim]
) -> _Term:
    batch = [label for label in left.labels if label in right.labels and label in needed]
    depth = [label for label in left.labels if label in right.labels and label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]

    def matrices(term: _Term, first: _Labels, second: _Labels) -> Value:
        shape = [sizes[label] for label in batch]
        shape += [product(sizes[label] for label in group) for group in (first, second)]
        return builder.reshape(_arranged(builder, term, [*batch, *first, *second], sizes), shape)

    a, b = matrices(left, rows, depth), matrices(right, depth, columns)
    result = matmul(builder, a, b) if depth else builder.elementwise(lambda x, y: x * y, a, b)
    labels = [*batch, *rows, *columns]
    return _Term(builder.reshape(result, [sizes[label] for label in labels]), labels)
