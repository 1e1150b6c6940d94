"""Live ranges over a function's instructions in layout order.

Instruction `n` reads at point `2n` and writes at `2n + 1`. A range is a list of half-open spans of
points, with holes where the register holds nothing that is needed.
"""

from __future__ import annotations

from rivloom.backend.machine import Block, MachineFunction, Register

Span = tuple[int, int]


def live_out(function: MachineFunction) -> dict[Block, set[Register]]:
    """The registers whose values may be read after each block."""
    exposed: dict[Block, set[Register]] = {}
    written: dict[Block, set[Register]] = {}
    for block in function.blocks:
        exposed[block], written[block] = set(), set()
        for op in block:
            exposed[block].update(each for each in op.reads if each not in written[block])
            written[block].update(op.writes)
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


def live_ranges(function: MachineFunction) -> dict[Register, list[Span]]:
    """The ranges, in an order that depends on nothing but the function."""
    leaving = live_out(function)
    operations = list(function.operations())
    spans: dict[Register, list[Span]] = {
        register: [] for op in operations for register in (*op.reads, *op.writes)
    }

    def add(register: Register, start: int, stop: int) -> None:
        later = spans[register]
        if later and later[-1][0] <= stop:
            stop = later.pop()[1]
        later.append((start, stop))

    point = 2 * len(operations)
    for block in reversed(function.blocks):
        live = dict.fromkeys(leaving[block], point)
        for op in reversed(list(block)):
            point -= 2
            for register in op.writes:
                add(register, point + (not op.early_result), live.pop(register, point + 2))
            for register in op.reads:
                live.setdefault(register, point + 1)
        for register, stop in live.items():
            if point < stop:
                add(register, point, stop)
    return {register: found[::-1] for register, found in spans.items()}
