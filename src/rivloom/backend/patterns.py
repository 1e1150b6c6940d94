"""Selection patterns, read off the instructions' behaviours, and matching against them.

Matching sees a value as bits of some width: a cast that changes no bit is invisible, and
signedness counts only for the operators to which it matters. A move between register files is then
a pattern that consists of one operand.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property

import numpy as np

from rivloom.expr import LANE, DType, Expr, cast, const, substitute, walk
from rivloom.expr.build import COMMUTATIVE
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import BOOL, integer
from rivloom.expr.node import node
from rivloom.isa.behaviour import MEMORY, VL, Behaviour, Do, Jump, Lanes, Set, When
from rivloom.isa.elaborate import behaviour_of, operand_variable
from rivloom.isa.instruction import Instruction, Kind
from rivloom.isa.instruction_set import ELEMENT_WIDTHS, InstructionSet
from rivloom.isa.registers import ROUNDING_MODES


class Goal(StrEnum):
    """Where a value is wanted."""

    X = "x"
    F = "f"
    V = "v"
    FIRST = "first"
    EFFECT = "effect"
    """Nowhere: a store or a prefetch."""
    BRANCH = "branch"


GOALS = {Kind.X: Goal.X, Kind.F: Goal.F, Kind.V: Goal.V, Kind.FIRST: Goal.FIRST}
Signature = tuple[object, ...]
Bindings = dict[int, Expr]
"""What each operand stands for, by its position."""

_SIGN_MATTERS = frozenset({"div", "rem", "shr", "lt", "le", "min", "max", "abs"})
_MAY_BE_INVISIBLE = ("cast", "bitcast")
_MOVES_BITS = frozenset({"load", "store", "select"})


@dataclass(frozen=True, eq=False)
class Pattern:
    instruction: Instruction
    sew: int
    types: tuple[DType, ...]
    goal: Goal
    tree: Expr
    leaves: dict[Expr, int]
    """The position of the operand that each variable of the tree is."""
    rounding: int = ROUNDING_MODES["dyn"]

    @property
    def result(self) -> int:
        return self.instruction.writes[0]

    @cached_property
    def defaults(self) -> tuple[int, ...]:
        """For the operands that stand for no value: no mask, and this rounding."""
        values = {Kind.MASK: 1, Kind.ROUNDING: self.rounding}
        return tuple(values.get(operand.kind, 0) for operand in self.instruction.operands)

    @cached_property
    def in_v0(self) -> tuple[int, ...]:
        """The operands that have no field, because the architecture fixes their register."""
        return tuple(at for at, o in enumerate(self.instruction.operands) if not o.field.pieces)

    @cached_property
    def accesses_memory(self) -> bool:
        return self.instruction.mentions("load") or self.instruction.mentions("store")

    @cached_property
    def has_early_result(self) -> bool:
        """Whether its result must not share a register with its sources."""
        typed = zip(self.instruction.operands, self.types, strict=True)
        widths = {width(dtype) for operand, dtype in typed if operand.kind is Kind.V}
        return self.instruction.disjoint or len(widths) > 1


def store(element: Expr, value: Expr) -> Expr:
    """A store as an expression, so that it can be matched like one."""
    return node("store", value.dtype, (element.args[0], value), element.value)


def prefetch(address: Expr) -> Expr:
    return node("call", address.dtype, (address,), "prefetch")


def stripped(value: Expr) -> Expr:
    """`value` without the casts around it that change no bit."""
    while value.op == "bitcast" or (
        value.op == "cast"
        and value.dtype.is_integer
        and value.args[0].dtype.is_integer
        and value.dtype.bits == value.args[0].dtype.bits
    ):
        value = value.args[0]
    return value


def contract_of(pattern: Pattern) -> Dot | None:
    """Its tile contract, if its behaviour is one."""
    root = stripped(pattern.tree)
    return root.value if root.op in ("dot", "matmul") else None


def width(dtype: DType) -> int:
    return 1 if dtype is BOOL else dtype.bits


def bits_of(constant: Expr) -> int:
    """A constant's bit pattern, as a signed number."""
    dtype = constant.dtype
    if dtype.is_float:
        return int(np.array(constant.value, dtype.numpy).view(f"i{dtype.bits // 8}"))
    return int(constant.value if dtype is BOOL else integer(dtype.bits).wrap(constant.value))


def signature(value: Expr) -> Signature:
    """What two nodes must share, apart from their arguments, to compute the same thing."""
    op, dtype = value.op, value.dtype
    if op in _MOVES_BITS:
        return op, width(dtype)
    if op in ("cast", "rint"):
        source = value.args[0].dtype
        truncates = dtype.is_integer and source.is_integer and dtype.bits < source.bits
        result = dtype if dtype.is_float or source.is_float else dtype.bits
        return op, result, source.bits if truncates else source
    operands = value.args[0].dtype if value.args else dtype
    signed = (value.value if op == "fold" else op) in _SIGN_MATTERS
    return op, value.value, operands if signed or operands.is_float else width(operands)


