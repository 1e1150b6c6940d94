"""Replaces what the converter spells with shapes that change at run time by what it means.

TensorFlow's lists of tensors, in which a recurrent layer collects its steps, become one tensor.
Setting item `i` is then `concatenate(list[:i], item, list[i + 1:])`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rivloom.frontends.tflite.reader import Operation, Subgraph, Tensor

_Writers = Mapping[Tensor | None, Operation]


def simplified(graph: Subgraph) -> list[Operation]:
    writers: _Writers = {x: each for each in graph.operations for x in each.outputs}
    reads = Counter((*graph.outputs, *(x for each in graph.operations for x in each.inputs)))
    changed: dict[Operation, Operation | None] = {}
    for operation in graph.operations:
        if (update := _as_update(operation, writers)) is not None:
            changed[operation] = update
            changed |= {writers[x]: None for x in operation.inputs[::2] if reads[x] == 1}
    return [kept for each in graph.operations if (kept := changed.get(each, each))]


def _as_update(joined: Operation, writers: _Writers) -> Operation | None:
    if joined.kind != "CONCATENATION" or len(joined.inputs) != 3 or not joined.options:
        return None
    head, item, tail = joined.inputs
    before, after = (_inputs(writers, part, "SLICE", 3) for part in (head, tail))
    if not (before and after and item and item.signature[:1] == (1,)) or joined.options.Axis():
        return None
    (whole, origin, length), (same, start, rest) = before, after
    if whole is not same or not _is_all(origin, 0) or not _is_all(rest, -1):
        return None
    index, following = _first_entry(writers, length, -1), _first_entry(writers, start, 0)
    terms = _inputs(writers, following, "ADD", 2)
    if not (index and terms and terms[0] is index and _is_all(terms[1], 1)):
        return None
    # The update clamps its start, and so reads the -1 of each further axis as 0.
    return replace(joined, kind="DYNAMIC_UPDATE_SLICE", inputs=(whole, item, length))


def _inputs(writers: _Writers, x: Tensor | None, kind: str, count: int) -> Sequence[Tensor | None]:
    writer = writers.get(x)
    return writer.inputs if writer and (writer.kind, len(writer.inputs)) == (kind, count) else ()


def _is_all(x: Tensor | None, number: int) -> bool:
    return x is not None and x.data is not None and bool(np.all(x.data == number))


def _first_entry(writers: _Writers, vector: Tensor | None, others: int) -> Tensor | None:
    """The scalar that a vector starts with, if all else in it is `others`."""
    if parts := _inputs(writers, vector, "CONCATENATION", 2):
        vector = parts[0] if _is_all(parts[1], others) else None
    source = _inputs(writers, vector, "RESHAPE", 2) or _inputs(writers, vector, "EXPAND_DIMS", 2)
    return source[0] if source and source[0] and not source[0].shape else None
