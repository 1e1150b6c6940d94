"""What `rivloom.explore` gives: a report, a target for each design on the front, and a plot."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rivloom.exploration.plot import pareto_plot
from rivloom.output.content import Content
from rivloom.output.folder import write_listed_folder

MANIFEST, _PLOT, FORMAT_VERSION = "exploration.json", "pareto.svg", 1


@dataclass(frozen=True, repr=False)
class Exploration:
    report: dict[str, Any]
    """What `rivloom explore --json` prints."""
    _files: Mapping[str, Content]

    def __repr__(self) -> str:
        return f"<Exploration: {len(self.report['front'])} designs on the front>"

    @property
    def ok(self) -> bool:
        """Whether any design is within the limits."""
        return bool(self.report["front"])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the folder, whole or not at all. Files of your own in it stay."""
        files = {**self._files, _PLOT: Content.of_text(pareto_plot(self.report))}
        write_listed_folder(Path(folder), files, MANIFEST, self.report)
