"""The analytical model of the caches: what a nest of loops misses at each level, and at what cost.

An operand is known by how far each loop moves it. From that follows its footprint, in lines, for
one iteration of each loop. What one iteration leaves in a cache serves the next if the footprints
of all operands fit, where pieces a large power of two apart count for the few sets that they share.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from math import ceil, gcd
from typing import NamedTuple

from rivloom.expr import Expr, greatest, linear_in
from rivloom.kernels.caches import sources_of_caches, transfer_cycles
from rivloom.kernels.estimate import CacheTraffic, Estimate, Tiling
from rivloom.targets.model import Memory, Target

# These were fitted to simulated trials of the operators that benchmarks/tuning_study names.
_ALL_STAYS, _NOTHING_STAYS = 0.8, 1.35
"""Working sets, as shares of a cache. Between these, some of its sets overflow and some do not."""
_CROWDED = 0.15
"""Pieces that share their sets fill them evenly, and so may take this much more."""
_PASSED_THROUGH = 1.7
"""The room that a warm operand took, with what it was made from."""
_LATE = 0.14
"""The share of a stream's lines that a hardware prefetcher is late for."""
_LOAD_WAIT, _STORE_WAIT = 0.33, 0.08
"""The share of a miss's latency that no other work covers."""
_PREFETCHED_WAIT = (0.6, 0.05)
"""How much of that a software prefetch leaves, in the first cache and in the others."""
_EXPOSED, _CONTENTION = 0.4, 1.2
"""Transfers delay the work that they overlap by the first, and one another by the second."""

Loops = Mapping[str, float]
"""The trips of each, the outermost first."""


@dataclass(frozen=True)
class Operand:
    size: int
    """Bytes that one access covers."""
    steps: Mapping[str, float]
    """The bytes by which each loop moves it. One that is not named does not repeat the access."""
    reads: bool = True
    writes: bool = False
    is_warm: bool = False
    """Whether it has just been written, so that it starts in whichever caches can hold it."""
    is_prefetched: bool = False


class _Footprint(NamedTuple):
    lines: float
    run: float
    """The bytes of each contiguous piece."""
    pitch: int
    pieces: float
    """So many pieces lie `pitch` apart."""


def line_of(target: Target) -> int:
    """The bytes in which accesses are counted."""
    return (target.caches[0].line if target.caches else None) or target.vlen or 1


def step_of(access: Expr, variable: Expr) -> float:
    """The bytes by which a variable moves a load. Where that varies, it is taken to be dense."""
    linear = linear_in(access.args[0], variable)
    return (1 if linear is None else abs(greatest(linear[0]))) * access.dtype.bits / 8


def packed_steps(
    size: int, loops: Loops, moving: Sequence[str], resting: Sequence[str] = ()
) -> dict[str, float]:
    """Of an operand that lies in the order of the `moving` loops, the innermost first."""
    steps, step = dict.fromkeys(resting, 0.0), float(size)
    for name in moving:
        steps[name], step = step, step * loops[name]
    return steps


def estimate_loops(
    target: Target,
    loops: Loops,
    operands: Sequence[Operand],
    work: float,
    accesses: float,
    tiling: Tiling,
) -> Estimate:
    """`work` and `accesses` are as in an `Estimate`."""
    if not (caches := target.caches):
        return Estimate(work, tiling=tiling)
    line, loops = line_of(target), {name: n for name, n in loops.items() if n > 1}
    footprints = [_footprints(each, loops, line) for each in operands]
    levels = [_fills(cache, loops, operands, footprints) for cache in caches]
    total = Estimate(work, 0, accesses, tiling=tiling)
    for operand, sizes, *fills in zip(operands, footprints, *levels, strict=True):
        total += _misses(target, operand, sizes, fills)
    moved = [(each.fetches + each.write_backs) * line for each in total.traffic]
    (in_turn, at_once), busy = transfer_cycles(target, moved), total.cycles
    transfers = max(_CONTENTION * at_once - busy, 0) + _EXPOSED * min(busy, in_turn)
    return replace(total, stalls=total.stalls + transfers, tiling=tiling)


