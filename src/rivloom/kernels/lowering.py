"""From a fused graph to a loop IR module: a kernel for each distinct node, and an entry point that
calls them on the model's tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile

from rivloom.backend.selector import Selector
from rivloom.expr import (
    Array,
    Dim,
    DType,
    Expr,
    as_index,
    cast,
    greatest,
    least,
    maximum,
    minimum,
    product,
)
from rivloom.expr.dtypes import I32, INDEX
from rivloom.graph import ops
from rivloom.graph.fused import Fused, whole_of
from rivloom.graph.interpreter import compact
from rivloom.graph.ir import Carry, Graph, Model, Node, Value
from rivloom.graph.parts import Part, appended_to, final_reshapes, parts_of, scattered_into
from rivloom.graph.passes.layout import Layouts
from rivloom.graph.views import strides_of
from rivloom.kernels.attention import attention_kernel
from rivloom.kernels.channelwise import channelwise_kernel
from rivloom.kernels.choices import ChoiceError, Choices, Chooser, choices_text
from rivloom.kernels.filter import filter_kernel
from rivloom.kernels.gemm import gemm_kernel
from rivloom.kernels.general import general_kernel
from rivloom.kernels.indexed import indexed_kernel
from rivloom.kernels.kernel import (
    Allowance,
    Input,
    Output,
    Packed,
    Parameter,
    Problem,
    Solution,
    Tabulated,
    Tensor,
)
from rivloom.kernels.library import Library, Solved, weights_mark
from rivloom.kernels.matrix import matrix_kernel
from rivloom.kernels.matvec import matvec_kernel
from rivloom.kernels.offload.partition import offloaded
from rivloom.kernels.peaks import peak_of_layer
from rivloom.kernels.planar import planar_kernel
from rivloom.kernels.rowwise import rowwise_kernel
from rivloom.kernels.staging import staged
from rivloom.kernels.state import Slot
from rivloom.kernels.steps import Step
from rivloom.kernels.winograd import winograd_kernel
from rivloom.loops import ir
from rivloom.loops.builder import LoopBuilder
from rivloom.progress import Advance, task

KERNELS = (
    filter_kernel,
    winograd_kernel,
    planar_kernel,
    matvec_kernel,
    matrix_kernel,
    gemm_kernel,
    channelwise_kernel,
    rowwise_kernel,
    attention_kernel,
    indexed_kernel,
)
"""Tried in order. Each gives None for what it does not suit. The general kernel takes the rest."""


def solve(problem: Problem, selector: Selector) -> Solution:
    """Raises `ChoiceError` if the problem's chooser asks for what its kernel does not offer."""
    if isinstance(solution := offloaded(problem, selector), str):
        found = (kernel(problem, selector) for kernel in KERNELS)
        on_the_core = next(filter(None, found), None) or general_kernel(problem, selector)
        kernels = tuple(staged(each, problem, selector) for each in on_the_core.kernels)
        solution = replace(on_the_core, kernels=kernels, reason=solution)
    problem.chooser.require_all_used()
    return replace(solution, is_tunable=bool(problem.chooser.decisions))


class Guide:
    """Steers the lowering. This one leaves every kernel to its defaults."""

    def problem(self, node: Node, posed: Problem) -> Problem:
        return posed

    def choices(self, problem: Problem) -> Choices:
        return {}

    def refused(self, problem: Problem, error: ChoiceError) -> None:
        """Unless this raises, the kernel takes its defaults."""
        raise error


UNGUIDED = Guide()


@dataclass(frozen=True)
class Lowered:
    entry: ir.Function
    checks: int
    """How many of its first statements take in the dimensions, and refuse wrong ones."""
    places: dict[ir.Buffer, ir.Place]
    """Of every buffer but those in the arena, which are yet to be planned."""
    steps: tuple[Step, ...]


def lower_model(
    model: Model,
    layouts: Layouts,
    selector: Selector,
    allowance: Allowance,
    guide: Guide,
    library: Library,
) -> Lowered:
    """Adds the kernels, the weights and the state that the library lacks."""
    with task("Choosing schedules", sum(1 for _ in model.graph.walk())) as advance:
        return _Lowering(model, layouts, selector, allowance, guide, library, advance).lower()


def _outline(op: Fused) -> Hashable:
    """What two quantized layers have in common if they may differ only in their constants."""
    dtype = op.epilogue.element.dtype
    is_quantized = op.anchor is not None and dtype.is_integer and dtype.bits <= 16
    return (op.anchor, op.operands[0].type, op.epilogue.type) if is_quantized else op


