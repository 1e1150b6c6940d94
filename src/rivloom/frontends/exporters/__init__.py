"""Models that have no reader of their own: their framework exports them to ONNX first."""

from __future__ import annotations

import os
from pathlib import Path

from rivloom.frontends.exporters.export import Export
from rivloom.frontends.formats import SourceModel, has_reader
from rivloom.options import Bindings

__all__ = ["Export", "readable"]


def readable(given: object, example_inputs: object, bindings: Bindings) -> SourceModel | Export:
    """What the user gave as a model, or its export if no reader takes it as it is."""
    if isinstance(given, str | os.PathLike) and example_inputs is None:
        path = Path(given)
        if has_reader(path) and os.path.isfile(path):  # noqa: PTH113  (it never raises)
            return path
    from rivloom.frontends.exporters.choice import exported  # it loads ONNX and every exporter

    return exported(given, example_inputs, bindings)
