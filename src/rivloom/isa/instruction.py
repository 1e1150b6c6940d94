"""One instruction as its description gives it: spelling, encoding, operands and behaviour."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from rivloom.errors import Error
from rivloom.isa.encoding import Encoding, Field

Scope = Mapping[str, ast.expr | ast.FunctionDef]
"""What a record can name besides its operands: its table's columns and the helper functions."""

BUILT_IN_PREFIX = "rivloom/"
"""What the names of our own description files start with. A user's have no folder."""
UNKNOWN_TO_COMPILERS = frozenset({"zvqdotq", "xnpu", "xgemmini"})
"""Extensions that they lack, or take only behind flags of their own until they are ratified."""
ACCELERATOR_FUNCTIONS = ("await_accelerator", "npu", "gemmini")
_ELEMENT_NAMES = frozenset({"Int", "UInt", "Float", "BFloat", "SEW"})


class Kind(StrEnum):
    """What an operand is, by the name that its annotation uses."""

    X = "X"
    F = "F"
    V = "V"
    """A group of vector registers, or one mask register if its elements are booleans."""
    FIRST = "First"
    """Element 0 of one vector register."""
    WHOLE = "Whole"
    """A set number of vector registers, whatever `vtype` says."""
    IMMEDIATE = "Imm"
    UNSIGNED = "UImm"
    OFFSET = "Offset"
    """A distance from the instruction's own address, written as a label."""
    MASK = "Mask"
    """The `vm` bit: 0 lets `v0` choose the active lanes."""
    ROUNDING = "Rounding"
    CSR = "Csr"
    VTYPE = "VType"
    ORDERING = "Ordering"


VECTOR_KINDS = frozenset({Kind.V, Kind.FIRST, Kind.WHOLE})
REGISTER_KINDS = VECTOR_KINDS | {Kind.X, Kind.F}


@dataclass(frozen=True)
class Operand:
    name: str
    kind: Kind
    field: Field
    type: ast.expr | None
    """Its element type, which may depend on XLEN and SEW."""
    count: int = 1
    """How many registers a `Whole` operand spans, or how many groups a `V` does: one a field."""


class DescriptionError(Error):
    """A fault in an ISA description. The message starts with the file and line."""


