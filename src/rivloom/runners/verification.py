"""Checks a program against the model that it was compiled from."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.frontends.chain import Chain
from rivloom.frontends.exporters import Export
from rivloom.frontends.formats import SourceModel
from rivloom.output.bundle import Bundle
from rivloom.output.names import WEIGHTS
from rivloom.output.report import Source
from rivloom.runners import simulator
from rivloom.runners.comparison import Comparison, Tolerance, compare
from rivloom.runners.feed import Feed
from rivloom.runners.loader import read_executable
from rivloom.runners.reference import identify, run_reference
from rivloom.runners.result import Result


@dataclass(frozen=True)
class LayerComparison:
    name: str
    comparison: Comparison


@dataclass(frozen=True)
class Verification:
    outputs: tuple[Comparison, ...]
    layers: tuple[LayerComparison, ...]
    """If asked for: the layers whose result is one of the model's tensors, in the order run."""
    problems: tuple[str, ...]
    """What is wrong with the files, whatever the results."""
    notices: tuple[str, ...]
    result: Result
    runtime: str
    """What gave the expected results."""

    @property
    def ok(self) -> bool:
        outputs_agree = all(output.ok for output in self.outputs)
        return outputs_agree and self.first_departure is None and not self.problems

    @property
    def first_departure(self) -> str | None:
        """The name of the first layer whose result is out of tolerance."""
        return next((layer.name for layer in self.layers if not layer.comparison.ok), None)


def choose_model(
    bundle: Bundle, given: SourceModel | Export | None, remembered: Mapping[str, SourceModel]
) -> tuple[SourceModel | Chain, tuple[str, ...]]:
    """The model to compare with, and notices. `remembered` has those that were compiled from
    memory, by name. One that has changed must be asked for with `given`."""
    source = bundle.report.source
    if given is not None:
        same = identify(given).sha256 == source.sha256
        notices = () if same else ("The model is not the one that was compiled.",)
        return given.model if isinstance(given, Export) else given, notices
    if source.models:
        models = {
            n: _compiled_model(bundle, x, remembered.get(n)) for n, x in source.models.items()
        }
        return Chain(models, source.seams), ()
    return _compiled_model(bundle, source, remembered.get(bundle.report.entry)), ()


def _compiled_model(bundle: Bundle, source: Source, remembered: SourceModel | None) -> SourceModel:
    if source.export_sha256 is not None:
        return _saved_export(bundle, source)
    model = remembered if source.path is None else Path(source.path)
    if model is None:
        raise Error("the program was compiled from a model in memory. Give it with --model.")
    if isinstance(model, Path) and not model.is_file():
        raise Error(f"the source model {model} is gone. Give its new place with --model.")
    if identify(model).sha256 != source.sha256:
        raise Error(
            f"{source.path or 'the model'} has changed since it was compiled. "
            "Compile it again, or compare with it all the same by giving it with --model."
        )
    return model


def _saved_export(bundle: Bundle, source: Source) -> onnx.ModelProto:
    name = source.export_file
    content = bundle.files[name].view() if name in bundle.files else b""
    if hashlib.sha256(content).hexdigest() != source.export_sha256:
        raise Error(
            f"the output folder's {name} is gone or has changed. "
            "Compile the model again, or give it with --model."
        )
    return onnx.load_model_from_string(bytes(content))


class Reference:
    """The source model in its own runtime, with a state of its own."""

    def __init__(self, bundle: Bundle, model: SourceModel | Chain) -> None:
        self._report, self._model = bundle.report, model
        empty = {cache.dim: 0 for cache in self._report.caches}
        self._state = {x.name: np.zeros(x.shape_at(empty), x.numpy) for x in self._report.state}

    def call(self, feed: Feed, inner: Collection[str] = ()) -> dict[str, Array]:
        """The outputs, and those of the `inner` tensors that it has."""
        report = self._report
        consts = {const.name: const.array for const in report.source.consts}
        expected = run_reference(self._model, feed.arrays | consts | self._state, inner)
        for name in (*(port.name for port in report.outputs), *(x.output for x in report.state)):
            if not isinstance(expected.get(name), np.ndarray):
                raise Error(f"the model has no output {name!r}. Give the right one with --model.")
        self._state = {tensor.name: expected[tensor.output] for tensor in report.state}
        return expected


def verify_outputs(
    bundle: Bundle, reference: Reference, feed: Feed, tolerance: Tolerance, result: Result
) -> Verification:
    return conclude(bundle, result, reference.call(feed), tolerance, ())


def amplifies_rounding(bundle: Bundle) -> bool:
    """Whether the model quantizes, and leaves open exactly how its arithmetic rounds."""
    report = bundle.report
    tensors = (*report.outputs, *(layer.result for layer in report.layers))
    return any(each.step or each.relative_step or each.sum_error for each in tensors)


def beside_runner(
    verification: Verification, bundle: Bundle, feed: Feed, tolerance: Tolerance, result: Result
) -> Verification:
    """For a check that replaced layers' results: with those of an undisturbed run."""
    problems = verification.problems
    if result.runner != "sim":
        simulated = simulator.run(bundle, feed).outputs
        if not all(compare(n, x, simulated[n], tolerance).ok for n, x in result.outputs.items()):
            problems += ("The runner's outputs differ from the simulator's, which were checked.",)
    return replace(verification, problems=problems, result=result)


