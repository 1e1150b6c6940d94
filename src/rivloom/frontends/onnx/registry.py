"""The table of operators, and how a node becomes a call of one.

An operator is a function of a builder, the node's inputs in order (None where one is skipped) and
its attributes by keyword, in snake case. Its signature says what it supports:

- An attribute that is not among its parameters is refused, as is a string outside a `Literal`.
  A `**` parameter takes all the others that the specification gives the operator.
- An input annotated `Ints`, `Dims` or `Floats` must be known at compile time, and arrives as a
  tuple. Such a parameter also receives the attribute that earlier opsets had in its place.

Where an operator's meaning changed, each meaning is a function with its own `since`.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import onnx.defs
import onnx_ir as ir
from onnx.helper import np_dtype_to_tensor_dtype

from rivloom.errors import Error
from rivloom.expr import Expr, as_dim
from rivloom.frontends.limits import MOST_SHAPE_VALUES
from rivloom.frontends.onnx.containers import Nothing, Operand, Tensors
from rivloom.frontends.onnx.reader import read_tensor
from rivloom.frontends.symbolic import SymbolicBuilder
from rivloom.graph.ir import Value

Ints = tuple[int, ...]
Dims = tuple[int | Expr, ...]
Floats = tuple[float, ...]
Translation = Callable[..., Operand | Sequence[Operand]]
_Function = TypeVar("_Function", bound=Translation)


class RunTimeValueError(Error):
    """A value that must be known at compile time is computed from the tensors called `sources`."""

    def __init__(self, message: str, sources: Sequence[str]) -> None:
        super().__init__(message)
        self.sources = sources


@dataclass(frozen=True)
class Operator:
    function: Translation
    since: int

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The annotation of each parameter after the builder, less any `| None`."""
        hints = get_type_hints(self.function)
        names = list(inspect.signature(self.function).parameters)[1:]
        return {
            name: get_args(hints[name])[0] if isinstance(hints[name], UnionType) else hints[name]
            for name in names
        }

    @cached_property
    def named_inputs(self) -> list[str]:
        """The parameters that take one input each."""
        return inspect.getfullargspec(self.function).args[1:]

    @cached_property
    def takes_any_attribute(self) -> bool:
        return inspect.getfullargspec(self.function).varkw is not None


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""The versions of each operator, by its domain and name."""


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[_Function], _Function]:
    """Enter a function in the table, as the meaning of these operators from opset `since` on."""

    def register(function: _Function) -> _Function:
        for name in names:
            OPERATORS.setdefault((domain, name), []).append(Operator(function, since))
        return function

    return register


def node_name(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def _find(node: ir.Node, opsets: Mapping[str, int]) -> Operator | None:
    versions = OPERATORS.get((node.domain, node.op_type), [])
    usable = [version for version in versions if version.since <= opsets.get(node.domain, 0)]
    return max(usable, key=lambda version: version.since, default=None)


def is_supported(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    return _find(node, opsets) is not None


def attribute_problems(node: ir.Node, opsets: Mapping[str, int]) -> list[str]:
    """Why each attribute of a supported node would be refused, whatever its inputs."""
    found, problems = _find(node, opsets), []
    assert found is not None
    for attribute in node.attributes.values():
        try:
            _keyword(attribute, found)
        except Error as error:
            problems.append(str(error))
    return problems


def require_operators(graph: ir.Graph, opsets: Mapping[str, int]) -> None:
    """Refuse, all at once, the operators that are not in the table."""
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise Error(f"opset {opsets['']} is not supported. Export with opset {newest} or lower.")
    unknown: dict[str, list[str]] = {}
    for node in graph.all_nodes():
        if _find(node, opsets) is None:
            name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            unknown.setdefault(name, []).append(node_name(node))
    if unknown:
        listed = (
            f"{name!r} (node {first!r}{f' and {len(rest)} more' if rest else ''})"
            for name, (first, *rest) in unknown.items()
        )
        raise Error(
            f"unsupported operators: {', '.join(listed)}. "
            "Export the model without them, or define them as model-local functions."
        )


def call_operator(
    builder: SymbolicBuilder,
    node: ir.Node,
    inputs: Sequence[Operand | None],
    opsets: Mapping[str, int],
) -> Sequence[Operand]:
    """Translate `node`, and give as many of its results as the operator computes."""
    found = _find(node, opsets)
    assert found is not None
    if node.domain != "com.microsoft":  # onnx has no schemas for it, so signatures must do
        schema = _schema(node.op_type, opsets[node.domain], node.domain)
        _check_inputs(schema, inputs)
        _check_attributes(schema, node)
    arguments: list[Any] = list(inputs)
    for at, (value, name) in enumerate(zip(inputs, found.named_inputs, strict=False)):
        if isinstance(value, Value) and (kind := found.parameters[name]) in (Ints, Dims, Floats):
            arguments[at] = known_elements(builder, value, name, symbolic=kind == Dims)
    keywords = dict(_keyword(attribute, found) for attribute in node.attributes.values())
    results = found.function(builder, *arguments, **keywords)
    return [results] if isinstance(results, Operand) else results


def known_elements(
    builder: SymbolicBuilder, value: Value, role: str, *, symbolic: bool
) -> tuple[Any, ...]:
    """The elements of an input that decides a shape."""
    elements = builder.elements(value)
    if elements is None:
        raise RunTimeValueError(
            f"its input {role!r} is computed at run time, but must be known at compile time. "
            "Export the model with a constant there, or fix the input behind it with --const.",
            builder.inputs_behind(value),
        )
    if elements.size > MOST_SHAPE_VALUES:
        raise Error(f"its input {role!r} has more than the limit of {MOST_SHAPE_VALUES:,} values")
    if value.data is not None:
        return tuple(elements.ravel().tolist())
    if not symbolic:
        raise Error(f"its input {role!r} depends on a dimension with a range. Fix it with --dim.")
    return tuple(map(as_dim, elements.flat))


@cache
def _schema(name: str, opset: int, domain: str) -> onnx.defs.OpSchema:
    if not onnx.defs.has(name, opset, domain):
        raise Error(f"opset {opset} does not have this operator")
    return onnx.defs.get_schema(name, opset, domain)


def _check_inputs(schema: onnx.defs.OpSchema, inputs: Sequence[Operand | None]) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Error(f"it cannot take {len(inputs)} input(s)")
    formals, bound = schema.inputs, dict[str, str]()
    for at, value in enumerate(inputs):
        formal = formals[min(at, len(formals) - 1)]
        if value is None:
            if formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
                raise Error(f"its input {formal.name!r} is missing")
            continue
        if isinstance(value, Tensors | Nothing):
            kind = "seq" if isinstance(value, Tensors) else "optional"
            if not any(f"{kind}(" in allowed for allowed in formal.types):
                raise Error(f"its input {formal.name!r} cannot be of type {kind}")
            continue
        type = ir.DataType(np_dtype_to_tensor_dtype(value.dtype.numpy)).name.lower()
        if {f"tensor({type})", f"optional(tensor({type}))"}.isdisjoint(formal.types):
            raise Error(f"its input {formal.name!r} cannot be of type {type} in this opset")
        if formal.is_homogeneous and bound.setdefault(formal.type_str, type) != type:
            raise Error(f"its inputs mix {bound[formal.type_str]} and {type}. Cast one of them.")


def _check_attributes(schema: onnx.defs.OpSchema, node: ir.Node) -> None:
    formals = schema.attributes
    for name, formal in formals.items():
        if formal.required and name not in node.attributes:
            raise Error(f"attribute {name!r} is missing")
    for name, attribute in node.attributes.items():
        if name not in formals:
            raise Error(f"it has no attribute {name!r} in this opset")
        expected, given = (
            str(formals[name].type).split(".")[-1].lower(),
            attribute.type.name.lower(),
        )
        if given != expected:
            raise Error(f"attribute {name!r} must be of type {expected}, not {given}")


def _keyword(attribute: ir.Attr, found: Operator) -> tuple[str, Any]:
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", attribute.name).lower()
    if name not in found.parameters and not found.takes_any_attribute:
        raise Error(f"attribute {attribute.name!r} is not supported")
    kind, value = found.parameters.get(name), attribute.value
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise Error(
            f"attribute {attribute.name!r} is {value!r}, which is not supported. "
            f"It can be {', '.join(map(repr, get_args(kind)))}."
        )
    if attribute.type is ir.AttributeType.TENSOR:
        return name, read_tensor(value)
    return name, tuple(value) if get_origin(kind) is tuple else value
