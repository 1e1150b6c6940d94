"""Compiles a model with schedules that were found earlier. This needs no extra."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import TypeAdapter, ValidationError

from rivloom.compiled import Compiled
from rivloom.kernels.choices import ChoiceError, Choices
from rivloom.kernels.kernel import Problem
from rivloom.kernels.lowering import Guide
from rivloom.kernels.steps import Step
from rivloom.output.report import Tuning
from rivloom.pipeline import Prepared, Routine, generate
from rivloom.tuning.keys import kernel_key, model_key, target_key
from rivloom.tuning.records import Records, Trial


@dataclass(frozen=True)
class Built:
    compiled: Compiled
    steps: tuple[Step, ...]
    tuning: Tuning | None = None
    is_as_recorded: bool = True
    choices: Mapping[str, Choices] = field(default_factory=dict)
    """By kernel."""
    notices: tuple[str, ...] = ()
    """Those of the program's that are about tuning."""

    def with_notices(self, notices: Sequence[str]) -> Built:
        together = tuple(dict.fromkeys((*self.compiled.notices, *notices)))
        compiled = replace(self.compiled, notices=together)
        return replace(self, compiled=compiled, notices=(*self.notices, *notices))


class _Recorded(Guide):
    def __init__(self, choices_for: Callable[[str], Choices | None]) -> None:
        self._choices_for = choices_for
        self.given: dict[str, Choices] = {}
        self.refusals: dict[Problem, ChoiceError] = {}

    def choices(self, problem: Problem) -> Choices:
        if (key := kernel_key(problem)) not in self.given:
            self.given[key] = self._choices_for(key) or {}
        return self.given[key]

    def refused(self, problem: Problem, error: ChoiceError) -> None:
        self.refusals[problem] = error


def build(
    routines: Sequence[Routine], max_ram: int | None, choices_for: Callable[[str], Choices | None]
) -> Built:
    """`choices_for` is given each kernel's key."""
    guide = _Recorded(choices_for)
    compiled, steps = generate(routines, max_ram, guide)
    built = Built(compiled, steps, is_as_recorded=not guide.refusals, choices=guide.given)
    titles = {step.problem: step.title for step in reversed(built.steps)}
    return built.with_notices(
        [
            f"The record for {title} no longer applies, and is passed over: {error}."
            for problem, title in reversed(titles.items())
            if (error := guide.refusals.get(problem))
        ]
    )


def build_from_records(
    prepared: Prepared, max_ram: int | None, records: Records, objective: str
) -> Built:
    """With the model's own verdict if it has one, and otherwise with each kernel's best trial."""
    target = target_key(prepared.selector.target)
    model = model_key(prepared.fused.graph, max_ram)
    verdicts = records.verdicts(target=target, objective=objective, model=model)
    if verdicts:
        built = build([Routine("", prepared)], max_ram, verdicts[-1].choices.get)
        if built.is_as_recorded:
            built = replace(built, tuning=_summary(verdicts[-1].summary))
        return built.with_notices(damage_notices(records))
    known: set[str] = set()

    def best_for(kernel: str) -> Choices | None:
        trials = records.trials(target=target, objective=objective, kernel=kernel)
        if trials:
            known.add(kernel)
        return _best([trial for trial in trials if trial.runner == trials[-1].runner])

    built = build([Routine("", prepared)], max_ram, best_for)
    if known:
        notice = (
            f"The records know {len(known)} of this model's kernels, each timed alone. "
            "--tune would also check them in the whole model."
        )
    elif others := {each.objective for each in records.verdicts(target=target, model=model)}:
        notice = f"No record applies: those of this model are for --objective {min(others)}."
    elif records.has_other_targets(target):
        notice = (
            "No record applies: they are for another target, or for this one before it changed."
        )
    else:
        notice = "No record applies: none is for a kernel of this model."
    return built.with_notices([notice, *damage_notices(records)])


def damage_notices(records: Records) -> list[str]:
    return ["Some records are damaged, and are passed over."] if records.damaged else []


def _best(trials: Sequence[Trial]) -> Choices | None:
    """Without the default's cost, there is no telling whether another is better."""
    timed = [trial for trial in trials if trial.cost is not None]
    if not any(trial.is_default for trial in timed):
        return None
    return min(timed, key=lambda trial: (trial.cost, not trial.is_default)).choices


def _summary(stored: Mapping[str, object]) -> Tuning | None:
    try:
        return TypeAdapter(Tuning).validate_python(stored)
    except ValidationError:
        return None
