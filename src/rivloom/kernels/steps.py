"""What lowering made of each node, and how reports see that."""

from __future__ import annotations

from dataclasses import dataclass

from rivloom.compiled import Argument, Call, Layer, Location
from rivloom.graph.fused import Fused
from rivloom.graph.ir import Node
from rivloom.graph.printer import format_node
from rivloom.kernels.kernel import Problem, Solution, Tensor
from rivloom.loops import ir


@dataclass(frozen=True)
class Step:
    """What became of one node."""

    node: Node
    problem: Problem
    solution: Solution
    calls: tuple[ir.Call, ...]
    result: ir.Buffer
    tensor: Tensor
    """The result, as it lies in that buffer."""
    mark: str
    peak_macs: float | None

    @property
    def title(self) -> str:
        """How messages refer to its result."""
        name, sources = self.node.output.name, self.node.sources
        return repr(name) if name else f"a result of {sources[0]!r}" if sources else "a copy"

    def layer(self, module: ir.Module) -> Layer:
        """The step as reports see it, once its buffers have places."""
        assert isinstance(self.node.op, Fused)
        place = module.places[self.result]
        value, port = self.node.output, place.port if place.space is ir.Space.OUTPUT else None
        offset = module.offset_of(self.result) + self.tensor.offset * value.dtype.bits // 8
        spaces = place.space is ir.Space.STATE, place.space is ir.Space.SCRATCHPAD
        return Layer(
            self.node.sources,
            self.solution.kind,
            self.solution.schedule,
            self.node.op.macs,
            tuple(_reported(call, module) for call in self.calls),
            self.mark,
            Location(value.name, value.type, self.tensor.strides, port, offset, *spaces),
            format_node(self.node),
            self.solution.engine,
            self.solution.reason,
            self.peak_macs,
        )


def _reported(call: ir.Call, module: ir.Module) -> Call:
    def argument(formal: ir.Buffer, actual: ir.Buffer) -> Argument:
        place, offset = module.places[actual], module.offset_of(actual)
        return Argument(
            place.space.value, place.port, offset, formal.bytes, formal.writable, actual.name
        )

    return Call(call.function.name, tuple(map(argument, call.function.buffers, call.buffers)))
