"""The operators of object detectors: pooling over regions, and suppression of overlapping boxes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Literal, NamedTuple

from rivloom.errors import Error
from rivloom.expr import Dim, Expr, binary, cast, equal, greatest, maximum, minimum, select, unary
from rivloom.expr.dtypes import F32, I32, I64
from rivloom.frontends.axes import along, one_each
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.lookup import (
    component,
    filled,
    move_axis,
    number,
    positions,
    put,
    rows_of,
    size_of,
    stack,
    take,
    take_at,
    total_of,
    with_axis,
)
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.interpolation import (
    Taps,
    ceiling_index,
    clamped,
    floor_index,
    taps_at,
    weighted_neighbours,
)
from rivloom.frontends.onnx.operators.arithmetic import convert, widened
from rivloom.frontends.onnx.registry import Ints, operator
from rivloom.frontends.suppression import pick_boxes
from rivloom.graph.ir import Value


class _Span(NamedTuple):
    """The bins of every region along one axis. Each part broadcasts to (regions, rows, columns)."""

    start: Value
    step: Value
    samples: Value


@operator("RoiAlign")
def roi_align(
    builder: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["", "half_pixel", "output_half_pixel"] = "",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Each round of a loop takes one more sample in every bin that needs one."""
    if x.rank != 4 or batch_indices.rank != 1 or rois.shape != (*batch_indices.shape, 4):
        raise Error(f"{rois.type} and {batch_indices.type} are not regions of {x.type}")
    aligned = builder.opsets[""] >= 16 and coordinate_transformation_mode != "output_half_pixel"
    shift, bins = 0.5 if aligned else 0, (output_height, output_width)
    corners = builder.elementwise(lambda a: a * spatial_scale - shift, widened(builder, rois))
    spans = [_aligned_span(builder, corners, a, bins[a], aligned, sampling_ratio) for a in (0, 1)]
    images = move_axis(builder, widened(builder, x), 1, 3)
    image = along(builder, take(builder, positions(builder, x.shape[0]), batch_indices), 0, 3)

    loop, sample, needed = _over_samples(builder, spans)
    body, (combine, start) = loop.body, ("add", 0) if mode == "avg" else ("max", -inf)
    pooled = loop.carry(filled(builder, start, images.dtype, (rois.shape[0], *bins, x.shape[1])))
    axes = [_aligned_taps(body, spans[a], sample[a], x.shape[2 + a]) for a in (0, 1)]
    found = total_of(body, combine, weighted_neighbours(body, images, image, axes), [0])
    merged = body.elementwise(
        lambda m, a, b: select(m, binary(combine, a, b), a), needed, pooled, found
    )
    y = _per_sample(builder, loop.finish([merged])[1], spans, average=mode == "avg")
    return convert(builder, move_axis(builder, y, 3, 1), x.dtype)


def _sides(builder: Builder, corners: Value, axis: int) -> list[Value]:
    """Where regions, given as (x1, y1, x2, y2), start and end along the rows or the columns."""
    return [along(builder, component(builder, corners, 1, at - axis), 0, 3) for at in (1, 3)]


def _aligned_span(
    builder: Builder, corners: Value, axis: int, bins: int, aligned: bool, ratio: int
) -> _Span:
    low, high = _sides(builder, corners, axis)
    size = builder.elementwise(
        lambda a, b: (b - a if aligned else maximum(b - a, 1)) / bins, low, high
    )
    at = positions(builder, bins, 1 + axis, 3)
    start = builder.elementwise(lambda a, n, i: a + cast(i, a.dtype) * n, low, size, at)
    samples = builder.elementwise(lambda n: number(ratio) if ratio > 0 else ceiling_index(n), size)
    step = builder.elementwise(lambda n, m: n / cast(maximum(m, 1), n.dtype), size, samples)
    return _Span(start, step, samples)


def _aligned_taps(builder: Builder, span: _Span, sample: Value, extent: Dim) -> Taps:
    """A sample within a pixel of the image moves onto it, and one further out is zero."""
    at = builder.elementwise(lambda a, d, i: a + (cast(i, a.dtype) + 0.5) * d, *span[:2], sample)
    size = cast(number(extent), at.dtype)
    taps = taps_at(
        builder, builder.elementwise(lambda a: clamped(a, size), at), extent, "linear", clamped
    )
    weights = builder.elementwise(
        lambda w, a: select((a < -1) | (a > size), 0, w), taps.weights, at
    )
    return Taps(taps.indices, weights)


def _over_samples(
    builder: Builder, spans: Sequence[_Span]
) -> tuple[CountedLoop[Builder], list[Value], Value]:
    """A loop over the samples of the fullest bin. Gives the round's sample along each axis too,
    and which bins have that sample."""
    rows, columns = (total_of(builder, "max", span.samples, range(3)) for span in spans)
    count = builder.elementwise(lambda a, b: maximum(a, 0) * maximum(b, 0), rows, columns)
    loop = CountedLoop(builder, count)
    sample = _quotient_and_remainder(loop.body, loop.round, columns)
    needed = loop.body.elementwise(
        lambda i, j, m, n: (i < m) & (j < n), *sample, *(span.samples for span in spans)
    )
    return loop, sample, with_axis(loop.body, needed, 3)


def _quotient_and_remainder(builder: Builder, a: Value, b: Value) -> list[Value]:
    return [
        builder.elementwise(lambda m, n, op=op: binary(op, m, n), a, b) for op in ("div", "rem")
    ]


