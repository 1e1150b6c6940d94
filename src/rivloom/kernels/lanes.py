"""The columns of a register tile: the lanes of a vector or, where the target has no vector
instruction for the work, a few scalar registers that stand in for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil, inf

from rivloom.expr import LANE, Dim, DType, Expr, as_dim, greatest, loads_in, vector_var, walk
from rivloom.expr.fields import has_fields
from rivloom.kernels.kernel import KernelBuilder
from rivloom.kernels.pressure import VECTOR_REGISTERS, registers_needed
from rivloom.loops.ir import Buffer
from rivloom.loops.unroll import at_lane, unroll_lanes
from rivloom.targets.model import Content
from rivloom.targets.timing import Timing

_SCALAR_COUNTS = (1, 2, 3, 4)
_FLOAT_REGISTERS, _INTEGER_REGISTERS = 26, 16
"""What a tile may take. The rest hold operands, and among the integer ones pointers too."""


@dataclass(frozen=True)
class Lanes:
    builder: KernelBuilder
    dtype: DType
    count: int
    in_vectors: bool

    @property
    def instructions(self) -> int:
        """How many it takes to do one thing to every lane."""
        return 1 if self.in_vectors else self.count

    @property
    def capacity(self) -> int:
        """How many values of this many lanes the registers hold."""
        if self.in_vectors:
            return VECTOR_REGISTERS // self.builder.selector.group_size(self.dtype, self.count)
        return (_FLOAT_REGISTERS if self.dtype.is_float else _INTEGER_REGISTERS) // self.count

    def temporaries(self, value: Expr) -> int:
        """How much of the capacity the evaluation of `value` needs."""
        if not self.in_vectors:
            return 0
        selector = self.builder.selector
        registers = sum(
            registers_needed(v, self.count, selector) for v in selector.in_machine_types(value)
        )
        return ceil(registers * self.capacity / VECTOR_REGISTERS)

    def cost(self, value: Expr, into: Expr | None = None) -> float:
        if self.in_vectors:
            return self.builder.selector.cost(value, self.count, into)
        place = None if into is None else at_lane(into, 0)
        return self.count * self.builder.selector.cost(at_lane(value, 0), 0, place)

    def timing(self, value: Expr, into: Expr | None = None) -> Timing:
        if self.in_vectors:
            return self.builder.selector.timing(value, self.count, into)
        place = None if into is None else at_lane(into, 0)
        one = self.builder.selector.timing(at_lane(value, 0), 0, place)
        return replace(one, occupancy=one.occupancy * self.count)

    def load_timing(self, content: Content, dtype: DType | None = None) -> Timing:
        """Of consecutive elements, from the first cache or else from the memory that holds them."""
        if dtype is not None and dtype is not self.dtype:
            return replace(self, dtype=dtype).load_timing(content)
        target, timing = self.builder.target, self.timing(self.element)
        if target.caches:
            return timing
        memory = target.memory_of(content)
        transfer = self.count * self.dtype.bits / 8 / memory.bandwidth
        latency = max(timing.latency, ceil(memory.latency + transfer - 1))
        return replace(timing, latency=latency, occupancy=max(timing.occupancy, transfer))

    def store_timing(self) -> Timing:
        return self.timing(vector_var("value", self.dtype), into=self.element)

    @property
    def element(self) -> Expr:
        """A typical access."""
        return Buffer("buffer", self.dtype, self.count)[LANE]

    @contextmanager
    def region(self, length: Dim) -> Iterator[None]:
        """The code written inside runs on the first `length` lanes."""
        if self.in_vectors:
            with self.builder.vector(length, self.count):
                yield
            return
        with self.builder.block() as body:
            yield
        for statement in unroll_lanes(tuple(body), self.count):
            self.builder.emit(statement)


def lanes_for(
    builder: KernelBuilder,
    sums: Callable[[bool], DType],
    step_in: Callable[[Lanes], Expr],
    columns: Dim,
) -> list[Lanes]:
    """The widths at which the target can do the work of a tile's inner loop, which `step_in` gives.
    `sums` is the type of its result, in vectors or not."""
    widths = builder.vector_widths(sums(True).bits)
    useful = [count for count in widths if count == widths[0] or count < 2 * greatest(columns)]
    vectors = [Lanes(builder, sums(True), count, True) for count in useful]
    # Scalar lanes cannot be switched off, so their number must divide the columns.
    counts = [count for count in _SCALAR_COUNTS if as_dim(columns % count) == 0]
    scalars = [Lanes(builder, sums(False), count, False) for count in counts]
    right = builder.problem.op.operands[-1].element
    stored = [] if has_fields(right) else loads_in(right)[:1]

    def cycles(lanes: Lanes) -> float:
        """For one lane."""
        moving = lanes.cost(lanes.element, into=lanes.element)
        loads = [lanes.cost(replace(lanes, dtype=each.dtype).element) for each in stored]
        return lanes.cost(step_in(lanes)) / lanes.count if max([moving, *loads]) < inf else inf

    if len(builder.selector.in_machine_types(step := step_in(scalars[0]))) != 1:
        return []
    vectors = [lanes for lanes in vectors if cycles(lanes) < inf]
    # Only bits are ever counted faster without vectors.
    counts_bits = any(part.op == "count_ones" for part in walk(step))
    if vectors and not (counts_bits and cycles(scalars[0]) < min(map(cycles, vectors))):
        return vectors
    return vectors + [lanes for lanes in scalars if cycles(lanes) < inf]
