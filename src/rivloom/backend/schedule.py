"""Orders the instructions of each block for an in-order core, after register allocation.

It follows the simulator's issue rules. At each step it takes the ready instruction with the longest
path behind it, and first slips in any others that do not hold that one up.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rivloom.backend.machine import MachineFunction, Operation
from rivloom.backend.vector_state import sets_state
from rivloom.targets import Target
from rivloom.targets.timing import Timing, timing_of

_LOOKAHEAD = 12
"""How many ready instructions are tried as fillers."""
_VECTOR_STATE = "vtype"


@dataclass(eq=False)
class _Node:
    op: Operation
    position: int
    timing: Timing
    followers: dict[_Node, int] = field(default_factory=dict)
    """Each with the cycles that must pass between the two."""
    waiting_for: int = 0
    earliest: int = 0
    height: float = 0

    def rank(self) -> tuple[float, int]:
        return -self.height, self.position


@dataclass(frozen=True)
class _Core:
    """The issue stage, after some instructions."""

    width: int
    cycle: int = 0
    issued: int = 0
    writeback: int = 0
    pipes: dict[str | None, float] = field(default_factory=dict)

    def when(self, node: _Node) -> int:
        timing = node.timing
        return max(
            self.cycle + (self.issued >= self.width),
            node.earliest,
            int(self.pipes.get(timing.pipe, 0)),
            self.writeback - timing.latency,
        )

    def after(self, node: _Node, cycle: int) -> _Core:
        timing, pipes = node.timing, self.pipes
        if timing.pipe:
            pipes = pipes | {timing.pipe: max(cycle, pipes.get(timing.pipe, 0)) + timing.occupancy}
        issued = self.issued + 1 if cycle == self.cycle else 1
        return _Core(self.width, cycle, issued, cycle + timing.latency, pipes)


def schedule_function(function: MachineFunction, target: Target) -> None:
    for block in function.blocks:
        if block.depth and len(block.operations) > 2:
            block.operations = _schedule(_dependences(block.operations, target), target)


def _dependences(operations: Sequence[Operation], target: Target) -> list[_Node]:
    nodes: list[_Node] = []
    writer: dict[object, _Node] = {}
    readers: dict[object, list[_Node]] = defaultdict(list)

    def order(first: _Node, then: _Node, cycles: int) -> None:
        if first is not then:
            then.waiting_for += then not in first.followers
            first.followers[then] = max(cycles, first.followers.get(then, 0))

    for position, op in enumerate(operations):
        vtype = op.state.vtype if op.state else None
        node = _Node(op, position, timing_of(target, op.instruction, vtype))
        reads, writes = _resources(op)
        for resource in reads:
            if earlier := writer.get(resource):
                order(earlier, node, earlier.timing.latency if isinstance(resource, tuple) else 0)
            readers[resource].append(node)
        for resource in writes:
            for earlier in filter(None, (writer.get(resource), *readers.pop(resource, ()))):
                order(earlier, node, 0)
            writer[resource] = node
        nodes.append(node)
    for node in reversed(nodes):
        paths = (cycles + follower.height for follower, cycles in node.followers.items())
        node.height = max(paths, default=node.timing.latency)
    return nodes


def _resources(op: Operation) -> tuple[list[object], list[object]]:
    """What it reads and writes: registers, as tuples, and buffers and the vector state."""
    reads: list[object] = [unit for register in op.reads for unit in register.units()]
    writes: list[object] = [unit for register in op.writes for unit in register.units()]
    if op.buffer is not None:
        (writes if op.instruction.mentions("store") else reads).append(op.buffer)
    if op.instruction.is_vector:
        reads.append(_VECTOR_STATE)
    elif op.state and sets_state(op):
        writes.append(_VECTOR_STATE)
    return reads, writes


def _schedule(nodes: list[_Node], target: Target) -> list[Operation]:
    core = _Core(target.core.issue_width)
    ready = sorted((node for node in nodes if not node.waiting_for), key=_Node.rank)
    result: list[Operation] = []
    while ready:
        chosen = _pick(ready, core)
        ready.remove(chosen)
        core = core.after(chosen, core.when(chosen))
        result.append(chosen.op)
        for follower, cycles in chosen.followers.items():
            follower.earliest = max(follower.earliest, core.cycle + cycles)
            follower.waiting_for -= 1
            if not follower.waiting_for:
                insort(ready, follower, key=_Node.rank)
    return result


def _pick(ready: list[_Node], core: _Core) -> _Node:
    urgent = ready[0]
    deadline = core.when(urgent)
    starts = [(core.when(node), rank, node) for rank, node in enumerate(ready[1:_LOOKAHEAD])]
    for cycle, _, filler in sorted(starts):
        if cycle <= deadline and core.after(filler, cycle).when(urgent) == deadline:
            return filler
    return urgent
