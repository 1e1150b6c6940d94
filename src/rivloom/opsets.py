"""Rivloom's operators and the user's, as onnxscript sees them.

In a scripted function each is a node. Called on arrays, it gives its result at once, from the NumPy
interpreter of its primitives.
"""

from __future__ import annotations

from typing import Any, Literal, get_args, get_origin

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnxscript.tensor import Tensor as EagerTensor
from onnxscript.values import Op, Opset

from rivloom.errors import Error, suggestion
from rivloom.expr import Array
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.calls import call_operator
from rivloom.frontends.onnx.containers import as_tensor
from rivloom.frontends.onnx.registry import OPERATORS, Operator, is_own
from rivloom.graph.builder import constant
from rivloom.graph.interpreter import interpret

_TYPES = [f"tensor({name.lower()})" for name in onnx.TensorProto.DataType.keys()[1:17]]
_ATTRIBUTES = {int: "INT", bool: "INT", float: "FLOAT", str: "STRING"}


class Domain(Opset):
    def __dir__(self) -> list[str]:
        return sorted(name for domain, name in OPERATORS if domain == self.domain)

    def __contains__(self, name: str) -> bool:
        return is_own(self.domain, name)

    def __getitem__(self, name: str) -> Op | None:
        if name not in self:
            return None
        (operator,) = OPERATORS[self.domain, name]
        return _Eager(self, name, _schema(self.domain, name, operator))

    def __getattr__(self, name: str) -> Op:
        if (found := self[name]) is None:
            raise AttributeError(f"{self.domain} has no {name!r}. {suggestion(name, dir(self))}")
        return found


class _Eager(Op):
    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        arrays = [x.value if isinstance(x, EagerTensor) else x for x in inputs]
        given = {name: _plain(value) for name, value in attributes.items() if value is not None}
        builder = Builder({})
        builder.node = ir.node(self.name, [], given, domain=self.domain)
        operands = [None if x is None else constant(np.asarray(x)) for x in arrays]
        try:
            results = [
                as_tensor(y, "a result") for y in call_operator(builder, builder.node, operands, {})
            ]
        except Error as error:
            raise Error(f"{self.domain}.{self.name}: {error}") from None
        outputs: list[Array | EagerTensor] = [
            *map(np.array, interpret(builder.finish(results), []))
        ]
        if any(isinstance(x, EagerTensor) for x in inputs):
            outputs = [EagerTensor(np.asarray(y)) for y in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _plain(value: Any) -> Any:
    """A list that mixes whole numbers and others holds floats."""
    return value if isinstance(value, str) else np.asarray(value).tolist()


def _schema(domain: str, name: str, operator: Operator) -> OpSchema:
    option, inputs = OpSchema.FormalParameterOption, operator.named_inputs
    return OpSchema(
        name,
        domain,
        1,
        inputs=[
            OpSchema.FormalParameter(
                x,
                f"T_{x}",
                param_option=option.Single if x in operator.required else option.Optional,
            )
            for x in inputs
        ],
        outputs=[
            OpSchema.FormalParameter("y", "T", param_option=option.Variadic, is_homogeneous=False)
        ],
        type_constraints=[(each, _TYPES, "") for each in ("T", *(f"T_{x}" for x in inputs))],
        attributes=[
            OpSchema.Attribute(x, _attribute_type(kind), required=x in operator.required)
            for x, kind in operator.parameters.items()
            if x not in inputs
        ],
    )


def _attribute_type(kind: Any) -> OpSchema.AttrType:
    first = next(iter(get_args(kind)), kind)
    element = type(first) if get_origin(kind) is Literal else first
    name: OpSchema.AttrType = getattr(
        OpSchema.AttrType, _ATTRIBUTES[element] + "S" * (get_origin(kind) is tuple)
    )
    return name
