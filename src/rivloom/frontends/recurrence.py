"""Linear recurrences, such as recursive filters, as matrix products.

Within a block of steps, the outputs are a product with the inputs plus one with the state at the
block's start. Those states are a shorter recurrence of the same kind, which is solved likewise.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rivloom.expr import Array, const
from rivloom.frontends.axes import fixed, slice_axis, times
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Value

_BLOCK, _FEWEST_STEPS = 32, 4
"""A block has about so many inputs. Each costs that many multiplications."""


class System(NamedTuple):
    """Over row vectors: `y = s @ c + x @ d`, and then `s = s @ a + x @ b`."""

    a: Array
    b: Array
    c: Array
    d: Array

    def then(self, other: System) -> System:
        """With `other` reading its output. The states lie one after the other."""
        below = np.zeros((len(other.a), len(self.a)))
        return System(
            np.block([[self.a, self.c @ other.b], [below, other.a]]),
            np.hstack([self.b, self.d @ other.b]),
            np.vstack([self.c @ other.d, other.c]),
            self.d @ other.d,
        )

    def over(self, steps: int) -> System:
        """The system whose one step is so many of this one's."""
        a, b, c, d = self
        for _ in range(steps - 1):
            later = np.zeros((len(self.d), d.shape[1]))
            c, d = np.hstack([c, a @ self.c]), np.block([[d, b @ self.c], [later, self.d]])
            a, b = a @ self.a, np.vstack([b @ self.a, self.b])
        return System(a, b, c, d)


def respond(
    builder: GraphBuilder, system: System, x: Value, state: Value | None
) -> tuple[Value, Value]:
    """The outputs for `x`, shaped (rows, steps, inputs), and the state after them, shaped (rows,
    1, order) as the first is. Without one, the state starts at zero."""
    rows, steps, (inputs, order) = x.shape[0], fixed(x.shape[1], "the time axis"), system.b.shape
    length = min(max(_BLOCK // inputs, _FEWEST_STEPS), steps)
    block, count = system.over(length), -(-steps // length)
    if missing := count * length - steps:
        x = builder.apply(ops.Pad((0, 0, 0), (0, missing, 0), const(0, x.dtype)), x)
    x = builder.reshape(x, (rows, count, length * inputs))
    if count > 1:
        same = np.eye(order)
        between = System(block.a, same, same, np.zeros_like(same))
        state, _ = respond(builder, between, times(builder, x, block.b), state)
    y = _sum(builder, x, block.d, state, block.c)
    y = slice_axis(
        builder, builder.reshape(y, (rows, count * length, system.d.shape[1])), 1, steps, 0
    )
    end = system.over(length - missing)
    x = slice_axis(builder, slice_axis(builder, x, 1, 1, count - 1), 2, len(end.b), 0)
    state = state and slice_axis(builder, state, 1, 1, count - 1)
    return y, _sum(builder, x, end.b, state, end.a)


def _sum(
    builder: GraphBuilder, x: Value, of_x: Array, state: Value | None, of_state: Array
) -> Value:
    forced = times(builder, x, of_x)
    if state is None:
        return forced
    return builder.elementwise(lambda a, b: a + b, forced, times(builder, state, of_state))
