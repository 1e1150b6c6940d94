"""Checks a node against its operator, and turns it into a call of that."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import starmap
from typing import Any, Literal, get_args, get_origin

import onnx.defs
import onnx_ir as ir
from onnx.helper import np_dtype_to_tensor_dtype

from rivloom.errors import Error, suggestion
from rivloom.expr import as_dim
from rivloom.frontends.limits import MOST_SHAPE_VALUES
from rivloom.frontends.onnx.containers import Nothing, Operand, Tensors
from rivloom.frontends.onnx.reader import read_tensor
from rivloom.frontends.onnx.registry import OPERATORS, Dims, Floats, Ints, Operator, node_name
from rivloom.frontends.onnx.text import line_of
from rivloom.frontends.symbolic import SymbolicBuilder
from rivloom.graph.ir import Value


class RunTimeValueError(Error):
    """A value that must be known at compile time is computed from the tensors called `sources`."""

    def __init__(self, message: str, sources: Sequence[str]) -> None:
        super().__init__(message)
        self.sources = sources


def _find(node: ir.Node, opsets: Mapping[str, int]) -> Operator | None:
    versions = OPERATORS.get((node.domain, node.op_type), [])
    usable = [
        version
        for version in versions
        if version.since <= opsets.get(node.domain, 0) or version.is_own
    ]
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
    unknown: dict[str, list[ir.Node]] = {}
    for node in graph.all_nodes():
        if _find(node, opsets) is None:
            unknown.setdefault(_full_name(node.domain, node.op_type), []).append(node)
    if not unknown:
        return
    name, (first, *_) = next(iter(unknown.items()))
    if where := line_of(first):
        hint = suggestion(name, starmap(_full_name, OPERATORS))
        raise Error(f"{where}there is no operator {name!r} in this opset. {hint}")
    listed = (
        f"{name!r} (node {node_name(first)!r}{f' and {len(rest)} more' if rest else ''})"
        for name, (first, *rest) in unknown.items()
    )
    raise Error(
        f"unsupported operators: {', '.join(listed)}. "
        "Export the model without them, or define them as model-local functions."
    )


def _full_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


def call_operator(
    builder: SymbolicBuilder,
    node: ir.Node,
    inputs: Sequence[Operand | None],
    opsets: Mapping[str, int],
) -> Sequence[Operand]:
    """Translate `node`, and give as many of its results as the operator computes."""
    found = _find(node, opsets)
    assert found is not None
    if found.is_own:
        _check_signature(found, node, inputs)
    elif node.domain != "com.microsoft":  # onnx has no schemas for it, so signatures must do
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


def _check_signature(found: Operator, node: ir.Node, inputs: Sequence[Operand | None]) -> None:
    names = found.named_inputs
    if len(inputs) > len(names) or any(isinstance(x, Tensors | Nothing) for x in inputs):
        raise Error(f"its inputs are the tensors {', '.join(names)}, and it is given others")
    for name in node.attributes:
        if name in names or name not in found.parameters:
            hint = suggestion(name, found.parameters.keys() - names)
            raise Error(f"it has no attribute {name!r}. {hint}")
    given = {*node.attributes, *(name for name, x in zip(names, inputs, strict=False) if x)}
    for name in (name for name in found.required if name not in given):
        raise Error(f"its {'input' if name in names else 'attribute'} {name!r} is missing")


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
            raise Error(f"it has no attribute {name!r} in this opset. {suggestion(name, formals)}")
        expected, given = (
            str(formals[name].type).split(".")[-1].lower(),
            attribute.type.name.lower(),
        )
        if given != expected:
            raise Error(f"attribute {name!r} must be of type {expected}, not {given}")


def _keyword(attribute: ir.Attr, found: Operator) -> tuple[str, Any]:
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", attribute.name).lower()
    name = attribute.name if found.is_own else name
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
    if found.is_own and get_origin(kind) is not Literal:
        return name, _as_declared(name, value, kind)
    return name, tuple(value) if get_origin(kind) is tuple else value


def _as_declared(name: str, value: object, kind: Any) -> object:
    """People write 2 for 2.0, and one number for a list of one."""
    is_list = get_origin(kind) is tuple
    element = get_args(kind)[0] if is_list else kind
    items: Any = value if is_list and isinstance(value, list | tuple) else [value]
    allowed: Any = {float: int | float, bool: int}.get(element, element)
    if not all(isinstance(item, allowed) for item in items):
        wanted = f"a list of {element.__name__}s" if is_list else f"of type {element.__name__}"
        raise Error(f"attribute {name!r} must be {wanted}, unlike {value!r}")
    if element is float and not all(map(math.isfinite, items)):
        raise Error(f"attribute {name!r} must be finite, unlike {value!r}")
    return tuple(map(element, items)) if is_list else element(value)
