"""Chooses the runs that verify a program: of each model and version, and steps of its state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.frontends.exporters import Export
from rivloom.frontends.formats import SourceModel
from rivloom.output.bundle import Bundle
from rivloom.output.report import Report
from rivloom.runners import portable, simulator
from rivloom.runners import verification as checks
from rivloom.runners.comparison import Tolerance
from rivloom.runners.feed import (
    Feed,
    FullCacheError,
    Held,
    held_after,
    seeded_feed,
    sizes_of_each_version,
)
from rivloom.runners.result import Result
from rivloom.runners.session import Inputs, feed_for, runner_named
from rivloom.runners.verification import Reference, Verification, together

_STEPS = 3
"""For a model with state, unless the user gives the steps."""


@dataclass(frozen=True)
class Verifier:
    bundle: Bundle
    remembered: Mapping[str, SourceModel]
    """By entry point, the models that were compiled from memory."""
    given: SourceModel | Export | None
    tolerance: Tolerance
    per_layer: bool
    runner: str

    def verify(self, inputs: Inputs | Sequence[Inputs], entry: str | None) -> Verification:
        report = self.bundle.report
        if entry is not None or not report.entries:
            verification = self._model(self.bundle.through(entry), inputs)
        elif self.given is not None:
            raise Error("--model stands for one of the program's models. Name that with --entry.")
        elif report.wires:
            verification = _each_version(report, inputs, self._wired)
        else:
            names = [each.entry for each in report.entries] if inputs is None else [None]
            bundles = map(self.bundle.through, names)
            verification = together({at.report.entry: self._model(at, inputs) for at in bundles})
        problems = (*checks.file_problems(self.bundle), *verification.problems)
        return replace(verification, problems=problems)

    def _model(self, bundle: Bundle, inputs: Inputs | Sequence[Inputs]) -> Verification:
        return _each_version(bundle.report, inputs, partial(self._steps, bundle))

    def _followed(
        self, feeds: Sequence[Feed], in_simulator_only: bool = False
    ) -> tuple[Sequence[Feed], tuple[str, ...]]:
        """The steps through which the runner can carry the state, and notices."""
        if (
            len(feeds) == 1
            or self.runner == "sim"
            or (self.runner == "c" and not in_simulator_only)
        ):
            return feeds, ()
        return feeds[:1], ("Only the first step was checked. --runner sim follows the state.",)

    def _steps(self, bundle: Bundle, feeds: Sequence[Feed]) -> Verification:
        tolerance = self.tolerance
        model, notices = checks.choose_model(bundle, self.given, self.remembered)
        reference, is_quantized = Reference(bundle, model), checks.amplifies_rounding(bundle)
        feeds, cut_short = self._followed(feeds, is_quantized)
        if is_quantized or self.per_layer:
            machine = simulator.Machine(bundle)
            steps = [checks.verify_layers(bundle, reference, x, tolerance, machine) for x in feeds]
            if is_quantized:
                (plain,) = self._results(bundle, feeds[:1])
                steps[0] = checks.beside_runner(steps[0], bundle, feeds[0], tolerance, plain)
        else:
            pairs = zip(feeds, self._results(bundle, feeds), strict=True)
            steps = [checks.verify_outputs(bundle, reference, x, tolerance, y) for x, y in pairs]
        return _in_steps(steps, (*notices, *cut_short))

    def _results(self, bundle: Bundle, feeds: Sequence[Feed]) -> Iterable[Result]:
        if len(feeds) == 1:
            return [runner_named(self.runner)(bundle, feeds[0], 1)]
        machine = simulator.Machine(bundle) if self.runner == "sim" else portable.Machine(bundle)
        return (machine.call(bundle.report, feed) for feed in feeds)

    def _wired(self, feeds: Sequence[Feed]) -> Verification:
        """Each model on what reaches it. The whole must give what they give in turn."""
        whole, wires, parts = self.bundle, self.bundle.report.wires, {}
        feeds, notices = self._followed(feeds)
        known: list[dict[str, Array]] = [{} for _ in feeds]
        for bundle in (whole.through(each.entry) for each in whole.report.entries):
            name = bundle.report.entry
            ends = {port.name: f"{name}.{port.name}" for port in bundle.report.inputs}
            arriving = [
                {
                    port: made[wires[end]] if end in wires else x.arrays[end]
                    for port, end in ends.items()
                }
                for x, made in zip(feeds, known, strict=True)
            ]
            parts[name] = self._steps(bundle, own := _given_steps(bundle.report, arriving))
            results = self._results(bundle, own) if len(own) > 1 else [parts[name].result]
            for made, result in zip(known, results, strict=True):
                made |= {f"{name}.{port}": array for port, array in result.outputs.items()}
        pairs = zip(self._results(whole, feeds), known, strict=True)
        steps = [checks.conclude(whole, result, made, self.tolerance, ()) for result, made in pairs]
        return together({"the whole": _in_steps(steps, notices), **parts})


def _each_version(
    report: Report,
    inputs: Inputs | Sequence[Inputs],
    verify: Callable[[Sequence[Feed]], Verification],
) -> Verification:
    """Without inputs, each gets seeded ones."""
    if inputs is not None:
        return verify(_given_steps(report, inputs))
    runs = {}
    for sizes in sizes_of_each_version(report):
        title = ", ".join(f"{dim.name}={sizes[dim.symbol]}" for dim in report.dims if dim.low)
        runs[title] = verify(_seeded_steps(report, sizes))
    return together(runs)


def _in_steps(steps: Sequence[Verification], notices: Sequence[str]) -> Verification:
    verification = together({f"step {at}": step for at, step in enumerate(steps, 1)})
    return replace(verification, notices=(*notices, *verification.notices))


def _given_steps(report: Report, inputs: Inputs | Sequence[Inputs]) -> list[Feed]:
    """One set of inputs serves a few steps, as far as it fits them."""
    feeds: list[Feed] = []

    def add(step: Inputs) -> None:
        feeds.append(feed_for(report, step, held_after(report, feeds[-1]) if feeds else {}))

    if isinstance(inputs, Sequence) and not isinstance(inputs, str):
        if not inputs:
            raise Error("there are no steps to verify")
        for step in inputs:
            add(step)
    else:
        add(inputs)
        with suppress(Error):
            for _ in range(_STEPS - 1 if report.state else 0):
                add(inputs)
    return feeds


def _seeded_steps(report: Report, sizes: Mapping[str, int]) -> list[Feed]:
    feeds: list[Feed] = []
    held: Held = {}
    with suppress(FullCacheError):
        for step in range(_STEPS if report.state else 1):
            feeds.append(seeded_feed(report, sizes, held, step))
            held = held_after(report, feeds[-1])
    return feeds
