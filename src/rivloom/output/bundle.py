"""A program as its files. One that was just compiled and one that was loaded are the same thing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from rivloom.compiled import ALIGNMENT, Compiled
from rivloom.errors import Error, suggestion
from rivloom.loops.printer import format_function
from rivloom.output.code import assembly_text, object_file
from rivloom.output.content import Content
from rivloom.output.describe import describe
from rivloom.output.folder import read_report, write_folder
from rivloom.output.header import header_text
from rivloom.output.image import build_image
from rivloom.output.linux import linux_executable, shared_library
from rivloom.output.memories import intel_hex_images, readmemh_images
from rivloom.output.names import PAGE, REPORT, TARGET, WEIGHTS, WEIGHTS_SECTION, Names, comment_text
from rivloom.output.page import page_text
from rivloom.output.report import Report, Source
from rivloom.output.templating import render
from rivloom.targets import Target, load_target, target_text


@dataclass(frozen=True)
class Bundle:
    report: Report
    target: Target
    files: Mapping[str, Content]
    """By path in the folder; all but the report and its page, which follow from `report`."""
    portable: Callable[[], str] | None = None
    """Generates the portable C. That takes the loop IR, which a folder does not keep."""
    whole: Report | None = None
    """The program's report, if `report` is that as seen through one of its models."""

    @property
    def names(self) -> Names:
        return Names(self.report.name, self.report.entry)

    def through(self, entry: str | None) -> Bundle:
        """As if that model's entry point were the program's own."""
        whole = self.whole or self.report
        return replace(self, report=whole.through(entry), whole=whole)

    def file(self, name: str) -> Content:
        if name not in self.files:
            raise Error(f"the output folder has no {name}. Compile the model again.")
        return self.files[name]

    def with_files(self, files: Mapping[str, Content]) -> Bundle:
        listed = tuple(sorted({*files, REPORT, PAGE}))
        return replace(self, report=replace(self.report, files=listed), files=files)


@dataclass(frozen=True)
class _Extra:
    """What one word of `--emit` asks for."""

    names: Callable[[Bundle], list[str]]
    """All the files that it could add."""
    build: Callable[[Bundle], Mapping[str, Content]]


def _one_file(
    name: Callable[[Names], str],
    build: Callable[[Report, Target, Callable[[str], Content]], Content],
) -> _Extra:
    return _Extra(
        lambda bundle: [name(bundle.names)],
        lambda bundle: {
            name(bundle.names): build(bundle.whole or bundle.report, bundle.target, bundle.file)
        },
    )


def _for_each_memory(
    suffix: str, build: Callable[[Content, Target], Mapping[str, Content]]
) -> _Extra:
    return _Extra(
        lambda bundle: [memory + suffix for memory in bundle.target.address_map],
        lambda bundle: {
            memory + suffix: content
            for memory, content in build(bundle.file(bundle.names.image), bundle.target).items()
        },
    )


def _portable_c(bundle: Bundle) -> Mapping[str, Content]:
    if bundle.portable is None:
        raise Error(
            f"the output folder has no {bundle.names.portable}, and it cannot be added afterwards. "
            "Compile the model again with --emit c."
        )
    return {bundle.names.portable: Content.of_text(bundle.portable())}


_EXTRAS = {
    "linux": _one_file(lambda names: names.linux, linux_executable),
    "shared": _one_file(lambda names: names.library, shared_library),
    "readmemh": _for_each_memory(".hex", readmemh_images),
    "ihex": _for_each_memory(".ihex", intel_hex_images),
    "c": _Extra(lambda bundle: [bundle.names.portable], _portable_c),
}


def bundle_of(compiled: Compiled, names: Names, sources: Mapping[str, Source]) -> Bundle:
    """`sources` has each model's, by the name of its entry point."""
    image = build_image(compiled, names)
    kernels = dict.fromkeys(x for entry in compiled.entries for x in entry.module.kernels)
    texts = {
        names.assembly: assembly_text(compiled, names),
        names.loops: "\n".join(map(format_function, kernels)),
        names.header: header_text(compiled, names),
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
    report = describe(compiled, names, image, sources)
    portable = cache(partial(_c_source, compiled, names))
    return Bundle(report, compiled.target, {}, portable).with_files(files)


def _c_source(compiled: Compiled, names: Names) -> str:
    from rivloom.portable import c_source

    if compiled.uses_accelerator:
        raise Error(
            "the program uses the target's accelerator, which portable C cannot. "
            f"Leave that out with --march {compiled.target.march}."
        )
    return c_source(compiled, names.stem, comment_text)


def extra_kinds(emit: str | Iterable[str]) -> set[str]:
    """What `--emit` asks for. Each entry may be a list with commas."""
    entries = [emit] if isinstance(emit, str) else emit
    kinds = {kind.strip().lower() for entry in entries for kind in entry.split(",")} - {""}
    for kind in sorted(kinds - _EXTRAS.keys()):
        raise Error(f"--emit: there is no output {kind!r}. {suggestion(kind, _EXTRAS)}")
    return kinds


def with_extras(bundle: Bundle, emit: str | Iterable[str] | None) -> Bundle:
    """With the optional files that `emit` asks for, and without the others. None keeps them."""
    if emit is None:
        return bundle
    kinds, files = extra_kinds(emit), dict(bundle.files)
    for kind, extra in _EXTRAS.items():
        names = extra.names(bundle)
        if kind not in kinds:
            files = {name: content for name, content in files.items() if name not in names}
        elif not all(name in files for name in names):
            files |= extra.build(bundle)
    return bundle.with_files(files)


def save_bundle(bundle: Bundle, folder: Path) -> None:
    reports = {
        PAGE: Content.of_text(page_text(bundle.report, bundle.target, bundle.files)),
        REPORT: Content.of_text(bundle.report.to_json()),
    }
    executable = {bundle.names.linux, bundle.names.library}
    write_folder(folder, {**bundle.files, **reports}, executable)


def load_bundle(folder: Path) -> Bundle:
    """A file that the user has deleted is missed only when it is needed."""
    try:
        report = read_report(folder)
        present = [name for name in report.files if (folder / name).is_file()]
        files = {n: Content.of_file(folder / n) for n in present if n not in (REPORT, PAGE)}
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from None
    if TARGET not in files:
        raise Error(f"{folder} has no {TARGET}. Compile the model again.")
    return Bundle(report, load_target(folder / TARGET), files)
