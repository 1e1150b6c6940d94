"""Decodes one block of a product's weights into scratch memory, for all its tiles to share.

Codes are packed in the order in which the block is read. A word holds the codes of several steps of
the depth, so each lane decodes words of its own column and none is ever moved across lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import gcd, inf, prod

import numpy as np

from rivloom.expr import (
    LANE,
    Array,
    Dim,
    DType,
    Expr,
    ceildiv,
    minimum,
    substitute,
    transform,
    vector_var,
    walk,
)
from rivloom.expr.dtypes import integer
from rivloom.expr.fields import field_of, pack_fields
from rivloom.expr.index import dot
from rivloom.graph.views import strides_of
from rivloom.kernels.axes import Nest, new_axis
from rivloom.kernels.blocks import Blocks
from rivloom.kernels.constants import Encoding, Parameter, Weights
from rivloom.kernels.kernel import KernelBuilder, Packed
from rivloom.kernels.lanes import Lanes
from rivloom.kernels.nest import emit_nest
from rivloom.kernels.prefetch import LINES_AHEAD, line_bytes, prefetch
from rivloom.loops.ir import Buffer


def steps_in_a_word(weights: Weights | None, bundle: int) -> int:
    """As many as fill a word or, if the scales change more often than that, a byte."""
    if weights is None or (encoding := weights.encoding) is None:
        return 1
    counts = (bits // encoding.bits for bits in (encoding.top.dtype.bits, 8))
    fitting = (n for n in counts if n and encoding.period % (n * bundle) == 0)
    return next(fitting, 1)


def as_vectors(value: Expr) -> Expr:
    """With a vector in place of each variable, to ask what it costs."""
    return substitute(value, {v: vector_var(v.value, v.dtype) for v in value.variables})


def steady_parts(
    builder: KernelBuilder, weight: Expr, code: Expr, parameters: Mapping[Expr, Expr]
) -> dict[Expr, Expr]:
    """Computes the parts of a weight that depend on the parameters alone. Gives their variables."""
    parts = (arg for part in walk(weight) if code in part.variables for arg in part.args)
    return {
        part: builder.let("scale", substitute(part, parameters), vector=True)
        for part in dict.fromkeys(parts)
        if part.variables and code not in part.variables
    }


@dataclass(frozen=True)
class Unpacker:
    builder: KernelBuilder
    weights: Weights
    encoding: Encoding
    blocks: Blocks

    @cached_property
    def _fields(self) -> int:
        return steps_in_a_word(self.weights, self.blocks.bundle)

    @cached_property
    def _words(self) -> Blocks:
        return replace(self.blocks, steps=-(-self.blocks.steps // self._fields))

    @cached_property
    def _word(self) -> DType:
        return integer(max(self._fields * self.encoding.bits, 8))

    @property
    def scratch_size(self) -> int:
        """It decodes whole words, and one more step may be read ahead."""
        return self._words.size * self._fields + self.blocks.width_taps * self.blocks.row

    @property
    def packed_size(self) -> int:
        """Of one block, in words."""
        return self._words.size

    def packed(self, index: Sequence[Dim]) -> Callable[[Dim], Expr]:
        """The words from the start of that block on."""
        blocks, weights = self.blocks, self.weights
        pack = partial(_pack, weights.dense, blocks, self._fields, self.encoding.bits, self._word)
        count = blocks.count
        codes = self.builder.packed(
            self._word, count * self.packed_size, Packed(weights.position, pack)
        )
        return lambda offset: codes[blocks.number(index) * self.packed_size + offset]

    def emit(self, index: Sequence[Dim], into: Buffer) -> None:
        """A run is the steps that share their scales."""
        builder, blocks, period = self.builder, self.blocks, self.encoding.period
        words, lanes = self._words.steps, self._lanes
        run = period // (blocks.bundle * self._fields) or words
        run = gcd(run, words) if blocks.blocks > 1 else min(run, words)
        extents = blocks.line_taps, ceildiv(words, run), blocks.width_taps
        with builder.loops("run", extents) as (line_tap, number, tap):
            depth = (index[-1] * blocks.steps + number * run * self._fields) * blocks.bundle
            place = (*index[:-1], line_tap * blocks.width_taps + tap, depth)
            parameters = {p.variable: self.parameter(p, place) for p in self.encoding.parameters}
            with (
                builder.loop("strip", blocks.row // lanes.count) as strip,
                lanes.region(lanes.count),
            ):
                column = strip * lanes.count + LANE
                scales = {variable: at(column) for variable, at in parameters.items()}
                steady = steady_parts(builder, self.encoding.element, self.encoding.top, scales)
                element = transform(self.encoding.element, steady.get)
                with builder.loop("word", minimum(words - number * run, run)) as word:
                    self._decode(element, index, into, (line_tap, number * run + word, tap, column))

    def _decode(
        self, element: Expr, index: Sequence[Dim], into: Buffer, at: Sequence[Expr]
    ) -> None:
        builder, blocks, (line_tap, word, tap, column) = self.builder, self.blocks, at
        codes, rest = self.packed(index), (blocks.width_taps, blocks.row)
        offset = dot(at, strides_of((blocks.line_taps, self._words.steps, *rest)))
        if line := line_bytes(builder):
            ahead = max(LINES_AHEAD * line * 8 // self._word.bits // prod(rest), 1) * prod(rest)
            prefetch(builder, codes(offset + ahead), self._lanes.count)
        bits = builder.let("codes", codes(offset), vector=True)
        strides = strides_of((blocks.line_taps, blocks.steps, *rest))
        for number in range(min(self._fields, blocks.steps)):
            top = field_of(bits, number, self.encoding.bits, self.encoding.top.dtype)
            place = into[dot((line_tap, word * self._fields + number, tap, column), strides)]
            builder.assign(place, substitute(element, {self.encoding.top: top}))

    def parameter(self, parameter: Parameter, place: Sequence[Dim]) -> Callable[[Expr], Expr]:
        """A parameter at each element of a row. `place` has the groups, panel, tap and depth."""
        builder, blocks, (*groups, panel, tap, depth) = self.builder, self.blocks, place
        *outer, periods, _ = parameter.shape
        sizes = *outer[: len(groups)], blocks.panels, prod(outer[len(groups) :]), periods
        pack = partial(_pack_parameter, parameter.dense, blocks, parameter.shape)
        at = (*groups, panel, tap, minimum(depth // parameter.period, periods - 1))
        first = dot([i if n > 1 else 0 for i, n in zip(at, sizes, strict=True)], strides_of(sizes))
        dtype, name = parameter.variable.dtype, parameter.variable.value
        size = prod(sizes) * blocks.columns
        stored = builder.packed(dtype, size, Packed(parameter.position, pack), name)
        if blocks.bundle == 1:
            return lambda column: stored[first * blocks.columns + column]
        column, copy = new_axis("column", blocks.columns), new_axis("copy", blocks.bundle)
        row = builder.scratch(f"spread_{name}", dtype, blocks.row)
        element = stored[first * blocks.columns + column.variable]
        emit_nest(
            builder,
            Nest((column, copy), row[column.variable * blocks.bundle + copy.variable], element),
        )
        return lambda column: row[column]

    @cached_property
    def _lanes(self) -> Lanes:
        """The widest vectors at which a word, its scales and the work on it fit the registers."""
        builder, sample = self.builder, as_vectors(self.encoding.element)
        widest = max((part.dtype for part in walk(sample)), key=lambda dtype: dtype.bits)
        into = Buffer("into", sample.dtype, 1)[LANE]
        for count in reversed(builder.vector_widths(widest.bits)[:3]):
            lanes = Lanes(builder, widest, min(count, self.blocks.row), in_vectors=True)
            if (
                self.blocks.row % lanes.count == 0
                and lanes.count.bit_count() == 1
                and lanes.cost(sample, into) < inf
            ):
                return lanes
        return Lanes(builder, widest, 1, in_vectors=False)


def _pack(
    dense: Callable[[Array], Array],
    blocks: Blocks,
    fields: int,
    bits: int,
    word: DType,
    data: Array,
) -> Array:
    codes = blocks.arranged(dense(data))
    if missing := -blocks.steps % fields:
        codes = np.pad(codes, [(0, missing * (axis == 4)) for axis in range(codes.ndim)])
    by_word = codes.reshape(*codes.shape[:4], -1, fields, *codes.shape[5:])
    return pack_fields(np.moveaxis(by_word, 5, -1), word.bits // fields if fields == 1 else bits)


def _pack_parameter(
    dense: Callable[[Array], Array], blocks: Blocks, shape: tuple[int, ...], data: Array
) -> Array:
    """Into (*groups, panels, *taps, periods, columns)."""
    return np.moveaxis(blocks.in_panels(dense(data), shape[-2]), -2, len(blocks.groups))
