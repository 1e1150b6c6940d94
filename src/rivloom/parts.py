"""Shares out a compilation's options among the models of its program."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from rivloom.errors import Error, suggestion
from rivloom.frontends.exporters import Export, readable
from rivloom.frontends.formats import SourceModel, format_of
from rivloom.graph.wiring import End, Wires
from rivloom.options import Bindings
from rivloom.output.names import require_model_names

Value = TypeVar("Value")


@dataclass(frozen=True)
class Part:
    """One model, and what the user says about it."""

    name: str
    """Of its entry point. Empty if it is the program's only model."""
    source: SourceModel | Export
    bindings: Bindings
    state: Mapping[str, str] = field(default_factory=dict)
    offered_state: Mapping[str, str] = field(default_factory=dict)
    """Meant for whichever of several models has such outputs."""
    owner: str | None = None
    """Of its state, if that is not its own."""

    @property
    def model(self) -> SourceModel:
        return self.source.model if isinstance(self.source, Export) else self.source

    @property
    def all_bindings(self) -> Bindings:
        """With the dimensions that an export suggests, where the user gives none."""
        given, offered = self.bindings.dims, (self.bindings.offered or Bindings()).dims
        suggested = self.source.dims if isinstance(self.source, Export) else {}
        unsaid = {name: size for name, size in suggested.items() if name not in offered}
        return replace(self.bindings, dims={**unsaid, **given})

    def state_among(self, outputs: Collection[str]) -> dict[str, str]:
        """The input that each output goes to. A `*` stands for the same text on both sides."""
        known = self.source.state if isinstance(self.source, Export) else {}
        pairs: dict[str, str] = {}
        for output, input in {**known, **self.offered_state, **self.state}.items():
            pattern = re.compile(re.escape(str(output)).replace(r"\*", "(.*)", 1), re.DOTALL)
            matches = [found for name in outputs if (found := pattern.fullmatch(name))]
            pairs |= {m[0]: input.replace("*", m[1], 1) if m.groups() else input for m in matches}
            if matches and self.bindings.offered:
                self.bindings.offered.claimed.add(output)
            elif not matches and output in self.state:
                pairs[output] = input  # to be refused by name
        return pairs


def parts_of(
    models: object, example_inputs: object, bindings: Bindings, state: Mapping[str, str]
) -> list[Part]:
    """In a pipeline, `NAME.KEY` is meant for that model, and any other key for all that have it."""
    if not (isinstance(state, Mapping) and all(isinstance(x, str) for x in state.values())):
        raise Error(f"state takes a dict of an input's name for each output's, not {state!r}")
    if not isinstance(models, Mapping):
        return [Part("", readable(models, example_inputs, bindings), bindings, state)]
    if not models:
        raise Error("there is no model to compile")
    require_model_names(list(models))
    examples = example_inputs or {}
    if not isinstance(examples, Mapping) or examples.keys() - models.keys():
        raise Error("in a pipeline, example_inputs is a dict with those of each module by its name")

    def meant_for(name: str | None, options: Mapping[str, Value]) -> dict[str, Value]:
        ends = {_end(key, models) or End("", key): value for key, value in options.items()}
        return {end.port: value for end, value in ends.items() if end.model == (name or "")}

    def bindings_for(name: str | None) -> Bindings:
        shapes, dims, consts = bindings.shapes, bindings.dims, bindings.consts
        return Bindings(meant_for(name, shapes), meant_for(name, dims), meant_for(name, consts))

    offered, parts = bindings_for(None), []
    for name, model in models.items():
        own = replace(bindings_for(name), offered=offered)
        pairs = {x: y.removeprefix(f"{name}.") for x, y in meant_for(name, state).items()}
        source = readable(model, examples.get(name), own)
        parts.append(Part(name, source, own, pairs, meant_for(None, state)))
    return parts


def require_all_claimed(part: Part) -> None:
    """For any one part, once all have been read."""
    if offered := part.bindings.offered:
        options = {"--shape": offered.shapes, "--dim": offered.dims, "--const": offered.consts}
        for flag, names in {**options, "--state": part.offered_state}.items():
            for name in (name for name in names if name not in offered.claimed):
                raise Error(f"{flag}: none of the models has anything called {name!r}")


def wires_of(given: Mapping[str, str] | Iterable[tuple[str, str]], names: list[str]) -> Wires:
    """`given` pairs each `MODEL.OUTPUT` with a `MODEL.INPUT`."""
    wires: dict[End, End] = {}
    pairs = [given] if isinstance(given, str) else given
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if isinstance(pair, str) or len(pair) != 2:
            raise Error(f"a wire is a pair of 'MODEL.OUTPUT' and 'MODEL.INPUT', not {pair!r}")
        source, end = (_end(text, names) for text in pair)
        if source is None or end is None:
            text = pair[0] if source is None else pair[1]
            hint = suggestion(str(text).partition(".")[0], names) if all(names) else "Give several."
            raise Error(f"--wire: {text!r} does not start with a model's name and a dot. {hint}")
        if names.index(source.model) >= names.index(end.model):
            raise Error(f"--wire: {source} must come from a model that is given before {end.model}")
        if wires.setdefault(end, source) != source:
            raise Error(f"--wire: both {wires[end]} and {source} go to {end}")
    return wires


def wires_in_order(parts: Sequence[Part], given: Wires) -> Wires:
    """A model to which no wire leads takes the outputs of the one before it, in their order."""
    if len(parts) < 2:
        raise Error("--fuse joins two models or more")
    wires, previous = dict(given), list[End]()
    for part in parts:
        inputs, outputs = format_of(part.model).ports(part.model)
        state, offered = part.state_among(outputs), part.bindings.offered or Bindings()
        taken = {*state.values(), *part.bindings.consts, *offered.consts}
        free = [End(part.name, name) for name in inputs if name not in taken]
        if part is not parts[0] and all(end.model != part.name for end in given):
            if len(free) != len(previous):
                theirs, own = (", ".join(map(str, ends)) or "nothing" for ends in (previous, free))
                raise Error(
                    f"--fuse cannot pair {theirs} with {own}. Say what goes where with --wire."
                )
            wires |= zip(free, previous, strict=True)
        previous = [End(part.name, name) for name in outputs if name not in state]
    return wires


def _end(key: object, names: Collection[str]) -> End | None:
    name, dot, port = str(key).partition(".")
    return End(name, port) if dot and name and name in names else None
