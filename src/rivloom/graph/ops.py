"""The graph primitives. Front ends state every operator in these, and nothing below them knows
an operator's name. No primitive broadcasts: a `View` does that."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from rivloom.expr import Dim, DType, Expr, as_dim, const, least, var
from rivloom.expr.dots import Dot
from rivloom.expr.dtypes import BOOL, I32, U8
from rivloom.graph.ir import Graph, Op, Shape, ShapeError, TensorType, Value

MOST_PARTIAL_TERMS = 256


def require(condition: bool, problem: str, *types: TensorType) -> None:
    if not condition:
        raise ShapeError(f"{problem}: {' and '.join(map(str, types))}")


def argument(position: int, dtype: DType) -> Expr:
    """The element of one input in an `Elementwise` expression."""
    return var(f"${position}", dtype)


def identity_of(combine: str, dtype: DType) -> Expr:
    """The value that leaves the binary operator `combine` without effect."""
    low, high = (-inf, inf) if dtype.is_float else dtype.limits
    values = {"add": 0, "mul": 1, "max": low, "min": high, "and": -1, "or": 0}
    return const(values[combine], dtype)


@dataclass(frozen=True)
class Elementwise(Op):
    """An expression over each input's `argument`, and perhaps the element's position."""

    expr: Expr
    shape: Shape

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        result = TensorType(self.expr.dtype, self.shape)
        require(all(x.shape == result.shape for x in inputs), "shapes differ", result, *inputs)
        return (result,)


@dataclass(frozen=True)
class View(Op):
    """The input's elements rearranged: reshaped, transposed, sliced, broadcast or mirrored."""

    shape: Shape
    index: tuple[Expr, ...]
    """Where each element comes from, in terms of `axes_of(shape)`."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (x,) = inputs
        require(len(self.index) == x.rank, f"{len(self.index)} subscripts do not fit", x)
        return (TensorType(x.dtype, self.shape),)


@dataclass(frozen=True)
class Pad(Op):
    before: tuple[int, ...]
    after: tuple[int, ...]
    fill: Expr

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (x,) = inputs
        require(len(self.before) == len(self.after) == x.rank, "the padding does not fit", x)
        require(min(self.before + self.after, default=0) >= 0, "negative padding", x)
        sizes = zip(self.before, x.shape, self.after, strict=True)
        return (TensorType(x.dtype, tuple(a + extent + b for a, extent, b in sizes)),)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        axis, first = self.axis, inputs[0]
        others = {(x.dtype, x.rank, x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}
        require(len(others) == 1, f"inputs differ in more than axis {axis}", *inputs)
        total = sum(x.shape[axis] for x in inputs)
        return (TensorType(first.dtype, (*first.shape[:axis], total, *first.shape[axis + 1 :])),)


@dataclass(frozen=True)
class Gather(Op):
    """Slices of the first input along `axis`, chosen by the second. Negative indices count from
    the end, and one that is out of range stops the program with an error code."""

    axis: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        data, indices = inputs
        fits = indices.dtype.is_signed or indices.dtype is U8
        require(fits, "indices must be signed integers or bytes", indices)
        shape = data.shape[: self.axis] + indices.shape + data.shape[self.axis + 1 :]
        return (TensorType(data.dtype, shape),)


@dataclass(frozen=True)
class Scatter(Op):
    """The first input, with its slices along axis 0 at the second's indices set to the third's
    slices, or combined with them, one after another. Indices count as in `Gather`."""

    combine: str | None = None

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        data, indices, updates = inputs
        require(indices.dtype.is_signed, "indices must be signed integers", indices)
        fits = data.rank > 0 and indices.rank == 1 and updates.dtype is data.dtype
        fits = fits and updates.shape == indices.shape + data.shape[1:]
        require(fits, "the updates do not fit the data and the indices", *inputs)
        return (data,)


@dataclass(frozen=True)
class Scan(Op):
    """Each element combined with all those before it along `axis`."""

    combine: str
    axis: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        require(0 <= self.axis < inputs[0].rank, f"no axis {self.axis}", *inputs)
        return inputs


@dataclass(frozen=True)
class Sort(Op):
    """The positions that put the elements along `axis` in order. Equal ones keep theirs, and NaN
    is the greatest."""

    axis: int
    descending: bool = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        require(0 <= self.axis < inputs[0].rank, f"no axis {self.axis}", *inputs)
        return (TensorType(I32, inputs[0].shape),)


@dataclass(frozen=True)
class Measure(Op):
    """Gives a dimension the value of a count, held to the dimension's range, and passes that on.

    This is how a size depends on data: compute for its upper bound, measure, and take a `View`.
    Later nodes may use the dimension, so the node stays even if nothing reads its result.
    """

    dim: Expr

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        require(inputs == (TensorType(I32, ()),), "the count is not one i32", *inputs)
        return inputs

    @property
    def defines(self) -> Expr:
        return self.dim


@dataclass(frozen=True)
class Reduce(Op):
    """Combines elements along `axes` with a binary operator. Those axes remain, with size 1."""

    combine: str
    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (x,) = inputs
        require(all(0 <= axis < x.rank for axis in self.axes), f"no axes {self.axes}", x)
        shape = tuple(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))
        return (TensorType(x.dtype, shape),)


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis. Taps that fall in the padding are left out."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def __repr__(self) -> str:
        dilation = f" dilation {self.dilation}" if self.dilation > 1 else ""
        padding = f" pad {self.before}+{self.after}" if self.is_padded else ""
        return f"<{self.size}/{self.stride}{dilation}{padding}>"

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return bool(self.before or self.after)

    def outputs(self, extent: Dim) -> Dim:
        return as_dim((extent + self.before + self.after - self.span) // self.stride + 1)

    def position(self, output: Dim, tap: Dim) -> Dim:
        return output * self.stride + tap * self.dilation - self.before


def _slide(windows: Sequence[Window], x: TensorType) -> Shape:
    require(x.rank == len(windows) + 2, f"expected {len(windows) + 2} axes", x)
    for window in windows:
        positive = min(window.size, window.stride, window.dilation) > 0
        require(positive and min(window.before, window.after) >= 0, f"bad window {window}", x)
    shape = tuple(w.outputs(extent) for w, extent in zip(windows, x.shape[2:], strict=True))
    require(all(least(extent) > 0 for extent in shape), "the window is larger than the input", x)
    return shape


@dataclass(frozen=True)
class Pool(Op):
    """Reduces each window of an input shaped (batch, channels, *spatial)."""

    combine: str
    windows: tuple[Window, ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        (x,) = inputs
        return (TensorType(x.dtype, x.shape[:2] + _slide(self.windows, x)),)


@dataclass(frozen=True, kw_only=True)
class Product(Op):
    """Sums of products, and how they are to be computed."""

    dot: Dot | None = None
    """If given, the operands hold the bits of its elements, and a kernel tiles for it."""
    partial_sums: DType | None = None
    """A narrower type, in which `MOST_PARTIAL_TERMS` products at a time may be summed."""
    in_rows: bool = False
    """Whether it is meant for an accelerator, which reads whole rows of either operand."""
    filler: int = 0
    """How many elements of the depth are there only to fill up the last word of a `dot`."""


@dataclass(frozen=True)
class Conv(Product):
    """Correlates (batch, channels, *spatial) with weights (filters, channels / groups, *taps)."""

    windows: tuple[Window, ...]
    groups: int
    accumulator: DType

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a matrix product at each position, or at every so many."""
        return self.groups == 1 and all(w == Window(stride=w.stride) for w in self.windows)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        x, weights = inputs
        spatial = _slide(self.windows, x)
        taps = tuple(window.size for window in self.windows)
        require(weights.shape[2:] == taps, f"the weights are not {taps} wide", weights)
        filters, depth = weights.shape[:2]
        fits = self.groups > 0 and as_dim(depth * self.groups) == x.shape[1]
        fits = fits and as_dim(filters % self.groups) == 0
        require(fits, f"channels do not fit the weights in {self.groups} group(s)", x, weights)
        return (TensorType(self.accumulator, (x.shape[0], filters, *spatial)),)


