"""The stages of a compilation, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rivloom.backend.generate import generate_code
from rivloom.backend.machine import MachineFunction, format_machine_function
from rivloom.backend.plan import lifetimes_of, peak_bytes, plan_arena
from rivloom.backend.selector import Selector
from rivloom.compiled import Compiled, Port
from rivloom.graph.ir import Graph, Model
from rivloom.graph.passes.common_subexpressions import merge_common_subexpressions
from rivloom.graph.passes.dead_code import remove_dead_code
from rivloom.graph.passes.expand_composites import expand_composites
from rivloom.graph.passes.fold_batch_norm import fold_batch_norm
from rivloom.graph.passes.fold_constants import fold_constants
from rivloom.graph.passes.fold_padding import fold_padding
from rivloom.graph.passes.fuse import fuse
from rivloom.graph.passes.layout import Layouts, choose_layouts
from rivloom.graph.passes.separate_outputs import separate_outputs
from rivloom.graph.printer import format_graph
from rivloom.graph.rewrite import in_every_body
from rivloom.graph.verify import verify_graph
from rivloom.kernels.lowering import lower_model
from rivloom.kernels.softmax import has_softmax_kernel
from rivloom.loops import ir
from rivloom.loops.printer import format_module
from rivloom.loops.verify import verify_function
from rivloom.targets import Target
from rivloom.validate.program import validate_module, validate_program


def graph_passes(layouts: Layouts) -> dict[str, Callable[[Graph], Graph]]:
    return {
        "fold-constants": fold_constants,
        "common-subexpressions": merge_common_subexpressions,
        "dead-code": remove_dead_code,
        "fold-padding": fold_padding,
        "fold-batch-norm": fold_batch_norm,
        "expand-composites": partial(expand_composites, keep=has_softmax_kernel),
        "separate-outputs": separate_outputs,
        "layout": partial(choose_layouts, layouts=layouts),
        "fuse": partial(fuse, layouts=layouts),
    }


def compile_model(
    model: Model, target: Target, dump_ir: bool = False, max_ram: int | None = None
) -> Compiled:
    """`max_ram` bounds the bytes of the arena, the stack, the inputs and the outputs together."""
    dumps, layouts, selector = _Dumps(dump_ir), Layouts(), Selector(target)

    graph = model.graph
    dumps.add("imported.graph", format_graph, graph)
    for name, rewrite in graph_passes(layouts).items():
        graph = in_every_body(graph, rewrite)
        verify_graph(graph)
        dumps.add(f"{name}.graph", format_graph, graph, layouts)

    lowered = lower_model(replace(model, graph=graph), layouts, selector)
    for function in (lowered.entry, *lowered.kernels):
        verify_function(function, defines_dims=function is lowered.entry)

    lifetimes = lifetimes_of(lowered.entry.body, set(lowered.entry.buffers) - set(lowered.places))
    plan = plan_arena(lifetimes)
    places = {buffer: ir.Place(ir.Space.ARENA, offset) for buffer, offset in plan.offsets.items()}
    module = ir.Module(lowered.entry, lowered.kernels, lowered.places | places)
    dumps.add("planned.loops", format_module, module)
    validate_module(module, plan.arena_bytes, len(lowered.weights))

    code = generate_code(module, selector, dumps.add_function)
    results = {step.result for step in lowered.steps}
    compiled = Compiled(
        target,
        inputs=tuple(Port(value.name, value.type) for value in model.graph.inputs),
        outputs=tuple(map(Port, model.output_names, (value.type for value in graph.outputs))),
        dims=model.dims,
        notices=model.notices,
        assembly=code.assembly,
        weights=lowered.weights,
        arena_bytes=plan.arena_bytes,
        peak_live_bytes=peak_bytes({b: life for b, life in lifetimes.items() if b in results}),
        stack_bytes=code.stack_bytes,
        layers=tuple(step.layer(module.places[step.result], layouts) for step in lowered.steps),
        dumps=dumps.files,
    )
    validate_program(compiled, module)
    return compiled


class _Dumps:
    """The text of each IR after each stage, in files that sort in the stages' order."""

    def __init__(self, wanted: bool) -> None:
        self.files: dict[str, str] = {}
        self._wanted = wanted
        self._names: dict[str, str] = {}

    def add(self, stage: str, format: Callable[..., str], *subject: object) -> None:
        if self._wanted:
            name = self._names.setdefault(stage, f"{len(self._names):02}-{stage}")
            self.files[name] = self.files.get(name, "") + format(*subject)

    def add_function(self, stage: str, function: MachineFunction) -> None:
        self.add(f"{stage}.machine", format_machine_function, function)
