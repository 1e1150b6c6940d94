"""Proofs about indices, against enumeration."""

import random

import numpy as np
import pytest

from rivloom.expr import cast, equal, maximum, minimum, select, var
from rivloom.expr.bounds import Knowledge
from rivloom.expr.dtypes import I32, INDEX, U32
from rivloom.expr.evaluate import evaluate

N = var("n", interval=(1, 9))
ROW, TAP = var("row", interval=(-4, 11)), var("tap", interval=(-4, 11))
GRID = dict(zip((N, ROW, TAP), np.mgrid[1:10, -4:12, -4:12], strict=True))


def random_index(rng, pool, depth):
    if depth == 0:
        return rng.choice(pool) * rng.choice([1, 1, 1, -1, 2, 3]) + rng.randint(-3, 3)
    a, b = (random_index(rng, pool, rng.randrange(depth)) for _ in range(2))
    divisor = rng.choice([2, 3, 4, N])
    quotients = [a // divisor, a % divisor]
    return rng.choice(
        [*quotients, a + b, a - b, a * b, minimum(a, b), maximum(a, b), select(a < b, b, N)]
    )


def random_knowledge(rng):
    """Two nested loops and a condition, and the points of the grid that satisfy them."""
    known, holds = Knowledge(), np.ones(GRID[N].shape, bool)
    for variable, outer in ((ROW, [N]), (TAP, [N, ROW])):
        low, high = (random_index(rng, outer, rng.randrange(2)) for _ in range(2))
        known = known.within(variable, low, high)
        holds &= evaluate((low <= variable) & (variable <= high), GRID)
    a, b, c = (random_index(rng, [N, ROW, TAP], rng.randrange(2)) for _ in range(3))
    condition = rng.choice([a < b, ~(a < b), equal(a, b), (a <= b) & (b < c), ~((a < b) | (c < a))])
    return known.given(condition), holds & evaluate(condition, GRID)


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_proved_that_enumeration_refutes(seed):
    rng, tight = random.Random(seed), 0
    for _ in range(150):
        known, holds = random_knowledge(rng)
        for _ in range(4 * holds.any()):
            index = random_index(rng, [N, ROW, TAP], rng.randrange(4))
            values = np.broadcast_to(evaluate(index, GRID), holds.shape)[holds]
            low, high = int(values.min()), int(values.max())
            assert not known.proves(low + 1, index), (known, index)
            assert not known.proves(index, high - 1), (known, index)
            tight += high < index.interval[1] and known.proves(index, high)
    assert tight > 20, "a prover that never says yes is sound too"


def test_the_accesses_of_tiled_and_padded_loops_are_proved():
    tile, lane = var("tile", interval=(0, 8)), var("lane", interval=(0, 3))
    tiled = Knowledge().within(tile, 0, N // 4 - 1).within(lane, 0, 3)
    assert tiled.proves(4 * tile + lane, N - 1)
    assert not tiled.proves(4 * tile + lane, N - 2)
    padded = Knowledge().within(ROW, 0, N - 1)
    padded = padded.within(TAP, maximum(0, 1 - ROW), minimum(2, N - ROW))
    assert padded.proves(0, ROW + TAP - 1)
    assert padded.proves((ROW + TAP - 1) * N + N - 1, N * N - 1)


@pytest.mark.parametrize("pitch", [1, 130, var("pitch", interval=(1, 50))])
def test_tiles_of_a_strided_axis_are_proved_to_end_with_it(pitch):
    outputs, tile = (var("n", interval=(5, 99)) + 1) // 2, var("tile", interval=(0, 99))
    known = Knowledge().within(tile, 0, outputs // 3 - 1)
    assert known.proves((3 * tile + 3) * pitch, outputs * pitch)
    assert not known.proves((3 * tile + 3) * pitch, outputs * pitch - 1)


@pytest.mark.parametrize("pitch", [5000, var("pitch", interval=(1, 50))])
def test_a_row_counted_through_a_ranged_batch_is_proved_to_lie_in_an_image(pitch):
    tile, row = var("tile", interval=(0, 999)), var("row", interval=(0, 5))
    known = Knowledge().within(tile, 0, 308 * N // 6 - 1).within(row, 0, 5)
    image = (6 * tile + row) // 308
    assert known.proves((image + 1) * pitch, N * pitch)
    assert not known.proves((image + 1) * pitch, N * pitch - 1)


def test_a_stride_is_proved_positive_where_its_interval_is_not():
    lines, width = var("lines", interval=(1, 14)), var("width", interval=(17, 29))
    plane, channel = lines * (width - 2), var("channel", interval=(0, 99))
    known = Knowledge().within(channel, 0, 31)
    assert known.proves(0, channel * plane) and known.proves(channel * plane, 31 * plane)
    assert not known.proves(channel * plane, 31 * plane - 1)


def test_a_range_check_on_a_signed_integer_bounds_its_index():
    signed, unsigned = var("given", I32), var("given", U32)
    known = Knowledge().given(~((signed < 1) | (signed > 9)))
    assert known.proves(1, cast(signed, INDEX)) and known.proves(cast(signed, INDEX), 9)
    assert not known.proves(cast(signed, INDEX), 8)
    assert not Knowledge().given(unsigned - 1 < 9).proves(cast(unsigned, INDEX), 8)
