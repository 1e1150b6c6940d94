"""Index maps: the `View` for each way of moving elements, and strides for flat addressing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rivloom.expr import Dim, Expr, as_dim, as_index, const, least, product
from rivloom.expr.index import dot, factors_of, terms_of
from rivloom.graph.ir import Node, Shape, ShapeError, axes_of
from rivloom.graph.ops import Gather, View


def strides_of(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Element strides when the axes lie in memory in `order`, outermost first."""
    strides: list[Dim] = [1] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = as_dim(step * shape[axis])
    return tuple(strides)


def unflatten(offset: Expr, shape: Shape) -> tuple[Expr, ...]:
    """The subscripts of the element at a row-major `offset`."""
    if 0 in shape:
        return (const(0),) * len(shape)
    outermost = next((axis for axis, extent in enumerate(shape) if extent != 1), None)
    return tuple(
        offset // stride if axis == outermost else offset // stride % extent
        for axis, (stride, extent) in enumerate(zip(strides_of(shape), shape, strict=True))
    )


def reshape(source: Shape, target: Shape) -> View:
    if product(source) != product(target):
        raise ShapeError(f"cannot reshape {list(source)} to {list(target)}")
    # Groups of axes with equal sizes map independently, which keeps symbolic divisions out.
    axes, index = axes_of(target), list[Expr]()
    done = 0
    for end in range(1, len(target) + 1):
        size = product(target[done:end])
        stops = range(len(source), len(index), -1)
        stop = next((s for s in stops if product(source[len(index) : s]) == size), None)
        if stop is not None and (end == len(target) or 0 not in target):
            offset = dot(axes[done:end], strides_of(target[done:end]))
            index += unflatten(offset, source[len(index) : stop])
            done = end
    return View(target, (*index, *[const(0)] * (len(source) - len(index))))


def transpose(source: Shape, permutation: Sequence[int]) -> View:
    if sorted(permutation) != list(range(len(source))):
        raise ShapeError(f"{list(permutation)} is not a permutation of {len(source)} axes")
    shape = tuple(source[axis] for axis in permutation)
    axes = axes_of(shape)
    return View(shape, tuple(axes[permutation.index(axis)] for axis in range(len(source))))


def broadcast(source: Shape, target: Shape) -> View:
    if broadcast_shapes(source, target) != target:
        raise ShapeError(f"cannot broadcast {list(source)} to {list(target)}")
    aligned = zip(source, axes_of(target)[len(target) - len(source) :], strict=True)
    return View(target, tuple(const(0) if extent == 1 else axis for extent, axis in aligned))


def strided_slice(shape: Shape, starts: Sequence[Dim], steps: Sequence[int]) -> View:
    """`shape` elements along each axis, from its start and at its step."""
    along = zip(axes_of(shape), starts, steps, strict=True)
    return View(shape, tuple(as_index(start) + axis * step for axis, start, step in along))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The common shape under NumPy's rules."""
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = {as_dim(extent) for extent in extents} - {1}
        if len(sizes) > 1:
            raise ShapeError(
                f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast"
            )
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def is_view(node: Node) -> bool:
    """Whether all that it reads is settled at compile time, as with a gather by a constant."""
    if isinstance(node.op, Gather) and (table := node.inputs[1].data) is not None:
        size = node.inputs[0].shape[node.op.axis]
        return bool(table.size and table.min() >= 0 and table.max() < least(size))
    return isinstance(node.op, View)


def is_affine(index: Expr, axes: Collection[Expr]) -> bool:
    """Whether `index` changes by a fixed stride along each of `axes`."""
    for term in terms_of(index)[0]:
        moving = [factor for factor in factors_of(term) if not factor.variables.isdisjoint(axes)]
        if len(moving) > 1 or any(factor.op != "var" for factor in moving):
            return False
    return True
