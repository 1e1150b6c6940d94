"""Checks the memory plan: by replaying the entry point's calls, not by the planner's lifetimes."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import pairwise

from rivloom.compiled import ALIGNMENT
from rivloom.expr import Dim, as_dim, greatest, least
from rivloom.expr.bounds import Knowledge
from rivloom.loops import ir
from rivloom.targets import Target
from rivloom.targets.model import Content
from rivloom.validate.rules import ENTRY, Rule, ValidationError


def validate_capacity(target: Target, needs: Mapping[Content, int], where: str) -> None:
    """`needs` gives the bytes of code, of weights and of data."""
    totals = Counter[str]()
    for content, size in needs.items():
        totals[target.home_of(content)] += size
    for name, total in totals.items():
        if total > (size := target.memory[name].size):
            parts = ", ".join(
                f"{n:,} of {c}" for c, n in needs.items() if target.home_of(c) == name
            )
            detail = f"memory {name} has {size:,} bytes and needs {total:,} ({parts})"
            raise ValidationError(where, Rule.CAPACITY, detail)


def validate_plan(module: ir.Module, sizes: Mapping[ir.Space, Dim]) -> None:
    """`sizes` has the bytes of each space that is not one of the caller's buffers."""
    kernels = set(module.kernels)
    for call in module.calls:
        if call.function not in kernels:
            raise ValidationError(call.layer, Rule.JUMP, f"{call.function.name} is not a kernel")
        for actual, formal in zip(call.buffers, call.function.buffers, strict=True):
            problem = _argument_problem(call, actual, formal, module.places[actual])
            if problem := problem or _place_problem(actual, module, sizes):
                raise ValidationError(call.layer, *problem)
    for buffer in module.places:  # the entry point reads some by itself
        if problem := _place_problem(buffer, module, sizes):
            raise ValidationError(ENTRY, *problem)
    _Replay(module).run()


def _place_problem(
    buffer: ir.Buffer, module: ir.Module, sizes: Mapping[ir.Space, Dim]
) -> tuple[Rule, str] | None:
    """A space without a size is the caller's, and holds just this buffer."""
    space, start = module.places[buffer].space, module.offset_of(buffer)
    if as_dim(start % ALIGNMENT) != 0:
        return Rule.ALIGNMENT, f"{buffer} starts at {start}, not a multiple of {ALIGNMENT}"
    end = as_dim(start + buffer.bytes)
    if least(start) < 0 or not _is_at_most(end, sizes.get(space, buffer.bytes)):
        return Rule.PLACEMENT, f"{buffer} takes bytes {start} to {end} of the {space.value}"
    return None


@lru_cache(maxsize=1024)
def _is_at_most(low: Dim, high: Dim) -> bool:
    return greatest(low) <= least(high) or Knowledge().proves(low, high)


def _extents(module: ir.Module) -> dict[ir.Buffer, tuple[int, int]]:
    """Where each buffer of the arena starts and ends. If that depends on the dimensions, these
    are ranks among the starts, by which two buffers are apart only if they always are."""
    starts = {
        b: module.offset_of(b) for b, at in module.places.items() if at.space is ir.Space.ARENA
    }
    if not module.offsets:
        return {b: (greatest(at), greatest(at) + greatest(b.bytes)) for b, at in starts.items()}
    order = sorted(dict.fromkeys(starts.values()), key=greatest)
    for lower, upper in pairwise(order):
        if not _is_at_most(lower, upper):
            raise ValidationError(ENTRY, Rule.PLACEMENT, f"offset {lower} may lie beyond {upper}")
    ranks, extents = {start: rank for rank, start in enumerate(order)}, {}
    for buffer, start in starts.items():
        end = as_dim(start + buffer.bytes)
        later = range(ranks[start] + 1, len(order))
        beyond = (at for at in later if greatest(end) <= greatest(order[at]))
        clear = next((at for at in beyond if _is_at_most(end, order[at])), len(order))
        extents[buffer] = ranks[start], clear
    return extents


