"""The table of operators.

An operator is a function of a builder, the node's inputs in order (None where one is skipped) and
its attributes by keyword, in snake case. Its signature says what it supports:

- An attribute that is not among its parameters is refused, as is a string outside a `Literal`.
  A `**` parameter takes all the others that the specification gives the operator.
- An input annotated `Ints`, `Dims` or `Floats` must be known at compile time, and arrives as a
  tuple. Such a parameter also receives the attribute that earlier opsets had in its place.

Where an operator's meaning changed, each meaning is a function with its own `since`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import onnx_ir as ir

from rivloom.expr import Expr
from rivloom.frontends.onnx.containers import Operand

Ints = tuple[int, ...]
Dims = tuple[int | Expr, ...]
Floats = tuple[float, ...]
Translation = Callable[..., Operand | Sequence[Operand]]
_Function = TypeVar("_Function", bound=Translation)


@dataclass(frozen=True)
class Operator:
    function: Translation
    since: int
    is_own: bool = False
    """Whether no specification or runtime knows it, so that its signature is all there is."""

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The annotation of each parameter after the builder, less any `| None`."""
        hints = get_type_hints(self.function)
        names = list(inspect.signature(self.function).parameters)[1:]
        return {
            name: get_args(hints[name])[0]
            if get_origin(hints[name]) in (Union, UnionType)
            else hints[name]
            for name in names
        }

    @cached_property
    def named_inputs(self) -> list[str]:
        """The parameters that take one input each."""
        return inspect.getfullargspec(self.function).args[1:]

    @cached_property
    def required(self) -> list[str]:
        """The inputs and attributes that have no default."""
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        return [each.name for each in parameters if each.default is each.empty]

    @cached_property
    def takes_any_attribute(self) -> bool:
        return inspect.getfullargspec(self.function).varkw is not None


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""The versions of each operator, by its domain and name."""


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[_Function], _Function]:
    """Enter a function in the table, as the meaning of these operators from opset `since` on."""

    def register(function: _Function) -> _Function:
        for name in names:
            OPERATORS.setdefault((domain, name), []).append(Operator(function, since))
        return function

    return register


def own_operator(domain: str, name: str) -> Callable[[_Function], _Function]:
    """Likewise for one of Rivloom's or of the user's. A second definition replaces the first."""

    def register(function: _Function) -> _Function:
        OPERATORS[domain, name] = [Operator(function, 1, is_own=True)]
        return function

    return register


def is_own(domain: str, name: str) -> bool:
    return any(version.is_own for version in OPERATORS.get((domain, name), ()))


def node_name(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)
