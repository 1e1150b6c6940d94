"""Turns a record's syntax into typed behaviour, for one XLEN and one element width."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from rivloom import expr
from rivloom.errors import MalformedError, suggestion
from rivloom.expr import LANE, DType, Expr, build
from rivloom.expr.dtypes import BOOL, DTYPES, INDEX, integer
from rivloom.expr.node import node
from rivloom.isa import products
from rivloom.isa.behaviour import (
    BIT_COUNTS,
    ESTIMATES,
    MEMORY,
    VL,
    Behaviour,
    Do,
    Jump,
    Lanes,
    Set,
    Statement,
    When,
)
from rivloom.isa.instruction import (
    ACCELERATOR_FUNCTIONS,
    VECTOR_KINDS,
    DescriptionError,
    Instruction,
    Kind,
    Operand,
)

_Names = dict[str, Any]

_OPERATORS: dict[type[ast.AST], tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.floordiv),
    ast.Mod: ("rem", operator.mod),
    ast.BitAnd: ("and", operator.and_),
    ast.BitOr: ("or", operator.or_),
    ast.BitXor: ("xor", operator.xor),
    ast.LShift: ("shl", lambda value, amount: value << amount % 256),
    ast.RShift: ("shr", operator.rshift),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
}
_MIRRORED = {ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_CORE_FUNCTIONS = (
    "read_csr",
    "write_csr",
    "configure_vectors",
    "environment_call",
    "environment_break",
    "prefetch",
    "reserve",
    "release",
    "refetch",
    "stop_at_fault",
    *ACCELERATOR_FUNCTIONS,
)
_STATE = {
    "lane": LANE,
    "vl": VL,
    "vlmax": expr.var("vlmax", interval=(0, 65536)),
    "vlenb": expr.var("vlenb", interval=(4, 8192)),
    "vxrm": expr.var("vxrm", interval=(0, 3)),
}
_ELEMENT_TYPES = {"Int": "i", "UInt": "u", "Float": "f", "BFloat": "bf"}
_MOST_REPEATS = 64
_FAULTS = (MalformedError, ArithmeticError, ValueError, TypeError, AttributeError, RecursionError)


class _NoSuchTypeError(ValueError):
    """The record asks for a type, such as an 8-bit `Float`, that does not exist."""


@cache
def operand_types(instruction: Instruction, xlen: int, sew: int) -> tuple[DType, ...] | None:
    """Each operand's type, or None if the instruction has no form for this element width."""
    if instruction.sew not in (None, sew):
        return None
    elaborator = _Elaborator(instruction, xlen, sew)
    try:
        types = tuple(map(elaborator.type_of, instruction.operands))
    except _NoSuchTypeError:
        return None
    except _FAULTS as error:
        raise elaborator.fault(instruction.definition, error) from None
    return types if all(dtype.bits <= 64 for dtype in types) else None


def operand_variable(operand: Operand, dtype: DType) -> Expr:
    return _variable(operand.name, dtype, operand.kind in (Kind.V, Kind.WHOLE))


@cache
def _variable(name: str, dtype: DType, in_lanes: bool) -> Expr:
    return (expr.vector_var if in_lanes else expr.var)(name, dtype)


@cache
def behaviour_of(instruction: Instruction, xlen: int, sew: int) -> Behaviour:
    """The behaviour at an element width for which `operand_types` has an answer."""
    types = operand_types(instruction, xlen, sew)
    assert types is not None
    typed = zip(instruction.operands, types, strict=True)
    names = {operand.name: operand_variable(operand, dtype) for operand, dtype in typed}
    return _Elaborator(instruction, xlen, sew).block(instruction.definition.body, names, False)


def _named_type(prefix: str, bits: int) -> DType:
    if bits < 8 or f"{prefix}{bits}" not in DTYPES:
        raise _NoSuchTypeError(f"there is no type {prefix}{bits}")
    return DTYPES[f"{prefix}{bits}"]


