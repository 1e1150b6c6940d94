"""The area and the critical path of the logic, from Yosys and a Liberty file.

The script is fixed, since another would move the area by as much as a change of design does. There
are no wires and no clock tree, and the memories stay macros.
"""

from __future__ import annotations

import gzip
import json
import re
from dataclasses import dataclass
from pathlib import Path

from rivloom.errors import Error
from rivloom.progress import task
from rivloom.rtl import sources
from rivloom.rtl.yosys import run_yosys
from rivloom.targets.buildable import Design

_NPU, _CORE = "rivloom_npu", "picorv32"
_REPEATED = "rivloom_column", "rivloom_requantizer"
_MAPPING = "tee -o {0}.txt abc -liberty cells.lib -script +{1} {0}"
_ABC = "&get,-n;&dch;&nf;&put;topo;buffer,-p;upsize;dnsize;stime,-p"
_SCRIPT = """
read_liberty -lib -ignore_miss_func cells.lib
read_verilog -lib memories.v
read_verilog design.v
{preparation}
synth -flatten -booth -noabc -top {top}
dfflibmap -liberty cells.lib
{mapping}
opt_clean -purge
tee -o cells.json stat -json -liberty cells.lib
"""


@dataclass(frozen=True)
class Block:
    """A module, without the repeated ones inside it."""

    area_um2: float
    """Of one."""
    critical_path_ns: float
    """Between registers and macros, without their own delays."""
    cells: dict[str, int]
    count: int = 1


def read_liberty(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            text = file.read().decode("latin-1")
    except (OSError, EOFError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not re.search(r"\bcell\s*\(", text):
        raise Error(f"{path} is not a Liberty file: it has no cells")
    return text


def synthesize_npu(design: Design, liberty: str) -> dict[str, Block]:
    keeping = f"setattr -mod -set keep_hierarchy 1 {' '.join(_REPEATED)}"
    with task("Synthesizing the NPU"):
        return _synthesized(
            sources.sources(design)[sources.NPU], (_NPU, *_REPEATED), keeping, liberty
        )


def synthesize_core(liberty: str) -> dict[str, Block]:
    settings = " ".join(f"-set {name} {value}" for name, value in sources.CORE_PARAMETERS.items())
    with task("Synthesizing the core"):
        return _synthesized(sources.core(), (_CORE,), f"chparam {settings} {_CORE}", liberty)


def total_area(blocks: dict[str, Block]) -> float:
    return sum(block.count * block.area_um2 for block in blocks.values())


def _synthesized(
    verilog: str, names: tuple[str, ...], preparation: str, liberty: str
) -> dict[str, Block]:
    """The first of the modules is the top."""
    top, mapping = names[0], "\n".join(_MAPPING.format(name, _ABC) for name in names)
    script = _SCRIPT.format(preparation=preparation, top=top, mapping=mapping)
    files = {"design.v": verilog, "cells.lib": liberty, "memories.v": sources.memories()}
    statistics, *logs = run_yosys(script, files, "cells.json", *(f"{name}.txt" for name in names))
    modules = {name.lstrip("\\"): each for name, each in json.loads(statistics)["modules"].items()}
    blocks: dict[str, Block] = {}
    for name, log in reversed([*zip(names, logs, strict=True)]):
        area, cells = modules[name]["area"], modules[name]["num_cells_by_type"]
        delay = float(re.findall(r"Delay *= *([\d.]+) ps", log)[-1]) / 1000
        count = modules[top]["num_cells_by_type"].get(name, 1)
        blocks[name] = Block(area - total_area(blocks) * (name == top), delay, cells, count)
    return dict(reversed(blocks.items()))
