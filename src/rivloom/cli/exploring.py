"""The options of `rivloom explore`, and its summary."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import rivloom
from rivloom.cli import flags, quantizing, tuning
from rivloom.cli.groups import option
from rivloom.cli.terminal import show, show_error, show_json, show_notices, show_table
from rivloom.output.units import area_text, energy_text, error_text, power_text, time_text

Json = dict[str, Any]

_OF_QUANTIZING = (
    "calibration",
    "calibration_method",
    "resize",
    "mean",
    "std",
    "evaluation",
    "labels",
)
_OF_TUNING = "seed", "jobs", "cluster", "time_limit", "trial_timeout"
_LIMITS = {
    "max_latency": option(str, "TIME", "Of the slowest model: 5ms."),
    "max_power": option(str, "POWER", "On the chip: 300mW."),
    "max_area": option(str, "AREA", "Of the chip: 4mm2."),
    "max_loss": option(float, "POINTS", "Top-1 accuracy, or agreement, that a precision may lose."),
    "max_error": option(float, "PERCENT", "The outputs' relative error."),
}
_SEARCH = {
    "budget": option(int, "N", "Designs to simulate. Default: 60."),
    "records": option(Path, "FILE", "Keep each design's trial here, and use those that it has."),
    "in_flight": option(int, "N", "Designs that are chosen, and may run, at once. Default: 2."),
    **{name: tuning.SEARCH[name] for name in _OF_TUNING},
}
OPTIONS = {
    "vary": option(
        list[str], "KEY[=A,B,...]", "Search only these fields. Default: the usual ones."
    ),
    "precision": option(str, "P,...", "The precisions to search."),
    **_LIMITS,
    **_SEARCH,
    **{name: quantizing.OPTIONS[name] for name in _OF_QUANTIZING},
}


def explore(models: Sequence[str], folder: Path, given: Mapping[str, Any]) -> bool:
    from rivloom.exploration.result import MANIFEST
    from rivloom.output.folder import require_listed_folder

    named = flags.parse_models(models)
    paths = [*named.values()] if isinstance(named, dict) else [named]
    require_listed_folder(folder, MANIFEST, [*paths, Path(given["target"])])
    for_quantizing = quantizing.keywords(
        dict.fromkeys(quantizing.OPTIONS) | {x: given[x] for x in _OF_QUANTIZING}
    )
    exploration = rivloom.explore(
        named,
        given["target"],
        settings=flags.parse_settings(given["settings"] or ()),
        vary=flags.parse_variations(given["vary"] or ()),
        precision=given["precision"] and [each.strip() for each in given["precision"].split(",")],
        shapes=flags.parse_shapes(given["shapes"] or ()),
        dims=flags.parse_dims(given["dims"] or ()),
        consts=flags.parse_consts(given["consts"] or ()),
        **{name: given[name] for name in (*_LIMITS, *_SEARCH) if given[name] is not None},
        **{name: for_quantizing[name] for name in _OF_QUANTIZING},
    )
    exploration.save(folder)
    report = exploration.report
    show_notices(report["notices"])
    show_json(report) if given["as_json"] else _show(report, folder, paths[0], given)
    if nearest := report["nearest"]:
        broken = ", ".join(f"{x:.2f} times --max-{name}" for name, x in nearest["excesses"].items())
        show_error(f"no design that was tried is within the limits. The nearest has {broken}.")
    return exploration.ok


def _show(report: Json, folder: Path, source: Path, given: Mapping[str, Any]) -> None:
    designs = report["front"] or [report["nearest"]]
    varied = [key for key, values in report["knobs"].items() if len(values) > 1]
    tried = f"{len(report['designs'])} of {report['space']:,} designs"
    show(f"{', '.join(report['models'])}: {tried} from ", (report["target"], "bold"))
    rows = [
        [
            each["file"],
            *(time_text(each["latency_s"]), energy_text(each["energy_pj"])),
            *(power_text(each["power_mw"]), area_text(each["area_mm2"]), f"{each['error']:.2g}%"),
            *(str(each["choices"][key]) for key in varied),
        ]
        for each in designs
    ]
    titles = [
        key.removeprefix("memory.") if key.startswith("memory.") else key.rpartition(".")[2]
        for key in varied
    ]
    show()
    show_table(
        rows,
        "l" + "r" * (5 + len(varied)),
        ["target", "latency", "energy", "power", "area", "error", *titles],
    )
    missed = report["surrogate_error"]
    foreseen = (
        "" if missed is None else f" The surrogate foresaw them within {missed:.1f}% on average."
    )
    estimated = f"estimated for {report['technology']}, {error_text(report['checked_error'])}"
    show("  ", (f"Latency is simulated. The rest is {estimated}.{foreseen}", "dim"))
    show()
    show(
        "Each target has only the instructions and the memory that the models use. For firmware "
        "around them, add `--set instructions=false` and `--set memory.NAME.size=SIZE`."
    )
    file = next(iter(designs[0]["models"].values()))["file"]
    command = ["rivloom", "compile", str(folder / file if file else source)]
    command += ["-t", str(folder / designs[0]["file"]), "-o", "out"]
    for flag, name in ("--shape", "shapes"), ("--dim", "dims"), ("--const", "consts"):
        command += [word for each in given[name] or () for word in (flag, each)]
    show()
    if len(report["models"]) > 1:
        show(f"Wrote {folder}, with pareto.svg. Each target has room for one model at a time.")
    else:
        show(f"Wrote {folder}, with pareto.svg. Try: ", (shlex.join(command), "bold"))
