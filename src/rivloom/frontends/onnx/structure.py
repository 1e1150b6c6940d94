"""Holds a model's node count and nesting to their limits, before its functions are inlined.

A few small functions that call each other can stand for billions of nodes.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from rivloom.frontends.limits import require_nesting, require_nodes

_Function = tuple[str, str, str]


def require_structure(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    known: dict[tuple[_Function, int], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        require_nesting(depth)
        total = 0
        for node in nodes:
            total += 1
            if (callee := (node.domain, node.op_type, node.overload)) in functions:
                if (callee, depth) not in known:
                    known[callee, depth] = count(functions[callee].node, depth + 1)
                total += known[callee, depth]
            for attribute in node.attribute:
                bodies = [attribute.g] if attribute.HasField("g") else attribute.graphs
                total += sum(count(body.node, depth + 1) for body in bodies)
            require_nodes(total)
        return total

    count(model.graph.node, 0)
