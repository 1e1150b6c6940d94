"""The right operand of an accelerator's layer, as a row of bytes for each tap and step of depth."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from rivloom.expr import Array, Dim, Expr, cast, const, equal, greatest, select
from rivloom.expr.dtypes import I4, I8, U8
from rivloom.expr.fields import decode_field
from rivloom.expr.index import dot
from rivloom.graph.views import strides_of
from rivloom.kernels.axes import new_axis
from rivloom.kernels.constants import Dense, Encoding, Weights
from rivloom.kernels.contraction import Contraction
from rivloom.kernels.kernel import KernelBuilder, Packed
from rivloom.kernels.offload.output_stage import centred_bytes
from rivloom.kernels.offload.windows import UnsuitedError, step_of

TAP, ROW = new_axis("any_tap", 1 << 16).variable, new_axis("any_row", 1 << 24).variable


@dataclass(frozen=True)
class Right:
    element: Expr
    """In terms of the groups, `TAP`, `ROW` and the column; or if paired, of the result's place."""
    zero: int = 0
    steps_in_a_row: int = 1
    is_transposed: bool = False
    pairing: str = ""
    """The operator that joins it to the left one, if it has an element for each result."""
    diagonal: int = 1
    """The rows that a tap of a channelwise layer takes."""
    multipliers: Expr | None = None
    group: int = 0


def right_operand(builder: KernelBuilder, form: Contraction, combine: str) -> Right | None:
    engine = builder.target.engine
    assert engine is not None
    on_the_array = combine == "add" and not builder.target.interface.has_output_stage
    if form.right is None:
        return _diagonals(builder, form, engine.array) if on_the_array else None
    if form.weights is None:
        return _activations(form, combine)
    if form.weights.encoding is not None:
        if "int4" not in engine.types or combine != "multiply":
            raise UnsuitedError("the accelerator cannot unpack its weights")
        return _codes(builder, form, form.weights, form.weights.encoding)
    if form.weights.dtype not in (I8, U8):
        raise UnsuitedError("its weights, less their zero point, do not fit a byte")
    if on_the_array:
        return _diagonals(builder, form, engine.array)
    weights = form.weights
    return Right(_stored(builder, form, Packed(weights.position, weights.dense), form.depth.size))


def _stored(
    builder: KernelBuilder, form: Contraction, packed: Packed, rows: int, name: str = "weights"
) -> Expr:
    """The batch of a product is no group of its weights."""
    assert form.weights is not None
    groups = form.groups[: form.weights.groups]
    shape: tuple[Dim, ...] = (*(a.stop for a in groups), form.taps, rows, form.columns.stop)
    index = *(axis.variable for axis in groups), TAP, ROW, form.columns.variable
    dtype = I8 if form.weights.encoding else form.weights.dtype
    buffer = builder.packed(dtype, prod(map(greatest, shape)), packed, name)
    return buffer[dot(index, strides_of(shape))]


def _activations(form: Contraction, combine: str) -> Right:
    assert form.right is not None
    if (found := centred_bytes(form.right)) is None or combine != "multiply" or form.taps > 1:
        raise UnsuitedError("its right operand is neither constant nor a matrix of bytes")
    element, k = found.element, form.depth.variable
    down, across = step_of(element, k), step_of(element, form.columns.variable)
    slides = {variable for slide in form.slides for variable in (slide.variable, slide.tap)}
    if down is None or across is None or 1 not in (down, across):
        raise UnsuitedError("its right operand does not lie in rows")
    first = element.args[0] + (ROW - k) * down
    if not slides.isdisjoint(first.variables):
        raise UnsuitedError("its right operand does not lie in rows")
    return Right(element.value[first], found.zero, is_transposed=across != 1)


def _diagonals(builder: KernelBuilder, form: Contraction, width: int) -> Right:
    """An array computes within columns if its weights are zero off the diagonal."""
    columns = form.columns
    if (weights := form.weights) is None:
        row = new_axis("diagonal", width)
        one = select(equal(row.variable, columns.variable % width), const(1, I8), 0)
        ones = builder.tabulated("ones", [one], [row, columns], const(0))
        return Right(ones.value[ROW * columns.size + columns.variable], diagonal=width)
    is_own = np.arange(width)[:, None] == np.arange(columns.size) % width
    spread = Packed(weights.position, lambda data: weights.dense(data) * is_own)
    return Right(_stored(builder, form, spread, width), diagonal=width)


def _codes(builder: KernelBuilder, form: Contraction, weights: Weights, coding: Encoding) -> Right:
    """Two steps of the depth share a byte, the first in its low half."""
    depth, columns = form.depth.size, form.columns.size
    products = []
    if coding.top.dtype is I8:
        products = [code := decode_field(coding.top, I4)]
        for parameter in coding.parameters:
            multiplier = cast(parameter.variable, I8)
            products = [code * multiplier, multiplier * code]
    if coding.bits != 4 or not any(coding.element is each for each in products):
        raise UnsuitedError("the accelerator cannot unpack its weights")

    def paired(data: Array) -> Array:
        codes = weights.dense(data).reshape(-1, depth, columns)
        both = np.array(codes[:, ::2], np.uint8, order="C")
        both[:, : depth // 2] |= codes[:, 1::2] << 4
        return both

    element = _stored(builder, form, Packed(weights.position, paired), -(-depth // 2))
    if not coding.parameters:
        return Right(element, steps_in_a_row=2)
    (parameter,) = coding.parameters
    if parameter.shape[-2] * parameter.period < depth:  # its taps have joined the depth
        raise UnsuitedError("the accelerator cannot unpack its weights")
    taps = [slide.window.size for slide in form.slides]

    def spread(data: Array, dense: Dense = parameter.dense) -> Array:
        whole = dense(data).reshape(*parameter.shape[: weights.groups], -1, *parameter.shape[-2:])
        return np.broadcast_to(whole, (*whole.shape[:-3], prod(taps), *whole.shape[-2:])).astype(
            np.int8
        )

    packed = Packed(parameter.position, spread)
    multipliers = _stored(builder, form, packed, parameter.shape[-2], "multipliers")
    return Right(element, steps_in_a_row=2, multipliers=multipliers, group=parameter.period)
