"""The folder that `rivloom rtl` writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rivloom.expr import Array
from rivloom.output.content import Content
from rivloom.output.folder import write_listed_folder
from rivloom.output.memories import readmemh_text
from rivloom.output.names import TARGET
from rivloom.ppa.area import area_of
from rivloom.rtl import sources, synthesis
from rivloom.targets import Target, target_text
from rivloom.targets.buildable import Design

MANIFEST, _FORMAT_VERSION = "rtl.json", 1


def write_rtl(
    target: Target,
    folder: Path,
    image: Array | None = None,
    symbols: Mapping[str, range] | None = None,
    liberty: Path | None = None,
) -> dict[str, Any]:
    """`image` is the memory's content, and `symbols` are those of the program in it. Returns the
    manifest."""
    design, cells = Design.of(target), liberty and synthesis.read_liberty(liberty)
    name = "" if image is None else f"{next(iter(target.address_map))}.hex"
    tohost = symbols["tohost"].start if symbols else 0
    texts = sources.sources(design) | {sources.TESTBENCH: sources.testbench(design, name, tohost)}
    files = {key: Content.of_text(x) for key, x in (texts | {TARGET: target_text(target)}).items()}
    if image is not None:
        files[name] = readmemh_text(image.reshape(-1, 4))
    manifest = {
        "format_version": _FORMAT_VERSION,
        "target": target.name,
        "array": design.array,
        "image": name or None,
        "symbols": {key: [span.start, len(span)] for key, span in (symbols or {}).items()},
        "synthesis": _synthesized(target, liberty, cells) if liberty and cells else None,
    }
    return write_listed_folder(folder, files, MANIFEST, manifest)


def _synthesized(target: Target, liberty: Path, cells: str) -> dict[str, Any]:
    npu = synthesis.synthesize_npu(Design.of(target), cells)
    blocks = npu | synthesis.synthesize_core(cells)
    (name,) = target.accelerator
    return {
        "liberty": liberty.name,
        "area_um2": synthesis.total_area(blocks),
        "critical_path_ns": max(block.critical_path_ns for block in blocks.values()),
        "npu_area_um2": synthesis.total_area(npu),
        "technology": target.technology.name,
        "estimated_npu_area_um2": 1e6 * area_of(target).components[name].value,
        "modules": {key: asdict(block) for key, block in blocks.items()},
    }
