"""Recurrent layers. One product projects the inputs of all steps, and a loop does the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Literal

from rivloom.errors import Error
from rivloom.expr import Dim, fma, select, unary
from rivloom.expr.dtypes import I32
from rivloom.frontends.axes import equal_parts, fixed, one_each, slice_axis
from rivloom.frontends.bodies import CountedLoop
from rivloom.frontends.lookup import component, filled, number, size_of, stack, take, with_axis
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.operators import activations as functions
from rivloom.frontends.onnx.operators.matrices import matmul
from rivloom.frontends.onnx.registry import Floats, operator
from rivloom.graph import ops
from rivloom.graph.ir import Value

Direction = Literal["forward", "reverse", "bidirectional"]
Names = tuple[str, ...]
_Activation = Callable[[Builder, Value], Value]
_Cell = Callable[..., Sequence[Value]]
"""Takes a builder, one step's projected input and the state. Gives the next state, whose first
part is the output."""


def _affine(builder: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return builder.elementwise(lambda a: fma(a, alpha, beta), x)


def _scaled_tanh(builder: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return builder.elementwise(lambda a: unary("tanh", a * beta) * alpha, x)


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "affine": _affine,
    "elu": functions.elu,
    "hardsigmoid": functions.hard_sigmoid,
    "leakyrelu": functions.leaky_relu,
    "relu": functions.relu,
    "scaledtanh": _scaled_tanh,
    "sigmoid": functions.sigmoid,
    "softplus": functions.softplus,
    "softsign": functions.softsign,
    "tanh": functions.tanh,
    "thresholdedrelu": functions.thresholded_relu,
}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[_Activation]:
    """Each function that takes an alpha or a beta uses up the next one."""
    left = {"alpha": list(alphas), "beta": list(betas)}

    def bound(name: str) -> _Activation:
        if (function := _ACTIVATIONS.get(name.lower())) is None:
            raise Error(f"the activation {name!r} is not supported")
        taken = signature(function).parameters
        given = {key: values.pop(0) for key, values in left.items() if key in taken and values}
        return lambda builder, x: function(builder, x, **given)

    return [bound(name) for name in names]


def _clipped(activation: _Activation, limit: float | None) -> _Activation:
    if limit is None:
        return activation
    return lambda builder, x: activation(
        builder, functions.clip_by_attributes(builder, x, min=-limit, max=limit)
    )


def _sum(builder: Builder, a: Value, b: Value) -> Value:
    return builder.elementwise(lambda x, y: x + y, a, b)


def _parts(builder: Builder, x: Value, count: int) -> list[Value]:
    """`x` cut into equal parts along its last axis."""
    return equal_parts(builder, x, x.rank - 1, count)


@dataclass(frozen=True)
class _Layer:
    """What the three kinds of layer share. Its methods work in the layout with steps first."""

    builder: Builder
    x: Value
    w: Value
    r: Value
    bias: Value | None
    lengths: Value | None
    direction: Direction
    batch_first: int

    @property
    def sides(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def require_shapes(self, gates: int, hidden_size: int | None) -> None:
        if self.x.rank != 3 or self.r.rank != 3:
            raise Error(
                f"its input and weights need 3 axes, unlike {self.x.type} and {self.r.type}"
            )
        hidden = fixed(self.r.shape[2], "the hidden size") if hidden_size is None else hidden_size
        _require_shape(self.w, (self.sides, gates * hidden, self.x.shape[2]))
        _require_shape(self.r, (self.sides, gates * hidden, hidden))
        _require_shape(self.bias, (self.sides, 2 * gates * hidden))
        _require_shape(self.lengths, (self.x.shape[0 if self.batch_first else 1],))

    def activations(
        self, names: Names, defaults: Names, alphas: Floats, betas: Floats
    ) -> list[list[_Activation]]:
        """Those of each direction."""
        count = len(defaults)
        names = names or defaults * self.sides
        if count == 1:  # RNN's default lists two, whatever the direction
            names = names[: self.sides]
        found = _activations(one_each("activations", names, count * self.sides), alphas, betas)
        return [found[side * count : (side + 1) * count] for side in range(self.sides)]

    def of_side(self, x: Value, side: int) -> Value:
        return component(self.builder, x, 0, side)

    def recurrence(self, side: int) -> Value:
        return self.builder.transpose(self.of_side(self.r, side), (1, 0))

    def biases(self, side: int) -> list[Value]:
        """That of the input, and that of the recurrence."""
        if self.bias is None:
            return [self._zeros(self.w.shape[1:2])] * 2
        return _parts(self.builder, self.of_side(self.bias, side), 2)

    def run(self, side: int, cell: _Cell, bias: Value, *initial: Value | None) -> Sequence[Value]:
        """The outputs of all steps in one direction, and then the last state."""
        builder, x = self.builder, self._swapped(self.x)
        (steps, batch, _), hidden = x.shape, self.r.shape[2]
        w = builder.transpose(self.of_side(self.w, side), (1, 0))
        projected = _sum(builder, matmul(builder, x, w), bias)
        state = [self._initial(value, side, (batch, hidden)) for value in initial]
        if steps == 1:  # a streaming model's, which needs no loop
            current, time = builder.reshape(projected, projected.shape[1:]), builder.scalar(0, I32)
            return self._step(builder, cell, current, time, state)
        loop = CountedLoop(builder, size_of(builder, steps))
        body, time = loop.body, loop.round
        if side or self.direction == "reverse":
            time = body.elementwise(lambda done: number(steps) - 1 - done, time)
        outputs, *state = map(loop.carry, [self._zeros((steps, batch, hidden)), *state])
        current = take(body, projected, time)
        output, *state = self._step(body, cell, current, time, state)
        outputs = body.apply(ops.Scatter(), outputs, body.reshape(time, (1,)), output)
        return loop.finish([outputs, *state])[1:]

    def _step(
        self, builder: Builder, cell: _Cell, current: Value, time: Value, old: Sequence[Value]
    ) -> list[Value]:
        """Past the end of a sequence, its output is zero and its state stays."""
        new = cell(builder, current, *old)
        output = new[0]
        if self.lengths:
            lengths = builder.reshape(self.lengths, (output.shape[0], 1))
            alive = builder.elementwise(lambda t, length: t < length, time, lengths)
            output = builder.elementwise(lambda keep, a: select(keep, a, 0), alive, output)
            new = [builder.elementwise(select, alive, *two) for two in zip(new, old, strict=True)]
        return [with_axis(builder, output, 0), *new]

    def joined(self, sides: Sequence[Sequence[Value]]) -> list[Value]:
        """The operator's outputs, from what `run` gave for each direction."""
        builder = self.builder
        outputs, *states = zip(*sides, strict=True)
        y = stack(builder, outputs, 1)
        y = builder.transpose(y, (2, 0, 1, 3)) if self.batch_first else y
        return [y, *(self._swapped(stack(builder, parts, 0)) for parts in states)]

    def _initial(self, value: Value | None, side: int, shape: tuple[Dim, Dim]) -> Value:
        if value is None:
            return self._zeros(shape)
        batch, hidden = shape
        leading = (batch, self.sides) if self.batch_first else (self.sides, batch)
        _require_shape(value, (*leading, hidden))
        return self.of_side(self._swapped(value), side)

    def _swapped(self, x: Value) -> Value:
        return self.builder.transpose(x, (1, 0, 2)) if self.batch_first else x

    def _zeros(self, shape: Sequence[Dim]) -> Value:
        return filled(self.builder, 0, self.x.dtype, shape)


