"""The table of TFLite's operators, and the builder that they receive.

An operator is a function of the builder and the operation's input tensors, None where one is
skipped. TFLite defines its quantized operators by their integer arithmetic, so they are stated in
that, with the parts in `rivloom.quant`, and match the reference kernels bit for bit.
"""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import tflite
from numpy.typing import ArrayLike

from rivloom.errors import Error
from rivloom.expr import Dim, Expr, as_dim, maximum, minimum
from rivloom.expr.dtypes import I8, I16, U8
from rivloom.frontends import limits
from rivloom.frontends.axes import fixed
from rivloom.frontends.lookup import component
from rivloom.frontends.symbolic import SymbolicBuilder
from rivloom.frontends.tflite.idioms import simplified
from rivloom.frontends.tflite.reader import Operation, Subgraph, Tensor, name_in, refusing
from rivloom.frontends.tflite.variables import BEFORE, recoded
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import TensorType, Value
from rivloom.quant import integer
from rivloom.quant.fixed_point import Multiplier, scale_rounding_twice
from rivloom.quant.tables import away_from_zero

PLANAR = ":nchw"
"""After an image's name, it names the same image with its channels first."""
ROWS = ":rows"
"""After a product's name, it names the same elements as the primitive shapes them."""

_Translation = Callable[..., Value | Sequence[Value]]
_Function = TypeVar("_Function", bound=_Translation)

OPERATORS: dict[str, _Translation] = {}
ACTIVATIONS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}


