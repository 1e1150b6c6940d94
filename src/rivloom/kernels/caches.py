"""The arithmetic of fitting blocks to caches, which the kernels' schedules share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import ceil

from rivloom.expr import DType
from rivloom.kernels.kernel import KernelBuilder
from rivloom.targets.model import Memory, Target


def balanced(total: int, limit: int, multiple: int = 1) -> int:
    """The size of equal parts of at most about `limit`."""
    parts = ceil(total / max(limit // multiple * multiple, multiple))
    return min(ceil(total / parts / multiple) * multiple, total)


def bandwidth_from(target: Target, source: Memory) -> float:
    """Bytes a cycle into the caches, given that only so many lines can be on their way."""
    return min(source.bandwidth, _bytes_in_flight(target) / source.latency)


def sources_of_caches(target: Target) -> list[Memory]:
    """Where each cache is filled from."""
    return [*target.caches[1:], target.memory_of("data")]


def transfer_cycles(target: Target, traffic: Sequence[float]) -> tuple[float, float]:
    """The time to bring so many bytes into each cache, one cache after another and all at once.
    Their ports work side by side, but all misses wait in the same few slots."""
    if not traffic:
        return 0, 0
    moves = list(zip(traffic, sources_of_caches(target), strict=True))
    each = [size / bandwidth_from(target, source) for size, source in moves]
    waiting = sum(size * source.latency for size, source in moves) / _bytes_in_flight(target)
    return sum(each), max(waiting, *each)


def _bytes_in_flight(target: Target) -> int:
    return target.core.outstanding_misses * (target.caches[0].line or 1)


def spread_pitch(builder: KernelBuilder, elements: int, dtype: DType) -> int:
    """Room for that many, in an odd number of lines: pieces so far apart use all a cache's sets."""
    caches = builder.target.caches
    line = max((caches[0].line or 0) * 8 // dtype.bits, 1) if caches else 1
    return (ceil(elements / line) | bool(caches)) * line


def most_in_one_set(cache: Memory, count: int, pitch: int, size: int = 1) -> int:
    """The most lines that compete for a set, of `count` pieces of `size` bytes, `pitch` apart."""
    line = cache.line or 1
    pieces = (range(at * pitch // line, (at * pitch + size - 1) // line + 1) for at in range(count))
    sets = cache.size // (cache.ways or 1) // line
    return max(Counter(each % sets for each in set().union(*pieces)).values(), default=0)
