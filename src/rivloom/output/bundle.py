"""A program as its files. One that was just compiled and one that was loaded are the same thing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rivloom.compiled import ALIGNMENT, Compiled
from rivloom.errors import Error, suggestion
from rivloom.output.code import assembly_text, object_file
from rivloom.output.content import Content
from rivloom.output.describe import describe
from rivloom.output.folder import read_report, write_folder
from rivloom.output.header import header_text
from rivloom.output.image import build_image
from rivloom.output.linux import linux_executable
from rivloom.output.names import REPORT, TARGET, WEIGHTS, WEIGHTS_SECTION, Names
from rivloom.output.report import Report, Source
from rivloom.output.templating import render
from rivloom.targets import Target, load_target, target_text

_PAGE = "report.html"


@dataclass(frozen=True)
class Bundle:
    report: Report
    target: Target
    files: Mapping[str, Content]
    """By path in the folder; all but the report and its page, which follow from `report`."""

    @property
    def names(self) -> Names:
        return Names(self.report.name)

    def file(self, name: str) -> Content:
        if name not in self.files:
            raise Error(f"the output folder has no {name}. Compile the model again.")
        return self.files[name]

    def with_files(self, files: Mapping[str, Content]) -> Bundle:
        listed = tuple(sorted({*files, REPORT, _PAGE}))
        return Bundle(replace(self.report, files=listed), self.target, files)


@dataclass(frozen=True)
class _Extra:
    """A file that `--emit` asks for."""

    file: Callable[[Names], str]
    build: Callable[[Report, Target, Callable[[str], Content]], Content]


_EXTRAS = {"linux": _Extra(lambda names: names.linux, linux_executable)}


def bundle_of(
    compiled: Compiled, names: Names, source: Source, index_limits: Mapping[str, int]
) -> Bundle:
    image = build_image(compiled, names)
    texts = {
        f"{names.stem}.s": assembly_text(compiled, names),
        f"{names.stem}.h": header_text(compiled, names),
        "weights.s": render(
            "weights.s",
            symbol=names.symbol("weights"),
            section=WEIGHTS_SECTION,
            alignment=ALIGNMENT,
        ),
        TARGET: target_text(compiled.target),
        **{f"ir/{name}": text for name, text in compiled.dumps.items()},
    }
    files = {name: Content.of_text(text) for name, text in texts.items()} | {
        f"{names.stem}.o": object_file(compiled, names),
        names.image: image.content,
        WEIGHTS: Content(compiled.weights.data),
    }
    report = describe(compiled, names, image, source, index_limits)
    return Bundle(report, compiled.target, {}).with_files(files)


def extra_kinds(emit: str | Iterable[str]) -> set[str]:
    """What `--emit` asks for. Each entry may be a list with commas."""
    entries = [emit] if isinstance(emit, str) else emit
    kinds = {kind.strip().lower() for entry in entries for kind in entry.split(",")} - {""}
    for kind in sorted(kinds - _EXTRAS.keys()):
        raise Error(f"--emit: there is no output {kind!r}. {suggestion(kind, _EXTRAS)}")
    return kinds


def with_extras(bundle: Bundle, emit: str | Iterable[str]) -> Bundle:
    """With the optional files that `emit` asks for, and without the others."""
    kinds, files = extra_kinds(emit), dict(bundle.files)
    for kind, extra in _EXTRAS.items():
        name = extra.file(bundle.names)
        if kind not in kinds:
            files.pop(name, None)
        elif name not in files:
            files[name] = extra.build(bundle.report, bundle.target, bundle.file)
    return bundle.with_files(files)


def save_bundle(bundle: Bundle, folder: Path) -> None:
    reports = {
        _PAGE: Content.of_text(render(_PAGE, report=bundle.report)),
        REPORT: Content.of_text(bundle.report.to_json()),
    }
    write_folder(folder, {**bundle.files, **reports}, executable={bundle.names.linux})


def load_bundle(folder: Path) -> Bundle:
    """A file that the user has deleted is missed only when it is needed."""
    try:
        report = read_report(folder)
        present = [name for name in report.files if (folder / name).is_file()]
        files = {n: Content.of_file(folder / n) for n in present if n not in (REPORT, _PAGE)}
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from None
    if TARGET not in files:
        raise Error(f"{folder} has no {TARGET}. Compile the model again.")
    return Bundle(report, load_target(folder / TARGET), files)
