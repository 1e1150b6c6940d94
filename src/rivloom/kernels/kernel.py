"""What a kernel is asked to compute, what it gives back, and the builder that it works with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import prod
from typing import Any

import numpy as np

from rivloom.backend.selector import Selector
from rivloom.compiled import CORE
from rivloom.expr import (
    TRUE,
    Array,
    Dim,
    DType,
    Expr,
    as_dim,
    as_index,
    greatest,
    least,
    loads_in,
    product,
    replace_loads,
)
from rivloom.expr.dtypes import INDEX
from rivloom.expr.evaluate import evaluate
from rivloom.expr.fields import expand_fields
from rivloom.expr.index import dot, factors_of, terms_of
from rivloom.graph.fused import Formula, Fused
from rivloom.graph.ir import Shape, TensorType, axes_of
from rivloom.graph.views import strides_of
from rivloom.kernels.axes import Axis
from rivloom.kernels.choices import Chooser, Menu, Schedule
from rivloom.loops import ir
from rivloom.loops.builder import LoopBuilder
from rivloom.targets.model import Memory

MOST_SHAPES = 1 << 17
_PARTS_OF_THE_MEMORY = 64


def unit_axes_present(shape: Shape) -> Expr:
    """An axis of at most one element has no loop, so only this can tell that it has none."""
    present = TRUE
    for extent in shape:
        terms, constant = terms_of(extent)
        # A reshape makes such an axis one factor of a longer one.
        factors = factors_of(*terms) if len(terms) == 1 and not constant else ()
        for size in dict.fromkeys((as_index(extent), *factors)):
            if greatest(size) == 1 and (size is extent or least(size) >= 0):
                present &= size > 0
    return present


@dataclass(frozen=True)
class Tensor:
    """A tensor in memory."""

    type: TensorType
    strides: Shape
    size: Dim
    """Elements stored. A broadcast constant has strides of 0, and stores fewer than it shows."""
    is_constant: bool = False
    offset: int = 0
    """Of its first element, if it is one part of the buffer of a concatenation."""


class Allowance(IntEnum):
    """How much scratch memory a kernel may take where that only buys speed."""

    NONE = 0
    BLOCKS = 1
    """What suits the caches."""
    AMPLE = 2
    """Copies as large as its tensors."""


@dataclass(frozen=True)
class Problem:
    """All that a kernel depends on. Nodes with equal problems share their kernels."""

    op: Fused
    inputs: tuple[Tensor, ...]
    output: Tensor
    in_place: frozenset[int] = frozenset()
    """The inputs of a concatenation or a scatter that lie in its output already."""
    allowance: Allowance = Allowance.AMPLE
    weights_are_a_table: bool = False
    """Whether a gather reads the same weights, which a kernel should then use as they lie."""
    chooser: Chooser = field(default_factory=Chooser, compare=False, repr=False)

    @property
    def dims(self) -> frozenset[Expr]:
        sizes = (n for x in (*self.inputs, self.output) for n in (*x.type.shape, *x.strides))
        formulas = (*self.op.operands, self.op.epilogue)
        subscripts = (each.element.variables - set(axes_of(each.shape)) for each in formulas)
        found = set().union(*subscripts, *(as_index(size).variables for size in sizes))
        return frozenset(each for each in found if each.dtype is INDEX)

    @property
    def kind(self) -> str:
        """What reports call it, unless its kernel has a better name."""
        if self.op.anchor is not None:
            return type(self.op.anchor).__name__.lower()
        return "copy" if self.op.epilogue.element.op == "load" else "elementwise"

    @property
    def can_be_replayed(self) -> bool:
        """Validation follows an accelerator's tasks for every value of the dimensions."""
        return prod(greatest(dim) - least(dim) + 1 for dim in self.dims) <= MOST_SHAPES


@dataclass(frozen=True)
class Input:
    position: int


@dataclass(frozen=True)
class Packed:
    """A constant input, rearranged at compile time."""

    position: int
    pack: Callable[[Array], Array]


@dataclass(frozen=True)
class Tabulated:
    """Expressions over constant inputs, evaluated at compile time. Their values are stacked just
    before the last axis."""

    elements: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    positions: tuple[tuple[ir.Buffer, int], ...]
    """Of the input behind each buffer that they read."""

    def table(self, stored: Callable[[int], Array]) -> Array:
        sizes = [axis.size for axis in self.axes]
        grid = dict(
            zip((a.variable for a in self.axes), np.indices(sizes, sparse=True), strict=True)
        )
        sources: Any = {buffer: stored(at).reshape(-1) for buffer, at in self.positions}
        values = [np.broadcast_to(evaluate(each, grid, sources), sizes) for each in self.elements]
        return np.stack(values, -2)


class Output:
    pass


class Scratch:
    pass


Parameter = Input | Packed | Tabulated | Output | Scratch


@dataclass(frozen=True)
class Kernel:
    parameters: dict[ir.Buffer, Parameter]
    body: ir.Block


@dataclass(frozen=True)
class Solution:
    kind: str
    schedule: str
    kernels: tuple[Kernel, ...]
    """To be called in this order."""
    is_tunable: bool = False
    """Whether it offered any menu."""
    engine: str = CORE
    """Where it runs: on the core, or on the accelerator of this name."""
    reason: str = ""
    """Why there, if the target has an accelerator."""


