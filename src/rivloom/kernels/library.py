"""What all the entry points of a program share: kernels, weights and state, each held once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from rivloom.backend import abi
from rivloom.expr import Expr
from rivloom.graph.fused import Fused
from rivloom.graph.interpreter import compact
from rivloom.graph.ir import Node, Op
from rivloom.kernels.choices import Choices
from rivloom.kernels.kernel import Kernel, Problem, Solution
from rivloom.kernels.state import StateLayout
from rivloom.kernels.weights import WeightPool
from rivloom.loops import ir
from rivloom.loops.lift import lift_constants

Callee = tuple[ir.Function, tuple[int, ...]]
"""With the values of its constants."""

_SAMPLED_WEIGHTS = 64


@dataclass(frozen=True)
class Solved:
    solution: Solution
    callees: tuple[Callee, ...]
    taken: Choices
    """From each of its menus."""


@dataclass
class Library:
    weights: WeightPool = field(default_factory=WeightPool)
    state: StateLayout = field(default_factory=StateLayout)
    functions: dict[tuple[tuple[ir.Buffer, ...], ir.Block], ir.Function] = field(
        default_factory=dict
    )
    solved: dict[tuple[Problem, str], Solved] = field(default_factory=dict)
    """By the problem and the text of its precedent."""
    precedents: dict[Hashable, tuple[Problem, Choices]] = field(default_factory=dict)
    """By `weights_mark`: the first problem with such weights, and its schedules. A later one that
    follows them packs the weights alike, so that they are stored once."""
    numbers: Iterator[int] = field(default_factory=count)
    """For names that must differ throughout the program."""

    def copy(self) -> Library:
        tables = dict(self.functions), dict(self.solved), dict(self.precedents)
        state = StateLayout(dict(self.state.slots))
        return Library(self.weights.copy(), state, *tables, self.numbers)

    def restore(self, earlier: Library) -> None:
        """Forgets what was added since that copy was made."""
        vars(self).update(vars(earlier.copy()))

    def callee(self, kind: str, kernel: Kernel, dims: tuple[Expr, ...], lifts: bool) -> Callee:
        """Kernels that come out the same are one function."""
        body, constants = lift_constants(kernel.body) if lifts else (kernel.body, {})
        if len(kernel.parameters) + len(dims) + len(constants) > len(abi.ARGUMENTS):
            body, constants = kernel.body, {}
        key = tuple(kernel.parameters), body
        if key not in self.functions:
            used: set[Expr] = set()
            for statement in ir.walk_block(body):
                used.update(*(each.variables for each in ir.expressions_of(statement)))
            own = tuple(dim for dim in dims if dim in used)
            name = f"{kind}_{len(self.functions)}"
            self.functions[key] = ir.Function(name, key[0], own, body, tuple(constants))
        return self.functions[key], tuple(constants.values())


def weights_mark(node: Node, kind: type[Op]) -> Hashable:
    """A cheap sign that two nodes have the same weights, transposed or not. None unless the node
    is of that kind, and has any."""
    constants = [value.data for value in node.inputs if value.data is not None]
    if not (constants and isinstance(node.op, Fused) and isinstance(node.op.anchor, kind)):
        return None
    data = max((compact(each) for each in constants), key=lambda each: each.size).squeeze()
    data = data.transpose(np.argsort([-abs(stride) for stride in data.strides], kind="stable"))
    return data.shape, data.flat[:: data.size // _SAMPLED_WEIGHTS + 1].tobytes()
