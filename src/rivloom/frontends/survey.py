"""What a front end finds when it reads on past the first thing that it would refuse."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rivloom.graph.ir import Model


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


def merged(obstacles: Iterable[Obstacle]) -> tuple[Obstacle, ...]:
    """Each problem once, with all the nodes that have it."""
    groups: dict[Obstacle, dict[str, None]] = {}
    for each in obstacles:
        groups.setdefault(Obstacle(each.kind, each.problem), {}).update(dict.fromkeys(each.nodes))
    return tuple(Obstacle(each.kind, each.problem, tuple(nodes)) for each, nodes in groups.items())
