"""Settles the shapes of a model's inputs, from what it declares and what the user binds."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rivloom.errors import Error, suggestion
from rivloom.expr import Dim, Expr, var
from rivloom.graph.ir import Shape
from rivloom.options import Bindings, Range

Declared = Sequence[int | str | None]
"""Each axis of an input: its size, the name of an open dimension, or None for an unnamed one."""
_Axes = dict[str, list[int | str]]
"""The axes of each input, once every open dimension has a name."""


@dataclass(frozen=True)
class BoundInputs:
    shapes: Mapping[str, Shape]
    dims: tuple[Expr, ...]
    notices: tuple[str, ...]


def bind_inputs(declared: Mapping[str, Declared | None], bindings: Bindings) -> BoundInputs:
    """An input is declared as None if even its rank is unknown."""
    for name in bindings.shapes:
        if name not in declared:
            raise Error(f"--shape: there is no input {name!r}. {suggestion(name, declared)}")
    inputs = {name: _name_axes(name, axes, bindings) for name, axes in declared.items()}
    sizes = _requested_sizes(inputs, bindings)
    notices = []
    for name, axes in inputs.items():
        if axes and isinstance(axes[0], str) and axes[0] not in sizes:
            sizes[axes[0]] = 1
            notices.append(
                f"The leading dimension of input {name!r} is open, and was taken as 1. "
                f"Set it with {_flag('--dim', axes[0], 'N')}."
            )
    open_dims = dict.fromkeys(a for axes in inputs.values() for a in axes if isinstance(a, str))
    if unbound := [name for name in open_dims if name not in sizes]:
        raise Error(
            f"the inputs leave {', '.join(map(repr, unbound))} open. "
            f"Give {' '.join(_flag('--dim', name, 'N') for name in unbound)}, "
            "where N is a size or a range such as 1..128."
        )
    dims = {name: _dimension(name, sizes[name]) for name in open_dims}
    shapes = {
        name: tuple(dims[axis] if isinstance(axis, str) else axis for axis in axes)
        for name, axes in inputs.items()
    }
    symbolic = tuple(dim for dim in dims.values() if isinstance(dim, Expr))
    return BoundInputs(shapes, symbolic, tuple(notices))


def _flag(flag: str, name: str, value: object) -> str:
    return f"{flag} {shlex.quote(f'{name}={value}')}"


def _dimension(name: str, size: int | Range) -> Dim:
    if not isinstance(size, Range):
        return size
    return var(name, interval=(size.low, size.high)) if size.low < size.high else size.low


def _name_axes(name: str, axes: Declared | None, bindings: Bindings) -> list[int | str]:
    given = bindings.shapes.get(name)
    if axes is None:
        if given is None:
            flag = _flag("--shape", name, "1x3x224x224")
            raise Error(f"input {name!r} has no shape. Give it one, as in {flag}.")
        axes = [None] * len(given)
    if given is not None and len(given) != len(axes):
        raise Error(
            f"--shape gives input {name!r} {len(given)} axes, but it has {len(axes)}: {_text(axes)}"
        )
    return [f"{name}:{at}" if axis is None else axis for at, axis in enumerate(axes)]


def _text(axes: Declared) -> str:
    return f"[{', '.join('?' if axis is None else str(axis) for axis in axes)}]"


def _requested_sizes(inputs: _Axes, bindings: Bindings) -> dict[str, int | Range]:
    """The size of each open dimension that a flag speaks of."""
    # Each spelling of a dimension, with the dimension and the input that has it.
    named = {a: (a, name) for name, axes in inputs.items() for a in axes if isinstance(a, str)}
    placed = {f"{n}:{at}": (a, n) for n, axes in inputs.items() for at, a in enumerate(axes)}
    requests: list[tuple[str, int | str, str, int | Range]] = []
    for name, shape in bindings.shapes.items():
        flag = _flag("--shape", name, "x".join(map(str, shape)))
        requests += [(flag, a, name, size) for a, size in zip(inputs[name], shape, strict=True)]
    for key, size in bindings.dims.items():
        if key not in named and key not in placed:
            advice = suggestion(key, named) if named else "Every input's shape is fixed."
            raise Error(f"--dim: there is no dimension {key!r}. {advice}")
        requests.append((_flag("--dim", key, size), *(named.get(key) or placed[key]), size))

    sizes: dict[str, int | Range] = {}
    flags: dict[str, str] = {}
    for flag, axis, name, size in requests:
        if isinstance(axis, int):
            if size != axis:
                raise Error(
                    f"{flag} contradicts the model, whose input {name!r} is {_text(inputs[name])}. "
                    "Only open dimensions can be set; export the model again to change the others."
                )
        elif not isinstance(size, Range) and not 1 <= size < 1 << 31:
            raise Error(f"{flag}: a size lies between 1 and 2**31 - 1")
        elif sizes.setdefault(axis, size) != size:
            raise Error(f"{flag} makes {axis!r} {size}, but {flags[axis]} makes it {sizes[axis]}")
        else:
            flags[axis] = flag
    return sizes
