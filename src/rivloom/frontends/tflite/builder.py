"""The table of TFLite's operators, and the builder that they receive.

An operator is a function of the builder and the operation's input tensors, None where one is
skipped. TFLite defines its quantized operators by their integer arithmetic, so they are stated in
that, with the parts in `rivloom.quant`, and match the reference kernels bit for bit.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tflite

from rivloom.errors import Error
from rivloom.expr import Expr, greatest, maximum, minimum
from rivloom.frontends.tflite.reader import Operation, Subgraph, Tensor, name_in, refusing
from rivloom.graph import ops
from rivloom.graph.builder import GraphBuilder, constant
from rivloom.graph.ir import Value
from rivloom.quant import integer

PLANAR = ":nchw"
"""After an image's name, it names the same image with its channels first."""

Translation = Callable[..., Value | Sequence[Value]]
_Function = TypeVar("_Function", bound=Translation)

OPERATORS: dict[str, Translation] = {}
ACTIVATIONS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
}
_MOST_ELEMENTS = 1 << 31


def operator(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def require_operators(graph: Subgraph) -> None:
    """Refuse, all at once, the operators that are not in the table."""
    if unknown := Counter(op.kind for op in graph.operations if op.kind not in OPERATORS):
        listed = ", ".join(f"{kind!r} ({count} node(s))" for kind, count in unknown.items())
        raise Error(f"unsupported operators: {listed}. Convert the model without them.")


class Builder(GraphBuilder):
    operation: Operation
    """The one that is being translated."""

    def __init__(self) -> None:
        super().__init__()
        self.scope: dict[Tensor, Value] = {}
        self.notices: list[str] = []
        self.padded: dict[Tensor, tuple[Value, ops.Pad]] = {}
        """The images that are another with zeros around it, which a convolution need not read."""
        self._planar: dict[Value, Value] = {}

    def translate(self, graph: Subgraph) -> list[Value]:
        names = Counter(tensor.name for tensor in graph.tensors)
        for operation in graph.operations:
            self.operation, self.source = operation, operation.name
            with refusing(f"node {self.source!r} ({operation.kind})"):
                found = OPERATORS[operation.kind](self, *operation.inputs)
                results = [found] if isinstance(found, Value) else found
                for tensor, value in zip(operation.outputs, results, strict=True):
                    _check_result(tensor, value)
                    is_unique = names[tensor.name] == 1
                    self.scope[tensor] = self._named(value, tensor.name) if is_unique else value
        return [self.read(tensor) for tensor in graph.outputs]

    def _named(self, value: Value, name: str) -> Value:
        planar, named = self._planar.get(value), self.name(value, name)
        if planar is not None:
            self._planar[named] = planar
        return named

    @property
    def options(self) -> Any:
        if self.operation.options is None:
            raise Error("its options are missing")
        return self.operation.options

    @property
    def result(self) -> Tensor:
        """What the file declares of the operation's first output."""
        return self.operation.outputs[0]

    def read(self, tensor: Tensor) -> Value:
        if tensor not in self.scope:
            if tensor.data is None:
                raise Error(f"nothing in the model defines {tensor.name!r}")
            self.scope[tensor] = constant(tensor.data, tensor.name)
        return self.scope[tensor]

    def known(self, tensor: Tensor) -> list[Any]:
        """The elements of an input that decides a shape."""
        if (data := self.read(tensor).data) is None:
            raise Error(
                f"its input {tensor.name!r} must be known at compile time. "
                "Convert the model with a constant there, or fix the dimensions with --dim."
            )
        return list(data.ravel().tolist())

    def zero_point(self, tensor: Tensor) -> Value:
        return self.scalar(tensor.zero_point, tensor.dtype)

    def planar(self, image: Value) -> Value:
        """(batch, height, width, channels) with its channels first, as the primitives take it.

        Images stay so from layer to layer, which lets the work between them fuse.
        """
        image = self.reshape(image, (1,) * (4 - image.rank) + image.shape)
        return self._planar.get(image) or self.transpose(image, (0, 3, 1, 2))

    def interleaved(self, planar: Value) -> Value:
        """The inverse of `planar`."""
        planar = self.name(planar, self.result.name + PLANAR)
        image = self.transpose(planar, (0, 2, 3, 1))
        self._planar[image] = planar
        return image

    def pointwise(self, function: Callable[..., Value], *tensors: Tensor) -> Value:
        """`function` of the tensors, which does not depend on the order of their axes."""
        values = [self.read(tensor) for tensor in tensors]
        if max(x.rank for x in values) != 4 or not any(x in self._planar for x in values):
            return function(*values)
        return self.interleaved(function(*map(self.planar, values)))

    def is_quantized(self, *inputs: Tensor) -> bool:
        """Whether these and the result are quantized. They must be all of one type."""
        tensors = (*inputs, self.result)
        if len({(x.dtype, x.is_quantized) for x in tensors}) > 1:
            types = " and ".join(dict.fromkeys(x.dtype.name for x in tensors))
            raise Error(f"it mixes {types}. Convert the model to float, or fully to int8.")
        if self.result.is_quantized and self.result.dtype.bits != 8:
            raise Error(f"quantized {self.result.dtype} is not supported. Convert it to int8.")
        return self.result.is_quantized

    def activation(self) -> tuple[float, float]:
        """The limits that the operation's fused activation sets."""
        options = self.operation.options
        code = options.FusedActivationFunction() if options else 0
        if (name := name_in(tflite.ActivationFunctionType, code)) not in ACTIVATIONS:
            raise Error(f"the fused activation {name} is not supported")
        return ACTIVATIONS[name]

    def clamped(self, x: Value, limits: tuple[float, float]) -> Value:
        def element(value: Expr) -> Expr:
            value = maximum(value, limits[0]) if limits[0] > -math.inf else value
            return minimum(value, limits[1]) if limits[1] < math.inf else value

        return x if limits == ACTIVATIONS["NONE"] else self.elementwise(element, x)

    def stored_limits(self, limits: tuple[float, float]) -> tuple[int, int]:
        """Real limits as values of the quantized result."""
        steps = np.array(limits, np.float32) / np.float32(self.result.scale)
        nearest = np.trunc(steps.astype(np.float64) + np.copysign(0.5, steps))
        low, high = np.clip(nearest + self.result.zero_point, *self.result.dtype.limits)
        return int(low), int(high)

    def stored(self, steps: Value, limits: tuple[float, float]) -> Value:
        """The quantized result, from its i32 distance from the zero point."""
        return integer.stored(self, steps, self.zero_point(self.result), self.stored_limits(limits))


def _check_result(declared: Tensor, value: Value) -> None:
    if value.dtype is not declared.dtype:
        raise Error(f"giving {declared.dtype} from these inputs is not supported")
    if math.prod(map(greatest, value.shape)) > _MOST_ELEMENTS:
        raise Error(f"its result {value.type} has more than the limit of 2**31 elements")
