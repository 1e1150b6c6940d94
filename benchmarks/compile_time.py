"""Times `rivloom compile` as a whole process, and holds it to its limits on time and memory.

    PYTHONPATH=tests python benchmarks/compile_time.py FILE_OR_FOLDER... [--const INPUT=VALUE]
    PYTHONPATH=tests python benchmarks/compile_time.py --scaling NODES [--graph NAME]

Shapes come from a SOURCES.tsv beside the model, as in published_models.py. The status is 1 if a
model is refused or misses a limit.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import rivloom
from large_graphs import GRAPHS
from networks import sequence_flags
from published_models import listed_models
from rivloom.targets import DEFAULT_TARGET

MB = 1_000_000
SECONDS_UNDER = {10 * MB: 3, 100 * MB: 8, 1000 * MB: 30}
MEMORY_PER_BYTE, MEMORY_BESIDES = 3, 500 * MB
GROWTH, MOST_SLOWDOWN = 10, 12
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def compile_once(model: Path, flags: Sequence[str]) -> Cost:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "rivloom", "compile", model, "-o", f"{scratch}/out"]
        start = time.perf_counter()
        with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL, stderr=log) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            raise rivloom.Error(" ".join(log.read().split()) or f"wait status {status}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _RSS_UNIT)


def measure(model: Path, flags: Sequence[str], options: argparse.Namespace) -> Cost:
    """The quickest of the runs."""
    flags = [f"--target={options.target}", *flags]
    return min(compile_once(model, flags) for _ in range(options.repeat))


def apart(function: Callable, *arguments: object):
    """Calls it in another process. A child's peak memory starts at its parent's, so this process
    must never hold a model."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def flags_for(model: Path, consts: Sequence[str]) -> list[str]:
    is_listed = (model.parent / "SOURCES.tsv").exists()
    if shapes := is_listed and listed_models(model.parent).get(model.name):
        return [
            *(f"--shape={name}={'x'.join(map(str, s))}" for name, s in shapes.items() if s),
            *(f"--const={each}" for each in consts if each.partition("=")[0] in shapes),
        ]
    return apart(sequence_flags, model) if model.suffix == ".onnx" else []


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


def check_model(model: Path, options: argparse.Namespace) -> bool:
    size = model.stat().st_size
    cost = measure(model, flags_for(model, options.const), options)
    most_seconds = next((s for below, s in SECONDS_UNDER.items() if size < below), float("inf"))
    most_bytes = MEMORY_PER_BYTE * size + MEMORY_BESIDES
    misses = ["SLOW"] * (cost.seconds > most_seconds) + ["LARGE"] * (cost.peak_bytes > most_bytes)
    print_row(
        f"`{model.name}`",
        f"{size / MB:.1f} MB",
        f"{cost.seconds:.1f} s of {most_seconds}",
        f"{cost.cpu_seconds:.1f} s",
        f"{cost.peak_bytes / MB:.0f} MB of {most_bytes / MB:.0f}",
        ", ".join(misses) or "ok",
    )
    return not misses


def write_graph(path: Path, nodes: int) -> None:
    path.write_bytes(GRAPHS[path.name](nodes))


def check_scaling(graph: Path, options: argparse.Namespace) -> bool:
    costs = []
    with tempfile.TemporaryDirectory() as scratch:
        for nodes in (options.scaling, GROWTH * options.scaling):
            apart(write_graph, scratch / graph, nodes)
            costs.append(measure(scratch / graph, [], options))
    small, large = costs
    ratio = large.seconds / small.seconds
    print_row(
        f"`{graph}`",
        *(f"{cost.seconds:.1f} s" for cost in costs),
        f"{ratio:.1f}",
        f"{large.cpu_seconds / small.cpu_seconds:.1f}",
        f"{large.peak_bytes / MB:.0f} MB",
        "ok" if ratio <= MOST_SLOWDOWN else "SLOW",
    )
    return ratio <= MOST_SLOWDOWN


def check_all(check: Callable, models: Sequence[Path], options: argparse.Namespace) -> bool:
    passed = True
    for model in models:
        try:
            passed &= check(model, options)
        except rivloom.Error as error:
            print_row(f"`{model.name}`", f"refused: {error}")
            passed = False
    return passed


def models_in(path: Path) -> list[Path]:
    return sorted([*path.glob("*.onnx"), *path.glob("*.tflite")]) if path.is_dir() else [path]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", type=Path, nargs="*", metavar="FILE_OR_FOLDER")
    parser.add_argument("--const", action="append", default=[], metavar="INPUT=VALUE")
    parser.add_argument("--scaling", type=int, metavar="NODES", help="of the smaller graphs")
    parser.add_argument("--graph", action="append", choices=GRAPHS, help="default: all")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="keep the best of N")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    options = parser.parse_args()
    models = [model for path in options.paths for model in models_in(path)]
    if not models and not options.scaling:
        parser.error("give some models, or --scaling")
    # pip leaves bytecode when it installs a package, but a checkout may have none.
    compileall.compile_dir(Path(rivloom.__file__).parent, quiet=1)
    passed = True
    if models:
        print_heading("Model", "Size", "Time", "CPU", "Peak memory", "Verdict")
        passed &= check_all(check_model, models, options)
        print()
    if options.scaling:
        sizes = (f"{nodes:,} nodes" for nodes in (options.scaling, GROWTH * options.scaling))
        print_heading("Graph", *sizes, "Ratio", "CPU ratio", "Peak memory", "Verdict")
        passed &= check_all(check_scaling, [*map(Path, options.graph or GRAPHS)], options)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
