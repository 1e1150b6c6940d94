"""The fused LSTM: in floats, with dynamic-range weights, or in 8 bits with a cell of 16."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tflite

from rivloom.errors import Error
from rivloom.expr import Array, Dim, DType, Expr, cast, unary
from rivloom.expr.dtypes import F32, I8, I16, I32
from rivloom.frontends.axes import equal_parts, fixed
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.lookup import filled, put, size_of, take
from rivloom.frontends.tflite.builder import Builder, operator
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Value
from rivloom.quant import dynamic, gates, integer
from rivloom.quant.fixed_point import shift_away_from_zero
from rivloom.quant.ops import clamp
from rivloom.quant.wide import saturated

_GATE_INTEGER_BITS = 3


@dataclass(frozen=True)
class _Matrix:
    """The weights of the four gates side by side, in the order input, forget, cell, output."""

    weights: Value
    scales: Array | None
    """One for each column, if they are quantized."""


@dataclass(frozen=True)
class _FloatCell:
    clip: float
    is_asymmetric: bool

    def project(self, builder: Builder, rows: Value, matrix: _Matrix, bias: Value | None) -> Value:
        if matrix.scales is None:
            total = builder.apply(ops.MatMul(F32), rows, matrix.weights)
        else:
            quantize = (
                dynamic.quantize_asymmetric if self.is_asymmetric else dynamic.quantize_symmetric
            )
            stored, scale, zero_point = quantize(builder, rows, [1])
            zero_points = zero_point, builder.scalar(0, I8)
            sums = integer.contract(builder, ops.MatMul(I32), (stored, matrix.weights), zero_points)
            total = builder.elementwise(
                lambda a, b, c: cast(a, F32) * (b * c), sums.value, constant(matrix.scales), scale
            )
        return builder.elementwise(lambda a, b: a + b, total, bias) if bias else total

    def advance(self, builder: Builder, cell: Value, sums: Value) -> tuple[Value, Value]:
        def remembered(old: Expr, i: Expr, f: Expr, g: Expr) -> Expr:
            new = unary("sigmoid", f) * old + unary("sigmoid", i) * unary("tanh", g)
            return clamp(new, -self.clip, self.clip) if self.clip > 0 else new

        admit, keep, fresh, show = equal_parts(builder, sums, 1, 4)
        cell = builder.elementwise(remembered, cell, admit, keep, fresh)
        shown = builder.elementwise(lambda c, o: unary("sigmoid", o) * unary("tanh", c), cell, show)
        return shown, cell


@dataclass(frozen=True)
class _IntegerCell:
    """The gates and the cell are 16-bit numbers, held in i32."""

    x: Tensor
    state: Tensor
    hidden: Tensor
    """Gives the scale at which each step's result is stored."""
    cell_fraction_bits: int
    clip: int

    def project(self, builder: Builder, rows: Value, matrix: _Matrix, bias: Value | None) -> Value:
        """The inputs' share has the bias, and saturates before the state's share is added."""
        if matrix.scales is None:
            raise Error("an integer LSTM needs weights of int8")
        source = self.x if bias else self.state
        zero_points = builder.zero_point(source), builder.scalar(0, I8)
        sums = integer.contract(builder, ops.MatMul(I32), (rows, matrix.weights), zero_points, bias)
        factor = matrix.scales * np.float32(source.scale) * 2 ** (15 - _GATE_INTEGER_BITS)
        share = builder.rescaled(sums.value, factor, sums.bound)
        return builder.elementwise(saturated, share) if bias else share

    def advance(self, builder: Builder, cell: Value, sums: Value) -> tuple[Value, Value]:
        def remembered(old: Expr, i: Expr, f: Expr, g: Expr) -> Expr:
            admitted = cast(shift_away_from_zero(i * g, 30 - self.cell_fraction_bits), I16)
            new = saturated(shift_away_from_zero(f * old, 15) + cast(admitted, I32))
            return clamp(new, -self.clip, self.clip) if self.clip > 0 else new

        admit, keep, fresh, show = equal_parts(builder, builder.elementwise(saturated, sums), 1, 4)
        admit, keep, show = (
            gates.logistic(builder, x, _GATE_INTEGER_BITS) for x in (admit, keep, show)
        )
        fresh = gates.tanh(builder, fresh, _GATE_INTEGER_BITS)
        cell = builder.elementwise(remembered, cell, admit, keep, fresh)
        level = gates.tanh(builder, cell, 15 - self.cell_fraction_bits)
        product = builder.elementwise(lambda a, b: a * b, show, level)
        steps = builder.rescaled(product, np.float32(2**-30 / self.hidden.scale), 1 << 30)
        return integer.stored(builder, steps, builder.scalar(self.hidden.zero_point, I8)), cell


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(builder: Builder, x: Tensor, *rest: Tensor | None) -> Value:
    variables = [each for each in rest[17:19] if each and each.is_variable]
    if len(set(variables)) != 2:
        raise Error("a state that is not two variables is not supported")
    options, form = builder.options, _form(builder, x, rest, *variables)
    weights, recurrent = _matrix(builder, rest[:4]), _matrix(builder, rest[4:8])
    order = (0, 1, 2) if options.TimeMajor() else (1, 0, 2)
    sequence = builder.transpose(builder.read(x), order)
    (steps, batch, depth), units = sequence.shape, recurrent.weights.shape[0]
    rows = builder.reshape(sequence, (steps * batch, depth))
    projected = form.project(builder, rows, weights, _stacked(builder, rest[11:15]))
    projected = builder.reshape(projected, (steps, batch, 4 * units))

    loop = CountedLoop(builder, size_of(builder, steps))
    hidden, cell = (loop.carry(_recalled(builder, each, (batch, units))) for each in variables)
    body, outputs = loop.body, loop.carry(filled(builder, 0, x.dtype, (steps, batch, units)))
    current = take(body, projected, loop.round)
    sums = body.elementwise(
        lambda a, b: a + b, form.project(body, hidden, recurrent, None), current
    )
    hidden, cell = form.advance(body, cell, sums)
    _, *last, outputs = loop.finish([hidden, cell, put(body, outputs, loop.round, hidden)])
    for variable, value in zip(variables, last, strict=True):
        builder.write(variable, _as(builder, value, variable.dtype))
    return builder.transpose(outputs, order)


