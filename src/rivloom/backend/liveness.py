"""Live ranges over a function's instructions in layout order.

Instruction `n` reads at point `2n` and writes at `2n + 1`. A range is a list of half-open spans of
points, with holes where the register holds nothing that is needed.
"""

from __future__ import annotations

from rivloom.backend.machine import Block, MachineFunction, Operation, Register

Span = tuple[int, int]
Access = tuple[int, Operation, list[Register], list[Register]]
"""An instruction's point, with the registers of one file that it reads and those that it writes."""


def accesses_of(function: MachineFunction, file: str) -> dict[Block, list[Access]]:
    """The instructions that touch the file."""
    accesses: dict[Block, list[Access]] = {}
    point = 0
    for block in function.blocks:
        accesses[block] = found = []
        for op in block:
            if touched := op.by_file.get(file):
                found.append((point, op, *touched))
            point += 2
    return accesses


def live_ranges(
    function: MachineFunction, accesses: dict[Block, list[Access]]
) -> dict[Register, list[Span]]:
    """The ranges of one file's registers, in an order that depends on nothing but the function."""
    spans: dict[Register, list[Span]] = {
        register: []
        for found in accesses.values()
        for _, _, reads, writes in found
        for register in reads + writes
    }
    if not spans:
        return spans

    def add(register: Register, start: int, stop: int) -> None:
        later = spans[register]
        if later and later[-1][0] <= stop:
            stop = later.pop()[1]
        later.append((start, stop))

    leaving, end = _live_out(function, accesses), 2 * sum(each.length for each in function.blocks)
    for block in reversed(function.blocks):
        live, start = dict.fromkeys(leaving[block], end), end - 2 * block.length
        for point, op, reads, writes in reversed(accesses[block]):
            for register in writes:
                add(register, point + (not op.early_result), live.pop(register, point + 2))
            for register in reads:
                live.setdefault(register, point + 1)
        for register, stop in live.items():
            if start < stop:
                add(register, start, stop)
        end = start
    return {register: found[::-1] for register, found in spans.items()}


def _live_out(
    function: MachineFunction, accesses: dict[Block, list[Access]]
) -> dict[Block, set[Register]]:
    """The registers whose values may be read after each block."""
    exposed: dict[Block, set[Register]] = {}
    written: dict[Block, set[Register]] = {}
    for block in function.blocks:
        exposed[block], written[block] = set(), set()
        for _, _, reads, writes in reversed(accesses[block]):
            exposed[block].difference_update(writes)
            exposed[block].update(reads)
            written[block].update(writes)
    leaving: dict[Block, set[Register]] = {block: set() for block in function.blocks}
    predecessors: dict[Block, list[Block]] = {block: [] for block in function.blocks}
    for block, following in function.successors().items():
        for each in following:
            predecessors[each].append(block)
    pending = [(block, exposed[block]) for block in function.blocks]
    while pending:
        block, needed = pending.pop()
        for earlier in predecessors[block]:
            if new := needed - leaving[earlier]:
                leaving[earlier] |= new
                pending.append((earlier, new - written[earlier]))
    return leaving
