"""Operators that ONNX defines as functions of others, and that need no translation of their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from rivloom.errors import Error
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import require_operators
from rivloom.frontends.onnx.containers import Operand
from rivloom.frontends.onnx.registry import OPERATORS, operator
from rivloom.graph.ir import Value

_UNSUPPORTED_BODIES = ("Bernoulli",)
"""It needs random numbers."""


def register_functions() -> None:
    """Enter every such operator in the table. Call it once all the others are there."""
    for schema in onnx.defs.get_all_schemas():
        is_new = (schema.domain, schema.name) not in OPERATORS
        if is_new and _body_versions(schema) and schema.name not in _UNSUPPORTED_BODIES:
            operator(schema.name, domain=schema.domain)(expand)


def expand(builder: Builder, *inputs: Value | None, **attributes: Any) -> list[Operand]:
    """Translates the node's function body in its place."""
    node, opsets = builder.node, builder.opsets
    schema = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
    call = ir.serde.serialize_node(node)
    try:
        function = _function(schema, call, inputs, opsets[node.domain])
    except onnx.shape_inference.InferenceError as error:
        raise Error(f"ONNX rejects its attributes or inputs: {error}") from error
    given = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
    wanted = [name for name, used in zip(function.output, call.output, strict=False) if used]
    graph = helper.make_graph(
        function.node,
        node.op_type,
        [helper.make_empty_tensor_value_info(name) for name in given],
        [helper.make_empty_tensor_value_info(name) for name in wanted],
    )
    defaults = {name: formal.default_value for name, formal in schema.attributes.items()}
    values = defaults | {attribute.name: attribute for attribute in call.attribute}
    _bind(graph, values, absent=set(function.input) - set(given))
    body = ir.serde.deserialize_graph(graph)
    for inner in body.all_nodes():
        inner.name = builder.source
        for output in (output for output in inner.outputs if output.name):
            output.name = f"{builder.source}/{output.name}"

    builder.opsets = {**opsets, **{used.domain: used.version for used in function.opset_import}}
    try:
        require_operators(body, builder.opsets)
        results = dict(zip(wanted, builder.inline(body, list(given.values())), strict=True))
    finally:
        builder.opsets = opsets
    # Nothing reads a skipped output, so any value may hold its place.
    skipped = builder.dims([])
    return [results.get(name, skipped) for name in function.output]


def _body_versions(schema: Any) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def _function(
    schema: Any, call: onnx.NodeProto, inputs: Collection[Value | None], opset: int
) -> onnx.FunctionProto:
    versions = _body_versions(schema)
    if not versions:
        raise Error(f"its version in opset {opset} is not supported. Export with a later opset.")
    version = max((known for known in versions if known <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        content = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(value).SerializeToString() for value in inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    if not content:
        raise Error("ONNX does not define it for these attributes and inputs")
    function = onnx.FunctionProto()
    function.ParseFromString(content)
    return function


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype.numpy), shape)


def _bind(
    graph: onnx.GraphProto, values: Mapping[str, onnx.AttributeProto], absent: Collection[str]
) -> None:
    """Put the call's attributes in place of references to them, and skip its `absent` inputs."""
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            name, referred = attribute.name, attribute.ref_attr_name
            if referred and values[referred].type:
                attribute.CopyFrom(values[referred])
                attribute.name = name
            elif referred:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind(attribute.g, values, absent)
