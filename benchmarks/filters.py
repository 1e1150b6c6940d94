"""Cycles of a correlation and an FIR filter, beside their roofline and plain C through clang.

python benchmarks/filters.py
"""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import rivloom
from rivloom.runners.probes import Probes
from rivloom.runners.standalone.run import open_executable, run_executable
from rivloom.runners.standalone.streams import Streams
from rivloom.targets import load_target
from rivloom.targets.peak import peak_macs

TARGET = load_target("spacemit-k1")
SIDE, SAMPLES, TAPS = 1024, 1 << 16, 64
FLAGS = {"-O3": ["-O3"], "-O3 -ffast-math": ["-O3", "-ffast-math"]}
"""Each is tried with every register grouping that clang's vectorizer can be told to use."""
GROUPINGS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Case:
    name: str
    call: str
    x: np.ndarray
    taps: np.ndarray
    function: str
    """In `filters.c`."""


def cases() -> list[Case]:
    generator = np.random.default_rng(0)
    image = generator.integers(0, 256, (SIDE, SIDE), np.uint8)
    kernel, taps = (generator.standard_normal(shape, np.float32) for shape in ((3, 3), TAPS))
    correlate = 'rivloom.image.Correlate<border = "replicate">'
    return [
        Case("3x3, f32 pixels", correlate, image.astype(np.float32), kernel, "correlate"),
        Case("3x3, byte pixels", correlate, image, kernel, "correlate"),
        Case(
            "FIR, 64 taps",
            "rivloom.signal.FIR",
            generator.standard_normal(SAMPLES, "f4"),
            taps,
            "fir",
        ),
    ]


def ours(case: Case, folder: Path) -> tuple[int, np.ndarray]:
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(case.x.dtype))
    shape = list(case.x.shape)
    (path := folder / "filter.onnxtxt").write_text(
        f"filter ({element.lower()}{shape} x, float{list(case.taps.shape)} taps) "
        f"=> (float{shape} y) {{ y = {case.call}(x, taps) }}"
    )
    verification = rivloom.compile(path).verify({"x": case.x, "taps": case.taps})
    assert verification.ok
    return verification.result.cycles, verification.result.outputs["y"]


def plain_c(case: Case, flags: list[str], expected: np.ndarray, folder: Path) -> int:
    """The program holds its inputs, and writes the call's cycles and then its result."""
    pixel = "float" if case.x.dtype == np.float32 else "unsigned char"
    (folder / "inputs.bin").write_bytes(case.taps.tobytes().ljust(4 * TAPS) + case.x.tobytes())
    macros = {
        "FILTER": case.function,
        "PIXEL": pixel,
        "SIZE": case.x.size,
        "SIDE": SIDE,
        "TAPS": TAPS,
    }
    subprocess.run(
        [
            *(shutil.which("clang-22") or "clang", "--target=riscv64-unknown-linux-gnu"),
            *(f"-march={TARGET.isa}_zvl256b", "-mtune=spacemit-x60", "-mrvv-vector-bits=zvl"),
            *("-nostdlib", "-static", "-fuse-ld=lld", "-fno-builtin", *flags),
            *(f"-D{name}={value}" for name, value in macros.items()),
            *(Path(__file__).with_suffix(".c"), "-o", "filter.elf"),
        ],
        cwd=folder,
        check=True,
    )
    streams = Streams(capture=True)
    outcome = run_executable(open_executable(folder / "filter.elf"), TARGET, (), streams, Probes())
    assert not outcome.problem, outcome.problem
    y = np.frombuffer(streams.captured, np.float32, offset=8).reshape(expected.shape)
    assert np.abs(y - expected).max() <= 1e-4 * np.abs(expected).max()
    return int.from_bytes(streams.captured[:8], "little")


def main() -> None:
    bandwidth = TARGET.memory_of("data").bandwidth
    print("| Filter | Roofline | Bound by | Rivloom | Share of it |", " | ".join(FLAGS), "|")
    print("|---" * (5 + len(FLAGS)) + "|")
    for case in cases():
        with tempfile.TemporaryDirectory() as name:
            cycles, y = ours(case, folder := Path(name))
            theirs = [
                min(
                    plain_c(
                        case, [*flags, "-mllvm", f"-riscv-v-register-bit-width-lmul={n}"], y, folder
                    )
                    for n in GROUPINGS
                )
                for flags in FLAGS.values()
            ]
        bounds = {
            "arithmetic": y.size * case.taps.size / peak_macs(TARGET),
            "DRAM": (case.x.nbytes + y.nbytes) / bandwidth,
        }
        least = bounds[bound := max(bounds, key=bounds.get)]
        cells = [f"{least / 1e6:.2f} M", bound, f"{cycles / 1e6:.2f} M", f"{least / cycles:.0%}"]
        cells += [f"{each / 1e6:.2f} M ({each / cycles:.1f}x)" for each in theirs]
        print(f"| {case.name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
