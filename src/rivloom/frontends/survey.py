"""What a front end finds when it reads on past the first thing that it would refuse."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rivloom.frontends.inputs import BoundInputs, Declared, OpenDimensionsError, bind_inputs
from rivloom.graph.ir import Model
from rivloom.options import Bindings

_GUESSED_SIZE = 64
"""For a dimension that is left open. It survives the halvings of most networks."""


@dataclass(frozen=True)
class Obstacle:
    kind: Literal["operator", "node", "input", "dimension", "model", "target"]
    problem: str
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Survey:
    obstacles: tuple[Obstacle, ...]
    model: Model | None
    """As much of it as could be translated."""
    notices: tuple[str, ...] = ()
    """What limits the findings."""


def bind_or_guess(
    declared: Mapping[str, Declared | None], bindings: Bindings
) -> tuple[BoundInputs, list[Obstacle]]:
    try:
        return bind_inputs(declared, bindings), []
    except OpenDimensionsError as error:
        dims = {**bindings.dims, **dict.fromkeys(error.names, _GUESSED_SIZE)}
        bound = bind_inputs(declared, replace(bindings, dims=dims))
        notice = f"To look further, open dimensions were taken as {_GUESSED_SIZE}."
        return replace(bound, notices=(*bound.notices, notice)), [Obstacle("dimension", str(error))]


def merged(obstacles: Iterable[Obstacle]) -> tuple[Obstacle, ...]:
    """Each problem once, with all the nodes that have it."""
    groups: dict[Obstacle, dict[str, None]] = {}
    for each in obstacles:
        groups.setdefault(Obstacle(each.kind, each.problem), {}).update(dict.fromkeys(each.nodes))
    return tuple(Obstacle(each.kind, each.problem, tuple(nodes)) for each, nodes in groups.items())
