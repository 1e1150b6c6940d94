"""Says how often each of the user's own instructions was selected, or why it was not."""

from __future__ import annotations

from collections import Counter

from rivloom.backend.patterns import patterns_of
from rivloom.backend.selector import Selector
from rivloom.compiled import CustomUse
from rivloom.isa.assembler import Assembly, Line
from rivloom.isa.instruction import Instruction
from rivloom.isa.instruction_set import ELEMENT_WIDTHS


def custom_uses(selector: Selector, assembly: Assembly) -> tuple[CustomUse, ...]:
    counts = Counter(item.instruction for item in assembly.items if isinstance(item, Line))
    described = selector.target.instruction_set.description.instructions
    return tuple(
        CustomUse(each.mnemonic, counts[each], "" if counts[each] else _why_unused(each, selector))
        for each in described
        if each.is_custom
    )


def _why_unused(instruction: Instruction, selector: Selector) -> str:
    isa = selector.target.instruction_set
    if isa.instructions.get(instruction.mnemonic) is not instruction:
        lacking = instruction.needs - isa.extensions - {f"rv{isa.xlen}"}
        return f"it needs {', '.join(sorted(lacking))}, which the target lacks"
    if not any(isa.types(instruction, sew) for sew in ELEMENT_WIDTHS):
        return "the target's registers cannot hold its operands' types"
    patterns = [
        p for group in patterns_of(isa).values() for p in group if p.instruction is instruction
    ]
    if not patterns:
        return "only an instruction whose behaviour is one expression of its operands is selected"
    if instruction in selector.matched:
        return "where its behaviour matched, other instructions were as fast or faster"
    types = ", ".join(dict.fromkeys(pattern.tree.dtype.name for pattern in patterns))
    where = "vector" if instruction.is_vector else "scalar"
    return f"no {where} code of the model computes {patterns[0].tree} in {types}"
