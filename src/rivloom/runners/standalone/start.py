"""The state in which a program starts: its memory, and its arguments on the stack."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from rivloom.errors import Error
from rivloom.isa.registers import REGISTER_NUMBERS
from rivloom.runners.loader import Executable
from rivloom.runners.standalone.pages import PAGE, page_end, page_start
from rivloom.sim.address_space import Mapping, untouched_zeros
from rivloom.sim.machine import Machine

_SP = REGISTER_NUMBERS["sp"][1]
_AT_NULL, _AT_PHDR, _AT_PHENT, _AT_PHNUM, _AT_PAGESZ, _AT_ENTRY = 0, 3, 4, 5, 6, 9
_AT_HWCAP, _AT_SECURE, _AT_RANDOM, _AT_EXECFN = 16, 23, 25, 31
_NOT_SO_RANDOM = bytes(range(0x51, 0x61))  # so that every run is the same
_STACK_ALIGNMENT = 16


def map_bare_metal(machine: Machine, executable: Executable) -> int:
    """All the target's memories, and pages for what the program has outside them. Nothing is
    protected. Returns how many bytes lie outside."""
    target = machine.target
    wanted = [
        range(page_start(start), page_end(start + at.size))
        for at in executable.segments
        for start in {at.address, at.load_address}
    ]
    outside = _without(wanted, list(target.address_map.values()))
    memories = [*target.address_map.items(), *((target.home_of("data"), at) for at in outside)]
    machine.space.arrange(
        [
            Mapping(span.start, untouched_zeros(span.stop - span.start), memory, executable=True)
            for memory, span in memories
        ]
    )
    return sum(span.stop - span.start for span in outside)


def load_bare_metal(machine: Machine, executable: Executable) -> None:
    for segment in executable.segments:
        for mapping in machine.space.mappings:
            offset = segment.load_address - mapping.address
            part = segment.content[max(-offset, 0) : max(len(mapping.content) - offset, 0)]
            mapping.content[max(offset, 0) :][: len(part)] = part


def _without(spans: Sequence[range], holes: Sequence[range]) -> list[range]:
    """The addresses that are in a span and in no hole, in as few ranges as can be."""
    edges = sorted({edge for span in (*spans, *holes) for edge in (span.start, span.stop)})
    left: list[range] = []
    for start, stop in pairwise(edges):
        if any(start in span for span in spans) and not any(start in hole for hole in holes):
            joins = left and left[-1].stop == start
            left.append(range(left.pop().start if joins else start, stop))
    return left


def push_arguments(
    machine: Machine, executable: Executable, top: int, arguments: Iterable[str]
) -> None:
    """The stack that Linux starts a process with: argc, argv, no environment, and auxv."""
    strings = [os.fsencode(text) + b"\0" for text in (executable.name, *arguments)]
    block = _NOT_SO_RANDOM + b"".join(strings)
    argv = list(accumulate(map(len, strings[:-1]), initial=top - len(block) + len(_NOT_SO_RANDOM)))
    extensions = machine.target.instruction_set.extensions
    auxv = {
        **dict(zip((_AT_PHDR, _AT_PHENT, _AT_PHNUM), executable.program_headers, strict=True)),
        _AT_PAGESZ: PAGE,
        _AT_ENTRY: executable.entry,
        _AT_HWCAP: sum(1 << ord(letter) - ord("a") for letter in "imafdcv" if letter in extensions),
        _AT_SECURE: 0,
        _AT_RANDOM: top - len(block),
        _AT_EXECFN: argv[0],
        _AT_NULL: 0,
    }
    words = [len(argv), *argv, 0, 0, *(word for entry in auxv.items() for word in entry)]
    table = b"".join(word.to_bytes(executable.xlen // 8, "little") for word in words)
    content = table + bytes((top - len(block) - len(table)) % _STACK_ALIGNMENT) + block
    if (stack := machine.space.bytes_at(top - len(content), len(content))) is None:
        raise Error("the program's arguments do not fit on its stack")
    stack.data[:] = content
    machine.set_register(_SP, top - len(content))
