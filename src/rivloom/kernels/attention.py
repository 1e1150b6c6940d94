"""Attention without the whole matrix of scores.

    for each head
      for each block of queries        its scores stay in the cache
        scores, softmax, weighted sum of the values

Each stage is the kernel that its node would have had, on a window of the node's result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from rivloom.backend.selector import Selector
from rivloom.expr import (
    Dim,
    Expr,
    as_dim,
    ceildiv,
    greatest,
    loads_in,
    minimum,
    product,
    replace_loads,
    transform,
)
from rivloom.expr.dtypes import F32
from rivloom.graph import ops
from rivloom.graph.builder import softmax_of
from rivloom.graph.fused import Formula, Fused, anchor_result
from rivloom.graph.ir import Node, Value, axes_of
from rivloom.graph.views import unflatten
from rivloom.kernels.caches import balanced, spread_pitch
from rivloom.kernels.choices import Menu
from rivloom.kernels.estimate import Estimate
from rivloom.kernels.gemm import emit_gemm
from rivloom.kernels.general import emit_primitive
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.rowwise import emit_rowwise
from rivloom.loops.ir import Buffer

_CACHE_SHARE = 1 / 3
"""Of the last cache, for the scores. The keys and the values need room as well."""
_FEWEST_ROWS = 24
"""Each block of queries reads all the keys and values, so it should not be too small."""

_Reader = Callable[[Expr], Expr]


def attention_kernel(problem: Problem, selector: Selector) -> Solution | None:
    anchor = problem.op.anchor
    if not isinstance(anchor, ops.Composite) or anchor.name != "attention":
        return None
    builder, body = KernelBuilder(problem, selector), anchor.body
    *heads, queries, _ = problem.output.type.shape
    size = _block_size(builder, queries, body.nodes[0].output)
    readers = {
        value: _operand_reader(f) for value, f in zip(body.inputs, problem.op.operands, strict=True)
    }
    with (
        builder.loop("head", product(heads)) as head,
        builder.loop("queries", ceildiv(queries, size)) as block,
    ):
        if isinstance(queries, int):  # the last block overlaps, so that all have the same code
            window = _Window(head, minimum(block * size, queries - size), size)
        else:
            window = _Window(head, block * size, as_dim(minimum(queries - block * size, size)))
        for node in body.nodes:
            if node.output in body.outputs:
                output = window.rows_of(builder.output)
            else:
                output = _scores(builder, node.output, size, window.rows)
                readers[node.output] = window.reader_of(output)
            with builder.stage(_in_window(node, window, readers), output):
                schedule = emit_gemm(builder) or emit_rowwise(builder) or emit_primitive(builder)
    return Solution("attention", f"{size} queries at a time, {schedule}", (builder.kernel(),))


class _Queries(NamedTuple):
    block: int


def _block_size(builder: KernelBuilder, queries: Dim, scores: Value) -> int:
    caches = builder.caches()
    room = int(caches[-1].size * _CACHE_SHARE) if caches else 0
    count, row = greatest(queries), greatest(scores.shape[-1]) * scores.dtype.bits // 8
    default = _Queries(balanced(count, max(room // row, _FEWEST_ROWS)))
    sizes = {balanced(count, _FEWEST_ROWS << power) for power in range(5)}
    options = [_Queries(size) for size in sorted(sizes) if size * row <= builder.scratch_limit]
    menu = Menu("queries", default, lambda: options, lambda _: Estimate(), branches=True)
    return builder.decide(menu).block


def _scores(builder: KernelBuilder, value: Value, most_rows: int, rows: Dim) -> Formula:
    """Stages work in place."""
    pitch = spread_pitch(builder, greatest(keys := value.shape[-1]), value.dtype)
    buffer = builder.scratch(f"scores_{value.dtype}", value.dtype, most_rows * pitch)
    row, key = axes_of((rows, keys))
    return Formula((rows, keys), buffer[row * pitch + key])


def _operand_reader(operand: Formula) -> _Reader:
    return lambda found: operand.at(found.args)


@dataclass(frozen=True)
class _Window:
    """Some rows of one matrix, counting the matrices of a tensor in order."""

    matrix: Expr
    first: Expr
    rows: Dim

    def rows_of(self, formula: Formula) -> Formula:
        return self._part(formula, self.first, self.rows)

    def matrix_of(self, formula: Formula) -> Formula:
        return self._part(formula, 0, formula.shape[-2])

    def _part(self, formula: Formula, first: Dim, rows: Dim) -> Formula:
        row, column = axes_of(shape := (rows, formula.shape[-1]))
        index = *unflatten(self.matrix, formula.shape[:-2]), first + row, column
        return Formula(shape, formula.at(index))

    def reader_of(self, part: Formula) -> _Reader:
        """Turns a load from a whole tensor into one from this part of it."""
        return lambda found: part.at((found.args[-2] - self.first, found.args[-1]))


def _in_window(node: Node, window: _Window, readers: Mapping[Value, _Reader]) -> Fused:
    """The node's work on two axes, reading the kernel's inputs and the scores."""
    op = node.op
    assert isinstance(op, Fused)

    def reading(part: Formula) -> Formula:
        element = replace_loads(part.element, lambda x: readers[node.inputs[x.value]](x))
        return replace(part, element=transform(element, _by_reciprocal))

    parts = [window.rows_of(operand) for operand in op.operands[:1]]
    parts += [window.matrix_of(operand) for operand in op.operands[1:]]
    anchor = op.anchor
    if isinstance(anchor, ops.Composite):
        anchor = softmax_of(parts[0].type, axis=1)
    return Fused(anchor, tuple(map(reading, parts)), reading(window.rows_of(op.epilogue)))


def _by_reciprocal(part: Expr) -> Expr | None:
    """Scores are often divided by the root of the heads' size, and a division is slow.

    A sum has been rounded many times already. Other quotients, as in a mask, may need to be exact.
    """
    if part.op != "div" or part.dtype is not F32 or part.args[1].op != "const":
        return None
    dividend, divisor = part.args[0], part.args[1].value
    has_scores = any(isinstance(found.value, Buffer) for found in loads_in(dividend))
    is_rounded = has_scores or anchor_result(F32) in dividend.variables
    return dividend * (1 / divisor) if is_rounded and 2.0**-64 < abs(divisor) < 2.0**64 else None
