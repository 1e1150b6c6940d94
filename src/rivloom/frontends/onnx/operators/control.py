"""Control flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from rivloom.errors import Error
from rivloom.expr import Dim, as_dim, as_index, greatest, maximum
from rivloom.expr.dtypes import BOOL, I32, I64
from rivloom.frontends.axes import flipped, one_each, replaced, resolve_axis, slice_axis
from rivloom.frontends.bodies import CountedLoop, add_if
from rivloom.frontends.lookup import filled, move_axis, put, size_of, stack, take
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import RunTimeValueError, known_elements
from rivloom.frontends.onnx.containers import Operand, as_tensor
from rivloom.frontends.onnx.operators.arithmetic import convert
from rivloom.frontends.onnx.operators.shapes import concat
from rivloom.frontends.onnx.registry import Ints, operator
from rivloom.graph.ir import Value

_Step = Callable[[Builder, Sequence[Value]], Sequence[Value]]
"""One round of a scan: from the states and the slices, to the states and the results."""


@operator("If")
def if_(
    builder: Builder, condition: Value, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> Sequence[Operand]:
    condition = builder.reshape(condition, ())
    if condition.data is not None:
        # The other branch need not even make sense for these shapes.
        return builder.inline(then_branch if condition.data else else_branch, ())
    inners = builder.nested(), builder.nested()
    try:
        branches = inners[0].translate(then_branch), inners[1].translate(else_branch)
    except Error as error:
        if not (deciding := " and ".join(map(repr, builder.inputs_behind(condition)))):
            raise
        advice = f"If that branch is never taken, fix {deciding} with --const."
        raise Error(f"{str(error).rstrip('.')}. {advice}") from error
    uneven = _uneven_axes(*branches)
    bodies = []
    for inner, outputs in zip(inners, branches, strict=True):
        inner.source = builder.source
        sizes = [size_of(inner, outputs[at].shape[axis]) for at, axis, _ in uneven]
        for at, axis, room in uneven:
            outputs[at] = _extended(inner, outputs[at], axis, room)
        bodies.append(inner.finish(outputs + sizes))
    results = list(add_if(builder, condition, *bodies))
    count = len(branches[0])
    for (at, axis, _), size in zip(uneven, results[count:], strict=True):
        results[at] = builder.keep_first(results[at], size, axis)
    return results[:count]


def _uneven_axes(then: Sequence[Value], otherwise: Sequence[Value]) -> list[tuple[int, int, int]]:
    """Each output and axis whose size depends on the branch, and the most that it can be."""
    return [
        (at, axis, max(map(greatest, sizes)))
        for at, (a, b) in enumerate(zip(then, otherwise, strict=False))
        if a.rank == b.rank
        for axis, sizes in enumerate(zip(a.shape, b.shape, strict=True))
        if sizes[0] != sizes[1]
    ]


def _extended(builder: Builder, x: Value, axis: int, size: int) -> Value:
    rest = filled(builder, 0, x.dtype, replaced(x.shape, axis, size - x.shape[axis]))
    return concat(builder, x, rest, axis=axis)


@operator("Loop")
def loop(
    builder: Builder,
    trip_count: Value | None = None,
    condition: Value | None = None,
    *initial: Operand,
    body: ir.Graph,
) -> Sequence[Operand]:
    """A loop is unrolled only if it must be: where it builds a sequence, changes a shape from round
    to round, or needs the round's number at compile time."""
    if trip_count is None and condition is None:
        raise Error("it has neither a trip count nor a condition, so it would never end")
    one_each("body inputs", body.inputs, 2 + len(initial))
    count = builder.reshape(trip_count or builder.scalar(I64.limits[1], I64), ())
    wanted = None if condition is None else builder.reshape(condition, ())
    stacked = len(body.outputs) > 1 + len(initial)
    rounds = _most_rounds(builder, count) if stacked else 0
    try:
        tensors = [as_tensor(each, "a value that a loop carries") for each in initial]
        return _rolled(builder, count, wanted, tensors, body, rounds)
    except Error as error:
        if count.data is None or (wanted is not None and wanted.data is None):
            deciding = builder.inputs_behind(count, wanted or count)
            raise RunTimeValueError(str(error), deciding) from error
        results = _unrolled(builder, int(count.data), wanted, initial, body)
        if results is None:
            raise
        return results


def _most_rounds(builder: Builder, count: Value) -> Dim:
    (rounds,) = known_elements(builder, count, "trip_count", symbolic=True)
    if greatest(rounds) > I32.limits[1]:
        raise Error("its scan outputs have no bound. Export the loop with a trip count.")
    return as_dim(maximum(rounds, 0))


