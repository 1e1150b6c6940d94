"""Checks the memory plan: by replaying the entry point's calls, not by the planner's lifetimes."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping

from rivloom.compiled import ALIGNMENT
from rivloom.expr import greatest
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


def validate_plan(module: ir.Module, sizes: Mapping[ir.Space, int]) -> None:
    """`sizes` has the bytes of the arena and of the weights."""
    for call in module.calls:
        for actual, formal in zip(call.buffers, call.function.buffers, strict=True):
            if problem := _argument_problem(actual, formal, module.places[actual], sizes):
                raise ValidationError(call.layer, *problem)
    _Replay(module).block(module.entry.body, [])


def _argument_problem(
    actual: ir.Buffer, formal: ir.Buffer, place: ir.Place, sizes: Mapping[ir.Space, int]
) -> tuple[Rule, str] | None:
    if formal.writable and place.space not in (ir.Space.ARENA, ir.Space.OUTPUT):
        return Rule.READ_ONLY, f"it writes to {actual}"
    if place.offset % ALIGNMENT:
        return Rule.ALIGNMENT, f"{actual} starts at {place.offset}, not a multiple of {ALIGNMENT}"
    end = place.offset + greatest(actual.bytes)
    if place.offset < 0 or end > sizes.get(place.space, end):
        return (
            Rule.PLACEMENT,
            f"{actual} takes bytes {place.offset} to {end} of the {place.space.value}",
        )
    if not Knowledge().proves(formal.size, actual.size):
        return (
            Rule.BOUNDS,
            f"{actual} has {actual.size} elements, and the kernel uses {formal.size}",
        )
    return None


Intact = list[tuple[int, int, str]]
"""The buffers whose content is in the arena, as start, end and name, in order of address."""


class _Replay:
    def __init__(self, module: ir.Module) -> None:
        self._spans = {
            buffer: (place.offset, place.offset + greatest(buffer.bytes), buffer.name)
            for buffer, place in module.places.items()
            if place.space is ir.Space.ARENA and greatest(buffer.bytes)
        }

    def block(self, block: ir.Block, intact: Intact) -> Intact:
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

    def _call(self, call: ir.Call, intact: Intact) -> None:
        """Writes come first, and everything must outlast them: a kernel works on all at once."""
        for actual, formal in zip(call.buffers, call.function.buffers, strict=True):
            if formal.writable and (span := self._spans.get(actual)):
                first = last = bisect_left(intact, (span[1],))
                while first and intact[first - 1][1] > span[0]:
                    first -= 1
                intact[first:last] = [span]
        self._read(call.buffers, intact, call.layer)

    def _read(self, buffers: Iterable[ir.Buffer], intact: Intact, where: str) -> None:
        for buffer in buffers:
            span = self._spans.get(buffer)
            if span and intact[bisect_left(intact, span) :][:1] != [span]:
                detail = (
                    f"{buffer} at bytes {span[0]} to {span[1]} of the arena has been overwritten"
                )
                raise ValidationError(where, Rule.OVERLAP, detail)
