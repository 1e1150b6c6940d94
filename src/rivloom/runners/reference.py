"""What its own runtime makes of the source model: the results that a program is held to."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path

from rivloom.errors import Error
from rivloom.expr import Array
from rivloom.frontends.chain import Chain
from rivloom.frontends.damage import refusing_damage
from rivloom.frontends.exporters import Export
from rivloom.frontends.formats import SourceModel, format_of
from rivloom.output.report import Source
from rivloom.progress import task


def identify_export(export: Export, serialized: bytes) -> Source:
    exported = hashlib.sha256(serialized).hexdigest()
    is_file = export.origin is not None and Path(export.origin).is_file()
    digest = identify(Path(export.origin or "")).sha256 if is_file else exported
    return Source(export.origin, digest, export_sha256=exported)


def identify(model: SourceModel | Export) -> Source:
    if isinstance(model, Export):
        return identify_export(model, model.model.SerializeToString(deterministic=True))
    if not isinstance(model, Path):
        return Source(None, hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest())
    with refusing_damage(str(model), "ONNX"), model.open("rb") as file:
        # A model in a download cache is a link, and its external data lies beside the link.
        path = model.parent.resolve() / model.name
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return Source(str(path), digest, format_of(model).runtime)


def run_reference(
    model: SourceModel | Chain, inputs: Mapping[str, Array], tensors: Collection[str] = ()
) -> dict[str, Array]:
    """The model's outputs, and those of the named inner `tensors` that it has."""
    try:
        if isinstance(model, Chain):
            with task("Running each model in its own runtime"):
                return model.run(inputs, tensors)
        format = format_of(model)
        with task(f"Running {format.runtime}"):
            return format.run(model, inputs, tensors)
    except Error as error:
        raise Error(
            f"{error}\nThat stops only the verification: the model compiles without --verify."
        ) from None