@dataclass(frozen=True)
class MatMul(Product):
    """(*batch, rows, depth) times (*batch, depth, columns)."""

    accumulator: DType

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        a, b = inputs
        fits = a.rank == b.rank >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
        require(fits, "the matrices cannot be multiplied", a, b)
        return (TensorType(self.accumulator, (*a.shape[:-1], b.shape[-1])),)


def _types(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)


@dataclass(frozen=True)
class Composite(Op):
    """A well-known function along some axes. Its body defines it; a kernel may know better."""

    name: str
    axes: tuple[int, ...]
    body: Graph = field(compare=False)
    structure: Hashable = field(init=False, repr=False)
    """Stands for the body in comparisons, so that equal layers share a kernel."""

    def __post_init__(self) -> None:
        body = self.body
        numbers = {value: n for n, value in enumerate((*body.inputs, *body.producers))}
        steps = [(node.op, *(numbers.get(x, x) for x in node.inputs)) for node in body.nodes]
        results = (numbers.get(value, value) for value in body.outputs)
        object.__setattr__(self, "structure", (_types(body.inputs), *steps, *results))

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        require(inputs == _types(self.body.inputs), f"wrong inputs for {self.name}", *inputs)
        return _types(self.body.outputs)


@dataclass(frozen=True)
class If(Op):
    """Takes a condition, then the values that both branches receive."""

    then: Graph
    otherwise: Graph

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        condition, *passed = inputs
        require(condition == TensorType(BOOL, ()), "the condition is not one boolean", condition)
        for body in self.bodies:
            require(tuple(passed) == _types(body.inputs), "wrong inputs for a branch", *passed)
        results, others = _types(self.then.outputs), _types(self.otherwise.outputs)
        require(results == others, "the branches give different types", *results, *others)
        return results

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_bodies(self, *bodies: Graph) -> Op:
        return replace(self, then=bodies[0], otherwise=bodies[1])


@dataclass(frozen=True)
class Loop(Op):
    """Runs `body` for as long as the first value is true.

    The body's outputs replace as many of its leading inputs for the next round, and are the
    loop's outputs after the last. The remaining inputs stay the same throughout.
    """

    body: Graph

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        carried = _types(self.body.outputs)
        require(inputs[0] == TensorType(BOOL, ()), "the condition is not one boolean", inputs[0])
        require(inputs == _types(self.body.inputs), "wrong inputs for the body", *inputs)
        require(inputs[: len(carried)] == carried, "a carried value changes type", *carried)
        return carried

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_bodies(self, *bodies: Graph) -> Op:
        return replace(self, body=bodies[0])
