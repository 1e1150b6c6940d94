"""PyTorch modules and `.pt2` archives, through `torch.export` and PyTorch's ONNX exporter."""

from __future__ import annotations

import ast
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rivloom.errors import Error
from rivloom.frontends.exporters.export import Export, check_export, foreign_code, require_size
from rivloom.frontends.extras import require_extra
from rivloom.options import Bindings, Range
from rivloom.progress import task

_OpenAxes = Mapping[str, Mapping[int, str]]
"""For each input, a name for each axis whose size is to stay open."""


def export_module(module: Any, example_inputs: object, bindings: Bindings) -> Export:
    """An axis stays open if `dims` speaks of it as `INPUT:AXIS`. Others are as in the example."""
    require_extra("torch", "a PyTorch model", "torch")
    if example_inputs is None:
        raise Error("a torch.nn.Module needs example_inputs: a tensor, a tuple or a dict of them")
    with task("Exporting to ONNX"), foreign_code("example_inputs do not suit the module"):
        arguments, keywords = _call_of(example_inputs)
        bound = inspect.signature(module.forward).bind(*arguments, **keywords)
        model, notices = export_call(
            module, bound.args, bound.kwargs, _open_axes(bound.arguments, bindings)
        )
    if module.training:
        notices += ("The module is in training mode, and was exported as after eval().",)
    return Export(model, None, notices)


def export_archive(path: Path) -> Export:
    require_extra("torch", "a .pt2 file", "torch")
    with foreign_code(f"{path}: torch.export.load cannot read it"):
        import torch

        program = torch.export.load(path)
    with foreign_code(f"{path}: PyTorch cannot export it to ONNX"):
        _require_size(program)
        model = _proto(torch.onnx.export(program, verbose=False))
        notices: tuple[str, ...] = ("The export was not compared with PyTorch: it has no example.",)
        if program.example_inputs is not None:
            notices = _check(model, program.module(), *program.example_inputs)
    return Export(model, str(path.resolve()), notices)


def export_call(
    module: Any,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    open_axes: _OpenAxes,
    output_names: Sequence[str] | None = None,
) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """What the module computes in calls like this one, and notices."""
    import torch

    _require_size(module)
    with foreign_code("PyTorch cannot export the model"), _evaluating(module):
        program = torch.onnx.export(
            module,
            tuple(arguments),
            kwargs=dict(keywords),
            dynamo=True,
            verbose=False,
            output_names=output_names,
            dynamic_shapes=open_axes if any(open_axes.values()) else None,
        )
        model = _proto(program)
        return model, _check(model, module, arguments, keywords)


def _call_of(example_inputs: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    import torch

    def tensor(value: object) -> object:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(example_inputs, Mapping):
        return (), {name: tensor(value) for name, value in example_inputs.items()}
    several = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    return [tensor(value) for value in several], {}


def _open_axes(arguments: Mapping[str, Any], bindings: Bindings) -> _OpenAxes:
    axes: dict[str, dict[int, str]] = {name: {} for name in arguments}
    for key, size in bindings.dims.items():
        name, _, axis = key.rpartition(":")
        shape = getattr(arguments.get(name), "shape", ())
        if not axis.isdecimal() or int(axis) >= len(shape):
            raise Error(
                f"dims: {key!r} is not an axis of an example input. "
                f"Name one as INPUT:AXIS, where INPUT is one of {', '.join(map(repr, arguments))}."
            )
        if isinstance(size, Range) or size != shape[int(axis)]:
            if shape[int(axis)] < 2:
                raise Error(f"dims: PyTorch keeps {key!r} open only if the example has 2 or more")
            axes[name][int(axis)] = f"{name}_{axis}"
    return axes


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    for each, _ in modes:
        each.training = False
    try:
        yield
    finally:
        for each, mode in modes:
            each.training = mode


def _require_size(model: Any) -> None:
    require_size("the model", sum(each.nbytes for each in (*model.parameters(), *model.buffers())))


def _proto(program: Any) -> onnx.ModelProto:
    """Without the exporter's stack traces, whose paths would get into the output folder."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    _name_after_modules(program.model.graph)
    ClearMetadataAndDocStringPass()(program.model)
    model: onnx.ModelProto = program.model_proto
    return model


def _name_after_modules(graph: Any) -> None:
    """As in `encoder.0.query/MatMul`. The exporter's own names only count the nodes."""
    counts = Counter[str]()
    for node in graph.all_nodes():
        # The paths of the modules around it, from the outermost, and then its own name.
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) > 1 and scopes[-2]:
            name = f"{scopes[-2]}/{node.op_type}"
            node.name = f"{name}_{counts[name]}" if counts[name] else name
            counts[name] += 1


def _check(
    model: onnx.ModelProto, module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[str, ...]:
    import torch

    def arrays(tree: object) -> list[Any]:
        leaves = torch.utils._pytree.tree_leaves(tree)
        return [leaf.numpy(force=True).copy() for leaf in leaves if torch.is_tensor(leaf)]

    names = [value.name for value in model.graph.input]
    try:
        given = dict(zip(names, arrays((arguments, keywords)), strict=True))
        with torch.no_grad():
            expected = arrays(module(*arguments, **keywords))
    except (TypeError, ValueError) as error:  # a type that NumPy lacks, or an open scalar
        return (f"The export was not compared with PyTorch: {error}",)
    return check_export(model, "PyTorch", given, expected)
