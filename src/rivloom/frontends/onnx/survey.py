"""Translates an ONNX model as far as it goes, and notes all that is refused on the way.

The results of a refused node become inputs, of the types that the model declares or ONNX infers
for them. Where those are unknown, the nodes that follow can only have their attributes checked.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from rivloom.errors import Error
from rivloom.expr import Dim
from rivloom.frontends.inputs import BoundInputs, Declared, bind_inputs
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import attribute_problems, is_supported
from rivloom.frontends.onnx.reader import declared_shape, element_type, read_model, refusing_model
from rivloom.frontends.onnx.registry import node_name
from rivloom.frontends.survey import Obstacle, Survey, bind_or_guess, merged
from rivloom.graph.builder import constant
from rivloom.graph.ir import Model, ShapeError, TensorType, Value
from rivloom.options import Bindings


def survey_model(source: Path | onnx.ModelProto, bindings: Bindings) -> Survey:
    with refusing_model(source):
        return _Surveyor(read_model(source)).survey(bindings)


class _Surveyor:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._builder = model, Builder(model.opset_imports)
        self._obstacles: list[Obstacle] = []
        self._translated: set[ir.Node] = set()
        self._foldable: set[ir.Value] = set()
        """Results of refused or unchecked nodes that would have been known at compile time."""
        self._guessed = False
        self._unchecked = 0

    def survey(self, bindings: Bindings) -> Survey:
        bound = self._inputs(bindings)
        ShapeInferencePass(check_type=False, strict_mode=False)(self._model)
        dims: dict[str, Dim] = {dim.value: dim for dim in bound.dims}
        for node in self._model.graph:
            if not self._translate(node):
                self._stand_in(node, dims)
        notices = bound.notices
        if self._unchecked:
            notices += (
                f"Only the operators and attributes of {self._unchecked:,} node(s) were checked, "
                "since their inputs' shapes are unknown.",
            )
        return Survey(merged(self._obstacles), self._translated_part(bound), notices)

    def _inputs(self, bindings: Bindings) -> BoundInputs:
        inputs = {v.name or "": v for v in self._model.graph.inputs if v.const_value is None}
        declared: dict[str, Declared | None] = {}
        for name, value in inputs.items():
            try:
                axes = declared_shape(value)
                if axes is None and name not in (*bindings.shapes, *bindings.consts):
                    bind_inputs({name: None}, Bindings())
                declared[name] = axes
            except Error as error:
                self._obstacles.append(Obstacle("input", str(error)))
        bound, open_dims = bind_or_guess(declared, bindings)
        self._obstacles += open_dims
        self._guessed = bool(open_dims)
        for name, shape in bound.shapes.items():
            value = inputs[name]
            value.shape = ir.Shape([n if isinstance(n, int) else n.value for n in shape])
            try:
                dtype = element_type(value.dtype)
                self._builder.scope[value] = (
                    constant(bound.constant(name, dtype), name)
                    if name in bound.values
                    else self._builder.input(name, TensorType(dtype, shape))
                )
            except Error as error:
                self._obstacles.append(Obstacle("input", f"input {name!r}: {error}"))
        return bound

    def _translate(self, node: ir.Node) -> bool:
        nested = list(ir.traversal.RecursiveGraphIterator(_alone(node)))
        found = [obstacle for each in nested for obstacle in self._evident_obstacles(each)]
        outer = (v for each in nested for v in each.inputs if v and v.graph is self._model.graph)
        ready = all(map(self._is_known, outer))
        if found or not ready:
            self._obstacles += found
            self._unchecked += not found
            return False
        try:
            self._builder.translate(_alone(node))  # type: ignore[arg-type]
        except Error as error:
            if self._guessed and any(isinstance(each, ShapeError) for each in _causes(error)):
                self._unchecked += 1  # the guess may be at fault
            else:
                problem = str(error).replace(f"node {node_name(node)!r} ({node.op_type}): ", "", 1)
                self._obstacles.append(_about(node, problem))
            return False
        self._translated.add(node)
        return True

    def _is_known(self, value: ir.Value) -> bool:
        return value in self._builder.scope or value.const_value is not None

    def _is_constant(self, value: ir.Value) -> bool:
        translated = self._builder.scope.get(value)
        if translated is None:
            return value.const_value is not None or value in self._foldable
        return isinstance(translated, Value) and self._builder.elements(translated) is not None

    def _evident_obstacles(self, node: ir.Node) -> list[Obstacle]:
        """Those that do not depend on its inputs."""
        opsets = self._model.opset_imports
        if is_supported(node, opsets):
            return [_about(node, problem) for problem in attribute_problems(node, opsets)]
        name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        return [Obstacle("operator", f"{name} is not supported", (node_name(node),))]

    def _stand_in(self, node: ir.Node, dims: dict[str, Dim]) -> None:
        builder = self._builder
        reads_only_shapes = node.op_type in ("Shape", "Size")
        if reads_only_shapes or all(self._is_constant(value) for value in node.inputs if value):
            self._foldable.update(node.outputs)  # what reads them may count on that
            return
        for output in node.outputs:
            try:
                axes = declared_shape(output)
                if axes is not None:
                    shape = tuple(n if isinstance(n, int) else dims[n or ""] for n in axes)
                    type = TensorType(element_type(output.dtype), shape)
                    builder.scope[output] = builder.input(output.name or "", type)
            except (Error, KeyError):
                continue

    def _translated_part(self, bound: BoundInputs) -> Model | None:
        results = {
            output.name or "": result
            for node in self._model.graph
            if node in self._translated
            for output in node.outputs
            if isinstance(result := self._builder.scope.get(output), Value)
            if output.is_graph_output() or not self._translated.issuperset(output.consumers())
        }
        if not results:
            return None
        return Model(self._builder.finish(list(results.values())), tuple(results), bound.dims)


def _alone(node: ir.Node) -> ir.GraphView:
    return ir.GraphView([], [], nodes=[node])


def _about(node: ir.Node, problem: str) -> Obstacle:
    return Obstacle("node", f"{node.op_type}: {problem}", (node_name(node),))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
