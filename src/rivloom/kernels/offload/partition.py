"""Decides whether a layer runs on the accelerator or on the core, by an estimate of both."""

from __future__ import annotations

from functools import cache, partial
from math import inf
from typing import NamedTuple

from rivloom.backend.selector import Selector
from rivloom.expr import (
    Expr,
    cast,
    fma,
    greatest,
    loads_in,
    replace_loads,
    substitute,
    var,
    vector_var,
    walk,
)
from rivloom.expr.dtypes import I16, I32, INDEX
from rivloom.graph import ops
from rivloom.kernels.choices import Menu
from rivloom.kernels.estimate import Estimate
from rivloom.kernels.kernel import KernelBuilder, Problem, Solution
from rivloom.kernels.offload.layer import Layer, layer_of
from rivloom.kernels.offload.schedule import Model
from rivloom.kernels.offload.tiler import emit_tiles
from rivloom.kernels.offload.windows import UnsuitedError, step_of

_CALL_CYCLES, _UNKNOWN_CYCLES = 30, 100


class _Placement(NamedTuple):
    accelerator: int


def offloaded(problem: Problem, selector: Selector) -> Solution | str:
    """Its kernel on the accelerator, or else why it stays on the core."""
    engine, builder = selector.target.engine, KernelBuilder(problem, selector)
    if engine is None or not engine.types:
        return ""
    if engine.use == "never":
        return "the accelerator is not to be used"
    try:
        layer = layer_of(builder)
    except UnsuitedError as error:
        return str(error)
    model = Model(layer, selector.target, cache(partial(_finishing_cycles, layer, selector)))
    tiles = model.default()
    if tiles is None:
        return "no tile of it fits the accelerator's memories"
    there, here = model.estimate(tiles).cycles, _core_cycles(problem, layer, selector)
    reason = f"estimated at {there:,.0f} cycles on the accelerator, and {here:,.0f} on the core"
    default = _Placement(int(there < here or engine.use == "always"))
    both = (_Placement(0), _Placement(1))
    placement = builder.decide(Menu("place", default, lambda: both, lambda _: Estimate(), True))
    reason = reason if placement == default else f"tuned, although {reason}"
    if not placement.accelerator:
        return reason
    tiles = builder.decide(Menu("tiles", tiles, model.options, model.estimate))
    emit_tiles(builder, model.plan(tiles))
    schedule = f"{tiles}{', finished by the core' * (layer.rest is not None)}"
    (name,) = selector.target.accelerator
    is_depthwise = isinstance(problem.op.anchor, ops.Conv) and layer.combine != "multiply"
    kind = "depthwise" if is_depthwise else problem.kind
    return Solution(kind, schedule, (builder.kernel(),), engine=name, reason=reason)


def _core_cycles(problem: Problem, layer: Layer, selector: Selector) -> float:
    """Roughly: all that matters is which side of the accelerator's figure it lies on."""
    lanes = _lanes(selector)
    make = vector_var if lanes else var
    total, weight = make("sum", I32), make("w", I16)
    step = selector.cost(fma(cast(var("x", I16), I32), cast(weight, I32), total), lanes)
    # Each vector of weights is loaded and widened, and narrow layers leave lanes idle.
    filled = min(max(lanes, 1), layer.columns.size)
    terms = layer.taps * layer.depth.size * (problem.op.anchor is not None)
    each = terms * 2 * min(step, _UNKNOWN_CYCLES) / filled
    data = selector.target.memory_of("data")
    moved = sum(greatest(tensor.type.bytes) for tensor in (*problem.inputs, problem.output))
    cycles = layer.results * (each + _cycles_for_each(problem.op.epilogue.element, selector))
    return _CALL_CYCLES + data.latency + max(cycles, moved / data.bandwidth)


def _finishing_cycles(layer: Layer, selector: Selector, columns: int) -> float:
    """A narrow tile leaves lanes idle, and results that do not lie in rows leave one at a time."""
    if layer.rest is None:
        return 0
    lanes = _lanes(selector)
    is_strided = (
        lanes and layer.columns.size > 1 and step_of(layer.place, layer.columns.variable) != 1
    )
    return _cycles_for_each(layer.rest, selector) * max(lanes / columns, 1) + bool(is_strided)


def _lanes(selector: Selector) -> int:
    return 4 * selector.target.vlen // 32 if selector.target.instruction_set.elen else 0


def _cycles_for_each(value: Expr, selector: Selector) -> float:
    """Of an epilogue on the core. Without a cache, it waits for its loads once."""
    target, lanes = selector.target, _lanes(selector)
    make = vector_var if lanes else var
    held = replace_loads(value, lambda each: make(f"load{each.order}", each.dtype))
    names = {
        x: make(x.value, x.dtype) for x in walk(held) if x.op == "var" and x.dtype is not INDEX
    }
    cost = selector.cost(substitute(held, names), lanes)
    waiting = target.exposed_latency * bool(loads_in(value)) + 2 * len(loads_in(value)) + 4
    return ((_UNKNOWN_CYCLES if cost == inf else cost) + waiting) / max(lanes, 1)
