"""Writes the standings as JSON, Markdown and a plot, and reads the records back from the JSON."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bench import table
from bench.records import Record
from bench.standings import Standing, verdict_on

JSON, PAGE, PLOT = "benchmark.json", "benchmark.md", "benchmark.svg"


def to_json(standings: Sequence[Standing]) -> str:
    workloads = [
        {
            "name": at.workload.name,
            "target": at.workload.target,
            "macs": at.macs,
            "roofline_cycles": at.roofline_cycles and round(at.roofline_cycles),
            "speedup": at.speedup,
            "records": [
                asdict(record) | {"share_of_roofline": at.share_of_roofline(record)}
                for record in at.records
            ],
        }
        for at in standings
    ]
    content = {"source": "simulated", **asdict(verdict_on(standings)), "workloads": workloads}
    return json.dumps(content, indent=1) + "\n"


def records_in(text: str) -> list[Record]:
    return [
        Record.from_json(each) for at in json.loads(text)["workloads"] for each in at["records"]
    ]


def write(standings: Sequence[Standing], folder: Path, docs: Path | None) -> None:
    from bench.plot import draw  # only this needs matplotlib

    results = table.markdown(standings, PLOT)
    (folder / JSON).write_text(to_json(standings))
    (folder / PAGE).write_text(results, encoding="utf-8")
    draw(standings, folder / PLOT)
    if docs:
        page = (docs / PAGE).read_text(encoding="utf-8")
        (docs / PAGE).write_text(table.spliced(page, results), encoding="utf-8")
        for name in (JSON, PLOT):
            shutil.copyfile(folder / name, docs / name)