def _argument_problem(
    call: ir.Call, actual: ir.Buffer, formal: ir.Buffer, place: ir.Place
) -> tuple[Rule, str] | None:
    if formal.writable and not place.space.is_writable:
        return Rule.READ_ONLY, f"it writes to {actual}"
    is_free = formal.space is None and place.space is not ir.Space.ACCUMULATOR
    if not is_free and formal.space is not place.space:
        return Rule.PLACEMENT, f"{actual} lies in the {place.space.value}, where it cannot use it"
    if formal.writable and call.buffers.count(actual) > 1:
        return Rule.OVERLAP, f"it writes to {actual}, and takes it for another buffer too"
    if formal.dtype is not actual.dtype or not Knowledge().proves(formal.size, actual.size):
        has, uses = (f"{each.dtype}[{each.size}]" for each in (actual, formal))
        return Rule.BOUNDS, f"{actual} is {has}, and the kernel uses {uses}"
    return None


_Span = tuple[int, int, str]
"""A buffer's start, end and name."""
_Intact = list[_Span]
"""The buffers whose content is in memory, in order of address."""

_PORT_DISTANCE = 1 << 64
_ON_CHIP = {ir.Space.SCRATCHPAD: -1, ir.Space.ACCUMULATOR: -2}


class _Replay:
    """Follows the writable spaces but the state, which it imagines far apart in one."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._spans: dict[ir.Buffer, _Span] = {}
        self._overwritten: dict[_Span, str] = {}
        extents = _extents(module)
        for buffer, place in module.places.items():
            if place.space is ir.Space.OUTPUT or place.space in _ON_CHIP:
                start = _ON_CHIP.get(place.space, place.port + 1) * _PORT_DISTANCE
                start += greatest(place.offset)
                extents[buffer] = start, start + greatest(buffer.bytes)
            if buffer in extents and greatest(buffer.bytes):
                self._spans[buffer] = *extents[buffer], buffer.name

    def run(self) -> None:
        intact, places = self.block(self._module.entry.body, []), self._module.places
        self._read((b for b in places if places[b].space is ir.Space.OUTPUT), intact, ENTRY)

    def block(self, block: ir.Block, intact: _Intact) -> _Intact:
        intact = list(intact)
        for statement in block:
            if isinstance(statement, ir.Call):
                self._call(statement, intact)
                continue
            self._read(ir.buffers_of(statement), intact, ENTRY)
            if isinstance(statement, ir.If):
                then, otherwise = (self.block(inner, intact) for inner in ir.blocks_of(statement))
                intact = sorted(set(then) & set(otherwise))
            elif isinstance(statement, ir.While):
                again = self.block(statement.body, self.block(statement.body, intact))
                intact = sorted(set(intact) & set(again))
                self._read(ir.buffers_of(statement), intact, ENTRY)
        return intact

    def _call(self, call: ir.Call, intact: _Intact) -> None:
        """Writes come first, and everything must outlast them: a kernel works on all at once."""
        self._read(call.keeps, intact, call.layer)
        for actual, formal in zip(call.buffers, call.function.buffers, strict=True):
            if formal.writable and (span := self._spans.get(actual)):
                first = last = bisect_left(intact, (span[1],))
                while first and intact[first - 1][1] > span[0]:
                    first -= 1
                self._overwritten |= {
                    lost: call.layer for lost in intact[first:last] if lost != span
                }
                intact[first:last] = [span]
        self._read(call.buffers, intact, call.layer)

    def _read(self, buffers: Iterable[ir.Buffer], intact: _Intact, where: str) -> None:
        for buffer in buffers:
            span = self._spans.get(buffer)
            if span is None or intact[bisect_left(intact, span) :][:1] == [span]:
                continue
            if span not in self._overwritten:
                raise ValidationError(where, Rule.UNWRITTEN, f"{buffer} may not have been written")
            detail = f"it needs {buffer}, which {self._overwritten[span]} overwrites"
            raise ValidationError(where, Rule.OVERLAP, detail)
