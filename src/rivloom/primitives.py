"""For defining an operator of your own: `rivloom.operator`, and the primitives that it may use.

Each primitive takes `Tensor`s, or NumPy arrays as constants. `elementwise` and `view` take a
function of symbolic numbers, which have Python's operators and the functions at the end of this
file. `docs/extending.md` has an example.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from traceback import extract_tb
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rivloom import expr
from rivloom.errors import Error
from rivloom.expr import Array, Dim, Expr, as_index, least, maximum, minimum, select
from rivloom.frontends import axes as along_axes
from rivloom.frontends.exporters.export import root_cause
from rivloom.frontends.onnx.builder import Builder
from rivloom.frontends.onnx.registry import OPERATORS, Operator, own_operator
from rivloom.graph import ops
from rivloom.graph.builder import constant
from rivloom.graph.ir import Op as Primitive
from rivloom.graph.ir import Value

if TYPE_CHECKING:
    from onnxscript.values import Op

__all__ = [
    "Tensor",
    "absolute",
    "cast",
    "concat",
    "conv",
    "cos",
    "cumsum",
    "elementwise",
    "erf",
    "exp",
    "gather",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "pad",
    "pool",
    "reduce",
    "reshape",
    "select",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "transpose",
    "view",
]

Combine = Literal["add", "mul", "max", "min"]
_RESERVED = re.compile(r"(ai\.onnx|com\.microsoft|rivloom)(\..*)?")
_ATTRIBUTE_TYPES = int, float, bool, str


@dataclass(frozen=True)
class Tensor:
    _builder: Builder
    _value: Value

    def __repr__(self) -> str:
        return f"Tensor({self._value.type})"

    @property
    def shape(self) -> tuple[Dim, ...]:
        """A dimension that has a range is a symbolic number."""
        return self._value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype.numpy

    @property
    def data(self) -> Array | None:
        """Its elements, if it is a constant."""
        return self._value.data


Operand = Tensor | ArrayLike


def operator(domain: str, name: str | None = None) -> Callable[[Callable[..., Any]], Op]:
    """Makes a function the meaning of `domain.name` in any ONNX model.

    Its positional parameters are the inputs, and its keyword-only ones the attributes, annotated as
    `int`, `float`, `bool`, `str` or a tuple of one of those. It returns a tensor, or several. The
    decorated function can be called in onnxscript, and on arrays.
    """
    from rivloom.opsets import Domain

    if not re.fullmatch(r"\w+(\.\w+)*", domain, re.ASCII) or _RESERVED.fullmatch(domain):
        raise Error(
            f"{domain!r} cannot be an operator's domain. Use one of your own, as in 'acme'."
        )

    def register(function: Callable[..., Any]) -> Op:
        own_operator(domain, title := name or function.__name__)(_translation(function))
        try:
            _require_plain_signature(*OPERATORS[domain, title])
        except Error:
            del OPERATORS[domain, title]
            raise
        found: Op = getattr(Domain(domain, 1), title)
        return found

    return register


def _translation(function: Callable[..., Any]) -> Callable[..., list[Value]]:
    def translate(builder: Builder, *inputs: Value | None, **attributes: object) -> list[Value]:
        try:
            results = function(*(x and Tensor(builder, x) for x in inputs), **attributes)
        except Error:
            raise
        except Exception as error:  # the user's own code may raise anything
            file = function.__code__.co_filename
            lines = [x.lineno for x in extract_tb(error.__traceback__) if x.filename == file]
            raise Error(f"{file}, line {lines[-1]}: {root_cause(error)}") from error
        several = results if isinstance(results, tuple | list) else [results]
        if not all(isinstance(each, Tensor) for each in several):
            raise Error(f"{function.__name__} must return tensors, and returned {results!r}")
        return [each._value for each in several]

    own = inspect.signature(function, eval_str=True).parameters.values()
    parameters = [inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY), *own]
    translate.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    translate.__annotations__ = {
        x.name: x.annotation if x.kind is x.KEYWORD_ONLY else Value for x in own
    }
    return translate


def _require_plain_signature(entry: Operator) -> None:
    spec = inspect.getfullargspec(entry.function)
    if spec.varargs or spec.varkw:
        raise Error("an operator names each of its inputs and attributes: it has no * or **")
    for name in spec.kwonlyargs:
        kind = entry.parameters[name]
        element = get_args(kind)[0] if get_origin(kind) is tuple else kind
        if element not in _ATTRIBUTE_TYPES and get_origin(kind) is not Literal:
            raise Error(f"annotate attribute {name!r} as int, float, bool, str or tuple[int, ...]")


def _apply(make: Callable[..., Value], *operands: Operand) -> Tensor:
    """Python's floats, and NumPy's f64, take the type of a float tensor beside them."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors:
        raise Error("a primitive needs a Tensor among its operands. Use NumPy for constants.")
    real = next((x.dtype for x in tensors if x._value.dtype.is_float), np.dtype(np.float32))

    def value_of(x: Operand) -> Value:
        if isinstance(x, Tensor):
            return x._value
        array = np.asarray(x)
        return constant(array.astype(real) if array.dtype == np.float64 else array)

    builder = tensors[0]._builder
    return Tensor(builder, make(builder, *map(value_of, operands)))


