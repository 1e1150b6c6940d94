"""Says why an expression cannot be selected, in terms that a chip's designer can act on."""

from __future__ import annotations

from dataclasses import replace
from math import inf

from rivloom.backend.patterns import Goal, matches, patterns_of, signature
from rivloom.backend.search import home_of
from rivloom.backend.selector import Selector
from rivloom.expr import Expr, walk


def explain(selector: Selector, value: Expr, wanted: Goal, lanes: int) -> str:
    """Names the innermost operation of a lowered expression that cannot be selected."""
    parts = walk(value)
    addresses = {part.args[0] for part in parts if part.op in ("load", "store")}
    subscripts = {part for part in walk(*addresses) if part.varying}
    # A choice can often do without the mask of its condition.
    chosen = (p for p in parts if p.op == "select" and selector.choose(p, Goal.V, lanes).cost < inf)
    conditions = set(walk(*chosen))
    for part in parts:
        goal = Goal.EFFECT if part.op in ("store", "call") else home_of(part)
        is_blamed = part.args and part not in subscripts and part not in conditions
        if is_blamed and selector.choose(part, goal, lanes).cost == inf:
            operands = dict.fromkeys(each.dtype.name for each in (part.args[-1], part))
            types = part.dtype.name if part.op == "load" else " to ".join(operands)
            return f"the target has no instruction for {part.op} of {types}" + (
                f", such as {example}" if (example := _lacking(selector, part, goal)) else ""
            )
    if wanted is Goal.BRANCH:
        return "the target has no branch on a condition, such as bne"
    return f"the target has no registers for {value.dtype}"


def _lacking(selector: Selector, value: Expr, goal: Goal) -> str | None:
    """An instruction that the descriptions have for `value`, and the target has not."""
    isa = selector.target.instruction_set
    everything = replace(isa, extensions=frozenset(isa.description.extensions), subset=None)
    patterns = patterns_of(everything).get((goal, signature(value)), ())
    mnemonics = (p.instruction.mnemonic for p in patterns if matches(p, value))
    return next((mnemonic for mnemonic in mnemonics if mnemonic not in isa.instructions), None)
