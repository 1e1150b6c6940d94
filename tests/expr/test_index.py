"""Index simplification keeps values, and intervals hold them, over seeded random expressions."""

import operator
import random

import numpy as np
import pytest

from rivloom.expr import const, linear_in, maximum, minimum, select, substitute, var
from rivloom.expr.evaluate import evaluate

I, J, K, N = VARIABLES = (  # noqa: E741
    var("i", interval=(0, 11)),
    var("j", interval=(0, 3)),
    var("k", interval=(-3, 4)),
    var("n", interval=(1, 5)),
)
_RANGES = (np.arange(v.interval[0], v.interval[1] + 1) for v in VARIABLES)
GRID = dict(zip(VARIABLES, np.meshgrid(*_RANGES), strict=True))
COMBINATIONS = [(op, op) for op in (operator.add, operator.add, operator.sub, operator.mul)]
COMBINATIONS += [(minimum, np.minimum), (maximum, np.maximum)]


def random_index(rng, depth, grid=GRID):
    """An expression, and its values over the grid by NumPy's arithmetic alone."""
    if depth == 0:
        variable, scale = rng.choice(VARIABLES), rng.choice([0, 1, 1, 1, 2, 4, 6, -1])
        offset = rng.choice([0, 0, 1, -2, 5])
        return variable * scale + offset, grid[variable] * scale + offset
    a, a_values = random_index(rng, depth - 1, grid)
    b, b_values = random_index(rng, rng.randrange(depth), grid)
    divisors = [(const(c), c) for c in (1, 2, 3, 4, 8, 12)]
    divisors += [(N * s + o, grid[N] * s + o) for s, o in ((1, 0), (2, 0), (1, 1))]
    d, d_values = rng.choice(divisors)
    match rng.randrange(7):
        case 0:
            return a // d, a_values // d_values
        case 1:
            return a % d, a_values % d_values
        case 2:
            return a // d * d + b + a % d, a_values + b_values
        case 3:
            compare = rng.choice([operator.lt, operator.le, operator.gt, operator.ge])
            chosen = np.where(compare(a_values, b_values), a_values, d_values)
            return select(compare(a, b), a, d), chosen
    ours, theirs = rng.choice(COMBINATIONS)
    return ours(a, b), theirs(a_values, b_values)


def samples(seed, grid=GRID):
    rng = random.Random(seed)
    return [random_index(rng, rng.randint(1, 4), grid) for _ in range(60)]


@pytest.mark.parametrize("seed", range(10))
def test_simplified_indices_keep_their_values_within_their_intervals(seed):
    for index, values in samples(seed):
        assert (evaluate(index, GRID) == values).all(), index
        assert index.interval[0] <= values.min() <= values.max() <= index.interval[1], index


@pytest.mark.parametrize("seed", range(5))
def test_substitution_is_simultaneous_and_keeps_values(seed):
    replacements = {I: J * 3 + 2, J: I % 4, N: 4}
    moved = GRID | {I: GRID[J] * 3 + 2, J: GRID[I] % 4, N: np.full_like(GRID[N], 4)}
    for index, values in samples(seed, moved):
        assert (evaluate(substitute(index, replacements), GRID) == values).all(), index


def test_a_linear_form_adds_up_to_the_index():
    forms = [(linear_in(index, I), values) for index, values in samples(0)]
    for (stride, rest), values in (pair for pair in forms if pair[0]):
        assert I not in stride.variables | rest.variables
        assert (evaluate(stride, GRID) * GRID[I] + evaluate(rest, GRID) == values).all()
    assert linear_in(I * N + J, I) == (N, J)
    assert linear_in(I // 2, I) is linear_in(I * I, I) is None


def test_equal_polynomials_are_one_node():
    assert (I + J) * (I - J) is I * I - J * J
    assert (I * 4 + J) // 4 is I
    assert (I * 4 + J) % 4 is J
    assert I // N * N + I % N is I
    assert I // 2 // 3 is I // 6
    assert minimum(J, I + 3) is J
