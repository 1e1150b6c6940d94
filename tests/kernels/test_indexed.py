"""Scatter, scan and sort, as machine code and in the interpreter, against plain Python."""

from itertools import accumulate

import numpy as np
import pytest

from rivloom.errors import CheckError
from rivloom.expr.dtypes import from_numpy
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.interpreter import interpret
from rivloom.graph.ir import TensorType
from support.compiling import program_of
from support.onnx_models import weights

TARGETS = ["spacemit-k1", "mcu-scalar"]


def assert_gives(expected, build, *arrays, target="spacemit-k1"):
    builder = GraphBuilder()
    feeds = {f"x{at}": array for at, array in enumerate(arrays)}
    inputs = [builder.input(n, TensorType(from_numpy(a.dtype), a.shape)) for n, a in feeds.items()]
    graph = builder.finish([build(builder, *inputs)])
    program = program_of(graph, target)
    np.testing.assert_array_equal(program.run(feeds).outputs["y0"], expected)
    np.testing.assert_array_equal(interpret(graph, arrays)[0], expected)
    return program


def applying(op):
    return lambda builder, *inputs: builder.apply(op, *inputs)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("combine", [None, "add", "max"])
def test_a_scatter_applies_its_updates_in_order(combine, target):
    data, indices, updates = weights(5, 9), np.int64([4, -5, 4, 2]), weights(4, 9)
    expected = data.copy()
    for index, row in zip(indices, updates, strict=True):
        old = expected[index]
        expected[index] = {None: row, "add": old + row, "max": np.maximum(old, row)}[combine]
    assert_gives(expected, applying(ops.Scatter(combine)), data, indices, updates, target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("index", [5, -6, 2**32])
def test_a_scatter_out_of_range_gives_an_error_code(index, target):
    arrays = weights(5), np.int64([index]), weights(1)
    with pytest.raises(CheckError, match="MODEL_ERR_INDEX"):
        assert_gives(None, applying(ops.Scatter()), *arrays, target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_table_with_an_entry_for_every_byte_needs_no_check(dtype, target):
    table, indices = np.arange(256, dtype=np.uint8) * 7, np.arange(300).astype(dtype)
    program = assert_gives(table[indices], applying(ops.Gather(0)), table, indices, target=target)
    assert not {"blt", "bge", "slt", "slti"} & set(program.report["mnemonics"])


@pytest.mark.parametrize("index", [np.int8(127), np.uint8(255)])
def test_a_table_that_one_byte_overshoots_is_checked(index):
    with pytest.raises(CheckError, match="MODEL_ERR_INDEX"):
        assert_gives(None, applying(ops.Gather(0)), weights(int(index)), np.array([index]))


def test_a_scatter_into_a_fresh_tensor_copies_nothing():
    def build(builder, x, indices, updates):
        return builder.apply(ops.Scatter(), builder.elementwise(lambda a: -a, x), indices, updates)

    program = assert_gives(
        [-1, 7, -3], build, np.float32([1, 2, 3]), np.int32([1]), np.float32([7])
    )
    assert program.report["arena_bytes"] == 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_scan_is_exact_in_64_bits(axis, target):
    x = np.random.default_rng(0).integers(-(2**50), 2**50, (3, 1, 21))
    expected = np.stack(list(accumulate(np.moveaxis(x, axis, 0))), axis)
    assert_gives(expected, applying(ops.Scan("add", axis)), x, target=target)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("size", [1, 2, 7, 16, 37])
def test_a_sort_is_stable_and_puts_nan_above_all(size, descending):
    x = np.round(weights(size, 3) * 2)
    x[size // 2, 1] = np.nan
    keys = np.where(np.isnan(x), np.inf, x) * (-1 if descending else 1)
    expected = np.array([sorted(range(size), key=column.__getitem__) for column in keys.T]).T
    assert_gives(expected, applying(ops.Sort(0, descending)), x)


@pytest.mark.parametrize(("count", "total"), [(0, 0), (3, 3), (70, 1225), (-4, 0)])
def test_a_measured_dimension_decides_how_much_later_nodes_see(count, total):
    def build(builder, x, given):
        return builder.reduce("add", builder.truncate(x, 0, given, "kept"), [0])

    assert_gives([total], build, np.arange(50, dtype=np.float32), np.array(count, np.int32))
