"""The designs to choose from: a base target, and some values for each of its knobs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import log2, prod
from typing import Any

import numpy as np

from rivloom.errors import Error, suggestion
from rivloom.expr import Array
from rivloom.ppa.blocks import BLOCKS, PIPELINE, blocks_of
from rivloom.targets import Target, load_target
from rivloom.targets.quantities import BYTES, CYCLES, HERTZ, RATE, Measure

Point = tuple[int, ...]
"""The position of each knob's value."""
PRECISION, _WITHOUT, _NOTHING = "precision", "without", "nothing"
_MOST_DESIGNS, _ATTEMPTS = 10**15, 100


@dataclass(frozen=True)
class Space:
    base: str | os.PathLike[str]
    settings: Mapping[str, object]
    knobs: Mapping[str, Sequence[Any]]
    """By a target's dotted key, or `PRECISION`, or `_WITHOUT`."""

    def __post_init__(self) -> None:
        for key, values in self.knobs.items():
            if not values:
                raise Error(f"--vary {key} has no values")
        if self.size > _MOST_DESIGNS:
            raise Error(f"there are over {_MOST_DESIGNS:.0e} designs. Give --vary fewer values.")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.knobs.values()))

    @property
    def size(self) -> int:
        return prod(self.shape)

    def choices(self, point: Point) -> dict[str, Any]:
        return {key: x[at] for (key, x), at in zip(self.knobs.items(), point, strict=True)}

    def target(self, point: Point) -> Target:
        """Raises `Error` if its values do not go together."""
        choices = self.choices(point)
        fields = {key: value for key, value in choices.items() if key not in (PRECISION, _WITHOUT)}
        following = {
            key: x for key, x in _following(self._base, fields) if key not in self.settings
        }
        fields = following | fields
        target = self._loaded(fields)
        if target.instruction_set.elen and target.core.datapath > target.vlen:
            raise Error(
                f"a core.datapath of {target.core.datapath} is wider than a vlen of {target.vlen}"
            )
        if (without := choices.get(_WITHOUT, _NOTHING)) == _NOTHING:
            return target
        return self._loaded(fields | {"instructions": _instructions_without(target, without)})

    def require_use_of(self, key: str) -> None:
        """Each of its values must go with some values of the others."""
        axis, others = [*self.knobs].index(key), self.sample(np.random.default_rng(0), _ATTEMPTS)
        for at, value in enumerate(self.knobs[key]):
            for point in others:
                try:
                    self.target((*point[:axis], at, *point[axis + 1 :]))
                    break
                except Error as error:
                    cause = error
            else:
                raise Error(f"--vary {key}={value}: {cause}")

    @cached_property
    def _base(self) -> Target:
        return self._loaded({})

    def _loaded(self, fields: Mapping[str, object]) -> Target:
        return load_target(os.fspath(self.base), {**self.settings, **fields})

    def sample(self, random: np.random.Generator, count: int) -> list[Point]:
        """Different points: all, if there are no more than that."""
        numbers = random.choice(self.size, min(count, self.size), replace=False)
        return list(map(tuple, np.transpose(np.unravel_index(numbers, self.shape)).tolist()))

    def features(self, points: Sequence[Point]) -> Array:
        """Each between 0 and 1."""
        positions = np.array(points, int).reshape(len(points), -1).T
        columns = (
            _features(values)[at] for values, at in zip(self.knobs.values(), positions, strict=True)
        )
        return np.hstack([*columns])

    def terms(self, points: Sequence[Point]) -> Array:
        """What a figure may be a sum of: a constant, and powers of each quantity. Time goes by the
        inverse of a width or of the array's square, and area by those themselves."""
        columns = [np.ones((len(points), 1))]
        for values, at in zip(self.knobs.values(), np.array(points).T, strict=True):
            numbers = np.array([_number(value) for value in values])
            if numbers.all():
                columns.append((numbers[at, None] / numbers.max()) ** [-2, -1, 1, 2])
            else:
                columns.append(np.eye(len(values))[at])
        return np.hstack(columns)


