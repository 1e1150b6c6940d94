"""Inlines a model's own functions, after bringing every valid call into the form onnx-ir takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count

import onnx.defs
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from rivloom.errors import Error

STAND_IN = "rivloom.stand_in"
"""The note on a function that states an operator for runtimes that lack it."""


def inline_functions(model: ir.Model, has_operator: Callable[[str, str], bool]) -> None:
    """A stand-in for an operator that we have stays as it is, and so do its calls."""
    kept = {
        key: model.functions.pop(key)
        for key, function in list(model.functions.items())
        if STAND_IN in function.metadata_props and has_operator(function.domain, function.name)
    }
    for function in model.functions.values():
        _adopt_opsets(function, model)
        _separate_results(function)
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    taken = {value.name for node in nodes for value in (*node.inputs, *node.outputs) if value}
    names = (name for number in count() if (name := f"unused{number}") not in taken)
    for node in nodes:
        if (callee := model.functions.get(node.op_identifier())) is not None:
            _name_all_outputs(node, callee, names)
    InlinePass()(model)
    model.functions.update(kept)


def _adopt_opsets(function: ir.Function, model: ir.Model) -> None:
    """A function may import another opset than the model, if its operators are the same in both."""
    if "ai.onnx" in function.opset_imports:
        function.opset_imports[""] = function.opset_imports.pop("ai.onnx")
    for domain, own in function.opset_imports.items():
        common = function.opset_imports[domain] = model.opset_imports.setdefault(domain, own)
        for name in sorted({n.op_type for n in function.graph.all_nodes() if n.domain == domain}):
            if _version(name, own, domain) != _version(name, common, domain):
                raise Error(
                    f"function {function.name!r} uses {name!r} of opset {own}, which differs from "
                    f"that of the model's opset {common}. Export both with one opset."
                )


def _version(name: str, opset: int, domain: str) -> int | None:
    exists = onnx.defs.has(name, opset, domain)
    return onnx.defs.get_schema(name, opset, domain).since_version if exists else None


def _separate_results(function: ir.Function) -> None:
    """Inlining renames each result, so none may be an argument or another result as well."""
    seen = set(function.inputs)
    for at, value in enumerate(function.outputs):
        if value in seen:
            function.append(copy := ir.node("Identity", [value]))
            function.outputs[at] = copy.outputs[0]
        seen.add(value)


def _name_all_outputs(call: ir.Node, callee: ir.Function, names: Iterator[str]) -> None:
    """A call may skip an output, or stop before it, though the body itself reads that value."""
    if len(call.outputs) > len(callee.outputs):
        raise Error(
            f"function {callee.name!r} has {len(callee.outputs)} output(s), "
            f"but a call of it takes {len(call.outputs)}"
        )
    call.resize_outputs(len(callee.outputs))
    for output in call.outputs:
        output.name = output.name or next(names)