def _per_sample(builder: Builder, pooled: Value, spans: Sequence[_Span], *, average: bool) -> Value:
    """A bin without samples is zero."""

    def finished(a: Expr, rows: Expr, columns: Expr) -> Expr:
        value = a / cast(rows * columns, a.dtype) if average else a
        return select((rows > 0) & (columns > 0), value, 0)

    return builder.elementwise(finished, pooled, *(with_axis(builder, s.samples, 3) for s in spans))


@operator("MaxRoiPool")
def max_roi_pool(
    builder: Builder, x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Value:
    if x.rank != 4 or rois.shape[1:] != (5,):
        raise Error(f"{rois.type} are not regions of {x.type}")

    def pixel(corner: Expr) -> Expr:
        """Halves round away from zero."""
        whole = floor_index(unary("abs", corner * spatial_scale) + 0.5)
        return select(corner * spatial_scale < 0, -whole, whole)

    bins, rois = one_each("pooled_shape", pooled_shape, 2), widened(builder, rois)
    corners = builder.elementwise(pixel, builder.slice(rois, (rois.shape[0], 4), (0, 1), (1, 1)))
    spans = [_pixel_span(builder, corners, a, bins[a], x.shape[2 + a]) for a in (0, 1)]
    images = move_axis(builder, widened(builder, x), 1, 3)
    image = along(builder, convert(builder, component(builder, rois, 1, 0), I32), 0, 3)

    loop, sample, needed = _over_samples(builder, spans)
    body = loop.body
    pooled = loop.carry(filled(builder, -inf, images.dtype, (rois.shape[0], *bins, x.shape[1])))
    subscripts = [
        body.elementwise(lambda a, i, n=extent: clamped(a + i, number(n)), span.start, at)
        for span, at, extent in zip(spans, sample, x.shape[2:], strict=True)
    ]
    found = take_at(body, images, [image, *subscripts])
    merged = body.elementwise(lambda m, a, b: select(m, maximum(a, b), a), needed, pooled, found)
    y = _per_sample(builder, loop.finish([merged])[1], spans, average=False)
    return convert(builder, move_axis(builder, y, 3, 1), x.dtype)


def _pixel_span(builder: Builder, corners: Value, axis: int, bins: int, extent: Dim) -> _Span:
    """A bin holds every pixel that it touches."""

    def boundary(low: Expr, high: Expr, at: Expr, after: int) -> Expr:
        size = cast(maximum(high - low + 1, 1), F32) / bins
        offset = (ceiling_index if after else floor_index)(cast(at + after, F32) * size)
        return minimum(maximum(low + offset, 0), number(extent))

    operands = (*_sides(builder, corners, axis), positions(builder, bins, 1 + axis, 3))
    start = builder.elementwise(partial(boundary, after=0), *operands)
    end = builder.elementwise(partial(boundary, after=1), *operands)
    return _Span(start, builder.scalar(1, I32), builder.elementwise(lambda a, b: b - a, start, end))


@operator("NonMaxSuppression")
def non_max_suppression(
    builder: Builder,
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """A loop over the classes of each image, around one that picks the best box that is left."""
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise Error(f"{scores.type} are not scores of the boxes {boxes.type}")
    images, classes, count = scores.shape
    wanted = _option(builder, max_output_boxes_per_class) or builder.scalar(0, I64)
    most = (
        greatest(count) if wanted.data is None else min(max(int(wanted.data), 0), greatest(count))
    )
    if not most or not greatest(images * classes):
        return filled(builder, 0, I64, (0, 3))
    limit = builder.elementwise(lambda n: cast(minimum(maximum(n, 0), most), I32), wanted)
    overlap = _option(builder, iou_threshold) or builder.scalar(0, F32)
    if (floor := _option(builder, score_threshold)) is not None:
        eligible = builder.elementwise(lambda score, least: score > least, scores, floor)
    else:
        eligible = builder.elementwise(lambda score: equal(score, score), scores)
    corners = _ordered_corners(builder, boxes, bool(center_point_box))

    loop = CountedLoop(builder, size_of(builder, images * classes))
    chosen = loop.carry(filled(builder, 0, I32, (images * classes * most, 3)))
    body, total = loop.body, loop.carry(builder.scalar(0, I32))
    owner = _quotient_and_remainder(body, loop.round, size_of(body, classes))
    score, alive = (take(body, rows_of(body, each, 2), loop.round) for each in (scores, eligible))
    picks, found = pick_boxes(
        body, take(body, corners, owner[0]), score, alive, overlap, limit, most
    )

    copy = CountedLoop(body, found)
    inner, rows = copy.body, copy.carry(chosen)
    place = inner.elementwise(lambda a, b: a + b, total, copy.round)
    row = stack(inner, [*owner, take(inner, picks, copy.round)], 0)
    chosen = copy.finish([put(inner, rows, place, row)])[1]
    _, chosen, total = loop.finish([chosen, body.elementwise(lambda a, b: a + b, total, found)])
    return convert(builder, builder.keep_first(chosen, total), I64)


def _option(builder: Builder, value: Value | None) -> Value | None:
    return None if value is None or value.type.size == 0 else builder.reshape(value, ())


def _ordered_corners(builder: Builder, boxes: Value, centred: bool) -> Value:
    """Shaped (images, 4, boxes): the least of each coordinate, and then the greatest."""
    parts = [component(builder, boxes, 2, at) for at in range(4)]
    ends = (lambda a, b: a - b * 0.5, lambda a, b: a + b * 0.5) if centred else (minimum, maximum)
    return stack(
        builder, [builder.elementwise(end, *parts[a::2]) for end in ends for a in (0, 1)], 1
    )
