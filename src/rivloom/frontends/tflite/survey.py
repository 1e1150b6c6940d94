"""Translates a TFLite model as far as it goes, and notes all that is refused on the way.

The file declares every tensor, so the results of a refused operation can become inputs.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from rivloom.errors import Error
from rivloom.frontends.survey import Obstacle, Survey, bind_or_guess, merged
from rivloom.frontends.tflite.builder import OPERATORS, Builder
from rivloom.frontends.tflite.reader import Operation, Subgraph, read_model, refusing
from rivloom.graph.builder import constant
from rivloom.graph.ir import Model, TensorType
from rivloom.graph.passes.dead_code import remove_dead_code
from rivloom.options import Bindings


def survey_tflite(path: Path, bindings: Bindings) -> Survey:
    with refusing(str(path)), np.errstate(all="ignore"):
        graph, builder = read_model(path), Builder()
        declared = {x.name: [None if n < 0 else n for n in x.signature] for x in graph.inputs}
        bound, obstacles = bind_or_guess(declared, bindings)
        for x in graph.inputs:
            builder.scope[x] = (
                constant(bound.constant(x.name, x.dtype), x.name)
                if x.name in bound.values
                else builder.input(x.name, TensorType(x.dtype, bound.shapes[x.name]))
            )
        wanted = list(graph.outputs)
        for operation in graph.operations:
            if obstacle := _translate(builder, graph, operation):
                obstacles.append(obstacle)
                wanted += filter(None, operation.inputs)
                for x in operation.outputs:
                    builder.scope[x] = builder.input(x.name, TensorType(x.dtype, x.shape))
        results = {x.name: builder.scope[x] for x in wanted if x in builder.scope}
        part = remove_dead_code(builder.finish(list(results.values())))
        model = Model(part, tuple(results), bound.dims) if part.nodes else None
        return Survey(merged(obstacles), model, bound.notices)


def _translate(builder: Builder, graph: Subgraph, operation: Operation) -> Obstacle | None:
    kind, name = operation.kind, operation.name
    if kind not in OPERATORS:
        return Obstacle("operator", f"{kind} is not supported", (name,))
    try:
        builder.translate(replace(graph, operations=(operation,), outputs=()))
    except Error as error:
        problem = str(error).removeprefix(f"node {name!r} ({kind}): ")
        return Obstacle("node", f"{kind}: {problem}", (name,))
    return None
