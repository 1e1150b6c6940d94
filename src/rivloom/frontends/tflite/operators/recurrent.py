"""The fused LSTM."""

from __future__ import annotations

from collections.abc import Sequence

import tflite

from rivloom.errors import Error
from rivloom.expr import Expr, as_index, cast, unary
from rivloom.expr.dtypes import BOOL, F32, I32
from rivloom.frontends.axes import slice_axis
from rivloom.frontends.tflite.builder import Builder, operator, require_floats
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Graph, Value
from rivloom.quant.ops import clamp


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(builder: Builder, x: Tensor, *rest: Tensor | None) -> Value:
    """The gates' tensors come in the order input, forget, cell, output."""
    options = builder.options
    require_floats(x, *rest)
    if any((*rest[8:11], *rest[15:17], *rest[19:])) or options.DiagonalRecurrentTensors():
        raise Error("peepholes, projection, layer norm and diagonal recurrence are not supported")
    if options.FusedActivationFunction() != tflite.ActivationFunctionType.TANH:
        raise Error("an activation other than TANH is not supported")
    if not all(state and state.is_variable for state in rest[17:19]):
        raise Error("a state that is not a variable is not supported")
    weights, recurrent, bias = (_stacked(builder, rest[at : at + 4]) for at in (0, 4, 11))
    order = (0, 1, 2) if options.TimeMajor() else (1, 0, 2)
    sequence = builder.transpose(builder.read(x), order)
    (steps, batch, depth), units = sequence.shape, recurrent.shape[1]
    rows = builder.reshape(sequence, (steps * batch, depth))
    projected = builder.apply(ops.MatMul(F32), rows, builder.transpose(weights, (1, 0)))
    biased = builder.elementwise(lambda a, b: a + b, projected, bias)
    zero = builder.scalar(0, F32)
    inputs = (
        builder.scalar(True, BOOL),
        builder.broadcast(builder.scalar(0, I32), (1,)),
        *[builder.broadcast(zero, (batch, units))] * 2,
        builder.broadcast(zero, (steps, batch, units)),
        builder.reshape(biased, (steps, batch, 4 * units)),
    )
    if recurrent.data is None:
        raise Error("recurrent weights that are not constant are not supported")
    body = _step(builder.source, inputs, builder.transpose(recurrent, (1, 0)), options.CellClip())
    builder.notices.append(
        f"The LSTM {builder.source!r} starts each call from zeros, as LiteRT does after a reset."
    )
    return builder.transpose(builder.add(ops.Loop(body), *inputs)[-1], order)


def _stacked(builder: Builder, gates: Sequence[Tensor | None]) -> Value:
    present = [builder.read(gate) for gate in gates if gate]
    if len(present) != 4:
        raise Error("coupled input and forget gates are not supported")
    return builder.apply(ops.Concat(0), *present)


def _step(source: str, inputs: Sequence[Value], recurrent: Value, clip: float) -> Graph:
    body = GraphBuilder()
    body.source = source
    _, time, hidden, cell, outputs, projected = (body.input("", x.type) for x in inputs)
    current = body.reshape(body.apply(ops.Gather(0), projected, time), projected.shape[1:])
    gates = body.elementwise(
        lambda a, b: a + b, body.apply(ops.MatMul(F32), hidden, recurrent), current
    )
    units = hidden.shape[1]
    admit, keep, fresh, show = (slice_axis(body, gates, 1, units, n * units) for n in range(4))

    def remembered(old: Expr, i: Expr, f: Expr, g: Expr) -> Expr:
        new = unary("sigmoid", f) * old + unary("sigmoid", i) * unary("tanh", g)
        return clamp(new, -clip, clip) if clip > 0 else new

    cell = body.elementwise(remembered, cell, admit, keep, fresh)
    hidden = body.elementwise(lambda c, o: unary("sigmoid", o) * unary("tanh", c), cell, show)
    outputs = body.apply(ops.Scatter(), outputs, time, body.reshape(hidden, (1, *hidden.shape)))
    time = body.elementwise(lambda t: t + 1, time)
    more = body.elementwise(
        lambda t: t < cast(as_index(outputs.shape[0]), I32), body.reshape(time, ())
    )
    return body.finish([more, time, hidden, cell, outputs])