def verify_layers(
    bundle: Bundle,
    reference: Reference,
    feed: Feed,
    tolerance: Tolerance,
    machine: simulator.Machine,
) -> Verification:
    """Reads each layer's result out of the simulator's memory, before a later one reuses it.

    In a quantized model one step's difference grows through later layers, so each is judged by
    itself."""
    layers = bundle.report.at(feed.sizes).layers
    inner = {name for layer in layers for name in (layer.result.name, layer.result.sums)}
    expected = reference.call(feed, inner - {""})
    compared: dict[int, LayerComparison] = {}

    restarts = amplifies_rounding(bundle)

    def observe(position: int, actual: Array) -> Array | None:
        name, place, shape = layers[position].name, layers[position].result, actual.shape
        if (wanted := expected.get(place.name)) is None:
            return None
        # A layer may leave out a final reshape, which moves nothing.
        actual = actual.reshape(wanted.shape) if actual.size == wanted.size else actual
        held = actual.dtype
        comparison = compare(
            place.name, _as_type(actual, wanted), wanted, tolerance.for_tensor(place, expected)
        )
        compared[position] = LayerComparison(name, comparison)
        # An output is compared once more at the end, so it must stay the program's own.
        replaces = restarts and place.output is None and comparison.error is not None
        return _as_held(wanted, held).reshape(shape) if replaces else None

    result = machine.call(bundle.report, feed, observe)
    verification = conclude(bundle, result, expected, tolerance, tuple(compared.values()))
    notices = list(verification.notices)
    if skipped := sum(bool(layer.nodes) and at not in compared for at, layer in enumerate(layers)):
        notices.append(
            f"{skipped} of the layers left no tensor that the model names, and went unchecked."
        )
    if restarts:
        notices.append(
            "The model is quantized, so each layer ran on the reference's own inputs, "
            "and may differ from it by one quantization step."
        )
    return replace(verification, notices=tuple(notices))


def together(parts: Mapping[str, Verification]) -> Verification:
    """With each one's title before the names in it. The first gives the run."""
    first, *others = parts.values()
    if not others:
        return first
    each = parts.items()
    return replace(
        first,
        outputs=tuple(replace(x, tensor=f"{t}: {x.tensor}") for t, v in each for x in v.outputs),
        layers=tuple(replace(x, name=f"{t}: {x.name}") for t, v in each for x in v.layers),
        problems=tuple(dict.fromkeys(x for v in parts.values() for x in v.problems)),
        notices=tuple(dict.fromkeys(x for v in parts.values() for x in v.notices)),
    )


def _as_type(held: Array, like: Array) -> Array:
    """A type that the target lacks is held as unsigned codes, and a signed int4 as an int8."""
    is_narrow = like.dtype.isbuiltin != 1 or like.dtype == np.float16
    if not is_narrow or held.dtype.kind not in "iu" or held.itemsize != like.itemsize:
        return held
    return held.view(like.dtype) if held.dtype.kind == "u" else held.astype(like.dtype)


def _as_held(array: Array, held: np.dtype[Any]) -> Array:
    return array.view(held) if held.kind == "u" else array.astype(held)


def conclude(
    bundle: Bundle,
    result: Result,
    expected: dict[str, Array],
    tolerance: Tolerance,
    layers: tuple[LayerComparison, ...],
) -> Verification:
    outputs = tuple(
        compare(x.name, result.outputs[x.name], expected[x.name], tolerance.for_tensor(x, expected))
        for x in bundle.report.outputs
    )
    problems, notices = tuple[str, ...](), result.notices
    values = [expected[name].astype(np.float64) for name in result.outputs if expected[name].size]
    if values and not any(np.isfinite(each).any() for each in values):
        problems += ("The reference gives no finite number to compare. Give data with --input.",)
    elif values and not any(each.any() for each in values):
        notices += ("The reference gives only zeros, which shows little. Try other --input data.",)
    return Verification(outputs, layers, problems, notices, result, bundle.report.source.runtime)


def file_problems(bundle: Bundle) -> Iterator[str]:
    """Firmware links the object file and `weights.bin`, but it is the image that was run."""
    names, advice = bundle.names, f"in {bundle.names.image}. Compile the model again."
    image = read_executable(names.image, bundle.file(names.image))
    weights = np.frombuffer(bundle.file(WEIGHTS).view(), np.uint8)
    if not np.array_equal(weights, image.content_of(names.symbol("weights"))):
        yield f"{WEIGHTS} differs from the weights {advice}"
    first = replace(names, entry=(bundle.whole or bundle.report).entry_points[0].entry)
    start = image.symbol(first.own("run")).start
    code = image.content_at(range(start, start + bundle.report.code_bytes)).tobytes()
    if code not in bytes(bundle.file(f"{names.stem}.o").view()):
        yield f"{names.stem}.o differs from the code {advice}"
