"""TFLite's variable tensors, which last from call to call, as the program's state.

A cleared state is all zero bytes, but LiteRT resets an int8 variable to its zero point. So the
state holds such a variable XORed with that.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from rivloom.expr.dtypes import I8
from rivloom.frontends.tflite.reader import Tensor
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import Carry, Model, Value

BEFORE, AFTER = ":state", ":next"
"""After a variable's name, they name the input and the output that carry it."""


def recoded(builder: GraphBuilder, variable: Tensor, value: Value) -> Value:
    """From the variable's own values to those in the state, or back."""
    if variable.dtype is not I8 or not variable.zero_point:
        return value
    return builder.elementwise(lambda x: x ^ variable.zero_point, value)


def carrying(model: Model, names: Collection[str]) -> Model:
    """`names` are those of the variables, which are the graph's last inputs and last outputs."""
    if not names:
        return model
    notice = (
        f"Its {len(names)} variable tensor(s) last from call to call, as in LiteRT, and so are the "
        "program's state. Reset that before each sequence that stands alone."
    )
    first_input, first_output = len(model.graph.inputs) - len(names), len(model.output_names)
    return replace(
        model,
        output_names=(*model.output_names, *(name + AFTER for name in names)),
        notices=(*model.notices, notice),
        carries=tuple(
            Carry(first_input + at, first_output + at, name) for at, name in enumerate(names)
        ),
    )