class _Lowering:
    def __init__(
        self,
        model: Model,
        layouts: Layouts,
        selector: Selector,
        allowance: Allowance,
        guide: Guide,
        library: Library,
        advance: Advance,
    ) -> None:
        self._model, self._layouts, self._selector = model, layouts, selector
        self._allowance, self._guide, self._advance = allowance, guide, advance
        self._parts: dict[Value, Part] = {}
        self._begun: set[Value] = set()
        self._dims = model.dims + model.computed_dims
        self._dims_buffer = ir.Buffer("dims", I32, len(self._dims), bool(model.computed_dims))
        self._builder = LoopBuilder()
        self._library = library
        self._slots: dict[Value, Slot] = {}
        self._all_buffers: list[ir.Buffer] = []
        self._buffers: dict[Value, ir.Buffer] = {}
        self._places: dict[ir.Buffer, ir.Place] = {}
        self._steps: list[Step] = []
        self._variants: dict[Hashable, set[Fused]] = defaultdict(set)
        for node in model.graph.walk():
            if isinstance(node.op, Fused):
                self._variants[_outline(node.op)].add(node.op)
        self._tables = {weights_mark(node, ops.Gather) for node in model.graph.walk()} - {None}

    def lower(self) -> Lowered:
        model, builder = self._model, self._builder
        ports = {ir.Space.INPUT: model.inputs, ir.Space.OUTPUT: [x for _, x in model.outputs]}
        for space, values in ports.items():
            for port, value in enumerate(values):
                place = ir.Place(space, port=port)
                self._buffers[value] = self._new_buffer(value.dtype, value.type.size, place)
        with builder.block() as checks:
            self._receive_dims()
            counters = {self._counter(key, held): n for key, (held, n) in model.caches.items()}
        self._parts |= parts_of(model.graph, self._layouts)
        waiting = [carry for carry in model.carries if not self._keep_in_state(carry)]
        self._nodes(self._without_final_reshapes())
        for carry in waiting:
            self._copy_to_state(carry)
        for counter, total in counters.items():
            builder.assign(counter[0], cast(as_index(total), I32))
        entry = ir.Function(
            "run", tuple(self._all_buffers), model.dims, (*checks, *builder.finish())
        )
        return Lowered(entry, len(checks), self._places, tuple(self._steps))

    def _without_final_reshapes(self) -> Graph:
        """What they would copy is written straight to the caller's output."""
        graph, ports = self._model.graph, [value for _, value in self._model.outputs]
        needless = [x for x in final_reshapes(graph, self._layouts) if x.output in ports]
        for node in needless:
            self._buffers[node.inputs[0]] = self._buffers[node.output]
        self._advance(len(needless))
        return graph.with_nodes([node for node in graph.nodes if node not in needless])

    def _new_buffer(
        self, dtype: DType, size: Dim, place: ir.Place | None = None, local: ir.Space | None = None
    ) -> ir.Buffer:
        """Without a place, it goes in the arena, or in the accelerator's `local` memory."""
        space = place.space if place else local or ir.Space.ARENA
        name = f"{space.value}{next(self._library.numbers)}"
        buffer = ir.Buffer(name, dtype, size, space.is_writable, space=local)
        self._all_buffers.append(buffer)
        if place:
            self._places[buffer] = place
        return buffer

    def _constant(self, dtype: DType, array: Array) -> ir.Buffer:
        return self._new_buffer(
            dtype, array.size, ir.Place(ir.Space.WEIGHTS, self._library.weights.add(array))
        )

    def _whole_of(self, value: Value) -> Value:
        return self._parts.get(value, Part(value, 0)).whole

    def _buffer_of(self, value: Value) -> ir.Buffer:
        value = self._whole_of(value)
        if value not in self._buffers and value.data is not None:
            self._buffers[value] = self._constant(value.dtype, value.data)
        if value not in self._buffers:
            self._buffers[value] = self._new_buffer(value.dtype, value.type.size)
        return self._buffers[value]

    def _receive_dims(self) -> None:
        """Everything after this relies on the dimensions' ranges, so they are checked first."""
        builder = self._builder
        if self._dims:
            self._all_buffers.append(self._dims_buffer)
            self._places[self._dims_buffer] = ir.Place(ir.Space.DIMS)
        for position, dim in enumerate(self._model.dims):
            value = builder.let("given", self._dims_buffer[position])
            with builder.when((value < least(dim)) | (value > greatest(dim))):
                builder.emit(ir.Fail(ir.Status.DIMS))
            builder.emit(ir.Let(dim, cast(value, INDEX)))

    def _in_state(self, slot: Slot) -> ir.Buffer:
        return self._new_buffer(
            slot.type.dtype, slot.type.size, ir.Place(ir.Space.STATE, slot.offset)
        )

    def _counter(self, key: str, held: Expr) -> ir.Buffer:
        """A caller may go back to fewer entries than a cache holds, but not beyond them."""
        counter = self._in_state(self._library.state.counter(key))
        with self._builder.when(counter[0] < cast(held, I32)):
            self._builder.emit(ir.Fail(ir.Status.STATE))
        return counter

    def _keep_in_state(self, carry: Carry) -> bool:
        """Places the input in the state, and tells whether the output can be written there."""
        graph, is_cache = self._model.graph, carry.axis is not None
        before, after = graph.inputs[carry.input], graph.outputs[carry.output]
        slot = self._library.state.slot(carry.key, after.type, self._layouts[after], is_cache)
        self._slots[before], self._buffers[before] = slot, self._in_state(slot)
        producer = graph.producers[after]
        is_read_last = all(before not in node.inputs for node in self._from_first_writer(after))
        if is_cache:
            is_update = appended_to(producer) is before
        else:
            is_update = scattered_into(producer, graph, self._layouts) is before
        if not is_update and (is_cache or not is_read_last):
            return False
        self._slots[after], self._buffers[after] = slot, self._buffers[before]
        if is_update:
            self._parts[before] = Part(after, 0)
        return True

    def _from_first_writer(self, whole: Value) -> Iterable[Node]:
        nodes = self._model.graph.nodes
        return dropwhile(lambda node: whole not in map(self._whole_of, node.outputs), nodes)

    def _copy_to_state(self, carry: Carry) -> None:
        graph = self._model.graph
        before, after = graph.inputs[carry.input], graph.outputs[carry.output]
        stand_in = Value("", after.type)
        self._slots[stand_in], self._buffers[stand_in] = self._slots[before], self._buffers[before]
        self._fused(Node(Fused(None, (), whole_of(after)), (after,), (stand_in,)))

    def _graph(self, graph: Graph) -> None:
        self._parts |= parts_of(graph, self._layouts)
        self._nodes(graph)

    def _nodes(self, graph: Graph) -> None:
        for node in graph.nodes:
            if isinstance(node.op, ops.If):
                self._if(node, node.op)
            elif isinstance(node.op, ops.Loop):
                self._loop(node, node.op)
            else:
                self._fused(node)
            if (dim := node.op.defines) is not None:
                self._define_dim(dim, self._buffer_of(node.output)[0])
            self._advance(1)

    def _define_dim(self, dim: Expr, count: Expr) -> None:
        """Its kernel has held the count to the range. Doing so again here is what proves it."""
        size = minimum(maximum(cast(count, INDEX), least(dim)), greatest(dim))
        self._builder.emit(ir.Let(dim, size))
        self._builder.assign(self._dims_buffer[self._dims.index(dim)], cast(dim, I32))

    def _alias(self, values: Sequence[Value], others: Sequence[Value]) -> None:
        for value, other in zip(values, others, strict=True):
            self._buffers[value] = self._buffer_of(other)
            if slot := self._slots.get(self._whole_of(other)):
                self._slots[value] = slot

    def _if(self, node: Node, op: ops.If) -> None:
        """Both branches write straight to the node's outputs."""
        branches = []
        for body in op.bodies:
            self._alias(body.inputs + body.outputs, node.inputs[1:] + node.outputs)
            with self._builder.block() as statements:
                self._graph(body)
            branches.append(tuple(statements))
        self._builder.emit(ir.If(self._buffer_of(node.inputs[0])[0], *branches))

    def _loop(self, node: Node, op: ops.Loop) -> None:
        """The node's outputs hold the carried values from round to round."""
        body = op.body
        self._copy(node.inputs, node)
        self._alias(body.inputs, node.outputs + node.inputs[len(node.outputs) :])
        for before, after in zip(body.inputs, body.outputs, strict=False):
            if scattered_into(body.producers[after], body, self._layouts) is before:
                self._alias([after], [before])
                self._parts[before] = Part(after, 0)
        with self._builder.block() as statements:
            self._graph(body)
            self._copy(body.outputs, node)
        self._builder.emit(ir.While(self._buffer_of(node.outputs[0])[0], tuple(statements)))

    def _copy(self, sources: Sequence[Value], node: Node) -> None:
        for source, output in zip(sources, node.outputs, strict=False):
            if source.data is None and self._buffer_of(source) is self._buffer_of(output):
                continue
            whole = whole_of(source)
            stand_in = Value("", output.type)
            self._alias([stand_in], [output])
            self._fused(Node(Fused(None, (), whole), (source,), (stand_in,), node.sources))

    def _tensor(self, value: Value, node: Node) -> Tensor:
        if value.data is None:
            whole, offset = self._parts.get(value, Part(value, 0))
            if slot := self._slots.get(whole):
                return Tensor(value.type, slot.strides, slot.type.size, offset=offset)
            return Tensor(value.type, self._layouts.strides(whole), whole.type.size, offset=offset)
        # A constant is stored in the order in which its reader walks it.
        order = self._layouts[node.output if value.rank == node.output.rank else value]
        stored = compact(value.data).shape
        strides = zip(stored, strides_of(stored, order), strict=True)
        return Tensor(
            value.type, tuple(0 if n == 1 else s for n, s in strides), product(stored), True
        )

    def _fused(self, node: Node) -> None:
        assert isinstance(node.op, Fused)
        if greatest(node.output.type.size) == 0:
            return
        inputs = tuple(self._tensor(value, node) for value in node.inputs)
        whole = self._whole_of(node.output)
        in_place = frozenset(at for at, x in enumerate(node.inputs) if self._whole_of(x) is whole)
        output, result = self._tensor(node.output, node), self._buffer_of(node.output)
        weights = weights_mark(node, ops.Product)
        posed = Problem(node.op, inputs, output, in_place, self._allowance, weights in self._tables)
        solved = self._solve(problem := self._guide.problem(node, posed), weights)
        solution, functions = solved.solution, solved.callees
        layer = f"layer {node.sources[0]!r}" if node.sources else f"an added {solution.kind}"
        calls = []
        for kernel, (function, constants) in zip(solution.kernels, functions, strict=True):
            parameters = kernel.parameters.items()
            buffers = tuple(self._argument(node, problem, *item) for item in parameters)
            keeps = (result,) if whole in self._begun else ()
            calls.append(ir.Call(function, buffers, layer, keeps, constants))
            self._builder.emit(calls[-1])
            self._begun.add(whole)
        if functions:
            mark = f".Llayer{next(self._library.numbers)}.done"
            self._builder.emit(ir.Mark(mark))
            peak = peak_of_layer(problem.op, solution.engine, self._selector)
            step = Step(node, problem, solution, tuple(calls), result, output, mark, peak)
            self._steps.append(step)

    def _solve(self, problem: Problem, mark: Hashable) -> Solved:
        library = self._library
        first, precedent = library.precedents.get(mark, (problem, {}))
        key = problem, choices_text(precedent := {} if first == problem else precedent)
        if key not in library.solved:
            try:
                chooser = Chooser(self._guide.choices(problem), precedent)
                solution = solve(replace(problem, chooser=chooser), self._selector)
            except ChoiceError as error:
                self._guide.refused(problem, error)
                chooser = Chooser(None, precedent)
                solution = solve(replace(problem, chooser=chooser), self._selector)
            lifts = len(self._variants[_outline(problem.op)]) > 1
            callees = (
                library.callee(solution.kind, k, self._dims, lifts) for k in solution.kernels
            )
            library.solved[key] = Solved(solution, tuple(callees), chooser.taken)
        if mark is not None:
            library.precedents.setdefault(mark, (problem, library.solved[key].taken))
        return library.solved[key]

    def _argument(
        self, node: Node, problem: Problem, formal: ir.Buffer, parameter: Parameter
    ) -> ir.Buffer:
        if isinstance(parameter, Output):
            return self._buffer_of(node.output)
        if isinstance(parameter, Tabulated):
            return self._constant(formal.dtype, parameter.table(partial(_stored, node, problem)))
        if not isinstance(parameter, Input | Packed):
            return self._new_buffer(formal.dtype, formal.size, local=formal.space)
        value = node.inputs[parameter.position]
        if value.data is None:
            return self._buffer_of(value)
        if isinstance(parameter, Packed):
            return self._constant(formal.dtype, parameter.pack(value.data))
        return self._constant(value.dtype, _stored(node, problem, parameter.position))


def _stored(node: Node, problem: Problem, position: int) -> Array:
    """A constant input, with its axes in the order in which it lies in memory."""
    data, strides = node.inputs[position].data, problem.inputs[position].strides
    assert data is not None
    return compact(data).transpose(sorted(range(data.ndim), key=lambda at: -greatest(strides[at])))