def _resized(dtype: DType, bits: int) -> DType:
    return _named_type("f" if dtype.is_float else dtype.name[0], bits)


def _typed(value: Expr | int | float, dtype: DType) -> Expr:
    return value if isinstance(value, Expr) else expr.const(value, dtype)


def _core_function(name: str, result: DType) -> Callable[..., Expr]:
    return lambda *args: node("call", result, tuple(_typed(a, result) for a in args), name)


def _primitive(name: str, *, on_floats: bool, to_floats: bool | None = None) -> Callable[..., Expr]:
    """An operator that only behaviours have. With `to_floats`, its first argument is the result's
    type, which is a float or not as that says; otherwise the result has the operand's type."""

    def apply(*arguments: Any) -> Expr:
        dtype, value = (arguments[0].dtype, *arguments) if to_floats is None else arguments
        if value.dtype.is_float != on_floats:
            raise ValueError(f"{name} cannot take {value.dtype}")
        if to_floats not in (None, dtype.is_float):
            raise ValueError(f"{name} cannot give {dtype}")
        return node(name, dtype, (value,))

    return apply


def _field_of(name: str, dtype: DType, field: int) -> Expr:
    """The element at `lane` in one group of a segment operand. Each group takes whole registers."""
    group = expr.maximum(_STATE["vlmax"], _STATE["vlenb"] / (dtype.bits // 8))
    return expr.load(name, dtype, LANE + group * field)


@cache
def _vocabulary(xlen: int) -> _Names:
    """The types, state and functions that every record can name."""
    word = integer(xlen)
    return {
        **{name: dtype for name, dtype in DTYPES.items() if dtype is not INDEX},
        **_STATE,
        **{name: _core_function(name, word) for name in _CORE_FUNCTIONS},
        "XLEN": xlen,
        "Word": word,
        "UWord": integer(xlen, signed=False),
        "pc": expr.var("pc", word),
        "next_pc": expr.var("next_pc", word),
        "bits": lambda of: (of.dtype if isinstance(of, Expr) else of).bits,
        "type": lambda value: value.dtype,
        "signed": lambda dtype: _named_type("i", dtype.bits),
        "unsigned": lambda dtype: _named_type("u", dtype.bits),
        "floating": lambda dtype: _named_type("f", dtype.bits),
        "number": lambda operand: node("number", word, value=operand.value),
        "wide": lambda dtype: _resized(dtype, dtype.bits * 2),
        "narrow": lambda dtype, factor=2: _resized(dtype, dtype.bits // factor),
        "min": expr.minimum,
        "max": expr.maximum,
        "fma": expr.fma,
        "abs": lambda value: expr.unary("abs", value),
        "sqrt": lambda value: expr.unary("sqrt", value),
        "copysign": lambda magnitude, sign: expr.binary("copysign", magnitude, sign),
        "classify": _primitive("classify", on_floats=True, to_floats=False),
        "round_to_odd": _primitive("round_to_odd", on_floats=True, to_floats=True),
        "saturate": _primitive("saturate", on_floats=False, to_floats=False),
        **{name: _primitive(name, on_floats=False) for name in BIT_COUNTS},
        **{name: _primitive(name, on_floats=True) for name in ESTIMATES},
        "bitcast": lambda dtype, value: expr.bitcast(value, dtype),
        "rint": lambda dtype, value: expr.rint(value, dtype),
        "fold": expr.fold,
        "dot": products.dot,
        "matmul": products.matmul,
        "load": lambda dtype, address: expr.load(MEMORY, dtype, _typed(address, word)),
        "store": lambda address, value: Set(expr.load(MEMORY, value.dtype, address), value),
        "jump": Jump,
    }


class _Elaborator:
    """Evaluates syntax to Python values: numbers, types, expressions and statements."""

    def __init__(self, instruction: Instruction, xlen: int, sew: int) -> None:
        self._instruction = instruction
        self._vocabulary = _vocabulary(xlen)
        self._sew = sew
        self._operands = {operand.name: operand for operand in instruction.operands}

    def fault(self, source: ast.stmt, error: Exception) -> DescriptionError:
        where = f"{self._instruction.file}:{source.lineno}: {self._instruction.mnemonic}"
        return DescriptionError(f"{where}: {error}")

    def type_of(self, operand: Operand) -> DType:
        if operand.type is None and (operand.kind is Kind.F or operand.kind in VECTOR_KINDS):
            raise ValueError(f"operand {operand.name} needs an element type")
        found = self._vocabulary["Word"] if operand.type is None else self.value(operand.type, {})
        if not isinstance(found, DType):
            raise ValueError(f"the type of {operand.name} is not a type")
        return found

    def block(self, statements: Sequence[ast.stmt], names: _Names, in_lanes: bool) -> Behaviour:
        result: list[Statement] = []
        for statement in statements:
            try:
                result += self._statement(statement, names, in_lanes)
            except _FAULTS as error:
                raise self.fault(statement, error) from None
        return tuple(result)

    def _statement(self, source: ast.stmt, names: _Names, in_lanes: bool) -> Behaviour:
        match source:
            case ast.Pass() | ast.Expr(ast.Constant()):
                return ()
            case ast.Assign([target], value):
                effect = self._assignment(target, self.value(value, names), names, in_lanes)
            case ast.AugAssign(target, op, value):
                result = self._binary(op, self.value(target, names), self.value(value, names))
                effect = self._assignment(target, result, names, in_lanes)
            case ast.Expr(ast.Call() as call):
                called = self.value(call, names)
                effect = Do(called) if isinstance(called, Expr) and called.op == "call" else called
                if not isinstance(effect, Do | Set | Jump):
                    raise ValueError(f"`{ast.unparse(call)[:40]}` has no effect")
            case ast.If(test, body, otherwise):
                condition = self.value(test, names)
                if not isinstance(condition, Expr):
                    return self.block(body if condition else otherwise, names, in_lanes)
                if condition.dtype is not BOOL or (condition.varying and not in_lanes):
                    raise ValueError("an `if` needs one boolean; loop over `lane` for one a lane")
                branches = [self.block(part, dict(names), in_lanes) for part in (body, otherwise)]
                effect = When(condition, *branches)
            case ast.For(ast.Name("lane"), ast.Call(ast.Name("range"), [count]), body, []):
                limit = expr.cast(_typed(self.value(count, names), INDEX), INDEX)
                return (Lanes(limit, self.block(body, dict(names), True)),)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [count]), body, []):
                return self._repeated(name, self.value(count, names), body, names, in_lanes)
            case _:
                raise ValueError(f"a behaviour cannot contain `{ast.unparse(source)[:40]}`")
        if isinstance(effect, Set) and not in_lanes and effect.target.varying:
            return (Lanes(VL, (effect,)),)
        if isinstance(effect, Set) and not in_lanes and effect.value.varying:
            raise ValueError("a value for each lane cannot go into a single register")
        return () if effect is None else (effect,)

    def _repeated(
        self, name: str, count: Any, body: Sequence[ast.stmt], names: _Names, in_lanes: bool
    ) -> Behaviour:
        """A loop, written out. In one over `field`, a segment operand stands for that field."""
        if not isinstance(count, int) or count > _MOST_REPEATS:
            raise ValueError(f"only a loop over `lane` may vary, or pass {_MOST_REPEATS} rounds")
        segments = [o.name for o in self._operands.values() if o.kind is Kind.V and o.count > 1]
        result: Behaviour = ()
        for index in range(count):
            inner = names | {name: index}
            if name == "field":
                inner |= {each: _field_of(each, names[each].dtype, index) for each in segments}
            result += self.block(body, inner, in_lanes)
        return result

    def _assignment(
        self, source: ast.expr, value: Any, names: _Names, in_lanes: bool
    ) -> Statement | None:
        if isinstance(source, ast.Name) and source.id in (*_STATE, "pc", "next_pc"):
            raise ValueError(f"cannot assign to {source.id}")
        if isinstance(source, ast.Name) and source.id not in names:
            if not isinstance(value, Expr) or (value.varying and not in_lanes):
                names[source.id] = value
                return None
            names[source.id] = expr.var(source.id, value.dtype)
        target = self.value(source, names)
        if not isinstance(target, Expr) or target.op not in ("var", "vector", "load"):
            raise ValueError(f"cannot assign to {ast.unparse(source)}")
        value = _typed(value, target.dtype)
        if value.dtype is not target.dtype:
            raise ValueError(f"{ast.unparse(source)} is {target.dtype}, but gets {value.dtype}")
        return Set(target, value)

    def value(self, source: ast.expr, names: _Names) -> Any:
        match source:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self._lookup(name, names)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._binary(op, self.value(left, names), self.value(right, names))
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand, names)
            case ast.UnaryOp(ast.Invert(), operand):
                return ~self.value(operand, names)
            case ast.IfExp(test, if_true, if_false):
                condition = self.value(test, names)
                if not isinstance(condition, Expr):
                    return self.value(if_true if condition else if_false, names)
                choices = self.value(if_true, names), self.value(if_false, names)
                return expr.select(condition, *choices)
            case ast.Subscript(ast.Name(name), position) if name in self._operands:
                if self._operands[name].kind not in VECTOR_KINDS:
                    raise ValueError(f"{name} is not a vector")
                return expr.load(name, names[name].dtype, self.value(position, names))
            case ast.Call(ast.Name("dot" | "matmul" as name), arguments, [_, *_] as keywords):
                contract = {each.arg or "": self.value(each.value, names) for each in keywords}
                return self._vocabulary[name](
                    *(self.value(x, names) for x in arguments), **contract
                )
            case ast.Call(function, arguments, []):
                values = [self.value(argument, names) for argument in arguments]
                return self._call(self.value(function, names), values)
        raise ValueError(f"a behaviour cannot contain `{ast.unparse(source)[:40]}`")

    def _lookup(self, name: str, names: _Names) -> Any:
        if name in names:
            return names[name]
        if (bound := self._instruction.scope.get(name)) is not None:
            return bound if isinstance(bound, ast.FunctionDef) else self.value(bound, names)
        if name in _ELEMENT_TYPES:
            return _named_type(_ELEMENT_TYPES[name], self._sew)
        if name == "SEW":
            return self._sew
        if name not in self._vocabulary:
            known = [*names, *self._instruction.scope, *self._vocabulary]
            raise ValueError(f"unknown name {name!r}. {suggestion(name, known)}")
        return self._vocabulary[name]

    def _binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        kind: type[ast.AST] = type(op)
        if kind in _MIRRORED:
            kind, left, right = _MIRRORED[kind], right, left
        if kind not in _OPERATORS:
            raise ValueError(f"the operator {kind.__name__} is not supported")
        name, on_numbers = _OPERATORS[kind]
        if isinstance(left, Expr) or isinstance(right, Expr):
            return build.binary(name, left, right)
        return on_numbers(left, right)

    def _call(self, function: Any, arguments: list[Any]) -> Any:
        if isinstance(function, DType):
            (value,) = arguments
            return expr.cast(_typed(value, function), function)
        if not isinstance(function, ast.FunctionDef):
            return function(*arguments)
        names = dict(zip((arg.arg for arg in function.args.args), arguments, strict=True))
        for statement in function.body:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    names[name] = self.value(value, names)
                case ast.Return(ast.expr() as value):
                    return self.value(value, names)
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    break
        raise ValueError(f"helper {function.name} must be assignments and then a return")
