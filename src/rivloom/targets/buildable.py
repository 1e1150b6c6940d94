"""Which targets have RTL, and the sizes of its parts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from rivloom.errors import Error
from rivloom.targets.accelerator import NPU, Accelerator
from rivloom.targets.files import load_target
from rivloom.targets.model import Core, Target
from rivloom.targets.table import is_power_of_two

SCRATCHPAD_BANKS, ACCUMULATOR_BANKS = 16, 4
RESULT_ENTRIES = 16
"""Rows that the requantizers can have under way."""
_CORE_EXTENSIONS = frozenset({"i", "m", "zmmul", "zicsr", NPU.extension})


@dataclass(frozen=True)
class Design:
    """All that the generator needs to know of a target."""

    array: int
    has_depthwise: bool
    scratchpad: range
    accumulator_bytes: int
    queue_entries: tuple[int, int, int]
    memory: range
    memory_port: int
    """Its bytes."""

    @staticmethod
    def of(target: Target) -> Design:
        if obstacles := list(_obstacles(target)):
            raise Error(
                f"there is no RTL for {target.name}: {'; '.join(obstacles)}. "
                "Start from npu8, which has it."
            )
        engine, ((name, memory),) = target.engine, target.address_map.items()
        assert engine is not None and engine.address is not None
        return Design(
            engine.array,
            engine.depthwise > 0,
            range(engine.address, engine.address + engine.scratchpad),
            engine.accumulator,
            (engine.queues.load, engine.queues.execute, engine.queues.store),
            memory,
            int(target.memory[name].bandwidth),
        )


def has_rtl(target: Target) -> bool:
    return not any(_obstacles(target))


def has_small_core(target: Target) -> bool:
    """Whether its core is the SoC's PicoRV32, in its instructions and in their timing."""
    isa, core = target.instruction_set, target.core
    if isa.xlen != 32 or not isa.extensions <= _CORE_EXTENSIONS or target.descriptions:
        return False
    known, units = _small_core(), {each.unit for each in isa.instructions.values()}
    return (
        core.issue_width == known.issue_width
        and core.mispredict_penalty == known.mispredict_penalty
        and all(core.units[unit] == known.units[unit] for unit in units)
    )


@cache
def _small_core() -> Core:
    return load_target("npu8").core


def _obstacles(target: Target) -> Iterator[str]:
    engine = target.engine
    if engine is None or target.interface is not NPU or not engine.types:
        yield "it has no Xnpu array"
        return
    if not has_small_core(target):
        yield "the SoC's core is RV32IM, with npu8's timing"
    (name, memory), *others = target.memory.items()
    if others or memory.latency != 1:
        yield "the SoC has one memory, of 1 cycle"
    elif memory.bandwidth not in [2.0**n for n in range(2, engine.array.bit_length())]:
        yield f"memory.{name}.bandwidth must be a power of two from 4 to {engine.array} B/cycle"
    yield from _npu_obstacles(engine, f"accelerator.{next(iter(target.accelerator))}")


def _npu_obstacles(engine: Accelerator, key: str) -> Iterator[str]:
    if engine.units > 1 or engine.stream or engine.types != ("int8",):
        yield "the generator builds one unit, for int8 and without a stream"
    if engine.rounding != ("fixed",):
        yield "the generator builds only fixed rounding"
    if engine.depthwise not in (0, engine.array):
        yield f"{key}.depthwise must be {engine.array}, as the array is, or 0"
    if engine.bandwidth != engine.array:
        yield f"{key}.bandwidth must be {engine.array} B/cycle, a row of the array"
    if not (is_power_of_two(engine.scratchpad) and is_power_of_two(engine.accumulator)):
        yield "the sizes of the scratchpad and the accumulator must be powers of two"
    elif engine.scratchpad < (least := 2 * SCRATCHPAD_BANKS * engine.array):
        yield f"{key}.scratchpad must be at least {least} B"
    elif (engine.address or 0) % engine.scratchpad:
        yield f"{key}.address must be a multiple of the scratchpad's size"
