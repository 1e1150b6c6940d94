"""Orders the instructions of each block for an in-order core, after register allocation.

It follows the simulator's issue rules. At each step it takes the ready instruction with the longest
path behind it, and first slips in any others that do not hold that one up.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from rivloom.backend.machine import MachineFunction, Operation, Register
from rivloom.backend.vector_state import sets_state
from rivloom.targets import Target
from rivloom.targets.timing import timing_of

_LOOKAHEAD = 12
"""How many ready instructions are tried as fillers."""
_VECTOR_STATE, _ACCELERATOR = "vtype", "accelerator"
_RANK = attrgetter("rank")


@dataclass(eq=False, slots=True)
class _Node:
    op: Operation
    pipe: str | None
    latency: int
    occupancy: float
    followers: dict[_Node, int] = field(default_factory=dict)
    """Each with the cycles that must pass between the two."""
    waiting_for: int = 0
    earliest: int = 0
    height: float = 0
    """Cycles from its issue to the end of the block."""
    rank: tuple[float, int] = (0, 0)


@dataclass(slots=True)
class _Core:
    """The issue stage, after some instructions."""

    width: int
    cycle: int = 0
    issued: int = 0
    writeback: int = 0
    pipes: dict[str | None, float] = field(default_factory=lambda: defaultdict(float))

    def when(self, node: _Node) -> int:
        slot = self.cycle + (self.issued >= self.width)
        return max(slot, node.earliest, int(self.pipes[node.pipe]), self.writeback - node.latency)

    def issue(self, node: _Node) -> None:
        cycle = self.when(node)
        if node.pipe:
            self.pipes[node.pipe] = max(cycle, self.pipes[node.pipe]) + node.occupancy
        self.issued = self.issued + 1 if cycle == self.cycle else 1
        self.cycle, self.writeback = cycle, cycle + node.latency


def schedule_function(
    function: MachineFunction, target: Target, weights: Collection[object] = ()
) -> None:
    """`weights` are those of its buffers that lie in the weights' memory."""
    for block in function.blocks:
        if block.depth and len(block.operations) > 2:
            nodes = _dependences(block.operations, target, weights)
            _rank(nodes, target.exposed_latency)
            block.operations = _schedule(nodes, target)


def _weights_latency(operations: Sequence[Operation], target: Target) -> int:
    """How long scalar code waits for a weight. Vector kernels load theirs ahead by themselves, and
    where all memory is slow, `_rank` puts every load first."""
    if target.caches or target.exposed_latency or any(x.instruction.is_vector for x in operations):
        return 0
    return target.memory_of("weights").latency


def _dependences(
    operations: Sequence[Operation], target: Target, weights: Collection[object]
) -> list[_Node]:
    nodes: list[_Node] = []
    weights_latency = _weights_latency(operations, target)
    writer: dict[object, _Node] = {}
    readers: dict[object, list[_Node]] = defaultdict(list)

    def order(first: _Node, then: _Node, cycles: int) -> None:
        known = first.followers.get(then)
        if first is not then and (known is None or known < cycles):
            then.waiting_for += known is None
            first.followers[then] = cycles

    for op in operations:
        timing = timing_of(target, op.instruction, op.state.vtype if op.state else None)
        node = _Node(op, timing.pipe, timing.latency, timing.occupancy)
        reads, writes = _resources(op)
        for resource in reads:
            if earlier := writer.get(resource):
                wait = max(earlier.latency, weights_latency * (earlier.op.buffer in weights))
                order(earlier, node, wait if isinstance(resource, tuple) else 0)
            readers[resource].append(node)
        for resource in writes:
            if earlier := writer.get(resource):
                order(earlier, node, 0)
            for earlier in readers.pop(resource, ()):
                order(earlier, node, 0)
            writer[resource] = node
        nodes.append(node)
    return nodes


def _resources(op: Operation) -> tuple[list[object], list[object]]:
    """What it reads and writes: registers, as tuples, buffers, the vector state, and the
    accelerator, whose commands no access may pass."""
    reads, writes = _units(op.reads), _units(op.writes)
    if op.instruction.drives_accelerator:
        writes.append(_ACCELERATOR)
    if op.buffer is not None:
        reads.append(_ACCELERATOR)
        (writes if op.instruction.mentions("store") else reads).append(op.buffer)
    if op.instruction.is_vector:
        reads.append(_VECTOR_STATE)
    elif op.state and sets_state(op):
        writes.append(_VECTOR_STATE)
    return reads, writes


def _units(registers: Sequence[Register]) -> list[object]:
    units: list[object] = []
    for register in registers:
        units += register.units()
    return units


def _rank(nodes: Sequence[_Node], memory_latency: int) -> None:
    """What follows on the same pipe counts as a path too, since it must wait its turn."""
    queued: dict[str | None, float] = {}
    for position, node in reversed(list(enumerate(nodes))):
        paths = [cycles + follower.height for follower, cycles in node.followers.items()]
        node.height = max(node.latency, queued.get(node.pipe, 0) + node.occupancy, *paths)
        node.height += memory_latency * node.op.instruction.mentions("load")
        node.rank = -node.height, position
        if node.pipe:
            queued[node.pipe] = node.height


def _schedule(nodes: list[_Node], target: Target) -> list[Operation]:
    core = _Core(target.core.issue_width)
    ready = sorted((node for node in nodes if not node.waiting_for), key=_RANK)
    result: list[Operation] = []
    while ready:
        chosen = _pick(ready, core)
        ready.remove(chosen)
        core.issue(chosen)
        result.append(chosen.op)
        for follower, cycles in chosen.followers.items():
            follower.earliest = max(follower.earliest, core.cycle + cycles)
            follower.waiting_for -= 1
            if not follower.waiting_for:
                insort(ready, follower, key=_RANK)
    return result


def _pick(ready: list[_Node], core: _Core) -> _Node:
    """Lines instructions up, the most urgent last. Each that joins goes in front, provided that
    all behind it still issue when they would have. Gives the one in front."""
    front = ready[0]
    start = core.when(front)
    starts = {front.pipe: start}
    free_slots = core.width - 1 - (core.issued if start == core.cycle else 0)
    for node in ready[1:_LOOKAHEAD]:
        if start == core.cycle and not free_slots:
            break
        cycle = core.when(node)
        if cycle + (not free_slots) > start or cycle + node.latency > start + front.latency:
            continue
        if node.pipe in starts and node.pipe and int(cycle + node.occupancy) > starts[node.pipe]:
            continue
        if cycle < start:
            free_slots = core.width - (core.issued if cycle == core.cycle else 0)
        front, start, free_slots = node, cycle, free_slots - 1
        starts[node.pipe] = cycle
    return front