@dataclass(frozen=True, eq=False)
class Instruction:
    mnemonic: str
    syntax: str
    """The operands as assembly spells them: `{rd}, {imm}({rs1})`."""
    encoding: Encoding
    operands: tuple[Operand, ...]
    unit: str
    """Which of the target's timings applies."""
    needs: frozenset[str]
    """The extensions, and perhaps `rv32` or `rv64`, that a target must have."""
    disjoint: bool
    """Whether its destination must not overlap any vector source."""
    exact: bool
    """Whether it never rounds. Assemblers then read a missing rounding mode as `rne`, not `dyn`."""
    file: str
    definition: ast.FunctionDef = field(repr=False)
    scope: Scope = field(repr=False)
    needs_at: Mapping[int, frozenset[str]] = field(default_factory=dict)
    """By SEW, extensions that it needs in place of those that its element types would."""
    sew: int | None = None
    """The only element width at which it exists, if it has just one."""
    full_form: Instruction | None = None
    """The instruction that a short form stands for."""

    def __repr__(self) -> str:
        return self.mnemonic

    @cached_property
    def size(self) -> int:
        return self.encoding.bits // 8

    @cached_property
    def is_custom(self) -> bool:
        """Whether it comes from a description of the user's."""
        return not self.file.startswith(BUILT_IN_PREFIX)

    @property
    def is_known_to_assemblers(self) -> bool:
        return not self.is_custom and UNKNOWN_TO_COMPILERS.isdisjoint(self.needs)

    @cached_property
    def is_vector(self) -> bool:
        return any(operand.kind in VECTOR_KINDS for operand in self.operands)

    @cached_property
    def uses_vtype(self) -> bool:
        """Whole-register loads, stores and moves are the vector instructions that do not."""
        typed = any(operand.kind in (Kind.V, Kind.FIRST) for operand in self.operands)
        return typed or (self.is_vector and self.mentions("vl"))

    @cached_property
    def fields(self) -> int:
        """How many fields its segments have. One, unless it is a segment access."""
        return max(
            (operand.count for operand in self.operands if operand.kind is Kind.V), default=1
        )

    @cached_property
    def uses_sew(self) -> bool:
        """False for those, such as unit-stride loads, that see only the ratio of SEW to LMUL."""
        types = [operand.type for operand in self.operands if operand.type is not None]
        named = self._names(types)[0] | self._body_names[0]
        return self.sew is not None or not _ELEMENT_NAMES.isdisjoint(named)

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """The positions of the registers that it reads."""
        return self._registers_among(self._body_names[0])

    @cached_property
    def writes(self) -> tuple[int, ...]:
        return self._registers_among(self._body_names[1])

    @cached_property
    def is_branch(self) -> bool:
        """Whether it jumps only on a condition."""
        return self.mentions("jump") and any(isinstance(s, ast.If) for s in self.definition.body)

    @cached_property
    def drives_accelerator(self) -> bool:
        return any(map(self.mentions, ACCELERATOR_FUNCTIONS))

    def exists_on(self, xlen: int) -> bool:
        return ("rv64" if xlen == 32 else "rv32") not in self.needs

    def mentions(self, name: str) -> bool:
        """Whether its behaviour uses a function or state register, such as `store` or `jump`."""
        return name in self._body_names[0]

    def position_of(self, kind: Kind) -> int | None:
        return self._first_positions.get(kind)

    def encode(self, values: Sequence[int]) -> int:
        word = self.encoding.match
        for operand, value in zip(self.operands, values, strict=True):
            if not operand.field.holds(value):
                raise self._cannot_encode(operand, value)
            word |= operand.field.insert(value)
        return word

    def decode(self, word: int) -> tuple[int, ...]:
        return tuple([operand.field.extract(word) for operand in self.operands])

    def matches(self, word: int) -> bool:
        """Whether the word has its fixed bits, and no reserved value in a field."""
        if word & self.encoding.mask != self.encoding.match:
            return False
        return not any(place.extract(word) in place.reserved for place in self._restricted_fields)

    def expand(self, values: Sequence[int]) -> tuple[Instruction, tuple[int, ...]]:
        """The full form and its operands. Any but a short form is its own."""
        if self.full_form is None:
            return self, tuple(values)
        named = {operand.name: value for operand, value in zip(self.operands, values, strict=True)}
        names = (operand.name for operand in self.full_form.operands)
        sources = (name if name in named else ast.unparse(self.scope[name]) for name in names)
        return self.full_form, tuple(named[source] for source in sources)

    def _cannot_encode(self, operand: Operand, value: int) -> Error:
        problem = f"{self.mnemonic} cannot encode {value} as {operand.name}"
        if value in (allowed := operand.field.values):
            return Error(problem)
        step = f", in steps of {allowed.step}" if allowed.step > 1 else ""
        return Error(f"{problem}: it takes {allowed[0]} to {allowed[-1]}{step}")

    @cached_property
    def _first_positions(self) -> dict[Kind, int]:
        return {operand.kind: at for at, operand in reversed(list(enumerate(self.operands)))}

    @cached_property
    def _restricted_fields(self) -> tuple[Field, ...]:
        return tuple(operand.field for operand in self.operands if operand.field.reserved)

    def _registers_among(self, names: set[str]) -> tuple[int, ...]:
        return tuple(
            position
            for position, operand in enumerate(self.operands)
            if operand.kind in REGISTER_KINDS and operand.name in names
        )

    @cached_property
    def _body_names(self) -> tuple[set[str], set[str]]:
        return self._names(self.definition.body)

    def _names(self, roots: Sequence[ast.AST]) -> tuple[set[str], set[str]]:
        """The names that `roots` read and assign, through table cells and helpers too."""
        read: set[str] = set()
        assigned: set[str] = set()
        pending = list(roots)
        while pending:
            match current := pending.pop():
                case ast.Name(id=name, ctx=ast.Store()):
                    assigned.add(name)
                case ast.Subscript(value=ast.Name(id=name), slice=subscript, ctx=ast.Store()):
                    assigned.add(name)
                    pending.append(subscript)
                case ast.Call(func=ast.Name(id="number")):
                    pass  # a register's number is not its content
                case ast.Name(id=name) if name not in read:
                    read.add(name)
                    if isinstance(bound := self.scope.get(name), ast.FunctionDef):
                        inside = self._names(bound.body)
                        read |= inside[0] - inside[1] - {arg.arg for arg in bound.args.args}
                    elif bound is not None:
                        pending.append(bound)
                case ast.Name() | ast.Constant():
                    pass
                case ast.BinOp(left, _, right):
                    pending += left, right
                case ast.Call(function, arguments, keywords):
                    pending += function, *arguments, *keywords
                case _:
                    if isinstance(current, ast.AugAssign) and isinstance(current.target, ast.Name):
                        read.add(current.target.id)
                    pending.extend(ast.iter_child_nodes(current))
        return read, assigned