def _features(values: Sequence[Any]) -> Array:
    """A quantity counts by its logarithm, and anything else by which value it is."""
    numbers = [_number(value) for value in values]
    if not all(numbers):
        return np.eye(len(values))[:, 1:]
    powers = np.array([log2(number) for number in numbers])
    return np.asarray((powers - powers.min()) / (np.ptp(powers) or 1))[:, None]


def _number(value: object) -> float:
    """0 if it is none."""
    for measure in BYTES, RATE, HERTZ, CYCLES:
        with suppress(ValueError):
            return measure.parse(value)
    return max(float(value), 0) if isinstance(value, int | float) else 0


def _following(base: Target, fields: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """The datapath narrows with the registers. The depthwise unit and the scratchpad's ports keep
    their proportion to the array."""
    if isinstance(vlen := fields.get("vlen"), int):
        yield "core.datapath", min(base.core.datapath, vlen)
    for name, engine in base.accelerator.items():
        if isinstance(side := fields.get(f"accelerator.{name}.array"), int):
            yield f"accelerator.{name}.depthwise", engine.depthwise * side // engine.array
            bandwidth = engine.bandwidth * side / engine.array
            yield f"accelerator.{name}.bandwidth", RATE.format(bandwidth)


def _instructions_without(target: Target, without: str) -> list[str]:
    """A block takes with it those that need it."""
    known = sorted({block.name for block in BLOCKS} - {PIPELINE.name})
    dropped = set(str(without).split("+"))
    for name in sorted(dropped - set(known)):
        raise Error(f"a core has no block {name!r}. {suggestion(name, known)}")
    needing = {"vectors": "vector_", "vector_floats": "vector_float_", "floats": "float"}
    dropped |= {name for name in known for x in dropped if x in needing and needing[x] in name}
    kept = (each for name, own in blocks_of(target).items() if name not in dropped for each in own)
    return sorted(each.mnemonic for each in kept)


def default_knobs(target: Target) -> dict[str, list[Any]]:
    """Powers of two around the target's own values."""

    def around(value: float, low: int, high: int, least: float, most: float) -> list[float]:
        return [
            x for power in range(low, high + 1) if least <= (x := value * 2.0**power) <= most
        ] or [value]

    def quantities(measure: Measure, *arguments: Any) -> list[str]:
        return [measure.format(value) for value in around(*arguments)]

    knobs: dict[str, list[Any]] = {}
    if target.instruction_set.elen:
        least = target.instruction_set.least_vlen
        knobs["vlen"] = [*map(int, around(target.vlen, -2, 2, least, 2048))]
        knobs["core.datapath"] = [*map(int, around(target.core.datapath, -2, 2, 64, 2048))]
    for name, memory in target.memory.items():
        if memory.level:
            knobs[f"memory.{name}.size"] = quantities(BYTES, memory.size, -2, 1, 4096, 1 << 26)
        elif not memory.is_on_chip:
            knobs[f"memory.{name}.bandwidth"] = quantities(RATE, memory.bandwidth, -2, 2, 1, 1024)
    for name, engine in target.accelerator.items():
        if engine.types:
            knobs[f"accelerator.{name}.array"] = [*map(int, around(engine.array, -2, 2, 4, 128))]
            for field in "scratchpad", "accumulator":
                sizes = quantities(BYTES, getattr(engine, field), -3, 1, 2048, 1 << 26)
                knobs[f"accelerator.{name}.{field}"] = sizes
    blocks = blocks_of(target)
    optional = ["vector_float_divider", *["vector_floats", "vectors"] * bool(target.engine)]
    if spare := [name for name in optional if name in blocks]:
        knobs[_WITHOUT] = [_NOTHING, *spare]
    return knobs
