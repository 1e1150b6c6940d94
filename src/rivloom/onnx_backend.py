"""ONNX's backend interface, over machine code in the simulator.

A model is compiled when `run` first sees its inputs, and again when their shapes change. An input
that must be known at compile time, such as a shape or an axis, is fixed at the value that `run`
was given. All others reach the machine code at run time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.frontends.onnx.deciding import with_deciding_inputs
from rivloom.program import Program, compile

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    """A model, and the program that was last compiled from it."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model = model
        self._compile = partial(compile, **options)
        self._program: Program | None = None
        self._compiled_for: object = None
        self.fixed_inputs: list[str] = []
        """The inputs whose values were compiled into the last program."""

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays in the model's order or by name. Keywords are those of `Program.run`."""
        feeds = _by_name(self._model.graph, inputs)
        if self._program is None or self._compiled_for != self._signature(feeds):
            self._program, self.fixed_inputs = with_deciding_inputs(
                self._model, feeds, self._compile
            )
            self._compiled_for = self._signature(feeds)
        data = {name: array for name, array in feeds.items() if name not in self.fixed_inputs}
        outputs = self._program.run(data, **kwargs).outputs
        names = [output.name for output in self._model.graph.output]
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))

    def _signature(self, feeds: Mapping[str, Array]) -> object:
        shapes = {name: array.shape for name, array in feeds.items()}
        return shapes, [feeds[name].tobytes() for name in self.fixed_inputs]


def _by_name(graph: onnx.GraphProto, inputs: Any) -> dict[str, Array]:
    constants = {tensor.name for tensor in graph.initializer}
    names = [info.name for info in graph.input if info.name not in constants]
    for info in graph.input:
        if not info.type.HasField("tensor_type"):
            raise Error(f"input {info.name!r} is not a tensor. Only tensors are supported.")
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, Sequence) else [inputs]
        if len(listed) != len(names):
            raise Error(f"the model takes {len(names)} input(s), not {len(listed)}")
        inputs = dict(zip(names, listed, strict=True))
    if set(inputs) != set(names):
        raise Error(f"the model's inputs are {names}, not {list(inputs)}")
    return {name: _as_array(inputs[name]) for name in names}


def _as_array(tensor: Any) -> Array:
    is_proto = isinstance(tensor, onnx.TensorProto)
    return numpy_helper.to_array(tensor) if is_proto else np.asarray(tensor)


class Backend(base.Backend):
    """Other keywords than ONNX's own are those of `rivloom.compile`, such as `target`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise Error(f"there is no device {device!r}. Use 'CPU', and choose a `target`.")
        # ONNX's test runner passes its tolerances to every backend.
        return PreparedModel(model, {k: v for k, v in kwargs.items() if k not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, as of the newest opset or of the keyword `opset_version`."""
        names = [name for name in node.input if name]
        given = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=False)
        feeds = {name: _as_array(tensor) for name, tensor in given}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = onnx.defs.get_schema(node.op_type, domain=node.domain).since_version
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)


# ONNX's tools take the module itself for the backend.
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
