"""Common subexpressions: nodes that do the same work on the same values become one."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from rivloom.graph.interpreter import compact
from rivloom.graph.ir import Graph, Node, Value
from rivloom.graph.rewrite import replace_nodes, sources_of

_COMPARED_ELEMENTS = 4096
"""A larger constant equals only itself, so that this pass never reads the weights."""


def merge_common_subexpressions(graph: Graph) -> Graph:
    groups: dict[Hashable, list[Node]] = {}

    def earlier_results(node: Node) -> tuple[Value, ...] | None:
        group = groups.setdefault((node.op, *map(_value_key, node.inputs)), [])
        group.append(node)
        return group[0].outputs if len(group) > 1 else None

    merged = replace_nodes(graph, earlier_results)
    # Each group's first node is the one that stays, and groups are in the order of those.
    return merged.with_nodes([replace(g[0], sources=sources_of(g)) for g in groups.values()])


def _value_key(value: Value) -> Hashable:
    if value.data is None or (elements := compact(value.data)).size > _COMPARED_ELEMENTS:
        return value
    return value.type, elements.shape, elements.tobytes()