class KernelBuilder(LoopBuilder):
    def __init__(self, problem: Problem, selector: Selector) -> None:
        super().__init__()
        self.problem = problem
        self.selector = selector
        self.target = selector.target
        self._parameters: dict[ir.Buffer, Parameter] = {}
        self._derived: dict[int, Packed] = {}
        self._stages = 0
        self._stage_output: Formula | None = None

    @contextmanager
    def stage(self, op: Fused, output: Formula) -> Iterator[None]:
        """Poses a smaller problem for a while, so that another kernel can write part of this one.

        Its formulas may use the variables of open loops, and load from scratch buffers.
        """
        whole, self._stage_output = self.problem, output
        self._stages += 1
        self.problem = replace(whole, op=op, output=replace(whole.output, type=output.type))
        yield
        self.problem, self._stage_output = whole, None

    def _own_name(self, name: str) -> str:
        return name if self._stage_output is None else f"{name}{self._stages}"

    def _declare(
        self,
        name: str,
        dtype: DType,
        size: Dim,
        parameter: Parameter,
        space: ir.Space | None = None,
    ) -> ir.Buffer:
        writable = isinstance(parameter, Output | Scratch)
        buffer = ir.Buffer(name, dtype, as_dim(size), writable, space=space)
        self._parameters[buffer] = parameter
        return buffer

    def caches(self, needing: Allowance = Allowance.BLOCKS) -> Sequence[Memory]:
        """Those to plan for: none, if the scratch memory that it takes is not allowed."""
        return self.target.caches if self.problem.allowance >= needing else ()

    @property
    def scratch_limit(self) -> int:
        """The bytes of scratch memory that a schedule other than the default may take."""
        target = self.target
        if self.problem.allowance is Allowance.NONE:
            return 0
        home = target.memory_of("data")
        return min([home.size // _PARTS_OF_THE_MEMORY, *(c.size for c in target.caches[-1:])])

    def decide(self, menu: Menu[Schedule]) -> Schedule:
        return self.problem.chooser.decide(menu)

    def in_memory(self, formula: Formula) -> Formula:
        """The formula with each of its loads turned into one from a flat buffer."""

        def flatten(found: Expr) -> Expr:
            if isinstance(found.value, ir.Buffer):
                return found
            tensor, position = self.problem.inputs[found.value], found.value
            parameter = self._derived.get(position, Input(position))
            buffer = self._declare(f"in{position}", found.dtype, tensor.size, parameter)
            return buffer[dot(found.args, tensor.strides)]

        return replace(formula, element=expand_fields(replace_loads(formula.element, flatten)))

    @property
    def output(self) -> Formula:
        """The element of the output buffer at each position."""
        if self._stage_output is not None:
            return self._stage_output
        tensor = self.problem.output
        buffer = self._declare("out", tensor.type.dtype, tensor.size, Output())
        shape = tensor.type.shape
        return Formula(shape, buffer[dot(axes_of(shape), tensor.strides) + tensor.offset])

    def derived(self, position: int, type: TensorType, derive: Callable[[Array], Array]) -> int:
        """The position of one more constant input, made from another at compile time."""
        inputs = (*self.problem.inputs, Tensor(type, strides_of(type.shape), type.size, True))
        self.problem = replace(self.problem, inputs=inputs)
        self._derived[len(inputs) - 1] = Packed(position, derive)
        return len(inputs) - 1

    def packed(
        self, dtype: DType, size: Dim, parameter: Packed, name: str = "weights"
    ) -> ir.Buffer:
        if source := self._derived.get(parameter.position):
            pack = parameter.pack
            parameter = Packed(source.position, lambda data: pack(source.pack(data)))
        return self._declare(self._own_name(name), dtype, size, parameter)

    def is_constant(self, buffer: ir.Buffer) -> bool:
        parameter = self._parameters[buffer.whole]
        return isinstance(parameter, Input) and self.problem.inputs[parameter.position].is_constant

    def stays_in_cache(self, buffer: ir.Buffer) -> bool:
        """Whether it is tiny, or scratch memory that the first cache can hold."""
        is_scratch = isinstance(self._parameters.get(buffer.whole), Scratch)
        size = greatest(buffer.bytes) * (1 if is_scratch else _PARTS_OF_THE_MEMORY)
        return any(size < cache.size for cache in self.target.caches[:1])

    def tabulated(
        self, name: str, elements: Sequence[Expr], axes: Sequence[Axis], which: Expr
    ) -> Expr:
        """The value of one of `elements`, from a table. They may read only constant inputs."""
        read = ((each.value, self._parameters[each.value]) for each in loads_in(*elements))
        positions = tuple((buffer, at.position) for buffer, at in read if isinstance(at, Input))
        *outer, last = axes
        shape = (*(axis.size for axis in outer), len(elements), last.size)
        table = Tabulated(tuple(elements), tuple(axes), positions)
        buffer = self._declare(name, elements[0].dtype, product(shape), table)
        return buffer[dot((*(a.variable for a in outer), which, last.variable), strides_of(shape))]

    def scratch(
        self, name: str, dtype: DType, size: Dim, space: ir.Space | None = None
    ) -> ir.Buffer:
        """Working memory for the length of the call: in the arena, or on the accelerator."""
        return self._declare(self._own_name(name), dtype, size, Scratch(), space)

    def vector_widths(self, widest_bits: int) -> Sequence[int]:
        """The lane counts at which elements this wide fill 1, 2, 4 and 8 registers."""
        if widest_bits > self.target.instruction_set.elen:
            return ()
        return [lmul * self.target.vlen // widest_bits for lmul in (1, 2, 4, 8)]

    def kernel(self) -> Kernel:
        """The finished kernel, with only the parameters that it turned out to use."""
        body, present = self.finish(), unit_axes_present(self.problem.output.type.shape)
        if body and present is not TRUE:
            body = (ir.If(present, body),)
        used = {buffer for statement in ir.walk_block(body) for buffer in ir.buffers_of(statement)}
        return Kernel({b: p for b, p in self._parameters.items() if b in used}, body)
