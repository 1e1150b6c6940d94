"""State: outputs that come back as inputs, of one shape or growing as a cache does."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rivloom.errors import Error, suggestion
from rivloom.expr import Expr, least
from rivloom.graph import ops
from rivloom.graph.ir import Carry, Graph, Model, Node, Value, axes_of
from rivloom.graph.passes.layout import Layouts


def with_state(model: Model, pairs: Mapping[str, str], owner: str) -> Model:
    """`pairs` has an input's name for each output's, and adds to the state that the model declares.
    Models of one `owner` share their state."""
    inputs = [value.name for value in model.graph.inputs]
    ports = {"output": [name for name, _ in model.outputs], "input": [x.name for x in model.inputs]}
    carries = {inputs[carry.input]: carry for carry in model.carries}
    for output, input in pairs.items():
        flag = f"--state {shlex.quote(f'{output}={input}')}"
        for (role, known), name in zip(ports.items(), (output, input), strict=True):
            if name not in known:
                raise Error(f"{flag}: there is no {role} {name!r}. {suggestion(str(name), known)}")
        if input in carries:
            raise Error(f"{flag}: another output goes to {input!r} already")
        places = inputs.index(input), model.output_names.index(output)
        axis = _growing_axis(model.graph.inputs[places[0]], model.graph.outputs[places[1]], flag)
        carries[input] = Carry(*places, input, axis)
    owned = (replace(x, key=f"{owner}.{x.key}".removeprefix(".")) for x in carries.values())
    stateful = replace(model, carries=tuple(owned))
    _require_caches_in_step(stateful)
    return stateful


def _growing_axis(before: Value, after: Value, flag: str) -> int | None:
    problem = f"{flag}: the output is {after.type} and the input {before.type}"
    if (before.dtype, before.rank) != (after.dtype, after.rank):
        raise Error(f"{problem}, and they must be alike")
    axes = [at for at in range(before.rank) if before.shape[at] != after.shape[at]]
    if any(isinstance(size, Expr) for at, size in enumerate(before.shape) if at not in axes):
        raise Error(f"{problem}. State keeps its size from call to call: fix that with --dim.")
    if not axes:
        return None
    held = before.shape[axes[0]]
    is_counted = isinstance(held, Expr) and held.op == "var" and least(held) == 0
    if len(axes) > 1 or not is_counted or least(after.shape[axes[0]] - held) < 0:
        raise Error(
            f"{problem}. They must be alike, or grow along one axis whose range starts at 0, "
            "as with --dim past=0..511."
        )
    return axes[0]


def _require_caches_in_step(model: Model) -> None:
    totals = dict(model.caches.values())
    for carry in model.carries:
        before, after = model.graph.inputs[carry.input], model.graph.outputs[carry.output]
        if carry.axis is None:
            continue
        held, total = before.shape[carry.axis], after.shape[carry.axis]
        if isinstance(held, Expr) and totals[held] != total:
            raise Error(f"--state: {before.name!r} grows to {total}, and another to {totals[held]}")
    for dim in model.dims:
        if least(dim) == 0 and dim not in totals:
            raise Error(
                f"--dim: {dim.value!r} starts at 0, as only the length of a cache may. "
                "Start it at 1, or name the cache with --state."
            )


def lay_out_caches(graph: Graph, carries: Sequence[Carry], layouts: Layouts) -> Graph:
    """A cache whose entries are the columns of a product, as keys are, has them side by side."""
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes if carries else ():
        for value in node.inputs:
            readers.setdefault(value, []).append(node)

    def gives_columns(value: Value, axis: int) -> bool:
        for node in readers.get(value, ()):
            if isinstance(node.op, ops.MatMul) and node.inputs[1] is value:
                return axis == value.rank - 1
            if isinstance(node.op, ops.View) and node.op.index[axis].op == "var":
                return gives_columns(node.output, axes_of(node.op.shape).index(node.op.index[axis]))
        return False

    for carry in carries:
        before, after, axis = graph.inputs[carry.input], graph.outputs[carry.output], carry.axis
        if axis is not None and gives_columns(after, axis):
            layouts[before] = layouts[after] = (*range(axis), *range(axis + 1, after.rank), axis)
    return graph
