"""The verifier catches each way of damaging a graph."""

from dataclasses import replace

import numpy as np
import pytest

from rivloom.errors import MalformedError
from rivloom.expr.dtypes import BOOL, F32
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder
from rivloom.graph.ir import TensorType, Value
from rivloom.graph.verify import verify_graph

VECTOR = TensorType(F32, (3,))


def sound_graph():
    builder = GraphBuilder()
    doubled = builder.elementwise(lambda a: a * 2, builder.input("x", VECTOR))
    return builder.finish([builder.reduce("add", doubled, [0])])


GRAPH = sound_graph()
FIRST, SECOND = GRAPH.nodes
DAMAGED = {
    "before it is defined": [SECOND, FIRST],
    "the return reads": [FIRST],
    "defines a value again": [FIRST, FIRST, SECOND],
    "should give": [FIRST, replace(SECOND, op=ops.Reduce("add", ()))],
    "no axes": [FIRST, replace(SECOND, op=ops.Reduce("add", (1,)))],
    "a constant that is not": [replace(FIRST, inputs=(Value("", VECTOR, np.zeros(4)),)), SECOND],
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_caught(message):
    verify_graph(GRAPH)
    with pytest.raises(MalformedError, match=message):
        verify_graph(GRAPH.with_nodes(DAMAGED[message]))


def test_damage_inside_a_branch_is_caught():
    builder = GraphBuilder()
    inputs = builder.input("p", TensorType(BOOL, ())), builder.input("x", VECTOR)
    results = builder.add(ops.If(GRAPH, GRAPH.with_nodes([SECOND])), *inputs)
    with pytest.raises(MalformedError, match="before it is defined"):
        verify_graph(builder.finish(results))
