"""Non-maximum suppression of the boxes of one class."""

from __future__ import annotations

from math import inf

from rivloom.expr import Expr, cast, equal, maximum, minimum, select
from rivloom.expr.dtypes import I32
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.lookup import component, filled, first_true, positions, put, take, total_of
from rivloom.frontends.symbolic import SymbolicBuilder
from rivloom.graph.ir import Value


def pick_boxes(
    builder: SymbolicBuilder,
    corners: Value,
    score: Value,
    alive: Value,
    overlap: Value,
    limit: Value,
    most: int,
) -> tuple[Value, Value]:
    """The boxes that one class keeps, best first, and their number.

    `corners` is shaped (4, boxes): the least of each coordinate, and then the greatest.
    """

    def any_of(within: SymbolicBuilder, mask: Value) -> Value:
        count = total_of(within, "add", within.elementwise(lambda m: cast(m, I32), mask), [0])
        return within.elementwise(lambda n: n > 0, count)

    loop = CountedLoop(builder, limit, any_of(builder, alive))
    body, alive, picks = loop.body, loop.carry(alive), loop.carry(filled(builder, 0, I32, [most]))
    best = body.reduce("max", body.elementwise(lambda m, a: select(m, a, -inf), alive, score), [0])
    is_best = body.elementwise(lambda m, a, b: m & equal(a, b), alive, score, best)
    pick = first_true(body, is_best, 0)
    shares = _overlaps(body, corners, take(body, corners, pick, axis=1))
    places = positions(body, score.shape[0])
    alive = body.elementwise(_survives, alive, shares, overlap, places, pick)
    picks = put(body, picks, loop.round, body.reshape(pick, ()))
    found, _, picks = loop.finish([alive, picks], any_of(body, alive))
    return picks, found


def _survives(alive: Expr, share: Expr, threshold: Expr, place: Expr, taken: Expr) -> Expr:
    return alive & ~(share > threshold) & ~equal(place, taken)


def _overlaps(builder: SymbolicBuilder, boxes: Value, box: Value) -> Value:
    """The intersection over the union, of each of `boxes` with `box`."""
    ours, theirs = ([component(builder, x, 0, at) for at in range(4)] for x in (boxes, box))
    height, width = (
        builder.elementwise(
            lambda a, b, c, d: maximum(minimum(b, d) - maximum(a, c), 0),
            *ours[at::2],
            *theirs[at::2],
        )
        for at in (0, 1)
    )
    areas = (builder.elementwise(lambda a, b, c, d: (c - a) * (d - b), *x) for x in (ours, theirs))
    shared = builder.elementwise(lambda h, w: h * w, height, width)
    return builder.elementwise(lambda s, a, b: select(s > 0, s / (a + b - s), 0), shared, *areas)