def _rolled(
    builder: Builder,
    count: Value,
    wanted: Value | None,
    initial: Sequence[Value],
    body: ir.Graph,
    rounds: Dim,
) -> list[Value]:
    loop = CountedLoop(builder, count, wanted)
    inner, states = loop.body, [loop.carry(value) for value in initial]
    inner.scope.update(zip(body.inputs, (loop.round, inner.scalar(1, BOOL), *states), strict=True))
    again, *results = inner.translate(body)
    # Without a condition input the loop only counts, whatever the body says.
    conditions = [] if wanted is None else [wanted, inner.reshape(again, ())]
    stacks = [_collect(builder, loop, result, rounds) for result in results[len(states) :]]
    done, *finals = loop.finish([*results[: len(states)], *stacks], *conditions[1:])
    if not stacks or all(each.data is not None and each.data for each in conditions):
        return finals
    first = builder.keep_first(finals[len(states)], convert(builder, done, I32))
    kept = [slice_axis(builder, each, 0, first.shape[0], 0) for each in finals[len(states) :]]
    return finals[: len(states)] + kept


def _collect(builder: Builder, loop: CountedLoop[Builder], result: Value, rounds: Dim) -> Value:
    """Carries a tensor with room for every round's `result`, and gives it with this round's."""
    loop.body.source = builder.source
    if any(
        not as_index(extent).variables.isdisjoint(loop.body.measured) for extent in result.shape
    ):
        raise Error(f"a scan output, {result.type}, may change its size from round to round")
    room = loop.carry(filled(builder, 0, result.dtype, (rounds, *result.shape)))
    return put(loop.body, room, loop.round, result)


def _unrolled(
    builder: Builder, count: int, wanted: Value | None, states: Sequence[Operand], body: ir.Graph
) -> list[Operand] | None:
    """None if only the run can tell how many rounds there are."""
    collected: list[list[Value]] = [[] for _ in body.outputs[1 + len(states) :]]
    for number in range(count):
        if wanted is not None and wanted.data is None:
            return None
        if wanted is not None and not wanted.data:
            break
        builder.budget.count_unrolled_round()
        again, *results = builder.inline(
            body, (builder.scalar(number, I64), builder.scalar(1, BOOL), *states)
        )
        wanted = wanted and as_tensor(again, "the condition")
        for parts, result in zip(collected, results[len(states) :], strict=True):
            parts.append(as_tensor(result, "a scan output"))
        states = results[: len(states)]
    return [*states, *(stack(builder, parts, 0) for parts in collected)] if all(collected) else None


@operator("Scan", since=9)
def scan(
    builder: Builder,
    *inputs: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:
    states = len(inputs) - num_scan_inputs
    if not 0 <= states < len(inputs):
        raise Error(f"{num_scan_inputs} of its {len(inputs)} inputs cannot be scanned")

    def step(inner: Builder, values: Sequence[Value]) -> Sequence[Value]:
        inner.scope.update(
            zip(one_each("body inputs", body.inputs, len(values)), values, strict=True)
        )
        return inner.translate(body)

    sequences = [
        _directed(builder, move_axis(builder, x, axis, 0), backwards)
        for x, axis, backwards in _scanned(inputs[states:], scan_input_axes, scan_input_directions)
    ]
    results = _scan(builder, step, inputs[:states], sequences)
    return results[:states] + [
        move_axis(builder, _directed(builder, y, backwards), 0, axis)
        for y, axis, backwards in _scanned(
            results[states:], scan_output_axes, scan_output_directions
        )
    ]


@operator("Scan", since=8)
def scan_of_batches(
    builder: Builder,
    sequence_lens: Value | None,
    *inputs: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    directions: Ints = (),
) -> list[Value]:
    """In opset 8 every tensor has a leading axis, with a scan of its own at each position."""
    if sequence_lens is not None:
        raise Error("its input 'sequence_lens' is not supported. Export with opset 9 or later.")

    def step(inner: Builder, values: Sequence[Value]) -> Sequence[Value]:
        return scan(
            inner,
            *values,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )

    return _scan(builder, step, (), inputs)


def _scanned(
    tensors: Sequence[Value], axes: Ints, directions: Ints
) -> list[tuple[Value, int, int]]:
    """Each tensor with its axis, and whether it runs backwards."""
    count = len(tensors)
    chosen = one_each("axes", axes or [0] * count, count)
    ways = one_each("directions", directions or [0] * count, count)
    return [
        (x, resolve_axis(axis, x.rank), way)
        for x, axis, way in zip(tensors, chosen, ways, strict=True)
    ]


def _directed(builder: Builder, x: Value, backwards: int) -> Value:
    return flipped(builder, x, 0) if backwards else x


def _scan(
    builder: Builder, step: _Step, initial: Sequence[Value], sequences: Sequence[Value]
) -> list[Value]:
    if len(lengths := {x.shape[0] for x in sequences}) > 1:
        raise Error(
            f"its sequences differ in length: {' and '.join(str(x.type) for x in sequences)}"
        )
    (rounds,) = lengths
    loop = CountedLoop(builder, size_of(builder, rounds))
    states = [loop.carry(value) for value in initial]
    results = step(loop.body, states + [take(loop.body, x, loop.round) for x in sequences])
    stacks = [_collect(builder, loop, result, rounds) for result in results[len(states) :]]
    return list(loop.finish([*results[: len(states)], *stacks])[1:])
