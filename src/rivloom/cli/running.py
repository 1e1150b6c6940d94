"""`rivloom run`, on an output folder and on an ELF file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import rivloom
from rivloom.cli import summaries, terminal
from rivloom.cli.counters import counters_json, show_counters
from rivloom.errors import CheckError, Error
from rivloom.output.folder import read_report
from rivloom.output.names import PAGE, TARGET, Names
from rivloom.output.units import time_text
from rivloom.runners.probes import Probes
from rivloom.runners.standalone.run import Outcome, open_executable, run_executable
from rivloom.runners.standalone.streams import Streams
from rivloom.targets import DEFAULT_TARGET, Target, load_target


def is_executable(path: Path) -> bool:
    """Whether the user means a file, even one that is not there."""
    return path.is_file() or (path.suffix == ".elf" and not path.is_dir())


def refuse(options: Mapping[str, object], reason: str) -> None:
    for name, value in options.items():
        if value:
            raise Error(f"{name} {reason}")


def run_folder(
    folder: Path,
    entry: str | None,
    data: Path | None,
    output: Path | None,
    runner: str,
    repeat: int,
    check: bool,
    report: bool,
    probes: Probes,
    as_json: bool,
) -> None:
    from rivloom.runners.data import write_outputs

    if output is not None and output.suffix.lower() != ".npz":
        raise Error(f"--output {output}: the outputs are saved as an .npz file. Name it so.")
    program = rivloom.load(folder)
    result = program.run(data, runner, entry=entry, repeat=repeat, check=check, **vars(probes))
    if output is not None:
        write_outputs(output, result.outputs)
    notes = ["Checked: every kernel kept to its own buffers."] if check else []
    if report:
        program.save(folder, None, result=result)
        notes.append(f"Its figures are now in {folder / PAGE}.")
    summaries.ran(program.report, result, output, notes, as_json)


def run_file(
    path: Path,
    arguments: Sequence[str],
    source: str | None,
    settings: Mapping[str, object],
    march: str | None,
    probes: Probes,
    as_json: bool,
) -> None:
    executable, streams = open_executable(path), Streams(capture=as_json)
    default, default_march = (source, None) if source else _default_target(path, executable.xlen)
    target = load_target(default, settings, march=march or default_march)
    outcome = run_executable(executable, target, arguments, streams, probes)
    if source is None and default == DEFAULT_TARGET:
        advice = f"{target.name} is only the default target. Name the program's own with -t."
        outcome = replace(outcome, notices=(*outcome.notices, advice))
    terminal.show_notices(outcome.notices)
    if streams.captured is not None:
        terminal.show_json(_outcome_json(outcome, target, streams.captured))
    else:
        with terminal.on_standard_error():
            _show_outcome(outcome, path, target)
    if outcome.problem:
        raise CheckError(outcome.problem)


def _default_target(path: Path, xlen: int) -> tuple[str | Path, str | None]:
    """That of the output folder that the file belongs to, if it does, and the ISA to give it."""
    with suppress(Error, OSError):
        if path.name in (report := read_report(path.parent)).files:
            # The Linux executable's driver is not held to the target's list of instructions.
            is_image = path.name == Names(report.name).image
            return path.parent / TARGET, None if is_image else report.isa
    return DEFAULT_TARGET, load_target().isa.replace("rv64", "rv32") if xlen == 32 else None


def _outcome_json(outcome: Outcome, target: Target, output: bytearray) -> summaries.Json:
    figures = {key: value for key, value in vars(outcome).items() if key != "counters"}
    return {
        "target": target.name,
        "runner": "sim",
        "source": "simulated",
        **figures,
        **counters_json(outcome.counters),
        "stdout": output.decode(errors="replace"),
    }


def _show_outcome(outcome: Outcome, path: Path, target: Target) -> None:
    vlen = f", VLEN {target.vlen}" if target.instruction_set.elen else ""
    terminal.show(f"{path.name} ran on ", (target.name, "bold"), (f" ({target.isa}{vlen})", "dim"))
    terminal.show(
        f"  {outcome.cycles:,} cycles, {outcome.instructions:,} instructions, "
        f"{time_text(outcome.latency_s)}. ",
        ("Simulated, from cold caches.", "dim"),
    )
    show_counters(outcome.counters, outcome.cycles)
