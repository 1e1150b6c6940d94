"""What the records add up to: each peer's best, the speed-ups, and their geometric mean."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.peers import PEERS
from bench.records import OURS, Record
from bench.workloads import Workload

_PREFERENCE = ("verified", "stopped", "wrong", "failed")


def best_of(records: Iterable[Record]) -> Record | None:
    """The fewest cycles that count. A stopped run is taken to have ended where it was stopped."""

    def rank(record: Record) -> tuple[bool, int, int]:
        at = record.measurement
        return not at.counts, at.cycles if at.counts else 0, _PREFERENCE.index(at.status)

    return min(records, key=rank, default=None)


@dataclass(frozen=True)
class Standing:
    """Of one workload."""

    workload: Workload
    records: tuple[Record, ...]
    macs: int | None = None
    roofline_cycles: float | None = None

    def best(self, compiler: str) -> Record | None:
        return best_of(record for record in self.records if record.compiler == compiler)

    @property
    def best_peer(self) -> Record | None:
        best = best_of(record for record in self.records if record.compiler != OURS)
        return best if best and best.measurement.counts else None

    @property
    def speedup(self) -> float | None:
        """The best peer's cycles over Rivloom's. A wrong result or a failure gives nobody a win."""
        ours, theirs = self.best(OURS), self.best_peer
        if ours and theirs and ours.measurement.counts:
            return theirs.measurement.cycles / ours.measurement.cycles
        return None

    @property
    def is_lost(self) -> bool:
        """Rivloom has no right result, or a peer has finished sooner with one."""
        ours = self.best(OURS)
        if not ours:
            return False
        finished = (at.measurement for at in self.records if at.measurement.status == "verified")
        return not ours.measurement.counts or any(
            each.cycles < ours.measurement.cycles for each in finished
        )

    @property
    def unmeasured(self) -> list[str]:
        """As `compiler variant`."""
        wanted = [
            f"{peer.name} {variant.name}"
            for peer in PEERS.values()
            for variant in peer.variants_for(self.workload)
        ]
        found = {f"{record.compiler} {record.variant}" for record in self.records}
        return [OURS] * (not self.best(OURS)) + [each for each in wanted if each not in found]

    def share_of_roofline(self, record: Record) -> float | None:
        if self.roofline_cycles and record.measurement.status == "verified":
            return self.roofline_cycles / record.measurement.cycles
        return None


@dataclass(frozen=True)
class Verdict:
    geometric_mean: float | None
    """Of the speed-ups on `networks`."""
    networks: list[str]
    losses: list[str]
    unmeasured: dict[str, list[str]]


def verdict_on(standings: Sequence[Standing]) -> Verdict:
    speedups = {
        at.workload.name: at.speedup for at in standings if at.workload.is_network and at.speedup
    }
    return Verdict(
        statistics.geometric_mean(speedups.values()) if speedups else None,
        list(speedups),
        [at.workload.name for at in standings if at.is_lost],
        {at.workload.name: at.unmeasured for at in standings if at.unmeasured},
    )
