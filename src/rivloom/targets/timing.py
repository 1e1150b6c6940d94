"""How long one instruction takes on a target. The simulator, the scheduler and the kernels' cost
models all ask here."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, floor, log2

from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.legality import groups_of
from rivloom.isa.registers import VType
from rivloom.targets.model import Curve, Override, Target

_LAST_BEATS = 8


@dataclass(frozen=True)
class Timing:
    pipe: str | None
    latency: int
    """Cycles from its issue until an instruction that reads its result may issue."""
    occupancy: float
    """Cycles for which it keeps its pipe busy."""
    turnaround: float = 0
    """Cycles for which its pipe must have been idle, if it last served another unit."""


def timing_of(
    target: Target, instruction: Instruction, vtype: VType | None, masked: bool = False
) -> Timing:
    """The timing under `vtype`. As on the K1, `vl` makes no difference."""
    known: dict[object, Timing] = target.timings
    if (key := (instruction, vtype, masked)) not in known:
        known[key] = _timing(target, *key)
    return known[key]


def _timing(target: Target, instruction: Instruction, vtype: VType | None, masked: bool) -> Timing:
    unit = target.core.units[instruction.unit]
    types = target.instruction_set.types(instruction, vtype.sew if vtype else 8) or ()
    beats, lanes = 1.0, 1
    if instruction.is_vector:
        groups = groups_of(instruction, types, [0] * len(types), vtype).values()
        registers = max(group.emul for group in groups)
        if vtype is not None and instruction.uses_vtype:
            lanes = vtype.lanes(target.vlen) * instruction.fields
            sized = [g.emul * g.fields for g in groups if g.scales_with_lmul]
            registers = max(sized, default=vtype.lmul)
            masked = masked and bool(sized)  # masking a mask costs nothing
        beats = registers * target.vlen / target.core.datapath
        width = vtype.sew if vtype else 8
    else:
        typed = zip(instruction.operands, types, strict=True)
        width = max((dtype.bits for operand, dtype in typed if operand.kind is Kind.F), default=0)
    override = getattr(unit, f"e{width}", None) or Override()
    occupancy = max(unit.per_element * lanes, _at(override.occupancy or unit.occupancy, beats))
    if masked and target.core.masked_occupancy:
        occupancy = max(occupancy, _at(target.core.masked_occupancy, beats))
    # Nothing chains, so a result is not ready before the pipe has finished with it.
    latency = max(ceil(_at(override.latency or unit.latency, beats)), int(occupancy))
    return Timing(unit.pipe, latency, occupancy, unit.turnaround * beats)


def _at(curve: Curve, beats: float) -> float:
    """A curve is flat below its first entry, straight between two, and grows in proportion beyond
    its last."""
    if not isinstance(curve, tuple):
        return curve
    if beats > _LAST_BEATS:
        return curve[-1] * beats / _LAST_BEATS
    power = floor(log2(beats))
    below = len(curve) - _LAST_BEATS.bit_length() + power
    low, high = (curve[min(max(0, at), len(curve) - 1)] for at in (below, below + 1))
    return low + (high - low) * (beats / 2.0**power - 1)
