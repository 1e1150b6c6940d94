"""Compiles whole networks, runs them, and checks them against onnxruntime, QEMU and llvm-mca.

    python benchmarks/networks.py FOLDER [NAME...] [--target NAME] [--set KEY=VALUE]

FOLDER holds the ONNX files that `export_models.py` writes, and a NAME is one of them without its
suffix; the default is all. Cycles are simulated; seconds are measured on this machine. The status
is 1 if a result is wrong, a share of the peak too low, a CNN's arena over 10% larger than its
tensors, or an inner loop over 15% from llvm-mca.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import rivloom
from rivloom.isa.registers import LMUL_NAMES, VType
from rivloom.runners.qemu import AGNOSTIC_ONES, cpu_options
from rivloom.targets import load_target
from timing_model import Comparison, compare_loop

TOKENS = 128
LEAST_SHARES = {
    "matmul": 0.75,
    "resnet18": 0.75,
    "resnet50": 0.7,
    "bert": 0.7,
    "vit": 0.7,
    "squeezenet": 0.6,
    "mobilenetv2": 0.45,
}
"""Of the peak of `spacemit-k1`."""
_LMULS = {name: lmul_log2 for lmul_log2, name in LMUL_NAMES.items()}


def write_matmul(path: Path, rows: int = 128, depth: int = 256, columns: int = 512) -> None:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> matmul (float[{rows},{depth}] x) '
        f"=> (float[{rows},{columns}] y) {{ y = MatMul(x, w) }}"
    )
    weights = np.random.default_rng(0).standard_normal((depth, columns), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)


def inner_loops(assembly: str) -> Iterator[Comparison]:
    """Each distinct loop of one block in a `model.s`, simulated and by llvm-mca."""
    label, body, seen = "", [], set()
    vtype = on_entry = None
    for line in re.sub(r"/\*.*?\*/", "", assembly, flags=re.S).splitlines():
        if line.endswith(":"):
            label, body, on_entry = line[:-1], [], vtype
        elif line.strip() and not line.strip().startswith("."):
            body.append(line)
            if found := re.search(r"e(\d+), (mf?\d), t", line):
                vtype = VType(int(found[1]), _LMULS[found[2]])
            mnemonics = tuple(each.split()[0] for each in body)
            if line.split()[-1] == label and (mnemonics, vtype) not in seen:
                seen.add((mnemonics, vtype))
                yield compare_loop("\n".join([f"{label}:", *body]), on_entry or vtype, label)


def mnemonics_in(image: Path) -> set[str]:
    """As LLVM reads them."""
    command = [
        "llvm-objdump-22",
        "-d",
        "--no-show-raw-insn",
        "-M",
        "no-aliases",
        "--mattr=+v",
        image,
    ]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"^ *[0-9a-f]+:\s+(\S+)", text, re.M))


def under_qemu(folder: Path, inputs: bytes, *properties: str) -> bytes:
    """Runs `model-linux` as a user would, with nothing of Rivloom's in the process."""
    target = load_target(folder / "target.toml")
    cpu = ",".join((*cpu_options(target), *properties))
    command = [f"qemu-riscv{target.xlen}", "-cpu", cpu, folder / "model-linux"]
    return subprocess.run(command, input=inputs, capture_output=True, check=True).stdout


def sequence_flags(model: Path) -> list[str]:
    """The text models that are published as ONNX leave their length open."""
    inputs = onnx.load(model).graph.input
    is_open = any(info.type.tensor_type.shape.dim[-1].dim_param for info in inputs)
    return [f"--dim=sequence_length={TOKENS}"] if is_open else []


def seeded_input(port: dict, random: np.random.Generator) -> np.ndarray:
    if port["type"] == "f32":
        return random.standard_normal(port["shape"], np.float32)
    if "mask" in port["name"]:  # a sentence, then padding
        return np.broadcast_to(np.arange(TOKENS) < 0.8 * TOKENS, port["shape"]).astype(np.int64)
    return random.integers(port["index_limit"], size=port["shape"])


def measure(model: Path, target: str, settings: list[str], folder: Path, judges: bool) -> bool:
    command = [sys.executable, "-m", "rivloom", "compile", model, "-t", target, "-o", folder]
    flags = [*(f"--set={setting}" for setting in settings), *sequence_flags(model)]
    start = time.perf_counter()
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    if done.returncode:
        print(f"{model.stem}: {done.stderr.strip()}")
        return False
    compiled = time.perf_counter()
    program = rivloom.load(folder)
    report, random = program.report, np.random.default_rng(0)
    inputs = {port["name"]: seeded_input(port, random) for port in report["inputs"]}
    result = program.run(inputs)
    simulated = time.perf_counter()
    verification = program.verify(inputs)
    error = max(output.error / output.largest for output in verification.outputs)
    print(
        f"{model.stem}: {'verified' if verification.ok else 'WRONG'}, "
        f"error {error:.1e} of the largest output\n"
        f"  {report['macs'] / 1e9:.3f} G MAC, {result.cycles:,} cycles, "
        f"{result.share_of_peak:.1%} of peak\n"
        f"  compiled in {compiled - start:.1f} s, simulated in {simulated - compiled:.1f} s\n"
        f"  code {report['code_bytes']:,} B, arena {report['arena_bytes']:,} B, "
        f"tensors alive at once {report['peak_live_bytes']:,} B"
    )
    least = LEAST_SHARES.get(model.stem, 0) if target == "spacemit-k1" and not settings else 0
    passed = verification.ok and result.share_of_peak >= least
    # A transformer's tensors are few and large, and its products copy them to scratch memory.
    if report["peak_live_bytes"] and all(each["kind"] != "attention" for each in report["layers"]):
        passed &= report["arena_bytes"] <= 1.1 * report["peak_live_bytes"]
    if listed := load_target(folder / "target.toml").instructions:
        found = mnemonics_in(folder / "model.elf")
        print(f"  llvm-objdump finds {len(found)} mnemonics; not listed: {found - set(listed)}")
        passed &= found <= set(listed)
    if not judges:
        return passed
    program.save(folder, emit="linux")
    stream, ours = (b"".join(a.tobytes() for a in d.values()) for d in (inputs, result.outputs))
    same = [under_qemu(folder, stream, *tails) == ours for tails in ((), AGNOSTIC_ONES)]
    print(f"  QEMU gives the same bytes: {same[0]}; with tails and masks all ones: {same[1]}")
    if target == "spacemit-k1":
        loops = list(inner_loops((folder / "model.s").read_text()))
        worst = max(abs(loop.error) for loop in loops)
        print(f"  {len(loops)} inner loops differ from llvm-mca by at most {worst:.1%}")
        passed &= all(loop.ok for loop in loops)
    return passed and all(same)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="spacemit-k1")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--quick", action="store_true", help="leave out QEMU and llvm-mca")
    options = parser.parse_args()
    write_matmul(options.folder / "matmul.onnx")
    passed = []
    for name in options.names or sorted(path.stem for path in options.folder.glob("*.onnx")):
        with tempfile.TemporaryDirectory() as folder:
            model = options.folder / f"{name}.onnx"
            out = Path(folder, "out")
            passed.append(measure(model, options.target, options.set, out, not options.quick))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