@cache
def patterns_of(isa: InstructionSet) -> dict[tuple[Goal, Signature], list[Pattern]]:
    """Every pattern, by its goal and its root. A move's root is `("move", width)`."""
    table = defaultdict(list)
    for instruction in filter(_may_be_selected, isa.instructions.values()):
        for sew in ELEMENT_WIDTHS if instruction.uses_sew else ELEMENT_WIDTHS[:1]:
            for pattern in _extract(isa, instruction, sew):
                root = stripped(pattern.tree)
                key = ("move", width(root.dtype)) if root in pattern.leaves else signature(root)
                table[pattern.goal, key].append(pattern)
    return dict(table)


def _may_be_selected(instruction: Instruction) -> bool:
    """A quick look, which spares elaborating hundreds that `_extract` would refuse."""
    return instruction.size == 4 and instruction.fields == 1 and not instruction.mentions("vxrm")


def _extract(isa: InstructionSet, instruction: Instruction, sew: int) -> Iterator[Pattern]:
    types = isa.types(instruction, sew)
    if types is None:
        return
    leaves = {
        operand_variable(operand, dtype): position
        for position, (operand, dtype) in enumerate(zip(instruction.operands, types, strict=True))
    }
    found = _single_effect(behaviour_of(instruction, isa.xlen, sew))
    if found is None:
        return
    target, tree = found
    goal = target if isinstance(target, Goal) else None
    if isinstance(target, Expr) and target in leaves:
        goal = GOALS.get(instruction.operands[leaves[target]].kind)
    opaque = any(part.op == "load" and part.value != MEMORY for part in walk(tree))
    if goal is None or opaque or not tree.variables <= {LANE, *leaves}:
        return
    yield Pattern(instruction, sew, types, goal, tree, leaves)
    if goal is Goal.V and tree in leaves and not tree.varying:  # every lane includes the first
        yield Pattern(instruction, sew, types, Goal.FIRST, tree, leaves)
    if goal is Goal.X and tree.dtype.is_integer and tree.dtype.bits < isa.xlen:
        extended = node("cast", integer(isa.xlen), (tree,))  # as writing the register does
        yield Pattern(instruction, sew, types, goal, extended, leaves)
    rounded = stripped(tree)
    if rounded.op == "rint" and instruction.position_of(Kind.ROUNDING) is not None:
        truncated = cast(rounded.args[0], rounded.dtype)
        yield Pattern(instruction, sew, types, goal, truncated, leaves, ROUNDING_MODES["rtz"])


def _single_effect(behaviour: Behaviour) -> tuple[Expr | Goal, Expr] | None:
    """Where the result goes and what it is, if the behaviour comes down to one expression."""
    match behaviour:
        case [Set(local, value), *rest] if rest and local.op == "var" and not value.loads:
            inner = _single_effect(tuple(rest))
            if inner and local in inner[1].variables:
                return inner[0], substitute(inner[1], {local: value})
        case [Lanes(count, body)] if count is VL:
            return _single_effect(body)
        case [When(condition, [Jump()], [])]:
            return Goal.BRANCH, condition
        case [When(condition, body, [])] if condition is (VL > 0):
            return _single_effect(body)
        case [Set(target, value)]:
            return (
                (Goal.EFFECT, store(target, value)) if target.value == MEMORY else (target, value)
            )
        case [Do(call)]:
            return Goal.EFFECT, call
    return None


def matches(pattern: Pattern, subject: Expr) -> list[Bindings]:
    """Each way in which the pattern's operands can stand for parts of `subject`."""
    return _match(pattern.leaves, pattern.tree, subject, [{}])


def _match(
    leaves: dict[Expr, int], tree: Expr, subject: Expr, ways: list[Bindings]
) -> list[Bindings]:
    """Those of `ways` that can be extended so that `tree` stands for `subject`, extended."""
    if tree.op in _MAY_BE_INVISIBLE:
        tree = stripped(tree)
    if subject.op in _MAY_BE_INVISIBLE:
        subject = stripped(subject)
    if (position := leaves.get(tree)) is not None:
        if subject.varying and not tree.varying:
            return []
        return [way | {position: subject} for way in ways if way.get(position, subject) is subject]
    if tree.op != subject.op:
        if subject.op != "const" or tree.op != "cast" or not subject.dtype.is_integer:
            return []
        narrow = tree.args[0].dtype
        fits = narrow.is_integer and narrow.wrap(subject.value) == subject.value
        return _match(leaves, tree.args[0], const(subject.value, narrow), ways) if fits else []
    if not tree.args:
        same = tree is subject or (tree.op == "const" and bits_of(tree) == bits_of(subject))
        return ways if same else []
    if signature(tree) != signature(subject):
        return []
    args, found = subject.args, list[Bindings]()
    swaps = tree.op in COMMUTATIVE or tree.op == "fma"
    for order in (args, (args[1], args[0], *args[2:])) if swaps else (args,):
        remaining = ways
        for part, arg in zip(tree.args, order, strict=True):
            if not (remaining := _match(leaves, part, arg, remaining)):
                break
        found += remaining
    return found