def _recalled(builder: Builder, variable: Tensor, shape: tuple[Dim, Dim]) -> Value:
    """As the steps hold it."""
    value = builder.read(variable)
    if value.type.size != shape[0] * shape[1]:
        raise Error(
            f"its state is {value.type}, which does not fit a batch of {shape[0]}. "
            "Keep the batch size that the model was converted with."
        )
    return _as(builder, builder.reshape(value, shape), I32 if value.dtype is I16 else value.dtype)


def _as(builder: Builder, value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else builder.elementwise(lambda x: cast(x, dtype), value)


def _form(
    builder: Builder, x: Tensor, rest: Sequence[Tensor | None], state: Tensor, cell: Tensor
) -> _FloatCell | _IntegerCell:
    options = builder.options
    if any((*rest[8:11], *rest[15:17], *rest[19:])) or options.DiagonalRecurrentTensors():
        raise Error("peepholes, projection, layer norm and diagonal recurrence are not supported")
    if options.FusedActivationFunction() != tflite.ActivationFunctionType.TANH:
        raise Error("an activation other than TANH is not supported")
    if x.dtype is state.dtype is cell.dtype is F32:
        return _FloatCell(options.CellClip(), options.AsymmetricQuantizeInputs())
    intermediates = builder.operation.intermediates
    if (x.dtype, state.dtype, cell.dtype, len(intermediates)) != (I8, I8, I16, 5):
        raise Error(
            "an integer LSTM needs int8 inputs, an int16 cell and five intermediate tensors"
        )
    bits = -math.log2(cell.scale)
    if abs(bits - round(bits)) >= 1e-3 or not 9 <= round(bits) <= 15:
        raise Error("the scale of its cell must be a power of two from 2**-15 to 2**-9")
    clip = int(min(float(np.float32(options.CellClip() / cell.scale)), 32767))
    return _IntegerCell(x, state, intermediates[4], round(bits), clip)


def _stacked(builder: Builder, parts: Sequence[Tensor | None]) -> Value:
    present = [builder.read(part) for part in parts if part]
    if len(present) != 4:
        raise Error("coupled input and forget gates are not supported")
    return builder.apply(ops.Concat(0), *present)


def _matrix(builder: Builder, parts: Sequence[Tensor | None]) -> _Matrix:
    weights = builder.transpose(_stacked(builder, parts), (1, 0))
    if weights.dtype is F32:
        return _Matrix(weights, None)
    if weights.dtype is not I8 or any(part.zero_point for part in parts if part):
        raise Error("its weights must be f32, or int8 with a zero point of 0")
    scales = np.array([part.scale for part in parts if part], np.float32)
    return _Matrix(weights, scales.repeat(fixed(weights.shape[1], "the gates") // 4))