def _require_shape(value: Value | None, shape: tuple[Dim, ...]) -> None:
    if value is not None and value.shape != shape:
        raise Error(f"it needs a tensor of shape {list(shape)} where it has {value.type}")


@operator("RNN", since=7)
def rnn(
    builder: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    layer = _Layer(builder, x, w, r, bias, lengths, direction, layout)
    layer.require_shapes(1, hidden_size)
    chosen = layer.activations(activations, ("Tanh",), activation_alpha, activation_beta)

    def run(side: int) -> Sequence[Value]:
        activation, recurrence = _clipped(chosen[side][0], clip), layer.recurrence(side)

        def cell(inner: Builder, current: Value, h: Value) -> list[Value]:
            return [activation(inner, _sum(inner, current, matmul(inner, h, recurrence)))]

        both = _sum(builder, *layer.biases(side))
        return layer.run(side, cell, both, initial_h)

    return layer.joined([run(side) for side in range(layer.sides)])


def _gru_cell(
    gate: _Activation, candidate: _Activation, weights: Sequence[Value], linear_before_reset: int
) -> _Cell:
    for_gates, for_new, bias = weights

    def cell(builder: Builder, current: Value, h: Value) -> list[Value]:
        hidden = h.shape[1]
        gates = slice_axis(builder, current, 1, 2 * hidden, 0)
        gates = gate(builder, _sum(builder, gates, matmul(builder, h, for_gates)))
        update, reset = _parts(builder, gates, 2)
        if linear_before_reset:
            recalled = matmul(builder, h, for_new)
            recalled = builder.elementwise(lambda a, b, r: (a + b) * r, recalled, bias, reset)
        else:
            kept = builder.elementwise(lambda a, r: a * r, h, reset)
            recalled = _sum(builder, matmul(builder, kept, for_new), bias)
        new = candidate(builder, _sum(builder, _parts(builder, current, 3)[2], recalled))
        return [builder.elementwise(lambda z, n, old: fma(z, old, (1 - z) * n), update, new, h)]

    return cell


@operator("GRU", since=7)
def gru(
    builder: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    layer = _Layer(builder, x, w, r, bias, lengths, direction, layout)
    layer.require_shapes(3, hidden_size)
    chosen = layer.activations(activations, ("Sigmoid", "Tanh"), activation_alpha, activation_beta)
    hidden = r.shape[2]

    def run(side: int) -> Sequence[Value]:
        gate, candidate = (_clipped(activation, clip) for activation in chosen[side])
        recurrence, (own, recurrent) = layer.recurrence(side), layer.biases(side)
        # The candidate's recurrent bias may be scaled by the reset gate, so it is kept apart.
        is_gate = builder.generate(lambda at: at < 2 * hidden, own.shape)
        early = builder.elementwise(lambda g, a, b: select(g, a + b, a), is_gate, own, recurrent)
        weights = [
            slice_axis(builder, recurrence, 1, 2 * hidden, 0),
            _parts(builder, recurrence, 3)[2],
            _parts(builder, recurrent, 3)[2],
        ]
        cell = _gru_cell(gate, candidate, weights, linear_before_reset)
        return layer.run(side, cell, early, initial_h)

    return layer.joined([run(side) for side in range(layer.sides)])


def _lstm_cell(
    activations: Sequence[_Activation], recurrence: Value, peepholes: Sequence[Value], coupled: int
) -> _Cell:
    gate, candidate, squash = activations

    def cell(builder: Builder, current: Value, h: Value, c: Value) -> list[Value]:
        sums = _parts(builder, _sum(builder, current, matmul(builder, h, recurrence)), 4)

        def opening(at: int, seen: Value) -> Value:
            """The gates come in the order input, output, forget."""
            if not peepholes:
                return gate(builder, sums[at])
            return gate(builder, builder.elementwise(fma, peepholes[at], seen, sums[at]))

        admit = opening(0, c)
        keep = builder.elementwise(lambda i: 1 - i, admit) if coupled else opening(2, c)
        new = candidate(builder, sums[3])
        c = builder.elementwise(lambda f, old, i, n: fma(f, old, i * n), keep, c, admit, new)
        return [builder.elementwise(lambda o, a: o * a, opening(1, c), squash(builder, c)), c]

    return cell


@operator("LSTM", since=7)
def lstm(
    builder: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
) -> list[Value]:
    layer = _Layer(builder, x, w, r, bias, lengths, direction, layout)
    layer.require_shapes(4, hidden_size)
    _require_shape(peepholes, (layer.sides, 3 * r.shape[2]))
    defaults = ("Sigmoid", "Tanh", "Tanh")
    chosen = layer.activations(activations, defaults, activation_alpha, activation_beta)

    def run(side: int) -> Sequence[Value]:
        gate, candidate, squash = chosen[side]
        clipped = _clipped(gate, clip), _clipped(candidate, clip), squash
        views = _parts(builder, layer.of_side(peepholes, side), 3) if peepholes else []
        cell = _lstm_cell(clipped, layer.recurrence(side), views, input_forget)
        both = _sum(builder, *layer.biases(side))
        return layer.run(side, cell, both, initial_h, initial_c)

    return layer.joined([run(side) for side in range(layer.sides)])
