"""The most multiply-accumulates a cycle that a layer could do, by the kind of its products."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from rivloom.backend.selector import Selector
from rivloom.compiled import CORE
from rivloom.expr import DType, Expr, cast, fma, var, vector_var
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import F32, I16, I32, U8, integer
from rivloom.graph import ops
from rivloom.graph.fused import Fused
from rivloom.targets.peak import array_macs, peak_macs

_GROUP_SIZES = 1, 2, 4, 8
_Way = tuple[Expr, int, int]
"""A step of a sum, its lanes or 0 for scalars, and how many products it adds."""


def peak_of_layer(op: Fused, engine: str, selector: Selector) -> float | None:
    """None if it has no products, or the target no instruction that multiplies their type."""
    if op.macs == 0:
        return None
    if engine != CORE:
        return array_macs(selector.target)
    anchor = op.anchor if isinstance(op.anchor, ops.Conv | ops.MatMul) else None
    if anchor and anchor.dot:
        return _fastest(selector, _dot_products(anchor.dot, selector.target.vlen))
    if anchor and anchor.accumulator.is_integer:
        return _fastest(selector, _multiply_adds(I32, (I16, I32), selector.target.vlen))
    vlen, factor = selector.target.vlen, op.operands[0].type.dtype if anchor else F32
    peaks = [peak_macs(selector.target) or _fastest(selector, _multiply_adds(F32, (F32,), vlen))]
    if anchor and factor.bits < F32.bits:
        peaks.append(
            _fastest(selector, _multiply_adds(anchor.partial_sums or F32, (factor,), vlen))
        )
    return max(filter(None, peaks), default=None)


def _fastest(selector: Selector, ways: Iterator[_Way]) -> float | None:
    timed = ((products, selector.interval(step, lanes)) for step, lanes, products in ways)
    return max((products / cycles for products, cycles in timed if cycles < inf), default=None)


def _lane_counts(vlen: int) -> list[int]:
    return [size * vlen // 32 for size in _GROUP_SIZES if vlen]


def _multiply_adds(total: DType, factors: tuple[DType, ...], vlen: int) -> Iterator[_Way]:
    yield fma(*(var(name, total) for name in "abc")), 0, 1
    for factor in factors:
        for a in var("a", factor), vector_var("a", factor):
            step = fma(cast(a, total), cast(vector_var("b", factor), total), vector_var("c", total))
            yield from ((step, lanes, lanes) for lanes in _lane_counts(vlen))


def _dot_products(dot: Dot, vlen: int) -> Iterator[_Way]:
    if dot.side:
        sums = vector_var("c", integer(dot.side * dot.sum.bits // dot.depth))
        step = dot.transposed.add_words(sums, vector_var("a", U8), vector_var("b", U8))
        yield step, vlen // 8, dot.side**2 * dot.depth
        return
    a = var("a", dot.word)
    yield dot.add_words(var("c", dot.sum), a, var("b", dot.word)), 0, dot.depth
    step = dot.add_words(vector_var("c", dot.sum), a, vector_var("b", dot.word))
    yield from ((step, lanes, lanes * dot.depth) for lanes in _lane_counts(vlen))
