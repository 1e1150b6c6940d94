"""Lowers a model and plans its memory, trading cycles for memory if it must fit a limit."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rivloom.backend.plan import lifetimes_of, peak_of, plan_arena
from rivloom.backend.selector import Selector
from rivloom.errors import Error
from rivloom.expr import greatest
from rivloom.graph.ir import Model
from rivloom.graph.passes.layout import Layouts
from rivloom.graph.passes.limit_memory import limit_memory
from rivloom.graph.verify import verify_graph
from rivloom.kernels.lowering import Lowered, lower_model
from rivloom.loops import ir
from rivloom.loops.verify import verify_function
from rivloom.targets import Target

_TENSORS_NAMED = 4


@dataclass(frozen=True)
class Planned:
    model: Model
    lowered: Lowered
    module: ir.Module
    arena_bytes: int
    lifetimes: dict[ir.Buffer, range]

    @property
    def peak_live_bytes(self) -> int:
        """Of the model's tensors, without the kernels' scratch memory."""
        results = {step.result for step in self.lowered.steps}
        tensors = {buffer: life for buffer, life in self.lifetimes.items() if buffer in results}
        return sum(greatest(buffer.bytes) for buffer in peak_of(tensors))

    def describe_peak(self) -> str:
        """A sentence on the tensors that make the arena as large as it is."""
        steps = {step.result: step for step in self.lowered.steps}
        largest = sorted(peak_of(self.lifetimes), key=lambda buffer: -greatest(buffer.bytes))
        named = [
            f"{steps[buffer].title if buffer in steps else 'scratch'} ({greatest(buffer.bytes):,})"
            for buffer in largest[:_TENSORS_NAMED]
        ]
        more = f" and {len(largest) - len(named)} more" if len(largest) > len(named) else ""
        return f"At its peak the arena holds {', '.join(named)}{more}." if named else ""


def port_bytes(model: Model) -> int:
    return sum(greatest(value.type.bytes) for value in model.graph.inputs + model.graph.outputs)


def plan_model(
    model: Model, layouts: Layouts, selector: Selector, arena_limit: int | None = None
) -> Planned:
    """The fastest plan within the limit or, failing that, the smallest that was found."""
    planned = _plan(model, layouts, selector, frugal=False)
    if arena_limit is None or planned.arena_bytes <= arena_limit:
        return planned

    def within(budget: int, frugal: bool) -> Planned:
        graph = limit_memory(model.graph, layouts, budget)
        verify_graph(graph)
        return _plan(replace(model, graph=graph), layouts, selector, frugal)

    # Scratch memory and gaps come on top of the tensors, so a second try leaves room for them.
    budget = arena_limit
    for _ in range(2):
        planned = within(budget, frugal=False)
        if planned.arena_bytes <= arena_limit:
            return planned
        budget = min(budget, planned.peak_live_bytes) - (planned.arena_bytes - arena_limit)
    return within(0, frugal=True)


def _plan(model: Model, layouts: Layouts, selector: Selector, frugal: bool) -> Planned:
    lowered = lower_model(model, layouts, selector, frugal)
    for function in (lowered.entry, *lowered.kernels):
        verify_function(function, defines_dims=function is lowered.entry)
    lifetimes = lifetimes_of(lowered.entry.body, set(lowered.entry.buffers) - set(lowered.places))
    plan = plan_arena(lifetimes)
    places = {buffer: ir.Place(ir.Space.ARENA, offset) for buffer, offset in plan.offsets.items()}
    module = ir.Module(lowered.entry, lowered.kernels, lowered.places | places)
    return Planned(model, lowered, module, plan.arena_bytes, lifetimes)


def require_ram(planned: Planned, stack_bytes: int, target: Target, max_ram: int | None) -> None:
    """Refuses a model whose data fits neither `max_ram` nor the target's memory."""
    ports, home = port_bytes(planned.model), target.home_of("data")
    needed, size = planned.arena_bytes + stack_bytes + ports, target.memory[home].size
    if max_ram is not None and needed > max_ram:
        limit = f"--max-ram allows {max_ram:,}"
        way_out = "That is the least that was found: raise the limit, or use a smaller model."
    elif needed > size:
        limit = f"memory {home!r} of {target.name} has {size:,}"
        way_out = f"Trade cycles for memory with --max-ram, or --set memory.{home}.size."
    else:
        return
    stack = f", {stack_bytes:,} of stack" if stack_bytes else ""
    raise Error(
        f"the model needs {needed:,} bytes of RAM, and {limit}: {planned.arena_bytes:,} of "
        f"arena{stack} and {ports:,} of inputs and outputs. {planned.describe_peak()} {way_out}"
    )
