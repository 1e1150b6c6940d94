"""From a program's parts to its files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap

from rivloom.frontends.exporters import Export
from rivloom.graph.wiring import Wires
from rivloom.options import Bindings
from rivloom.output.bundle import Bundle, bundle_of
from rivloom.output.content import Content
from rivloom.output.names import EXPORT, Names
from rivloom.output.report import Const, Source
from rivloom.parts import Part
from rivloom.pipeline import Routine
from rivloom.routines import require_chain
from rivloom.runners.reference import identify, identify_export
from rivloom.targets import Target
from rivloom.tuning.driver import Tuner


def narrows(keywords: Mapping[str, object], target: Target) -> bool:
    """Whether the keywords of `rivloom.quantize` ask for anything but f32. It checks them too."""
    if all(value is None for value in keywords.values()):
        return False
    from rivloom.quantizer.driver import require_sound_options
    from rivloom.quantizer.options import Options

    options = Options.of(keywords)
    options.require_purpose()
    if options.narrows:
        require_sound_options(options, target)
    return options.narrows


def quantized(part: Part, keywords: Mapping[str, object], target: Target, tuner: Tuner) -> Part:
    from rivloom.quantizer.driver import Quantization
    from rivloom.quantizer.options import Options

    quantization = Quantization(
        part.source, Options.of(keywords), target, part.all_bindings, tuner=tuner
    )
    export = quantization.export()
    if isinstance(part.source, Export):
        export = replace(export, state=part.source.state)
    return replace(part, source=export, bindings=quantization.bindings)


def as_one_model(
    parts: Sequence[Part],
    wires: Wires,
    bindings: Bindings,
    state: Mapping[str, str],
    target: Target,
) -> Part:
    """For quantizing a chain."""
    from rivloom.quantizer.driver import as_onnx
    from rivloom.quantizer.joining import joined_onnx

    require_chain(parts, wires, target)
    sources = {part.name: as_onnx(part.source, part.all_bindings)[0] for part in parts}
    return Part("", Export(joined_onnx(sources, wires), None), bindings, state)


def build(
    parts: Sequence[Part],
    routines: Sequence[Routine],
    wires: Wires,
    names: Names,
    max_ram: int | None,
    tuner: Tuner,
) -> Bundle:
    built, (sources, files) = tuner.build(routines, max_ram), _sources(parts)
    if (seams := routines[0].seams) is not None:
        sources, wires = {"": Source.of_chain(sources, seams)}, {}
    for routine in routines:
        if source := sources.get(routine.name):
            consts = tuple(starmap(Const.of, routine.general.source.consts.items()))
            sources[routine.name] = replace(source, consts=consts)
    bundle = bundle_of(built.compiled, names, sources)
    texts = {str(end): str(source) for end, source in wires.items()}
    bundle = replace(bundle, report=replace(bundle.report, tuning=built.tuning, wires=texts))
    return bundle.with_files({**bundle.files, **files})


def _sources(parts: Sequence[Part]) -> tuple[dict[str, Source], dict[str, Content]]:
    """An export is kept in the folder, once however many entry points it has."""
    files, known = dict[str, Content](), dict[int, Source]()
    for part in parts:
        if id(part.source) not in known and isinstance(part.source, Export):
            owner = part.name if part.owner is None else part.owner
            name = EXPORT.replace(".", f"-{owner}.") if owner else EXPORT
            content = part.source.model.SerializeToString(deterministic=True)
            files[name] = Content(content)
            known[id(part.source)] = replace(
                identify_export(part.source, content), export_file=name
            )
    return {part.name: known.get(id(part.source)) or identify(part.source) for part in parts}, files
