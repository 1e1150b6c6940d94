"""Functions written in onnxscript."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent
from typing import Any

from rivloom.errors import Error
from rivloom.frontends.exporters.export import Export, foreign_code
from rivloom.frontends.onnx.text import IR_VERSION, LINE, OPSET

_OPERATORS = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
    ast.Div: "Div",
    ast.MatMult: "MatMul",
    ast.Pow: "Pow",
}


def export_function(function: Any) -> Export:
    with foreign_code(f"onnxscript cannot make a model of {function.name!r}"):
        model = function.to_model_proto(opset_version=OPSET, ir_version=IR_VERSION)
    for value in model.graph.input:
        if not value.HasField("type"):
            raise Error(f"{function.name}: give {value.name!r} a type, as in FLOAT[1, 16000]")
    lines, first = inspect.getsourcelines(function.function)
    file = Path(inspect.getfile(function.function)).name
    # onnxscript keeps no positions, but it emits nodes in the order of evaluation.
    written = list(_operations(ast.parse(dedent("".join(lines))).body[0]))
    for node in model.graph.node:
        if (
            at := next((n for n, x in enumerate(written) if x[0] == node.op_type), None)
        ) is not None:
            node.metadata_props.add(key=LINE, value=f"{file}, line {first + written[at][1] - 1}")
            del written[: at + 1]
    return Export(model, None)


def _operations(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Each operator's name and line, outside loops and branches."""
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, ast.For | ast.While | ast.If):
            yield from _operations(child)
    if isinstance(tree, ast.Call):
        yield ast.unparse(tree.func).rpartition(".")[2], tree.lineno
    elif isinstance(tree, ast.BinOp) and type(tree.op) in _OPERATORS:
        yield _OPERATORS[type(tree.op)], tree.lineno