def _misses(
    target: Target, operand: Operand, sizes: Sequence[_Footprint], fills: Sequence[float]
) -> Estimate:
    """One operand's traffic, and the time spent waiting for it, given its fills of each cache."""
    line, sources = line_of(target), sources_of_caches(target)
    unforeseen = _unforeseen(target, operand, sizes)
    fetched = not _is_streamed(operand, sizes, line)
    at_once = min(ceil(operand.size / line), target.core.outstanding_misses)
    traffic, waiting = [], 0.0
    for level, (lines, source) in enumerate(zip(fills, sources, strict=True)):
        share = unforeseen * _LOAD_WAIT if operand.reads else fetched * _STORE_WAIT
        share *= _PREFETCHED_WAIT[level > 0] if operand.reads and operand.is_prefetched else 1
        waiting += lines * share * source.latency / at_once
        # What the hardware has prefetched is no miss, and a software prefetch is one.
        misses = lines if level or operand.is_prefetched else lines * unforeseen
        traffic.append(CacheTraffic(misses, lines * fetched, lines * operand.writes))
    return Estimate(stalls=waiting, traffic=tuple(traffic))


def _footprints(operand: Operand, loops: Loops, line: int) -> list[_Footprint]:
    """Of one access, and then of each whole loop from the innermost outwards."""
    moves: list[tuple[float, float]] = []
    found = [_footprint(operand.size, moves, line)]
    for name in reversed(list(loops)):
        if step := operand.steps.get(name):
            moves.append((step, loops[name]))
            moves.sort()
        found.append(_footprint(operand.size, moves, line) if step else found[-1])
    return found


def _footprint(run: float, moves: Sequence[tuple[float, float]], line: int) -> _Footprint:
    """`moves` has the step and the trips of each loop, the shortest step first."""
    spacings: list[list[float]] = []
    for step, trips in moves:
        if not spacings and step <= max(run, line):
            run += step * (trips - 1)
        elif spacings and step <= spacings[-1][0] * spacings[-1][1]:  # as sliding windows do
            spacings[-1][1] += step / spacings[-1][0] * (trips - 1)
        else:
            spacings.append([step, trips])
    pitch, count = spacings[0] if spacings else (0, 1)
    lines = ceil(run / line) if pitch % line == 0 else (run - 1) / line + 1
    for _, pieces in spacings:
        lines *= pieces
    return _Footprint(lines, run, int(pitch), count)


def _share(footprint: _Footprint, cache: Memory) -> float:
    return footprint.lines * (cache.line or 1) / cache.size


def _crowding(footprint: _Footprint, cache: Memory) -> float:
    """How much more it fills of the sets that it falls in than of the whole cache."""
    way = cache.size // (cache.ways or 1)
    own = footprint.pieces * gcd(footprint.pitch, way) / cache.size if footprint.pitch else 0
    return max(own - _share(footprint, cache) - _CROWDED, 0)


def _staying(share: float) -> float:
    return min(max((_NOTHING_STAYS - share) / (_NOTHING_STAYS - _ALL_STAYS), 0), 1)


def _fills(
    cache: Memory,
    loops: Loops,
    operands: Sequence[Operand],
    footprints: Sequence[Sequence[_Footprint]],
) -> list[float]:
    """The lines that each operand brings into the cache."""
    fills = [sizes[0].lines for sizes in footprints]
    for at, name in enumerate(reversed(list(loops))):
        share = sum(_share(sizes[at], cache) for sizes in footprints)
        for number, (operand, sizes) in enumerate(zip(operands, footprints, strict=True)):
            if name in operand.steps:
                shared = max(loops[name] * sizes[at].lines - sizes[at + 1].lines, 0)
                staying = _staying(share + _crowding(sizes[at], cache))
                fills[number] = max(
                    loops[name] * fills[number] - staying * shared, sizes[at + 1].lines
                )
    wholes = [sizes[-1] for sizes in footprints]
    warm = sum(_share(whole, cache) for whole, o in zip(wholes, operands, strict=True) if o.is_warm)
    staying = _staying(_PASSED_THROUGH * warm)
    return [
        max(each - staying * whole.lines * operand.is_warm, 0)
        for each, whole, operand in zip(fills, wholes, operands, strict=True)
    ]


def _is_streamed(operand: Operand, sizes: Sequence[_Footprint], line: int) -> bool:
    """Whether it is written without being fetched: in whole lines, or one store after another."""
    second = next((each for each in sizes if each != sizes[0]), sizes[0])
    return not operand.reads and (sizes[0].run >= line or second.pieces == 1)


def _unforeseen(target: Target, operand: Operand, sizes: Sequence[_Footprint]) -> float:
    """The share of an operand's lines that the hardware prefetcher does not bring in time."""
    streams, line = target.core.prefetch_streams, line_of(target)
    if not streams or not operand.reads:
        return 1
    followed = takewhile(lambda each: each.lines <= streams * (each.run / line + 1), sizes)
    return min(line / max(each.run for each in followed) + _LATE, 1)
