"""Takes a user's model and options through the quantizer, from reading the data to the report."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir

from rivloom.errors import Error, suggestion
from rivloom.frontends.exporters import Export
from rivloom.frontends.extras import require_extra
from rivloom.frontends.formats import SourceModel, format_of
from rivloom.frontends.onnx.reference import run_onnxruntime
from rivloom.frontends.onnx.writer import write_onnx
from rivloom.kernels.arithmetic import fast_types, slow_int8_notices
from rivloom.options import Bindings, Range
from rivloom.progress import task
from rivloom.quantizer import costs, mixed
from rivloom.quantizer.activations import Calibrator
from rivloom.quantizer.choices import Choice, assign, choices_in, choose, describe
from rivloom.quantizer.deciding import balance, decide
from rivloom.quantizer.evaluation import Deviation, Judge
from rivloom.quantizer.fitting import Techniques
from rivloom.quantizer.formats import FORMATS
from rivloom.quantizer.layer_errors import output_errors
from rivloom.quantizer.layers import Layer, constant_of, find_layers
from rivloom.quantizer.offloading import Demands, restate
from rivloom.quantizer.options import MIXED, SCALE_GRADIENTS, Options
from rivloom.quantizer.plan import Plan
from rivloom.quantizer.ports import open_dims, ports_of
from rivloom.quantizer.preparation import prepare
from rivloom.quantizer.probing import outputs_of
from rivloom.quantizer.result import Needs, Quantized, layers_json, score_json
from rivloom.quantizer.row_scales import scale_rows
from rivloom.quantizer.samples import (
    read_labels,
    read_samples,
    require_data,
    require_use_of_image_options,
)
from rivloom.quantizer.spool import Sample, Spool
from rivloom.quantizer.thresholds import DYNAMIC
from rivloom.quantizer.writer import write_model
from rivloom.targets import Target
from rivloom.tuning.driver import UNTUNED, Tuner

if TYPE_CHECKING:
    from rivloom.quantizer.training.course import Course
    from rivloom.quantizer.training.trainable import Trainable

_ALL_TECHNIQUES = Techniques()
_SCORED_CALIBRATION_SAMPLES = 100
_CALIBRATED_TRAINING_SAMPLES = 512
_PREPARATION_ERROR = 0.1
"""In percent. It is to catch a wrong conversion of the opset, and folding changes the rounding."""
_NOTABLE_SHARE = 0.05


class NothingToQuantizeError(Error):
    pass


def require_sound_options(options: Options, target: Target) -> None:
    """Refuses what `Quantization` would for any model, so that nobody waits for an export first."""
    require_data(options)
    _choices(_with_calibration(options), target)


def _with_calibration(options: Options) -> Options:
    return replace(options, calibration=options.train) if options.calibration is None else options


class Quantization:
    """Reads and checks everything when it is made, before the long work of `export` or `result`."""

    def __init__(
        self,
        source: SourceModel | Export,
        options: Options,
        target: Target,
        bindings: Bindings,
        techniques: Techniques = _ALL_TECHNIQUES,
        tuner: Tuner = UNTUNED,
    ) -> None:
        """A search for the fewest cycles counts those that `tuner` reaches."""
        calibrates_on_training = options.calibration is None and options.train is not None
        options = _with_calibration(options)
        self._options, self._target, self._techniques = options, target, techniques
        self._demands = Demands.of(target, sparingly=options.method == DYNAMIC)
        self._choices = [_as_demanded(x, options, self._demands) for x in _choices(options, target)]
        self._tuner = tuner.shared_by(len(self._choices))
        self._source, self.bindings = as_onnx(source, bindings)
        self._origin, self._export = _origin(source), source if isinstance(source, Export) else None
        self._notices = list(source.notices) if isinstance(source, Export) else []
        with task("Preparing the model"):
            self._model = prepare(
                self._source, max(choice.opset for choice in self._choices), self.bindings
            )
        self._layers = find_layers(self._model)
        if not self._layers:
            raise NothingToQuantizeError(
                f"{self._origin or 'the model'} has nothing to quantize: no convolution, matrix "
                "product or embedding with f32 weights outside If and Loop. Compile it as it is."
            )
        self._open_dims = open_dims(self._model, self.bindings)
        self._labels = None if options.labels is None else read_labels(options.labels)
        training = self._read(options.train, "training")
        self._course = self._course_on(training) if training else None
        if training and calibrates_on_training:
            self._calibration: Spool | None = training.some(_CALIBRATED_TRAINING_SAMPLES)
        else:
            self._calibration = self._read(options.calibration, "calibration")
        self._evaluation = self._read(options.evaluation, "evaluation")
        require_use_of_image_options(options, (training, self._calibration, self._evaluation))
        self._search: dict[str, Any] | None = None
        self._require_same_results()
        self._notices += _left_in_float(self._model, self._layers)
        trained_on = _overlap(training, self._evaluation, "trained")
        self._notices += trained_on or _overlap(self._calibration, self._evaluation)

    def export(self) -> Export:
        """The model to compile."""
        model, notices = write_model(*self._trained()[:2]), [f"Quantized: {self._summary}."]
        if self._evaluation is not None and (self._search is None or self._course):
            notices.append(f"Quantized, it has {self._judge.score(model)}.")
        return Export(model, self._origin, (*notices, *dict.fromkeys(self._notices)))

    def result(self) -> Quantized:
        return self._result(*self._trained())

    def _result(
        self, prepared: ir.Model, plan: Plan, training: dict[str, Any] | None = None
    ) -> Quantized:
        judge = self._judge if self._evaluation or self._calibration else None
        model = write_model(prepared, plan)
        errors = output_errors(self._model, self._layers, plan, judge.samples) if judge else {}
        data = "evaluation" if self._evaluation else "calibration"
        has_int8 = any(x.activations is FORMATS["int8"] for x in choices_in(plan).values())
        notices = [*self._notices, *(slow_int8_notices(self._target) if has_int8 else ())]
        report = {
            "source": self._origin,
            "target": self._target.name,
            "summary": self._summary,
            "calibration": self._calibration_json(),
            "accuracy": judge and score_json(judge.score(model), data),
            "search": self._search,
            "training": training,
            **layers_json(self._layers, plan, errors),
            "notices": list(dict.fromkeys(notices)),
        }
        return Quantized(model, report, partial(self._trainable, prepared, plan), self._needs())

    def _needs(self) -> Needs:
        export, samples = self._export, self._calibration or self._evaluation
        dims = {**(export.dims if export else {}), **self.bindings.dims}
        for name, (port, axis) in self._open_dims.items():
            if name not in dims and samples:
                sizes = {sample.arrays[port].shape[axis] for sample in samples}
                dims[name] = Range(min(sizes), max(sizes)) if len(sizes) > 1 else sizes.pop()
        unknown = [name for name in self._open_dims if name not in dims]
        return Needs(replace(self.bindings, dims=dims), unknown, export.state if export else {})

    def _course_on(self, samples: Spool) -> Course:
        require_extra("torch", "Training", "torch")
        from rivloom.quantizer.training.course import Course

        return Course(self._model, samples, self._options)

    def _trained(self) -> tuple[ir.Model, Plan, dict[str, Any] | None]:
        if self._course is None:
            return self._model, self._plan, None
        return self._course.run(self._model, self._plan, self._notices.append)

    def _trainable(self, prepared: ir.Model, plan: Plan, scale_gradient: str) -> Trainable:
        require_extra("torch", "Training", "torch")
        from rivloom.quantizer.training.network import Network
        from rivloom.quantizer.training.trainable import Trainable

        if scale_gradient not in SCALE_GRADIENTS:
            hint = suggestion(str(scale_gradient), SCALE_GRADIENTS)
            raise Error(f"there is no scale gradient {scale_gradient!r}. {hint}")
        network, ports = Network(prepared, plan, scale_gradient), ports_of(prepared, self.bindings)
        # `copy.deepcopy` of the module shares a function, but would copy a method's object.
        return Trainable(network, ports, lambda model, plan: self._result(model, plan))

    @property
    def _summary(self) -> str:
        return describe(choices_in(self._plan))

    def _read(self, data: object, role: str) -> Spool | None:
        if data is None:
            return None
        ports = ports_of(self._model, self.bindings)
        return read_samples(data, role, ports, self._options, self._notices.append, self._origin)

    def _require_same_results(self) -> None:
        """ONNX's converter of opsets does not always keep an operator's meaning."""
        if (samples := self._calibration or self._evaluation) is None:
            return
        first, prepared = samples.some(1), ir.serde.serialize_model(self._model)
        (sample,), (after,) = first, outputs_of(prepared, first, "Checking")
        for name, array in run_onnxruntime(self._source, sample.arrays).items():
            if isinstance(array, np.ndarray) and array.dtype == np.float32:
                (deviation := Deviation()).add(array, after.arrays[name])
                if deviation.percent > _PREPARATION_ERROR:
                    raise Error(
                        f"output {name!r} changed when the model was brought to opset "
                        f"{self._model.opset_imports['']}, or is random. Export it with that opset."
                    )

    @cached_property
    def _judge(self) -> Judge:
        samples = self._evaluation or self._calibration
        assert samples is not None
        if self._evaluation is None and self._options.precision != MIXED:
            samples = samples.some(_SCORED_CALIBRATION_SAMPLES)
        return Judge(ir.serde.serialize_model(self._model), samples, self._labels)

    @cached_property
    def _plan(self) -> Plan:
        model, layers, samples = self._model, self._layers, self._calibration
        if self._labels is not None:
            _ = self._judge  # it refuses labels that do not fit
        calibrator = Calibrator(model, samples, self._options, self._demands) if samples else None
        if self._options.precision == MIXED:
            assert calibrator is not None
            return self._mixed(calibrator)
        choices = assign(layers, self._choices[0])
        balance(model, layers, choices, samples, self._techniques, self._demands)
        if self._choices[0].activations is FORMATS["int8"]:
            restate(model, layers, self._demands)
            if self._options.method == DYNAMIC:
                scale_rows(model, layers)
                self._layers = layers = find_layers(model)
        plan = decide(model, layers, choices, calibrator, self._techniques)
        self._notices += _advice(self._choices[0], self._options)
        if wide := [name for name, choice in choices_in(plan).items() if choice != choices[name]]:
            self._notices.append(f"Too large for fp16, and kept in f32: {', '.join(wide)}.")
        return plan

    def _mixed(self, calibrator: Calibrator) -> Plan:
        model, layers, unit = self._model, self._layers, self._options.minimize or "cycles"
        meter = costs.byte_meter(layers)
        if unit == "cycles":
            meter = costs.cycle_meter(model, layers, self._target, self.bindings, self._tuner)
        budget = mixed.Budget.of(self._options, self._judge)
        search = mixed.Search(model, layers, calibrator, meter, self._judge, budget)
        outcome = search.run(self._choices, self._notices.append)
        self._search = {
            "minimize": unit,
            "cost": outcome.cost.total,
            "max_loss": budget.loss,
            "max_error": budget.error,
        }
        found = f"{outcome.cost.total:,} {'simulated cycles' if unit == 'cycles' else unit}"
        self._notices.append(f"Within {budget}, the search reached {found}, with {outcome.score}.")
        if self._evaluation is None:
            self._notices.append(
                "The budget was checked on the calibration data, which flatters it. "
                "Give other samples with --evaluation."
            )
        return outcome.plan

    def _calibration_json(self) -> dict[str, Any] | None:
        if self._calibration is None:
            return None
        inputs = [layer.input for layer in self._plan.layers.values() if layer.input]
        clips = any(input.format.kind == "integer" for input in inputs)
        return {
            "samples": len(self._calibration),
            "method": self._options.method if clips else None,
        }


def _choices(options: Options, target: Target) -> list[Choice]:
    if options.precision != MIXED:
        return [choose(options, fast_types(target))]
    if options.calibration is None:
        raise Error("--precision mixed needs sample inputs. Give them with --calibration DATA.")
    return mixed.candidate_choices(options, fast_types(target))


def _as_demanded(choice: Choice, options: Options, demands: Demands) -> Choice:
    is_open = options.group_size is None and choice.weights is choice.activations is FORMATS["int8"]
    return replace(choice, group_size="tensor") if demands.is_symmetric and is_open else choice


def as_onnx(source: SourceModel | Export, bindings: Bindings) -> tuple[SourceModel, Bindings]:
    """With the bindings that are left to apply."""
    if isinstance(source, Export):
        return source.model, bindings
    if isinstance(source, onnx.ModelProto) or source.suffix.lower() != ".tflite":
        return source, bindings
    imported = format_of(source).read(source, bindings)
    try:
        return write_onnx(imported), Bindings()
    except Error as error:
        raise Error(f"{source}: {error}") from None


def _origin(source: SourceModel | Export) -> str | None:
    if isinstance(source, Export):
        return source.origin
    return str(source.parent.resolve() / source.name) if isinstance(source, Path) else None


def _advice(choice: Choice, options: Options) -> list[str]:
    advice = []
    if any(format and format.kind == "sign" for format in (choice.weights, choice.activations)):
        if options.train is None:
            advice.append("A model seldom survives one bit untrained. Give --train DATA.")
    elif choice.weights and choice.weights.bits < 8 and options.calibration is None:
        advice.append(
            f"Without --calibration, {choice.weights.name} weights are rounded to nearest, "
            "which can lose most of the accuracy."
        )
    clips = choice.activations is not None and choice.activations.kind == "integer"
    if not clips and (options.calibration_method or options.percentile):
        advice.append("No activation is an integer, so the calibration method has no effect.")
    return advice


def _left_in_float(model: ir.Model, layers: Sequence[Layer]) -> list[str]:
    """A notice about large constants that no layer owns, such as those of an LSTM."""
    owned, graph = {layer.weight_value for layer in layers}, model.graph
    sizes = {
        value: array.nbytes
        for each in (graph, *graph.subgraphs())
        for value in each.initializers.values()
        if (array := constant_of(value)) is not None and array.dtype == np.float32
        if array.ndim > 1 and value.uses()
    }
    left = {value: size for value, size in sizes.items() if value not in owned}
    if sum(left.values()) < _NOTABLE_SHARE * sum(sizes.values()):
        return []
    readers = ", ".join(sorted({node.op_type for value in left for node in value.consumers()}))
    return [f"{sum(left.values()):,} bytes of constants stay in f32. They are read by: {readers}."]


def _overlap(
    calibration: Spool | None, evaluation: Spool | None, verb: str = "calibrated"
) -> list[str]:
    if calibration is None or evaluation is None:
        return []
    seen = set(map(_digest, calibration))
    if count := sum(_digest(sample) in seen for sample in evaluation):
        return [f"{count} evaluation samples were also {verb} on, which flatters the accuracy."]
    return []


def _digest(sample: Sample) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in sample.arrays.values())).digest()
