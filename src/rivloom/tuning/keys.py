"""Names for kernels, models and targets that depend on their content alone."""

from __future__ import annotations

import hashlib
import json
import tomllib
from dataclasses import fields, is_dataclass

from rivloom.expr import DType, Expr
from rivloom.expr.dtypes import INDEX
from rivloom.graph.ir import Graph, Value
from rivloom.kernels.kernel import Problem
from rivloom.targets import Target, target_text


def kernel_key(problem: Problem) -> str:
    """Layers that differ only in numbers such as their scales have the same."""
    return _Digests().of(problem)


def model_key(graph: Graph, max_ram: int | None) -> str:
    """Weights and names play no part."""
    return _Digests().of((graph, max_ram))


def target_key(target: Target) -> str:
    """Of the values in its file, whatever that file's comments and layout. A unit that none of its
    instructions uses is left out, since a later version may add such a one to every target."""
    values = tomllib.loads(target_text(target, as_template=True))
    values["summary"] = ""
    units, used = values["core"]["units"], target.instruction_set.instructions.values()
    values["core"]["units"] = {each.unit: units.get(each.unit) for each in used}
    return _digest(json.dumps(values, sort_keys=True))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and value == default)


class _Digests:
    def __init__(self) -> None:
        self._of_expressions: dict[Expr, str] = {}

    def of(self, thing: object) -> str:
        match thing:
            case Expr():
                return self._of_expression(thing)
            case Value():
                return self.of(thing.type)
            case Graph():
                made = (*thing.inputs, *(value for node in thing.nodes for value in node.outputs))
                numbers = {value: at for at, value in enumerate(made)}
                read = (*(value for node in thing.nodes for value in node.inputs), *thing.outputs)
                wiring = [numbers.get(value) for value in read]
                return self.of([wiring, [(node.op, node.inputs) for node in thing.nodes]])
            case tuple() | list():
                return _digest(" ".join(map(self.of, thing)))
            case frozenset():
                return self.of(sorted(thing))
        if is_dataclass(thing) and not isinstance(thing, DType):
            # A field at its default is left out, so that a new one does not orphan older records.
            values = ((each, getattr(thing, each.name)) for each in fields(thing) if each.compare)
            given = [(each.name, x) for each, x in values if not _is_default(x, each.default)]
            return self.of([type(thing).__name__, *given])
        return repr(thing)

    def _of_expression(self, expr: Expr) -> str:
        if expr not in self._of_expressions:
            is_number = expr.op == "const" and expr.dtype is not INDEX
            span = expr.interval if expr.op == "var" else None
            parts = expr.op, expr.dtype, None if is_number else expr.value, span, expr.args
            self._of_expressions[expr] = self.of(parts)
        return self._of_expressions[expr]
