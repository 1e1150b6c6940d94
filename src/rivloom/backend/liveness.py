"""Live ranges over a function's instructions in layout order.

Instruction `n` reads at point `2n` and writes at `2n + 1`. A range is a list of half-open spans of
points, with holes where the register holds nothing that is needed.
"""

from __future__ import annotations

from rivloom.backend.machine import Block, MachineFunction, Operation, Register

Span = tuple[int, int]
Access = tuple[Operation, list[Register], list[Register]]
"""An instruction with the registers of one file that it reads, and those that it writes."""


def live_ranges(function: MachineFunction, file: str) -> dict[Register, list[Span]]:
    """The ranges of one file's registers, in an order that depends on nothing but the function."""
    accesses = {
        block: [
            (op, [r for r in op.reads if r.file == file], [r for r in op.writes if r.file == file])
            for op in block
        ]
        for block in function.blocks
    }
    everything = [access for block in function.blocks for access in accesses[block]]
    spans: dict[Register, list[Span]] = {
        register: [] for _, reads, writes in everything for register in reads + writes
    }

    def add(register: Register, start: int, stop: int) -> None:
        later = spans[register]
        if later and later[-1][0] <= stop:
            stop = later.pop()[1]
        later.append((start, stop))

    leaving, point = _live_out(function, accesses), 2 * len(everything)
    for block in reversed(function.blocks):
        live = dict.fromkeys(leaving[block], point)
        for op, reads, writes in reversed(accesses[block]):
            point -= 2
            for register in writes:
                add(register, point + (not op.early_result), live.pop(register, point + 2))
            for register in reads:
                live.setdefault(register, point + 1)
        for register, stop in live.items():
            if point < stop:
                add(register, point, stop)
    return {register: found[::-1] for register, found in spans.items()}


def _live_out(
    function: MachineFunction, accesses: dict[Block, list[Access]]
) -> dict[Block, set[Register]]:
    """The registers whose values may be read after each block."""
    exposed: dict[Block, set[Register]] = {}
    written: dict[Block, set[Register]] = {}
    for block in function.blocks:
        exposed[block], written[block] = set(), set()
        for _, reads, writes in accesses[block]:
            exposed[block].update(each for each in reads if each not in written[block])
            written[block].update(writes)
    successors = function.successors()
    leaving: dict[Block, set[Register]] = {block: set() for block in function.blocks}
    changed = True
    while changed:
        changed = False
        for block in reversed(function.blocks):
            needed = leaving[block].union(*(exposed[each] for each in successors[block]))
            if len(needed) > len(leaving[block]):
                leaving[block], changed = needed, True
                exposed[block] |= needed - written[block]
    return leaving