def elementwise(function: Callable[..., Expr], *operands: Operand) -> Tensor:
    """`function` of each element. The operands broadcast as in NumPy."""
    return _apply(lambda builder, *values: builder.elementwise(function, *values), *operands)


def view(x: Tensor, shape: Sequence[Dim], source: Callable[..., Sequence[Dim]]) -> Tensor:
    """A tensor whose element at some subscripts is that of `x` at `source` of them."""

    def checked(*subscripts: Expr) -> list[Expr]:
        index = [as_index(each) for each in source(*subscripts)]
        for axis, (at, size) in enumerate(zip(index, x.shape, strict=False)):
            if least(at) < 0 or least(size - at) < 1:
                raise Error(
                    f"the view may read outside axis {axis} of {x}, at {at}. "
                    "Clamp that with minimum and maximum."
                )
        return index

    return _apply(lambda builder, value: builder.gather_by(value, checked, shape), x)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return _apply(lambda builder, value: builder.reshape(value, shape), x)


def transpose(x: Tensor, permutation: Sequence[int]) -> Tensor:
    return _apply(lambda builder, value: builder.transpose(value, permutation), x)


def _primitive(op: Primitive, *operands: Operand) -> Tensor:
    return _apply(lambda builder, *values: builder.apply(op, *values), *operands)


def _axis(x: Tensor, axis: int) -> int:
    return along_axes.resolve_axis(axis, len(x.shape))


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    return _primitive(ops.Pad(tuple(before), tuple(after), expr.const(value, x._value.dtype)), x)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return _primitive(ops.Concat(_axis(tensors[0], axis)), *tensors)


def gather(x: Operand, indices: Operand, axis: int = 0) -> Tensor:
    """NumPy's `take`. An index out of range makes the program return an error code."""

    def take(builder: Builder, data: Value, at: Value) -> Value:
        return builder.apply(ops.Gather(along_axes.resolve_axis(axis, data.rank)), data, at)

    return _apply(take, x, indices)


def reduce(combine: Combine, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes remain, with a size of 1."""
    chosen = sorted(along_axes.resolve_axes(axes, len(x.shape)))
    return _primitive(ops.Reduce(_one_of(combine, get_args(Combine)), tuple(chosen)), x)


def cumsum(x: Tensor, axis: int) -> Tensor:
    return _primitive(ops.Scan("add", _axis(x, axis)), x)


def matmul(a: Operand, b: Operand) -> Tensor:
    """As NumPy's, of floats."""

    def multiply(builder: Builder, *values: Value) -> Value:
        left, right, shape = along_axes.as_matrices(builder, *values)
        return builder.reshape(builder.apply(ops.MatMul(_float_type(*values)), left, right), shape)

    return _apply(multiply, a, b)


def conv(x: Tensor, weights: Operand, strides: Sequence[int] = (), groups: int = 1) -> Tensor:
    """Correlates (batch, channels, *spatial) with (filters, channels / groups, *taps). A `pad`
    before it costs nothing."""

    def correlate(builder: Builder, data: Value, taps: Value) -> Value:
        windows = _windows([along_axes.fixed(n, "the weights") for n in taps.shape[2:]], strides)
        return builder.apply(ops.Conv(windows, groups, _float_type(data, taps)), data, taps)

    return _apply(correlate, x, weights)


def pool(
    combine: Literal["add", "max"], x: Tensor, size: Sequence[int], strides: Sequence[int] = ()
) -> Tensor:
    """Reduces each window of (batch, channels, *spatial)."""
    return _primitive(ops.Pool(_one_of(combine, ("add", "max")), _windows(size, strides)), x)


def _windows(sizes: Sequence[int], strides: Sequence[int]) -> tuple[ops.Window, ...]:
    steps = along_axes.one_each("strides", strides or [1] * len(sizes), len(sizes))
    return tuple(map(ops.Window, sizes, steps))


def _one_of(combine: str, known: Sequence[str]) -> str:
    if combine not in known:
        raise Error(f"it combines by {', '.join(known)}, not by {combine!r}")
    return combine


def _float_type(a: Value, b: Value) -> expr.DType:
    if a.dtype is not b.dtype or not a.dtype.is_float:
        raise Error(f"a product takes floats of one type, unlike {a.type} and {b.type}")
    return a.dtype


def cast(number: Expr, dtype: DTypeLike) -> Expr:
    return expr.cast(number, constant(np.zeros((), dtype)).dtype)


absolute, cos, erf, exp, log, sigmoid, sin, sqrt, tanh = (
    partial(expr.unary, name)
    for name in ("abs", "cos", "erf", "exp", "log", "sigmoid", "sin", "sqrt", "tanh")
)
