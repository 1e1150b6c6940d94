"""Imports a test model and holds the interpreter's results to onnxruntime's."""

from itertools import product

from rivloom.frontends.onnx import import_model
from rivloom.graph.interpreter import interpret
from rivloom.graph.verify import verify_graph
from rivloom.options import Bindings, Range
from support.onnx_models import assert_same_outputs, random_inputs, run_onnxruntime


def imported(proto, **dims):
    model = import_model(proto, Bindings(dims=dims))
    verify_graph(model.graph)
    return model


def run(model, feeds, sizes=None):
    inputs = [feeds[value.name] for value in model.graph.inputs]
    return interpret(model.graph, inputs, {dim: sizes[dim.value] for dim in model.dims})


def check(proto, feeds=None, **ranges):
    """Each keyword gives a dimension's `(low, high)`, and every size in it is tried."""
    model = imported(proto, **{name: Range(*bounds) for name, bounds in ranges.items()})
    for chosen in product(*(range(low, high + 1) for low, high in ranges.values())):
        sizes = dict(zip(ranges, chosen, strict=True))
        inputs = random_inputs(proto, sizes) | (feeds or {})
        assert_same_outputs(run(model, inputs, sizes), run_onnxruntime(proto, inputs))
    return model


def primitives(graph):
    return [type(node.op).__name__ for node in graph.nodes]
