"""Follows the accesses of the core and an accelerator's queues, and finds those that may collide.

Each has a clock that tells how many of every other's signals it has come after. An access is safe
if its clock has passed all earlier ones that conflict with it, whatever the timing.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rivloom.expr import Array
from rivloom.loops import ir
from rivloom.loops.tasks import Event, Queue
from rivloom.validate.rules import Rule, ValidationError


class Agent(NamedTuple):
    queue: Queue
    unit: int = 0

    def __str__(self) -> str:
        if self.queue is Queue.HOST:
            return "the core"
        return f"the {self.queue} queue" + f" of unit {self.unit}" * bool(self.unit)


CORE = Agent(Queue.HOST)
_Clock = dict[Agent, int]


@dataclass(frozen=True)
class Area:
    """Runs of `length` elements, at each combination of some counts and steps."""

    start: int
    length: int
    repeats: tuple[tuple[int, int], ...] = ()

    @property
    def stop(self) -> int:
        return self.start + self.length + sum((count - 1) * step for count, step in self.repeats)

    def starts(self) -> Array:
        starts = np.array([self.start])
        for count, step in self.repeats:
            starts = np.add.outer(starts, np.arange(count) * step).reshape(-1)
        return starts

    def meets(self, other: Area) -> bool:
        if max(self.start, other.start) >= min(self.stop, other.stop):
            return False
        ours, theirs = np.sort(self.starts()), other.starts()
        before = np.searchsorted(ours, theirs + other.length) - 1
        return bool(((before >= 0) & (ours[before] + self.length > theirs)).any())


class _Access(NamedTuple):
    area: Area
    signals: int
    """How many its queue had given."""


class Order:
    """Of one run of a kernel, from its start or its last drain."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._clocks: dict[Agent, _Clock] = defaultdict(dict)
        self._events: dict[tuple[int, int], deque[_Clock]] = defaultdict(deque)
        self._pending: dict[ir.Buffer, dict[tuple[Agent, bool], list[_Access]]] = defaultdict(dict)

    def issue(self, queue: Queue, unit: int) -> Agent:
        """Whatever enters a queue comes after all that the core has waited for."""
        if queue is Queue.HOST:
            return CORE
        self._learn(agent := Agent(queue, unit), self._clocks[CORE])
        return agent

    def _learn(self, agent: Agent, other: _Clock) -> None:
        clock = self._clocks[agent]
        clock.update((each, n) for each, n in other.items() if n > clock.get(each, 0))

    def signal(self, queue: Queue, unit: int, event: Event) -> None:
        clock = self._clocks[agent := self.issue(queue, unit)]
        clock[agent] = clock.get(agent, 0) + 1
        self._events[unit, event.number].append(dict(clock))

    def wait(self, queue: Queue, unit: int, event: Event) -> None:
        if not (signals := self._events[unit, event.number]):
            raise ValidationError(self._where, Rule.SIGNAL, f"nothing has signalled {event.name}")
        self._learn(self.issue(queue, unit), signals.popleft())

    def access(self, agent: Agent, buffer: ir.Buffer, area: Area, writes: bool) -> None:
        clock, pending = self._clocks[agent], self._pending[buffer]
        for (other, wrote), earlier in pending.items():
            for each in reversed(earlier) if other != agent and (writes or wrote) else ():
                if each.signals < clock.get(other, 0):
                    break
                if each.area.meets(area):
                    verb = "overwrites" if writes else "reads"
                    doing = "writing" if wrote else "reading"
                    detail = f"{agent} {verb} {buffer}, which {other} may still be {doing}"
                    raise ValidationError(self._where, Rule.IN_FLIGHT, detail)
        if agent != CORE:
            pending.setdefault((agent, writes), []).append(_Access(area, clock.get(agent, 0)))

    def require_finished(self) -> None:
        for buffer, accesses in self._pending.items():
            for (agent, _), earlier in accesses.items():
                if earlier[-1].signals >= self._clocks[CORE].get(agent, 0):
                    detail = f"it returns while {agent} may still be using {buffer}"
                    raise ValidationError(self._where, Rule.IN_FLIGHT, detail)
        if any(self._events.values()):
            raise ValidationError(self._where, Rule.SIGNAL, "it leaves a signal to the next kernel")