def operator(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def unique_names(names: Sequence[str]) -> list[str]:
    """The converter gives some tensors one name. Those have their positions added."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}#{at}" for at, name in enumerate(names)]


def require_operators(graph: Subgraph) -> None:
    """Refuse, all at once, the operators that are not in the table."""
    if unknown := Counter(op.kind for op in graph.all_operations if op.kind not in OPERATORS):
        listed = ", ".join(f"{kind!r} ({count} node(s))" for kind, count in unknown.items())
        advice = " ".join(substitutes(graph)) or "Convert the model without them."
        raise Error(f"unsupported operators: {listed}. {advice}")


def substitutes(graph: Subgraph) -> list[str]:
    """Advice on those of its unsupported operators whose work Rivloom does in another way."""
    if not any(each.kind.startswith("CUSTOM Signal") for each in graph.all_operations):
        return []
    return [
        "In place of TFLite Micro's Signal operators, write the audio features with "
        "rivloom.signal: see docs/signals.md."
    ]


def require_inputs(function: Callable[..., object], inputs: Sequence[Tensor | None]) -> None:
    try:
        inspect.signature(function).bind(*inputs)
    except TypeError as error:
        raise Error(f"it cannot take {len(inputs)} input(s)") from error


class Builder(SymbolicBuilder):
    operation: Operation
    """The one that is being translated."""

    def __init__(self, outer: Builder | None = None) -> None:
        """With `outer`, it builds a body of that one's current operation."""
        super().__init__(outer)
        self.source = outer.source if outer else ""
        self.scope: dict[Tensor, Value] = {}
        self.notices: list[str] = outer.notices if outer else []
        self.padded: dict[Tensor, tuple[Value, ops.Pad]] = {}
        """The images that are another with zeros around it, which a convolution need not read."""
        self.variables: dict[Tensor, str] = {}
        """Those that have been read from the state, with their names."""
        self._planar: dict[Value, Value] = {}
        self._writers: dict[Tensor, Operation] = {}
        self._names: dict[Tensor, str] = {}

    def translate(self, graph: Subgraph) -> list[Value]:
        """Append the main graph's operations. Its inputs are in scope."""
        self.take_names(graph)
        return self._translate(graph)

    def take_names(self, graph: Subgraph) -> None:
        """`verify` finds a tensor by its name, so only those of the main graph are given one."""
        names = unique_names([tensor.name for tensor in graph.tensors])
        self._names = dict(zip(graph.tensors, names, strict=True))

    def inline(self, graph: Subgraph, arguments: Sequence[Value]) -> list[Value]:
        """Append the operations of a body, and give its outputs."""
        if [x.dtype for x in graph.inputs] != [x.dtype for x in arguments]:
            raise Error("its inputs are not those that its subgraph takes")
        self.scope.update(zip(graph.inputs, arguments, strict=True))
        return self._translate(graph)

    def _translate(self, graph: Subgraph) -> list[Value]:
        for operation in simplified(graph):
            self.append(operation)
        return [self.read(tensor) for tensor in graph.outputs]

    def append(self, operation: Operation) -> None:
        self.operation, self.source = operation, operation.name
        with refusing(f"node {self.source!r} ({operation.kind})"):
            self.budget.count_node()
            for tensor in filter(None, (*operation.inputs, *operation.outputs)):
                tensor.require_support()
            translation = partial(OPERATORS[operation.kind], self)
            require_inputs(translation, operation.inputs)
            found = translation(*operation.inputs)
            results = [found] if isinstance(found, Value) else list(found)
            self.source = operation.name
            if len(results) != len(operation.outputs):
                raise Error(f"it gives {len(results)} output(s), not {len(operation.outputs)}")
            for tensor, value in zip(operation.outputs, results, strict=True):
                if value.dtype is not tensor.dtype:
                    raise Error(f"giving {tensor.dtype} from these inputs is not supported")
                limits.require_size(value.type, "its result")
                name = self._names.get(tensor) if results.count(value) == 1 else None
                self.scope[tensor] = self._named(value, name) if name else value
                self._writers[tensor] = operation
                self._unnamed.pop(value, None)  # naming it later would replace it
            given = (self.scope[x] for x in operation.inputs if x in self.scope)
            self.budget.charge(results, given)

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

    def read(self, tensor: Tensor | None) -> Value:
        if tensor is None:
            raise Error("an input that it needs is missing")
        if tensor not in self.scope:
            tensor.require_support()
            if tensor.is_variable:
                return self.scope.setdefault(tensor, self._from_state(tensor))
            data = np.empty(tensor.shape, tensor.dtype.numpy) if 0 in tensor.shape else tensor.data
            if data is None:
                raise Error(f"nothing in the model defines {tensor.name!r}")
            self.scope[tensor] = stored = constant(data, tensor.name)
            limits.require_size(stored.type, f"tensor {tensor.name!r}")
            self.budget.credit(stored)
        return self.scope[tensor]

    def _from_state(self, variable: Tensor) -> Value:
        if variable not in self._names:
            raise Error(f"{variable.name!r} is a variable of a subgraph, which is not supported")
        self.variables[variable] = name = self._names[variable]
        type = TensorType(variable.dtype, variable.shape)
        limits.require_size(type, f"variable {name!r}")
        return recoded(self, variable, self.input(name + BEFORE, type))

    def write(self, variable: Tensor, value: Value) -> None:
        """For an operator that updates a variable among its inputs."""
        self.scope[variable] = written = self.reshape(value, variable.shape)
        self._unnamed.pop(written, None)  # naming it later would replace it

    def next_state(self) -> list[Value]:
        """What each of `variables` has become."""
        return [recoded(self, variable, self.scope[variable]) for variable in self.variables]

    def known(self, tensor: Tensor) -> list[Any]:
        """The elements of an input that must be constant."""
        if (data := self.read(tensor).data) is None:
            raise unknown(tensor)
        return list(data.ravel().tolist())

    def sizes(self, tensor: Tensor) -> list[Dim]:
        """The elements of an input that decides a shape. They may depend on the dimensions."""
        if (elements := self.elements(self.read(tensor))) is None:
            raise unknown(tensor)
        return [as_dim(element) for element in elements.ravel().tolist()]

    def entries(self, tensor: Tensor) -> list[Dim | Value]:
        """The elements of a vector of positions: known where they can be, and elsewhere scalars."""
        vector, writer = self.read(tensor), self._writers.get(tensor)
        if self.elements(vector) is not None:
            return list(self.sizes(tensor))
        count = fixed(vector.type.size, "a vector of positions")
        if count > limits.MOST_AXES:
            raise Error(f"{tensor.name!r} has more positions than a tensor has axes")
        if count > 1 and vector.rank == 1 and writer and writer.kind in ("CONCATENATION", "PACK"):
            return [entry for part in writer.inputs if part for entry in self.entries(part)]
        return [component(self, self.reshape(vector, [count]), 0, at) for at in range(count)]

    def is_input(self, value: Value) -> bool:
        return value in self._inputs

    def zero_point(self, tensor: Tensor) -> Value:
        return self.scalar(tensor.zero_point, tensor.dtype)

    def planar(self, image: Value) -> Value:
        """(batch, height, width, channels) with its channels first, as the primitives take it.

        Images stay so from layer to layer, which lets the work between them fuse.
        """
        if image.rank != 4:
            image = self.reshape(image, (1,) * (4 - image.rank) + image.shape)
        return self._planar.get(image) or self.transpose(image, (0, 3, 1, 2))

    def named_after_result(self, value: Value, suffix: str) -> Value:
        name = self._names.get(self.result)
        return self.name(value, name + suffix) if name else value

    def reshaped_result(self, rows: Value, shape: Sequence[Dim]) -> Value:
        """A reshape leaves no tensor of its own, so `verify` must be able to find its input."""
        is_same = rows.shape == tuple(shape)
        return rows if is_same else self.reshape(self.named_after_result(rows, ROWS), shape)

    def interleaved(self, planar: Value) -> Value:
        """The inverse of `planar`."""
        planar = self.named_after_result(planar, PLANAR)
        image = self.transpose(planar, (0, 2, 3, 1))
        self._planar[image] = planar
        return image

    def pointwise(self, function: Callable[..., Value], *tensors: Tensor) -> Value:
        """`function` of the tensors, which does not depend on the order of their axes."""
        values = [self.read(tensor) for tensor in tensors]
        if max(x.rank for x in values) != 4 or not any(x in self._planar for x in values):
            return function(*values)
        return self.interleaved(function(*map(self.planar, values)))

    def each(self, element: Callable[..., Expr], *tensors: Tensor) -> Value:
        """`pointwise`, for a function of the elements as they are stored."""
        return self.pointwise(partial(self.elementwise, element), *tensors)

    def is_quantized(self, *inputs: Tensor, most_bits: int = 16) -> bool:
        """Whether these and the result are quantized. They must be all of one type."""
        tensors = (*inputs, self.result)
        if len({(x.dtype, x.is_quantized) for x in tensors}) > 1:
            types = " and ".join(dict.fromkeys(x.dtype.name for x in tensors))
            raise Error(f"it mixes {types}. Convert the model to float, or fully to int8.")
        for x in tensors:
            require_storage(x, most_bits)
        return self.result.is_quantized

    def steps(self, value: Value, tensor: Tensor) -> Value:
        """The i32 distance of a quantized tensor's `value` from its zero point."""
        return integer.centred(self, value, self.zero_point(tensor))

    def rescaled(self, steps: Value, factor: ArrayLike, bound: int) -> Value:
        return scale_rounding_twice(self, steps, Multiplier.nearest(factor), bound)

    def activation(self) -> tuple[float, float]:
        """The limits that the operation's fused activation sets."""
        options = self.operation.options
        code = options.FusedActivationFunction() if options else 0
        if (name := name_in(tflite.ActivationFunctionType, code)) not in ACTIVATIONS:
            raise Error(f"the fused activation {name} is not supported")
        return ACTIVATIONS[name]

    def require_no_activation(self) -> None:
        if self.activation() != ACTIVATIONS["NONE"]:
            raise Error("a fused activation is not supported here")

    def clamped(self, x: Value, bounds: tuple[float, float]) -> Value:
        def element(value: Expr) -> Expr:
            value = maximum(value, bounds[0]) if bounds[0] > -math.inf else value
            return minimum(value, bounds[1]) if bounds[1] < math.inf else value

        return x if bounds == ACTIVATIONS["NONE"] else self.elementwise(element, x)

    def stored_limits(self, bounds: tuple[float, float]) -> tuple[int, int]:
        """Real limits as values of the quantized result."""
        steps = np.array(bounds, np.float32) / np.float32(self.result.scale)
        low, high = np.clip(
            away_from_zero(steps) + self.result.zero_point, *self.result.dtype.limits
        )
        return int(low), int(high)

    def stored(self, steps: Value, bounds: tuple[float, float] = ACTIVATIONS["NONE"]) -> Value:
        """The quantized result, from its i32 distance from the zero point."""
        return integer.stored(self, steps, self.zero_point(self.result), self.stored_limits(bounds))


def unknown(tensor: Tensor) -> Error:
    return Error(
        f"its input {tensor.name!r} must be known at compile time. "
        "Convert the model with a constant there, or fix the dimensions with --dim."
    )


def require_floats(*tensors: Tensor | None) -> None:
    if others := [x.dtype for x in tensors if x and not x.dtype.is_float]:
        raise Error(f"it is supported for floats, but not for {others[0]}")


def require_storage(x: Tensor, most_bits: int = 16) -> None:
    if x.is_quantized and (x.dtype not in (I8, U8, I16) or x.dtype.bits > most_bits):
        raise Error(f"quantized {x.dtype} is not supported. Convert it to int8.")
    if x.dtype is I16 and x.zero_point:
        raise Error(f"the zero point of {x.name!r} must be 0, as it is quantized to 16 bits")


def reach(x: Tensor) -> int:
    """A bound on how many steps a quantized tensor lies from its zero point."""
    return 255 if x.dtype.bits == 8 else 1 << 15
