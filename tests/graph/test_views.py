"""Views, against NumPy's own ways of moving elements."""

import numpy as np
import pytest

from rivloom.expr import var
from rivloom.expr.dtypes import I64
from rivloom.graph import views
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.interpreter import interpret
from rivloom.graph.ir import ShapeError, TensorType

N = var("n", interval=(1, 8))


def random_factors(rng, size):
    shape = []
    for _ in range(rng.integers(4)):
        shape.append(int(rng.choice([d for d in range(1, size + 1) if size % d == 0])))
        size //= shape[-1]
    return [int(extent) for extent in rng.permutation([*shape, size])]


@pytest.mark.parametrize("seed", range(40))
def test_chains_of_views_move_elements_as_numpy_does(seed):
    rng, builder = np.random.default_rng(seed), GraphBuilder()
    expected = x = np.arange(120).reshape(random_factors(rng, 120))
    value = builder.input("x", TensorType(I64, x.shape))
    for _ in range(2):
        order = rng.permutation(expected.ndim).tolist()
        value, expected = builder.transpose(value, order), expected.transpose(order)
        shape = random_factors(rng, expected.size)
        value, expected = builder.reshape(value, shape), expected.reshape(shape)
        starts, steps = rng.integers(shape).tolist(), rng.choice([1, 2, -1], len(shape)).tolist()
        expected = expected[tuple(map(slice, starts, [None] * len(shape), steps))]
        value = builder.slice(value, expected.shape, starts, steps)
        expected = np.broadcast_to(expected, (2, *expected.shape))
        value = builder.broadcast(value, expected.shape)
    np.testing.assert_array_equal(interpret(builder.finish([value]), [x])[0], expected)


@pytest.mark.parametrize("n", [1, 2, 5, 8])
@pytest.mark.parametrize(
    "target",
    [lambda n: (6 * n,), lambda n: (n, 6), lambda n: (2, n, 1, 3), lambda n: (3, 2 * n)],
)
def test_a_symbolic_reshape_holds_at_every_size(target, n):
    builder, x = GraphBuilder(), np.arange(6 * n).reshape(2, n, 3)
    result = builder.reshape(builder.input("x", TensorType(I64, (2, N, 3))), target(N))
    (actual,) = interpret(builder.finish([result]), [x], {N: n})
    np.testing.assert_array_equal(actual, x.reshape(target(n)))


def test_strides_follow_the_storage_order():
    assert views.strides_of((2, 3, 4)) == (12, 4, 1)
    assert views.strides_of((2, 3, N), order=(0, 2, 1)) == (3 * N, 1, 3)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ShapeError, match="cannot reshape"):
        views.reshape((N, 3), (N, 4))
    with pytest.raises(ShapeError, match="not a permutation"):
        views.transpose((2, 3), (0, 0))
    with pytest.raises(ShapeError, match="cannot broadcast"):
        views.broadcast((2, 3), (1, 3))
    with pytest.raises(ShapeError, match="do not broadcast"):
        views.broadcast_shapes((N,), (4,))
