"""The invariants of the loop IR. That accesses stay in bounds is `rivloom.validate`'s to prove."""

from __future__ import annotations

from rivloom.errors import MalformedError
from rivloom.expr import LANE, Expr
from rivloom.expr.dtypes import BOOL
from rivloom.loops import ir


def verify_function(function: ir.Function, defines_dims: bool = False) -> None:
    """Variables are defined once and before use, types agree, and vectors stay in vector code."""
    dims = set() if defines_dims else {*function.dims, *function.constants}
    _Verifier(function, dims).block(function.body, dims, 0)


class _Verifier:
    def __init__(self, function: ir.Function, dims: set[Expr]) -> None:
        self._function = function
        self._immutable = set(dims)
        self._mutable: set[Expr] = set()
        self._lanes: dict[Expr, int] = {}

    def _require(self, condition: bool, problem: str, subject: object) -> None:
        if not condition:
            raise MalformedError(f"{self._function.name}: {problem}: {subject}")

    def _define(self, variable: Expr) -> set[Expr]:
        fresh = variable not in self._immutable and variable not in self._mutable
        self._require(fresh, "a variable is defined twice", variable)
        self._immutable.add(variable)
        return {variable}

    def _vector_use(self, value: Expr, lanes: int) -> None:
        """A vector variable has one size, since it has one group of registers."""
        vectors = [each for each in value.variables if each.varying]
        self._require(bool(lanes) or not vectors, "a vector outside vector code", value)
        for vector in vectors:
            same = vector is LANE or self._lanes.setdefault(vector, lanes) == lanes
            self._require(same, "a vector changes its number of lanes", vector)

    def block(self, block: ir.Block, visible: set[Expr], lanes: int) -> None:
        """`lanes` is 0 outside vector code."""
        visible = set(visible)
        for statement in block:
            for used in ir.expressions_of(statement):
                unknown = used.variables - visible - self._mutable
                self._require(not unknown, "a variable is not defined here", set(unknown))
                self._vector_use(used, lanes)
                controls = not isinstance(statement, ir.Let | ir.Assign | ir.Store)
                self._require(not (controls and used.varying), "control varies by lane", used)
            inner = self._statement(statement, visible, lanes)
            inside = statement.lanes if isinstance(statement, ir.Vector | ir.Strips) else lanes
            for body in ir.blocks_of(statement):
                self.block(body, visible | inner, inside)

    def _statement(self, statement: ir.Statement, visible: set[Expr], lanes: int) -> set[Expr]:
        """Checks what is particular to the statement. Gives what it defines for its blocks."""
        match statement:
            case ir.Let(place, value) | ir.Assign(place, value) | ir.Store(place, value):
                self._require(place.dtype is value.dtype, f"{value.dtype} is assigned to", place)
                self._require(place.varying or not value.varying, "a vector is assigned to", place)
                self._vector_use(place, lanes)
                if isinstance(statement, ir.Let):
                    visible |= self._define(place)
                elif isinstance(statement, ir.Assign):
                    self._require(place not in self._immutable, "assignment to a constant", place)
                    self._mutable.add(place)
            case ir.For():
                return self._define(statement.variable)
            case ir.Vector() | ir.Strips():
                self._require(not lanes, "vector code is nested", type(statement).__name__)
                count = statement.lanes
                self._require(count.bit_count() == 1, "the lanes are not a power of two", count)
                strip = self._define(statement.variable) if isinstance(statement, ir.Strips) else ()
                return {LANE, *strip}
            case ir.If(condition) | ir.While(condition):
                self._require(condition.dtype is BOOL, "a condition is not a boolean", condition)
            case ir.Call(function, buffers):
                types = [[buffer.dtype for buffer in side] for side in (buffers, function.buffers)]
                self._require(types[0] == types[1], "wrong buffers in a call of", function.name)
        return set()
