"""Translates a TFLite model as far as it goes, and notes all that is refused on the way.

The file declares every tensor, so the results of a refused operation can become inputs.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from rivloom.errors import Error
from rivloom.frontends.survey import Obstacle, Survey, bind_or_guess, merged
from rivloom.frontends.tflite.builder import OPERATORS, Builder, substitutes
from rivloom.frontends.tflite.idioms import simplified
from rivloom.frontends.tflite.reader import Operation, read_model, refusing
from rivloom.graph.builder import constant
from rivloom.graph.ir import Model, TensorType
from rivloom.options import Bindings


def survey_tflite(path: Path, bindings: Bindings) -> Survey:
    with refusing(str(path)), np.errstate(all="ignore"):
        graph, builder = read_model(path), Builder()
        bound, obstacles = bind_or_guess(graph.declared_shapes, bindings)
        for x in graph.inputs:
            if x.refusal:
                obstacles.append(Obstacle("input", f"input {x.name!r}: {x.refusal}"))
            builder.scope[x] = (
                constant(bound.constant(x.name, x.dtype), x.name)
                if x.name in bound.values
                else builder.input(x.name, TensorType(x.dtype, bound.shapes[x.name]))
            )
        builder.take_names(graph)
        wanted = list(graph.outputs)
        for operation in simplified(graph):
            if found := _translate(builder, operation):
                obstacles += found
                wanted += filter(None, operation.inputs)
                for x in operation.outputs:
                    builder.scope[x] = builder.input(x.name, TensorType(x.dtype, x.shape))
        results = {x.name: builder.scope[x] for x in wanted if x in builder.scope}
        part = builder.finish(list(results.values()))
        model = Model(part, tuple(results), bound.dims) if part.nodes else None
        return Survey(merged(obstacles), model, (*bound.notices, *substitutes(graph)))


def _translate(builder: Builder, operation: Operation) -> list[Obstacle]:
    kind, name = operation.kind, operation.name
    inner = (each for body in operation.bodies for each in body.all_operations)
    if unknown := [each for each in (operation, *inner) if each.kind not in OPERATORS]:
        return [Obstacle("operator", f"{x.kind} is not supported", (x.name,)) for x in unknown]
    try:
        builder.append(operation)
    except Error as error:
        problem = str(error).removeprefix(f"node {name!r} ({kind}): ")
        return [Obstacle("node", f"{kind}: {problem}", (name,))]
    return []
