"""The interpreter, against plain loops and values worked out by hand."""

import numpy as np
import pytest

from rivloom.errors import Error
from rivloom.expr import cast, load, var
from rivloom.expr.dtypes import BF16, F32, I32, from_numpy
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.fused import Formula, Fused, anchor_result
from rivloom.graph.interpreter import FOLD_LIMIT, compact, interpret
from rivloom.graph.ir import TensorType, axes_of


def run(op, *arrays):
    builder = GraphBuilder()
    inputs = [builder.input("", TensorType(from_numpy(a.dtype), a.shape)) for a in arrays]
    (result,) = interpret(builder.finish(builder.add(op, *inputs)), arrays)
    return result


def test_a_grouped_convolution_accumulates_in_its_own_type():
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-128, 128, shape, np.int8) for shape in [(2, 4, 9), (6, 2, 3)])
    expected = np.zeros((2, 6, 4), np.int32)
    for image, output, position, channel, tap in np.ndindex(2, 6, 4, 2, 3):
        if 0 <= (at := position * 2 + tap * 2 - 1) < 9:
            element = int(x[image, output // 3 * 2 + channel, at])
            expected[image, output, position] += element * int(weights[output, channel, tap])
    actual = run(ops.Conv((ops.Window(3, 2, 2, 1, 2),), 2, I32), x, weights)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_products_of_bf16_stay_bf16():
    ones = np.ones((1, 2, 2), BF16.numpy)
    assert run(ops.MatMul(BF16), ones, ones).dtype == BF16.numpy
    assert run(ops.Conv((ops.Window(2),), 1, BF16), ones, ones).dtype == BF16.numpy


def test_pooling_leaves_the_padding_out():
    x, windows = np.float32([[[-3, -1, -2]]]), (ops.Window(2, before=1, after=1),)
    assert run(ops.Pool("max", windows), x).tolist() == [[[-3, -1, -1, -2]]]
    assert run(ops.Pool("add", windows), x).tolist() == [[[-3, -4, -3, -2]]]


def test_reducing_nothing_gives_the_identity():
    empty = np.zeros((1, 0), np.float32)
    results = [run(ops.Reduce(op, (1,)), empty).item() for op in ("add", "mul", "max")]
    assert results == [0, 1, -np.inf]


def test_gather_counts_from_the_end_and_checks_its_range():
    x = np.float32([10, 20, 30])
    assert run(ops.Gather(0), x, np.int64([-3, 2])).tolist() == [10, 30]
    with pytest.raises(Error, match="outside an axis"):
        run(ops.Gather(0), x, np.int64([3]))


def test_a_fused_node_runs_operands_anchor_and_epilogue():
    row, column = axes_of((2, 2))
    plain = Formula((2, 2), load(0, F32, row, column))
    transposed = Formula((2, 2), load(0, F32, column, row))
    epilogue = Formula((2, 2), anchor_result(F32) + load(1, F32, column))
    op = Fused(ops.MatMul(F32), (plain, transposed), epilogue)
    result = run(op, np.float32([[1, 2], [3, 4]]), np.float32([100, 200]))
    assert result.tolist() == [[105, 211], [111, 225]]


def test_a_broadcast_constant_folds_without_growing():
    builder = GraphBuilder()
    wide = builder.broadcast(constant(np.float32([1, 2])), (1000, 2))
    assert compact(builder.elementwise(lambda a: a * 2, wide).data).tolist() == [[2, 4]]


def test_what_is_huge_or_symbolic_is_left_to_run_time():
    builder, n = GraphBuilder(), var("n", interval=(1, 4))
    assert builder.generate(lambda at: cast(at, F32), [FOLD_LIMIT + 1]).data is None
    shifted = builder.generate(lambda at: cast(at + n, I32), [2])
    assert shifted.data is None
    graph = builder.finish([shifted])
    assert interpret(graph.with_nodes(graph.nodes[1:]), [], {n: 3})[0].tolist() == [3, 4]
