"""The custom operator that ends the detectors of TensorFlow's Object Detection API."""

from __future__ import annotations

from dataclasses import dataclass, fields
from math import inf

from flatbuffers import flexbuffers

from rivloom.errors import Error
from rivloom.expr import Expr, cast, minimum, select, unary
from rivloom.expr.dtypes import F32, I32
from rivloom.frontends.axes import fixed, slice_axis
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.lookup import (
    component,
    filled,
    position_of,
    positions,
    put,
    stack,
    take,
    total_of,
    with_axis,
)
from rivloom.frontends.suppression import pick_boxes
from rivloom.frontends.tflite.builder import Builder, operator
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.ir import Value
from rivloom.quant.ops import real_value

_MOST_DETECTIONS = 1 << 16


@dataclass(frozen=True)
class _Settings:
    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: bool = False


@dataclass(frozen=True)
class _Found:
    """The box, class and score of each detection, best first. Only the first `count` are real."""

    boxes: Value
    classes: Value
    scores: Value
    count: Value


@operator("CUSTOM TFLite_Detection_PostProcess")
def post_process(
    builder: Builder, encodings: Tensor, predictions: Tensor, anchors: Tensor
) -> list[Value]:
    """Gives the boxes, classes, scores and number of the detections. Unused places hold zeros."""
    settings = _settings(builder.operation.custom_options)
    offsets, scores, priors = (_real(builder, x) for x in (encodings, predictions, anchors))
    count = priors.shape[0]
    background = fixed(scores.shape[-1], "the classes") - settings.num_classes
    fits = offsets.shape[:-1] == scores.shape[:-1] == (1, count) and priors.shape == (count, 4)
    if not fits or background not in (0, 1) or fixed(offsets.shape[-1], "a box") < 4:
        raise Error(f"{offsets.type} and {scores.type} do not fit the anchors {priors.type}")
    corners = _decoded(builder, component(builder, offsets, 0, 0), priors, settings)
    scores = slice_axis(
        builder, component(builder, scores, 0, 0), 1, settings.num_classes, background
    )
    search = _in_each_class if settings.use_regular_nms else _by_best_class
    found = search(builder, corners, scores, settings)
    is_real = builder.elementwise(
        lambda at, n: at < n, positions(builder, settings.max_detections), found.count
    )

    def result(x: Value) -> Value:
        mask = with_axis(builder, is_real, 1) if x.rank == 2 else is_real
        return with_axis(
            builder, builder.elementwise(lambda m, a: select(m, cast(a, F32), 0), mask, x), 0
        )

    boxes = take(builder, builder.transpose(corners, (1, 0)), found.boxes)
    total = builder.elementwise(lambda n: cast(n, F32), builder.reshape(found.count, [1]))
    return [*map(result, (boxes, found.classes, found.scores)), total]


def _settings(stored: bytes) -> _Settings:
    given = flexbuffers.GetRoot(stored).AsMap
    names = {key.AsKey for key in given.Keys} if len(given) <= len(stored) else set()
    readers = {"int": "AsInt", "float": "AsFloat", "bool": "AsBool"}
    present = (field for field in fields(_Settings) if field.name in names)
    settings = _Settings(**{f.name: getattr(given[f.name], readers[str(f.type)]) for f in present})
    if settings.max_classes_per_detection != 1:
        raise Error("more than one class for each detection is not supported")
    counts = settings.max_detections, settings.detections_per_class, settings.num_classes
    if not all(0 < count <= _MOST_DETECTIONS for count in counts):
        raise Error(f"its numbers of classes and detections must be from 1 to {_MOST_DETECTIONS:,}")
    return settings


def _real(builder: Builder, x: Tensor) -> Value:
    if not x.is_quantized:
        return builder.read(x)
    parameters = builder.scalar(x.scale, F32), builder.zero_point(x)
    return builder.elementwise(real_value, builder.read(x), *parameters)


def _decoded(builder: Builder, offsets: Value, anchors: Value, settings: _Settings) -> Value:
    """From rows of (y, x, height, width), the corners as `pick_boxes` takes them."""
    scales = (settings.y_scale, settings.h_scale), (settings.x_scale, settings.w_scale)

    def edge(axis: int, side: float) -> Value:
        def element(move: Expr, growth: Expr, centre: Expr, size: Expr) -> Expr:
            half = unary("exp", growth / scales[axis][1]) * size * side
            return move / scales[axis][0] * size + centre + half

        parts = (
            component(builder, x, 1, at) for x in (offsets, anchors) for at in (axis, axis + 2)
        )
        return builder.elementwise(element, *parts)

    return stack(builder, [edge(axis, side) for side in (-0.5, 0.5) for axis in (0, 1)], 0)


def _kept(
    builder: Builder, corners: Value, score: Value, settings: _Settings, most: int
) -> tuple[Value, Value]:
    alive = builder.elementwise(lambda a: a >= settings.nms_score_threshold, score)
    overlap, limit = builder.scalar(settings.nms_iou_threshold, F32), builder.scalar(most, I32)
    return pick_boxes(builder, corners, score, alive, overlap, limit, most)


def _by_best_class(builder: Builder, corners: Value, scores: Value, settings: _Settings) -> _Found:
    """Each box stands for its best class, and suppresses those of every class."""
    best = total_of(builder, "max", scores, [1])
    boxes, count = _kept(builder, corners, best, settings, settings.max_detections)
    classes = component(builder, position_of(builder, "max", take(builder, scores, boxes), 1), 1, 0)
    return _Found(boxes, classes, take(builder, best, boxes), count)


def _in_each_class(builder: Builder, corners: Value, scores: Value, settings: _Settings) -> _Found:
    """Boxes suppress only those of their own class, and the best of all that remain are taken."""
    most, classes = settings.max_detections, settings.num_classes
    each = min(settings.detections_per_class, most)
    by_class = builder.transpose(scores, (1, 0))
    loop = CountedLoop(builder, builder.scalar(classes, I32))
    shape = max(classes, -(-most // each)), each
    boxes = loop.carry(filled(builder, 0, I32, shape))
    ranks = loop.carry(filled(builder, -inf, F32, shape))
    body, total = loop.body, loop.carry(builder.scalar(0, I32))
    score = take(body, by_class, loop.round)
    picks, count = _kept(body, corners, score, settings, each)
    picked = body.elementwise(
        lambda a, at, n: select(at < n, a, -inf),
        take(body, score, picks),
        positions(body, each),
        count,
    )
    total = body.elementwise(lambda a, n: minimum(a + n, most), total, count)
    rows = put(body, boxes, loop.round, picks), put(body, ranks, loop.round, picked)
    _, boxes, ranks, total = loop.finish([*rows, total])
    boxes, ranks = (builder.reshape(x, [x.type.size]) for x in (boxes, ranks))
    order = slice_axis(builder, builder.apply(ops.Sort(0, descending=True), ranks), 0, most, 0)
    owners = builder.elementwise(lambda at: at / each, order)
    return _Found(take(builder, boxes, order), owners, take(builder, ranks, order), total)
