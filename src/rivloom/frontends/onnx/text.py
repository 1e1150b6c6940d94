"""ONNX's text syntax. Each node keeps a note of its line, so that a refusal can point there."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import prod

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
from onnx.helper import tensor_dtype_to_field

from rivloom.errors import Error, suggestion

OPSET, IR_VERSION = 21, 10
"""Of what Rivloom writes, and of a text that does not say."""
LINE = "rivloom.line"

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|#[^\n]*', re.DOTALL)
_PARSE_ERROR = re.compile(
    r".*?line: (\d+) column: (\d+)\)\]\nError context: (.*?)\r?\n(.*)", re.DOTALL
)
_DEEPEST_BRACKETS = 200
"""ONNX's parser recurses, and would overflow its stack."""
_BY_BITS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_BY_VALUE = {ir.DataType.FLOAT, ir.DataType.DOUBLE} | {
    ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)
}
_LEAST_NORMAL = 1 << 10
"""As the bits of a float16. Patterns that are all below it were surely meant as numbers."""


def line_of(node: ir.Node | None) -> str:
    """As in `line 3: `, if the node was written by hand."""
    return (
        f"{node.metadata_props[LINE]}: " if node is not None and LINE in node.metadata_props else ""
    )


def nodes_in(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """In the order of the text, with those of bodies and functions."""
    return _with_bodies(node for body in (model.graph, *model.functions) for node in body.node)


def _with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_bodies(attribute.g.node)


def parse_text(content: bytes) -> onnx.ModelProto:
    """The heading may be left out, and so may the import of any domain."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise Error("it is not UTF-8 text. Save it as that.") from None
    code = _STRING_OR_COMMENT.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)
    _require_shallow(code)
    try:
        model = onnx.parser.parse_model(text)
    except onnx.parser.ParseError as error:
        message = error.args[0].decode(errors="replace")
        raise Error(_PARSE_ERROR.sub(r"line \1, column \2: \4\n\3", message)) from error
    _note_lines(model, code)
    _require_constants(model, code)
    _require_outputs(model.graph, code)
    _require_order(
        model.graph.node, [x.name for x in (*model.graph.input, *model.graph.initializer)]
    )
    for function in model.functions:
        _require_order(function.node, function.input)
    model.ir_version = max(model.ir_version, IR_VERSION)  # the first with notes on nodes
    _import_domains(model)
    return model


def _require_shallow(code: str) -> None:
    depth = 0
    for found in re.finditer(r"[({]|[})]", code):
        if (depth := depth + (1 if found[0] in "({" else -1)) > _DEEPEST_BRACKETS:
            line = code.count("\n", 0, found.start()) + 1
            raise Error(f"line {line}: brackets nest deeper than the limit of {_DEEPEST_BRACKETS}")


def _note_lines(model: onnx.ModelProto, code: str) -> None:
    """The parser keeps no positions, but each node's operator follows an equals sign."""
    calls = re.finditer(r"=\s*(?:\w+\s*\.\s*)*(\w+)\s*[:<(]", code)
    line, counted = 1, 0
    for node in nodes_in(model):
        if (call := next((x for x in calls if x[1] == node.op_type), None)) is None:
            return
        line, counted = line + code.count("\n", counted, call.start()), call.start()
        node.metadata_props.add(key=LINE, value=f"line {line}")


def _require_constants(model: onnx.ModelProto, code: str) -> None:
    """The parser takes any number of values, of any size."""
    for tensor in model.graph.initializer:
        if fault := _fault_of(tensor):
            raise Error(f"{_declared(tensor.name, code)} {fault}")
    for node in nodes_in(model):
        for each in node.attribute:
            if each.HasField("t") and (fault := _fault_of(each.t)):
                raise Error(f"{_noted(node)}the constant {fault}")


def _fault_of(tensor: onnx.TensorProto) -> str | None:
    if tensor.data_location == tensor.EXTERNAL:
        return None
    dtype, field = ir.DataType(tensor.data_type), tensor_dtype_to_field(tensor.data_type)
    values, size = getattr(tensor, field), prod(tensor.dims)
    if dtype in _BY_VALUE and len(values) != size:
        return f"has {len(values)} values, but its shape needs {size}"
    if dtype in _BY_VALUE and dtype.is_integer():
        limits = np.iinfo(dtype.numpy())
        for value in (x for x in values if not limits.min <= x <= limits.max):
            return f"has the value {value}, which {dtype.numpy()} cannot hold"
    if dtype in _BY_BITS and any(values) and (min(values) < 0 or max(values) < _LEAST_NORMAL):
        return (
            f"seems to hold numbers, but ONNX's text gives {dtype.name.lower()} by its "
            "bits. Write a float constant, and Cast it."
        )
    return None


def _require_outputs(graph: onnx.GraphProto, code: str) -> None:
    named = {x.name for x in (*graph.input, *graph.initializer)}
    named.update(name for node in graph.node for name in node.output)
    for name in (x.name for x in graph.output if x.name not in named):
        raise Error(f"{_declared(name, code)} is never given a value. {suggestion(name, named)}")


def _declared(name: str, code: str) -> str:
    found = re.search(rf"\b{re.escape(name)}\s*[=,)]", code)
    line = code.count("\n", 0, found.start()) + 1 if found else 1
    return f"line {line}: {name!r}"


def _noted(node: onnx.NodeProto) -> str:
    return "".join(f"{note.value}: " for note in node.metadata_props)


def _require_order(nodes: Sequence[onnx.NodeProto], given: Iterable[str]) -> None:
    """A name gets one value, before it is used."""
    named, results = set(given), {name for node in nodes for name in node.output if name}
    for node in nodes:
        where = _noted(node)
        for name in (name for name in node.input if name in results and name not in named):
            raise Error(f"{where}{name!r} is used before it has a value")
        for name in filter(None, node.output):
            if name in named:
                raise Error(f"{where}{name!r} has a value already. Use a new name.")
            named.add(name)


def _import_domains(model: onnx.ModelProto) -> None:
    used = chain([""], (node.domain for node in nodes_in(model)))
    versions = {domain: 1 if domain else OPSET for domain in used}
    versions |= {each.domain.removesuffix("ai.onnx"): each.version for each in model.opset_import}
    for body in (model, *model.functions):
        imported = {each.domain.removesuffix("ai.onnx") for each in body.opset_import}
        missing = (pair for pair in versions.items() if pair[0] not in imported)
        body.opset_import.extend(onnx.helper.make_opsetid(*pair) for pair in missing)
