"""Compiles seeded corruptions of small ONNX and TFLite files, each in a process of its own.

    PYTHONPATH=tests python benchmarks/damaged_files.py [FOLDER] [--count 1000] [--keep FOLDER]

Each must end in a saved program or a `rivloom.Error`, within 10 s of processor time and 4 GB of
address space; the status is 1 if any does not. The originals are those of `small_models.py`, and
the files of FOLDER that are under 128 KiB. A case depends only on its number and on the originals,
so `--first N --count 1` repeats it.
"""

import argparse
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import rivloom
from damage import DAMAGES
from rivloom.errors import CheckError
from rivloom.targets import DEFAULT_TARGET
from small_models import small_models

MOST_SECONDS = 10
MOST_BYTES = 4 * 10**9
LARGEST_ORIGINAL = 128 << 10
SECONDS_ASLEEP = 120
"""A process that is blocked uses no processor time, so the clock on the wall ends it."""
GOOD, BAD = ("compiled", "refused"), ("crashed", "too slow", "too large")


@dataclass(frozen=True)
class Case:
    name: str
    content: bytes


@dataclass(frozen=True)
class Result:
    outcome: str
    cause: str = ""
    seconds: float = 0
    peak_bytes: int = 0


def damaged(originals: Mapping[str, bytes], numbers: Iterable[int]) -> Iterator[Case]:
    """The two formats take turns."""
    for number in numbers:
        rng, suffix = random.Random(number), list(DAMAGES)[number % len(DAMAGES)]
        name = rng.choice(sorted(name for name in originals if name.endswith(suffix)))
        damage = rng.choice(DAMAGES[suffix])
        yield Case(f"{number}-{damage.__name__}-{name}", damage(originals[name], rng))


def classify(error: BaseException) -> Result:
    """A refusal does not count if only the limit on memory brought it about, or if it says that
    Rivloom's own output failed a check."""
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    frames = traceback.extract_tb(root.__traceback__)[-4:]
    where = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    cause = f"{repr(root)[:200]} at {where}"
    if isinstance(root, MemoryError):
        return Result("too large", cause)
    if isinstance(error, rivloom.Error) and not isinstance(root, CheckError):
        return Result("refused", str(error))
    return Result("crashed", cause)


def compile_within_limits(path: Path, target: str, parent: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(SECONDS_ASLEEP)
    try:
        rivloom.compile(path, target).save(path.with_name("out"))
        result = Result("compiled")
    except Exception as error:
        result = classify(error)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    parent.send(replace(result, seconds=time.process_time(), peak_bytes=peak_bytes))


def judge(case: Case, target: str = DEFAULT_TARGET, *, afresh: bool = False) -> Result:
    """A fork starts warm, but all that its parent has mapped counts against the limit on memory.
    A parent that may have loaded a framework asks for a fork of a process that has not."""
    context = multiprocessing.get_context("forkserver" if afresh else "fork")
    multiprocessing.set_forkserver_preload(["rivloom.program", "rivloom.frontends.onnx"])
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        path = Path(folder, case.name)
        path.write_bytes(case.content)
        child = context.Process(target=compile_within_limits, args=(path, target, sender))
        with sender:
            child.start()
        try:
            return receiver.recv()
        except EOFError:
            child.join()
            is_late = -child.exitcode in (signal.SIGXCPU, signal.SIGALRM)
            return Result("too slow" if is_late else "crashed", f"status {child.exitcode}")
        finally:
            child.join()


def warm_up(originals: Mapping[str, bytes], target: str) -> None:
    """Loads what every child needs, and shows that the originals compile before their damage."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in originals.items():
            Path(folder, name).write_bytes(content)
            rivloom.compile(Path(folder, name), target).save(Path(folder, "out"))


def small_files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.iterdir() if path.suffix in DAMAGES)
    return {p.name: p.read_bytes() for p in paths if p.stat().st_size < LARGEST_ORIGINAL}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, nargs="?", help="more originals")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--keep", type=Path, help="write the files that fail into this folder")
    options = parser.parse_args()
    originals, results = small_models(), {}
    warm_up(originals, options.target)
    originals |= small_files(options.folder) if options.folder else {}
    for case in damaged(originals, range(options.first, options.first + options.count)):
        results[case.name] = result = judge(case, options.target)
        if result.outcome in BAD:
            print(f"{result.outcome}: {case.name}: {result.cause}", flush=True)
            if options.keep:
                options.keep.mkdir(parents=True, exist_ok=True)
                (options.keep / case.name).write_bytes(case.content)
    counts = Counter(result.outcome for result in results.values())
    slowest = max(results, key=lambda name: results[name].seconds)
    print(
        f"{len(results):,} corruptions of {len(originals)} files: "
        f"{', '.join(f'{counts[outcome]:,} {outcome}' for outcome in GOOD + BAD)}\n"
        f"Of those that ended, the slowest took {results[slowest].seconds:.1f} s ({slowest}) "
        f"and the largest {max(r.peak_bytes for r in results.values()) / 1e6:.0f} MB."
    )
    return int(any(counts[outcome] for outcome in BAD))


if __name__ == "__main__":
    sys.exit(main())
