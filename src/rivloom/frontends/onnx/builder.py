"""Walks an ONNX graph, and hands each node to its operator."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count

import onnx_ir as ir

from rivloom.errors import Error, suggestion
from rivloom.expr import Expr, as_index, greatest
from rivloom.frontends import limits
from rivloom.frontends.lookup import component
from rivloom.frontends.onnx.calls import RunTimeValueError, call_operator
from rivloom.frontends.onnx.containers import Operand, Tensors, as_tensor
from rivloom.frontends.onnx.reader import read_tensor, refusing
from rivloom.frontends.onnx.registry import is_own, node_name
from rivloom.frontends.onnx.text import line_of
from rivloom.frontends.symbolic import SymbolicBuilder
from rivloom.graph.ir import ShapeError, Value


class Builder(SymbolicBuilder):
    """The builder that operators receive. It knows which tensor each ONNX value has become."""

    node: ir.Node
    """The node that is being translated."""

    def __init__(self, opsets: Mapping[str, int], outer: Builder | None = None) -> None:
        super().__init__(outer)
        self.opsets = opsets
        self.scope: ChainMap[ir.Value, Operand] = outer.scope.new_child() if outer else ChainMap()
        self.selections: dict[Value, Value] = {}
        """Where each mask holds, so that all that one mask selects has one computed size."""
        self.slices: dict[tuple[object, ...], Value] = {}
        """Likewise the positions that each pair of run-time bounds counts."""
        self._steered: dict[Expr, tuple[str, Value]] = outer._steered if outer else {}
        """The dimensions that would be fixed if a node's input were: the node and the size."""
        self.own_calls: dict[ir.Node, Sequence[Operand | None]] = outer.own_calls if outer else {}
        """What each node that no other runtime knows was given."""
        self._elements: dict[tuple[Value, int], Value] = {}
        self._measures: Iterator[int] = outer._measures if outer else count()

    def nested(self) -> Builder:
        inner = Builder(self.opsets, self)
        inner.node, inner.source = self.node, self.source
        return inner

    def translate(self, graph: ir.Graph) -> list[Value]:
        """Append the nodes of `graph`, whose inputs are in scope, and give its outputs."""
        self._translate_nodes(graph, unnamed=set())
        return [as_tensor(self._read(value), f"output {value.name!r}") for value in graph.outputs]

    def inline(self, graph: ir.Graph, arguments: Sequence[Operand]) -> list[Operand]:
        """Append a body in place of the current node, which is left to name the outputs."""
        node, source = self.node, self.source
        self.scope.update(zip(graph.inputs, arguments, strict=True))
        self._translate_nodes(graph, unnamed=set(graph.outputs))
        self.node, self.source = node, source
        return [self._read(value) for value in graph.outputs]

    def keep_first(self, x: Value, how_many: Value, axis: int = 0) -> Value:
        """Cuts an axis down to a size that the data decides."""
        if greatest(x.shape[axis]) == 0:
            return x
        return self.truncate(x, axis, how_many, f"count{next(self._measures)}")

    def keep_steered(self, vector: Value, how_many: Value) -> Value:
        """`keep_first`, for a size that the current node was given as an input."""
        kept = self.keep_first(vector, how_many)
        for dim in as_index(kept.shape[0]).variables - as_index(vector.shape[0]).variables:
            self._steered[dim] = self.source, how_many
        return kept

    def element(self, vector: Value, position: int) -> Value:
        """As a scalar, which is the same value whenever it is asked for."""
        if (vector, position) not in self._elements:
            self._elements[vector, position] = component(self, vector, 0, position)
        return self._elements[vector, position]

    @property
    def measured(self) -> set[Expr]:
        """The dimensions that get their values in this graph."""
        return {dim for node in self._nodes if (dim := node.op.defines) is not None}

    def _translate_nodes(self, graph: ir.Graph, unnamed: set[ir.Value]) -> None:
        for node in graph:
            self.node, self.source = node, node_name(node)
            with refusing(f"{line_of(node)}node {self.source!r} ({node.op_type})"):
                results = self._translate_node(node)
            for output, result in zip(node.outputs, results, strict=False):
                if isinstance(result, Tensors):
                    self._hold(result.items)
                elif results.count(result) > 1:
                    self._hold([result])
                elif isinstance(result, Value) and output.name and output not in unnamed:
                    result = self.name(result, output.name)
                self.scope[output] = result

    def _hold(self, operands: Sequence[Operand | None]) -> None:
        """Naming a value replaces it, which must not happen once it is kept somewhere else."""
        for operand in operands:
            if isinstance(operand, Value):
                self._unnamed.pop(operand, None)

    def _translate_node(self, node: ir.Node) -> Sequence[Operand]:
        inputs = [None if value is None else self._read(value) for value in node.inputs]
        self._hold(inputs)
        if is_own(node.domain, node.op_type):
            self.own_calls[node] = inputs
        try:
            results = call_operator(self, node, inputs, self.opsets)
        except RunTimeValueError:
            raise
        except Error as error:
            self._blame_steered_sizes(error, inputs)
            if isinstance(error, ShapeError):
                raise Error(f"{error}{_range_advice(inputs)}") from error
            raise
        tensors = [result for result in results if isinstance(result, Value)]
        for tensor in tensors:
            limits.require_size(tensor.type, "its result")
        if node.op_type == "Constant":
            self.budget.credit(*tensors)
        else:
            self.budget.charge(tensors, (x for x in inputs if isinstance(x, Value)))
        for output in node.outputs[len(results) :]:
            if output.uses() or output.is_graph_output():
                raise Error(f"its output {output.name!r} is not supported with these inputs")
        return results

    def _blame_steered_sizes(self, error: Error, inputs: Sequence[Operand | None]) -> None:
        """If such a size reaches the node, the way out is to fix what steers it."""
        tensors = [x for x in inputs if isinstance(x, Value)]
        followed = (self._symbolic[x].flat for x in tensors if x in self._symbolic)
        sizes = chain(*(x.shape for x in tensors), *followed)
        dims = {dim for size in sizes for dim in as_index(size).variables}
        for dim, (source, size) in self._steered.items():
            if dim in dims:
                raise RunTimeValueError(
                    f"{str(error).partition('. ')[0].rstrip('.')}. {dim} is a size that node "
                    f"{source!r} is given at run time. Export the model with a constant there, "
                    "or fix that input with --const.",
                    self.inputs_behind(size),
                ) from error

    def _read(self, value: ir.Value) -> Operand:
        if value not in self.scope:
            if value.const_value is None:
                hint = suggestion(value.name or "", filter(None, (x.name for x in self.scope)))
                raise Error(f"nothing in the model defines {value.name!r}. {hint}")
            self.scope[value] = stored = read_tensor(value.const_value)
            self.budget.credit(stored)
        return self.scope[value]


def _range_advice(inputs: Sequence[Operand | None]) -> str:
    sizes = (as_index(size) for x in inputs if isinstance(x, Value) for size in x.shape)
    names = sorted({repr(dim.value) for size in sizes for dim in size.variables})
    advice = f". It must hold for every value of {', '.join(names)}: narrow or fix that with --dim"
    return advice if names else ""
